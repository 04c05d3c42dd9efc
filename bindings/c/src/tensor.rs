//! Registered memory: tensors of ours, and arrays of the caller's.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use tensorlane::binding::{self, Exported, Registration};
use tensorlane::{DType, Result, World};
use tensorlane_base::{Context, Promise, ensure};
use tensorlane_tensor::Shape;

use crate::arguments::{list, natural, naturals, place_for, required};
use crate::array::{elements, tl_array};
use crate::dtypes::{dtype_of, tl_dtype};
use crate::handles::{Kind, Table};
use crate::status::{call, tl_status, value};
use crate::world::{WORLDS, tl_world};

/// An array in registered memory, which other ranks can read directly. It stays valid after its world closes.
pub struct tl_tensor;
/// Keeps an array of the caller's in registered memory.
pub struct tl_registration;

pub struct Tensor {
    dtype: DType,
    shape: Shape,
    block: Arc<Exported>,
}

struct Registered {
    registration: Option<Registration>,
    world: World,
    is_released: Arc<Promise<()>>,
}

/// The library's hold on a registered array.
struct Guard(Arc<Promise<()>>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.keep(|| ());
    }
}

pub static TENSORS: Table<tl_tensor, Tensor> = Table::new(Kind::Tensor);
static REGISTRATIONS: Table<tl_registration, Registered> = Table::new(Kind::Registration);

/// Makes a handle on a result.
pub fn export(tensor: tensorlane::Tensor) -> Result<*mut tl_tensor> {
    let (dtype, shape, buffer) = binding::into_writable(tensor)?;
    TENSORS.insert(Tensor { dtype, shape, block: Exported::new(buffer) })
}

impl Tensor {
    fn array(&self) -> Result<tl_array> {
        ensure!(self.dtype != DType::String, Unimplemented, "a tensor of strings has no array");
        Ok(tl_array::contiguous(self.block.bytes().cast().as_ptr(), self.dtype, &self.shape))
    }
}

fn allocate(
    world: *mut tl_world,
    dtype: tl_dtype,
    (ndim, shape): (c_int, *const i64),
    is_zeroed: bool,
    tensor: Option<&mut *mut tl_tensor>,
) -> Result<()> {
    let tensor = place_for("tensor", tensor)?;
    let world = WORLDS.get("world", world)?;
    let dtype = dtype_of(dtype)?;
    let ndim = natural("ndim", ndim)?;
    let most = Shape::MAX_DIMS;
    ensure!(ndim <= most, InvalidArgument, "ndim is {ndim}; the most is {most}");
    // SAFETY: C's contract.
    let shape = Shape::new(&naturals("shape", unsafe { list("shape", shape, ndim) }?)?)?;
    let mut buffer = world.empty_bytes(dtype, &shape)?;
    if is_zeroed {
        buffer.fill(0);
    }
    TENSORS.insert(Tensor { dtype, shape, block: Exported::new(buffer) }).map(|it| *tensor = it)
}

/// Makes a tensor whose elements are whatever its memory last held. `shape` has `ndim` lengths.
#[unsafe(no_mangle)]
pub extern "C" fn tl_empty(
    world: *mut tl_world,
    dtype: tl_dtype,
    ndim: c_int,
    shape: *const i64,
    tensor: Option<&mut *mut tl_tensor>,
) -> tl_status {
    call("tl_empty", || allocate(world, dtype, (ndim, shape), false, tensor))
}

/// As tl_empty, with zeros.
#[unsafe(no_mangle)]
pub extern "C" fn tl_zeros(
    world: *mut tl_world,
    dtype: tl_dtype,
    ndim: c_int,
    shape: *const i64,
    tensor: Option<&mut *mut tl_tensor>,
) -> tl_status {
    call("tl_zeros", || allocate(world, dtype, (ndim, shape), true, tensor))
}

/// A tensor's elements, which are contiguous in row-major order and may be written. It is NULL if the call fails.
/// Any array that lies in them is known to be registered memory.
#[unsafe(no_mangle)]
pub extern "C" fn tl_tensor_data(tensor: *const tl_tensor) -> *mut c_void {
    value("tl_tensor_data", ptr::null_mut(), || {
        let tensor = TENSORS.get("tensor", tensor)?;
        tensor.array().map(|_| tensor.block.bytes().cast().as_ptr())
    })
}

/// Describes a tensor: its data, dtype and shape.
#[unsafe(no_mangle)]
pub extern "C" fn tl_tensor_array(
    tensor: *const tl_tensor,
    array: Option<&mut tl_array>,
) -> tl_status {
    call("tl_tensor_array", || {
        *required("array", array)? = TENSORS.get("tensor", tensor)?.array()?;
        Ok(())
    })
}

/// Frees a tensor. A send or a set that reads it in place keeps its memory for as long as it needs to.
#[unsafe(no_mangle)]
pub extern "C" fn tl_tensor_free(tensor: *mut tl_tensor) -> tl_status {
    call("tl_tensor_free", || TENSORS.free("tensor", tensor))
}

/// Makes a long-lived, contiguous array registered memory where it is. It must stay there, and be writable, until
/// tl_deregister has succeeded. Receives then land in it, and in-place sends cross a network with no copy.
#[unsafe(no_mangle)]
pub extern "C" fn tl_register(
    world: *mut tl_world,
    array: Option<&tl_array>,
    registration: Option<&mut *mut tl_registration>,
) -> tl_status {
    call("tl_register", || {
        let place = place_for("registration", registration)?;
        let world = WORLDS.get("world", world)?.clone();
        let array = elements("array", array)?;
        let is_released = Arc::<Promise<()>>::default();
        // SAFETY: C keeps the array until `tl_deregister` has seen the guard drop.
        let registration = unsafe { world.register_array(&array, Guard(is_released.clone())) }?;
        let registered = Registered { registration: Some(registration), world, is_released };
        REGISTRATIONS.insert(registered).map(|handle| *place = handle)
    })
}

/// Makes the array an ordinary one again, and frees the handle. It waits for the sends and the sets that read the
/// array in place, for the world's timeout or else TENSORLANE_PEER_TIMEOUT. If that fails, keep the array and call
/// again. `registration` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_deregister(registration: *mut tl_registration) -> tl_status {
    call("tl_deregister", || {
        if registration.is_null() {
            return Ok(());
        }
        let mut slot = REGISTRATIONS.claim("registration", registration)?;
        if let Some(Registered { registration, world, is_released }) = &mut *slot {
            world.endpoint().check_origin()?;
            drop(registration.take());
            let wait = world.wait_options().start();
            let released =
                is_released.wait(wait.or_within(world.endpoint().settings().peer_timeout));
            released.context(|| "a send or a published set still has the array")?;
        }
        let ended = slot.take();
        drop(slot);
        REGISTRATIONS.recycle(registration);
        drop(ended);
        Ok(())
    })
}
