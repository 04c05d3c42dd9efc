//! Arithmetic on a GPU. Each call only queues its work.

use smallvec::SmallVec;
use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_tensor::rules::{PerDim, common_dims, compute_dtype};
use tensorlane_tensor::{DType, Shape};

pub use crate::matmul::matmul;
use crate::program::Template;
use crate::{GpuAllocator, GpuTensor, Program};

/// The most axes in an elementwise kernel, after merging neighbours that are broadcast alike.
const MAX_AXES: usize = 8;
/// The elements that one thread reduces in one pass.
const ELEMENTS_PER_THREAD: usize = 64;

/// One value for each dimension.
pub type Dims = PerDim<usize>;

/// The shape to which all of `shapes` broadcast.
pub fn broadcast(shapes: &[&[usize]]) -> Result<Dims> {
    common_dims(shapes.iter().copied())
        .ok_or_else(|| error!(InvalidArgument, "the shapes {shapes:?} do not broadcast together"))
}

/// An elementwise function in C++, of up to three inputs `a`, `b` and `c`, and a constant `k`. It is
/// trusted as this crate's own code is, so it must never come from a user.
#[derive(Clone, Copy, Debug)]
pub struct Map(pub &'static str);

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Axis {
    len: usize,
    strides: [usize; 3],
}

#[repr(C)]
#[derive(Default)]
struct MapParams {
    inputs: [u64; 3],
    out: u64,
    k: f64,
    len: usize,
    axes: usize,
    axis: [Axis; MAX_AXES],
}

impl Map {
    /// Copies its input, converting the dtype and broadcasting.
    pub const COPY: Self = Self("a");

    /// The kernel that computes it for these dtypes.
    pub fn program(self, inputs: &[DType], output: DType) -> Program {
        Program { formula: self.0, template: Template::Map, inputs: inputs.into(), output }
    }

    /// Computes it into a new tensor.
    pub fn apply(
        self,
        memory: &dyn GpuAllocator,
        inputs: &[&GpuTensor],
        output: DType,
    ) -> Result<GpuTensor> {
        let shapes: SmallVec<[&[usize]; 3]> = inputs.iter().map(|it| &**it.shape()).collect();
        let out = GpuTensor::scratch(memory, output, &broadcast(&shapes)?)?;
        self.write(inputs, 0.0, &out).map(|()| out)
    }

    /// Computes it into `out`, which may be one of the inputs. The inputs are broadcast to the
    /// shape of `out`.
    pub fn write(self, inputs: &[&GpuTensor], k: f64, out: &GpuTensor) -> Result<()> {
        ensure!((1..=3).contains(&inputs.len()), Internal, "a map takes 1 to 3 inputs");
        let len = out.shape().elements();
        let mut params = MapParams { out: out.buffer().address(), k, len, ..MapParams::default() };
        for (address, input) in params.inputs.iter_mut().zip(inputs) {
            let fits = *broadcast(&[input.shape(), out.shape()])? == **out.shape();
            ensure!(fits, InvalidArgument, "cannot broadcast {input:?} to {out:?}");
            input.buffer().check_device(out.buffer().gpu())?;
            *address = input.buffer().address();
        }
        if len == 0 {
            return Ok(());
        }
        let mut sizes = [1; 3];
        for (back, &len) in out.shape().iter().rev().enumerate().filter(|(_, len)| **len > 1) {
            let mut strides = [0; 3];
            for (at, input) in inputs.iter().enumerate() {
                if input.shape().iter().rev().nth(back) == Some(&len) {
                    strides[at] = sizes[at];
                    sizes[at] *= len;
                }
            }
            match params.axis[..params.axes].last_mut() {
                Some(last) if last.strides.map(|it| it * last.len) == strides => last.len *= len,
                _ if params.axes == MAX_AXES => {
                    bail!(Unimplemented, "a GPU broadcasts along at most {MAX_AXES} runs of axes")
                }
                _ => {
                    params.axis[params.axes] = Axis { len, strides };
                    params.axes += 1;
                }
            }
        }
        let dtypes: SmallVec<[_; 3]> = inputs.iter().map(|it| it.dtype()).collect();
        // SAFETY: the parameters have the kernel's layout, and the strides come from each tensor's
        // own shape.
        unsafe {
            out.buffer().gpu().compute().launch(&self.program(&dtypes, out.dtype()), len, params)
        }
    }
}

/// A reduction of floats: the C++ that combines the accumulator `a` with an element `b`, and the
/// initial value.
#[derive(Clone, Copy, Debug)]
pub struct Fold(&'static str, &'static str);

#[repr(C)]
struct FoldParams {
    input: u64,
    out: u64,
    outer: usize,
    len: usize,
    inner: usize,
    parts: usize,
    divisor: f64,
}

impl Fold {
    /// The sum.
    pub const SUM: Self = Self("a + b", "0");
    /// The product.
    pub const PRODUCT: Self = Self("a * b", "1");
    /// The greatest, or NaN.
    pub const MAX: Self = Self("greater(a, b)", "__uint_as_float(0xff800000)");
    /// The least, or NaN.
    pub const MIN: Self = Self("lesser(a, b)", "__uint_as_float(0x7f800000)");

    /// Its two kernels for elements of `dtype`: one for the first pass, and one for later passes.
    pub fn programs(self, dtype: DType) -> [Program; 2] {
        [dtype, compute_dtype(dtype)].map(|input| Program {
            formula: self.0,
            template: Template::Fold(self.1),
            inputs: [input][..].into(),
            output: compute_dtype(dtype),
        })
    }

    /// Reduces the `picked` axes to a length of 1, and divides by `divisor`. The result has the
    /// input's [`compute_dtype`].
    pub fn apply(
        self,
        memory: &dyn GpuAllocator,
        input: &GpuTensor,
        picked: impl Fn(usize) -> bool,
        divisor: f64,
    ) -> Result<GpuTensor> {
        let mut tensor = input.clone();
        let mut dims = Dims::from_slice(input.shape());
        let mut end = dims.len();
        while let Some(last) = (0..end).rfind(|&axis| picked(axis)) {
            end = (0..last).rfind(|&axis| !picked(axis)).map_or(0, |kept| kept + 1);
            let elements = |dims: &[usize]| Shape::new(dims).map_or(0, |it| it.elements());
            let outer = elements(&dims[..end]);
            let mut len = elements(&dims[end..=last]);
            let inner = elements(&dims[last + 1..]);
            loop {
                let parts = len.div_ceil(ELEMENTS_PER_THREAD).max(1);
                let is_final = parts == 1 && !(0..end).any(&picked);
                let divisor = if is_final { divisor } else { 1.0 };
                tensor = self.pass(memory, &tensor, [outer, len, inner], parts, divisor)?;
                len = parts;
                if len == 1 {
                    break;
                }
            }
            dims[end..=last].fill(1);
        }
        if tensor.dtype() != compute_dtype(tensor.dtype()) {
            tensor = self.pass(memory, &tensor, [1, 1, tensor.shape().elements()], 1, 1.0)?;
        }
        tensor.reshape(&dims)
    }

    fn pass(
        self,
        memory: &dyn GpuAllocator,
        tensor: &GpuTensor,
        [outer, len, inner]: [usize; 3],
        parts: usize,
        divisor: f64,
    ) -> Result<GpuTensor> {
        let input = tensor.reshape(&[outer, len, inner])?.buffer().address();
        let [program, _] = self.programs(tensor.dtype());
        let result = GpuTensor::scratch(memory, program.output, &[outer, parts, inner])?;
        let params =
            FoldParams { input, out: result.buffer().address(), outer, len, inner, parts, divisor };
        // SAFETY: the parameters have the kernel's layout, and describe both tensors' shapes.
        unsafe {
            result.buffer().gpu().compute().launch(&program, result.shape().elements(), params)?
        };
        Ok(result)
    }
}
