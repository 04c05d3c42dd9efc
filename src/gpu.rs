//! A rank's GPU, and the tensors in its memory.

use std::borrow::Borrow;
use std::fmt;

use tensorlane_gpu::GpuAllocator;
use tensorlane_memory_registry::{DescriptorMut, GpuArray};
use tensorlane_rendezvous_rdma::{
    Fit, GpuRead, GpuTarget, Key, Landed, LocalGpu, SetEntry, SetMember,
};
use tensorlane_tensor::{Allocator, Shape, raw};

use crate::{
    DType, Element, GpuPath, MemoryUsage, Part, Pending, PublishedSet, Result, Tensor, TensorMut,
    World,
};

/// This rank's GPU, from [`World::gpu`]. It keeps the world open.
///
/// Its tensors are ordered by one CUDA [stream](Self::stream), in the GPU's primary context. Launch
/// your own kernels there, and no call needs a synchronisation before or after it.
///
/// ```no_run
/// # fn main() -> tensorlane::Result<()> {
/// let world = tensorlane::World::join()?;
/// let gpu = world.gpu()?;
/// if world.rank() == 0 {
///     let x = gpu.upload(&world.tensor([3], &[1f32, 2.0, 3.0])?)?;
///     gpu.send(1, "x", &x)?;
/// } else {
///     let x = gpu.recv(0, "x")?;
///     assert_eq!(gpu.download(&x)?.as_slice::<f32>()?, [1.0, 2.0, 3.0]);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Gpu {
    pub(crate) world: World,
    pub(crate) stream: usize,
    pub(crate) ordinal: usize,
}

/// An array of numbers or bools in a GPU's memory, in row-major order. Clones share the elements.
///
/// A call that takes it mutably first moves it to new memory if anything else holds the old: a clone,
/// or a send that its receiver has not finished with. It may be dropped while kernels still use it.
#[derive(Clone)]
pub struct GpuTensor(pub(crate) tensorlane_gpu::GpuTensor);

/// The path between two ranks' GPUs, and why it is that one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuRoute {
    /// The path.
    pub path: GpuPath,
    /// Why it was taken, for a person to read.
    pub reason: String,
}

impl GpuTensor {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The dimensions, outermost first; none for a scalar.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Its `CUdeviceptr`, for kernels to read. To write, ask for [`Gpu::address_mut`].
    pub fn address(&self) -> u64 {
        self.0.buffer().address()
    }
}

impl World {
    /// This rank's GPU, which waits as this handle does. The error says why there is none to use.
    pub fn gpu(&self) -> Result<Gpu> {
        let device = &self.endpoint().gpu()?.device;
        Ok(Gpu { stream: device.stream(), ordinal: device.ordinal(), world: self.clone() })
    }
}

impl Gpu {
    fn local(&self) -> Result<&LocalGpu> {
        self.world.endpoint().gpu()
    }

    /// Its number for `cudaSetDevice` or `cuDeviceGet`, with which to enter its primary context.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The `CUstream`, or `cudaStream_t`, on which to launch kernels that use its tensors.
    pub fn stream(&self) -> usize {
        self.stream
    }

    /// A tensor of zeros.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<GpuTensor> {
        let tensor =
            tensorlane_gpu::GpuTensor::scratch(&*self.local()?.arena, T::DTYPE, shape.as_ref())?;
        tensor.buffer().enqueue_zeros().map(|()| GpuTensor(tensor))
    }

    /// As [`World::zeros`], in pinned host memory, which [`upload`](Self::upload) copies fastest.
    pub fn pinned_zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<TensorMut<T>> {
        let shape = Shape::new(shape.as_ref())?;
        let mut buffer = self.local()?.pinned.allocate(shape.bytes(T::DTYPE)?)?;
        buffer.fill(0);
        raw::in_place(shape, buffer)
    }

    /// A copy of a host tensor.
    pub fn upload(&self, tensor: &Tensor) -> Result<GpuTensor> {
        let local = self.local()?;
        let allocate = |len| local.arena.allocate_idle(len);
        let copy = tensorlane_gpu::GpuTensor::new(tensor.dtype(), tensor.shape(), allocate)?;
        local.pinned.upload(copy.buffer(), raw::buffer(tensor)).map(|()| GpuTensor(copy))
    }

    /// A copy in pinned host memory, once the kernels in the stream have finished.
    pub fn download(&self, tensor: &GpuTensor) -> Result<Tensor> {
        tensor.0.download(&self.local()?.pinned, self.world.wait_options.start())
    }

    /// The tensor's `CUdeviceptr`, for kernels to write until it is next cloned or sent.
    pub fn address_mut(&self, tensor: &mut GpuTensor) -> Result<u64> {
        let local = self.local()?;
        tensor.0.buffer().check_device(&local.device)?;
        tensor.0.unshare(&*local.arena).map(|()| tensor.address())
    }

    /// As [`World::send`]. The receiver gets what the kernels that are now in the stream leave in the
    /// tensor, and may take it to its GPU or, with any of [`World`]'s receives, to its host.
    pub fn send(&self, to: usize, name: &str, tensor: &GpuTensor) -> Result<()> {
        self.world.endpoint().send(Key::user(to, name), &tensor.0, self.world.wait_options.start())
    }

    /// As [`World::recv`], to this GPU, whether the tensor was sent from a GPU or from a host. It has
    /// all arrived when the call returns.
    pub fn recv(&self, from: usize, name: &str) -> Result<GpuTensor> {
        let wait = self.world.wait_options.start();
        self.world.endpoint().recv_to_gpu(from.into(), name, &GpuTarget::New, wait).map(tensor_of)
    }

    /// Starts [`send`](Self::send), which has ended once the receiver has the tensor.
    pub fn start_send(&self, to: usize, name: &str, tensor: &GpuTensor) -> Result<Pending<()>> {
        let options = &self.world.wait_options;
        let request =
            self.world.endpoint().start_send(Key::user(to, name), &tensor.0, options.start())?;
        Ok(Pending::new(request, options))
    }

    /// Starts [`recv`](Self::recv). A copy thread brings the tensor to this GPU as soon as it is sent.
    pub fn start_recv(&self, from: usize, name: &str) -> Result<Pending<GpuTensor>> {
        let request = self.world.endpoint().start_recv_to_gpu(from.into(), name, GpuTarget::New)?;
        Ok(Pending::new(request.map(tensor_of), &self.world.wait_options))
    }

    /// Starts [`recv_into`](Self::recv_into), which writes once the kernels that are now in the stream have
    /// finished.
    pub fn start_recv_into(
        &self,
        from: usize,
        name: &str,
        mut into: GpuTensor,
    ) -> Result<Pending<GpuTensor>> {
        into.0.detach(&*self.local()?.arena)?;
        let target = GpuTarget::Array(GpuArray::of_tensor(&into.0)?, Fit::Exact);
        let request = self.world.endpoint().start_recv_to_gpu(from.into(), name, target)?;
        Ok(Pending::new(request.map(move |_| into), &self.world.wait_options))
    }

    /// As [`World::publish_set`]. The set is a copy in this GPU's memory, of what the kernels that are now in the
    /// stream leave in the tensors. Readers may take it to their GPUs or to their hosts.
    pub fn publish_set<N: AsRef<str>, T: Borrow<GpuTensor>>(
        &self,
        name: &str,
        version: u64,
        tensors: impl IntoIterator<Item = (N, T)>,
    ) -> Result<()> {
        let array = |(name, it): (N, T)| Ok((name, GpuArray::of_tensor(&it.borrow().0)?));
        let arrays = tensors.into_iter().map(array).collect::<Result<Vec<_>>>()?;
        let members =
            arrays.iter().map(|(name, array)| SetEntry::new(name.as_ref(), SetMember::Gpu(array)));
        let wait = self.world.wait_options.start();
        self.world.endpoint().publish_set(name, version, 1, &Vec::from_iter(members), wait)
    }

    /// As [`PublishedSet::read`], to this GPU, wherever the set is. The set must be of this world.
    pub fn read<'a>(
        &self,
        set: &PublishedSet,
        parts: impl IntoIterator<Item = (&'a str, Part)>,
    ) -> Result<Vec<GpuTensor>> {
        let reads = parts.into_iter().map(|(name, part)| GpuRead { name, part, into: None });
        let wait = self.world.wait_options.start();
        let (_, tensors) = set.set.read_with_gpu(Vec::new(), &Vec::from_iter(reads), wait)?;
        Ok(tensors.into_iter().map(GpuTensor).collect())
    }

    /// As [`World::recv_into`]. It first waits for the kernels in the stream, which `recv` does not.
    pub fn recv_into(&self, from: usize, name: &str, into: &mut GpuTensor) -> Result<()> {
        let endpoint = self.world.endpoint();
        let memory = &*self.local()?.arena;
        if !into.0.buffer().is_unique() {
            into.0 = tensorlane_gpu::GpuTensor::scratch(memory, into.dtype(), into.shape())?;
        }
        let received = endpoint.recv_into(
            Key::user(from, name),
            DescriptorMut::Gpu(&into.0),
            self.world.wait_options.start(),
        );
        // After an error, a NIC may still be writing to the old memory.
        received.map(drop).inspect_err(|_| _ = into.0.detach(memory))
    }

    /// How the last tensor came from the GPU of rank `from` to this one, and why by that path.
    pub fn path_from(&self, from: usize) -> Option<GpuRoute> {
        self.local().ok()?.path_from(from).map(|(path, reason)| GpuRoute { path, reason })
    }

    /// How much of the GPU's memory this rank has.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.local().map(|local| local.arena.usage()).unwrap_or_default()
    }
}

fn tensor_of(landed: Landed) -> GpuTensor {
    GpuTensor(landed.tensor.expect("the receive had no destination"))
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.local().map_or("", |it| it.device.name())).finish()
    }
}

/// The dtype and shape, as in `float32[2, 3]`.
impl fmt::Debug for GpuTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
