//! The [`Kernel`] trait, and the helpers from which kernels are built.

use std::ops::{Deref, DerefMut};

use tensorlane_base::{Result, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::PerDim;
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, raw};

/// One node's computation.
pub trait Kernel: Send + Sync {
    /// Appends the node's outputs to `outputs`. Each is in `memory`, or shares an input's bytes.
    ///
    /// It may reuse the buffer of an input that nothing else holds, and leave any tensor in that
    /// input's place. For an input that is a variable, by reference or by handle, `inputs` holds
    /// the variable's value, and what is there afterwards becomes its new value. After an error the
    /// old value must still be there.
    fn run(
        &self,
        inputs: &mut [Tensor],
        memory: &dyn Allocator,
        outputs: &mut Vec<Tensor>,
    ) -> Result<()>;

    /// Roughly how many nanoseconds [`run`](Self::run) would take. The inputs may be invalid.
    fn cost(&self, inputs: &[Tensor]) -> u64;
}

/// A kernel or the reason why a node cannot have one.
pub type Built = Result<Box<dyn Kernel>>;

/// A function that builds a node's kernel.
pub type Build = fn(&Node) -> Built;

/// Checks inputs against the node's signature, so that the inner kernel may index and reinterpret
/// them. The graph was checked, but a tensor may have come from a peer.
pub struct Checked {
    /// `None` for a variable that may hold any dtype.
    dtypes: Box<[Option<DType>]>,
    kernel: Box<dyn Kernel>,
}

impl Checked {
    pub fn new(node: &Node, kernel: Box<dyn Kernel>) -> Result<Self> {
        // A resource handle has no `DType`. The kernel gets the variable's value in its place.
        let handles = node.op.starts_with("Resource") || node.op.ends_with("VariableOp");
        let dtype = |i| match node.input_dtype(i) {
            Err(_) if matches!(&*node.op, "RngReadAndSkip" | "VariableShape") => Ok(None),
            Err(lacking) if handles => held_dtype(node)?.map(Some).ok_or(lacking),
            dtype => dtype.map(Some),
        };
        let dtypes = (0..node.inputs.len()).map(dtype).collect::<Result<_>>()?;
        Ok(Self { dtypes, kernel })
    }

    fn fits(&self, inputs: &[Tensor]) -> bool {
        let fits =
            |(input, dtype): (&Tensor, &Option<_>)| dtype.is_none_or(|it| it == input.dtype());
        inputs.len() == self.dtypes.len() && inputs.iter().zip(&self.dtypes).all(fits)
    }
}

impl Kernel for Checked {
    fn run(
        &self,
        inputs: &mut [Tensor],
        memory: &dyn Allocator,
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        let names = || {
            self.dtypes
                .iter()
                .map(|it| it.map_or("any", DType::name))
                .collect::<Vec<_>>()
                .join(", ")
        };
        ensure!(self.fits(inputs), InvalidArgument, "expected [{}], but got {inputs:?}", names());
        self.kernel.run(inputs, memory, outputs)
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        const CALL: u64 = 50;
        CALL.saturating_add(if self.fits(inputs) { self.kernel.cost(inputs) } else { 0 })
    }
}

/// The dtype of a node's variables, if its attributes give one.
pub fn held_dtype(node: &Node) -> Result<Option<DType>> {
    node.attrs.find("T")?.map_or_else(|| node.attrs.find("dtype"), |dtype| Ok(Some(dtype)))
}

/// A kernel with one output.
pub fn single<C, R>(cost: C, run: R) -> Built
where
    C: Fn(&[Tensor]) -> u64 + Send + Sync + 'static,
    R: Fn(&[Tensor], &dyn Allocator) -> Result<Tensor> + Send + Sync + 'static,
{
    consuming(cost, move |inputs, memory| run(inputs, memory))
}

/// A kernel with one output, which may write to its inputs through [`Writable`].
pub fn consuming<C, R>(cost: C, run: R) -> Built
where
    C: Fn(&[Tensor]) -> u64 + Send + Sync + 'static,
    R: Fn(&mut [Tensor], &dyn Allocator) -> Result<Tensor> + Send + Sync + 'static,
{
    Ok(Box::new(Single { cost, run }))
}

struct Single<C, R> {
    cost: C,
    run: R,
}

impl<C, R> Kernel for Single<C, R>
where
    C: Fn(&[Tensor]) -> u64 + Send + Sync,
    R: Fn(&mut [Tensor], &dyn Allocator) -> Result<Tensor> + Send + Sync,
{
    fn run(
        &self,
        inputs: &mut [Tensor],
        memory: &dyn Allocator,
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        outputs.push((self.run)(inputs, memory)?);
        Ok(())
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        (self.cost)(inputs)
    }
}

/// A kernel whose one output may be far larger than its inputs. `dims` checks the inputs and
/// returns the output's dimensions, which are validated and then passed to `run`.
pub fn sized<D, R>(dims: D, run: R) -> Built
where
    D: Fn(&[Tensor]) -> Result<PerDim<usize>> + Copy + Send + Sync + 'static,
    R: Fn(&[Tensor], &[usize], &dyn Allocator) -> Result<Tensor> + Send + Sync + 'static,
{
    let cost = move |x: &[Tensor]| per_element(1)(x).saturating_add(elements(dims(x)));
    single(cost, move |inputs, memory| run(inputs, &Shape::new(&dims(inputs)?)?, memory))
}

/// The number of elements in an output of `dims`, for a cost estimate. It is 0 if the kernel will
/// fail.
pub fn elements(dims: Result<PerDim<usize>>) -> u64 {
    dims.map_or(0, |dims| dims.into_iter().fold(1, usize::saturating_mul) as u64)
}

/// A kernel with any number of outputs.
pub fn multiple<C, R>(node: &Node, cost: C, run: R) -> Built
where
    C: Fn(&[Tensor]) -> u64 + Send + Sync + 'static,
    R: Fn(&[Tensor], &dyn Allocator, &mut Vec<Tensor>) -> Result<()> + Send + Sync + 'static,
{
    // An attribute sets the count, and empty outputs do not count against the allocator's limit, so
    // the count needs a limit of its own.
    const MOST: usize = 1 << 20;
    let count = node.output_count();
    ensure!(count <= MOST, InvalidArgument, "there are {count} outputs; the most is {MOST}");
    let cost = move |inputs: &[Tensor]| cost(inputs).saturating_add(50 * count as u64);
    Ok(Box::new(Multiple { cost, run }))
}

struct Multiple<C, R> {
    cost: C,
    run: R,
}

impl<C, R> Kernel for Multiple<C, R>
where
    C: Fn(&[Tensor]) -> u64 + Send + Sync,
    R: Fn(&[Tensor], &dyn Allocator, &mut Vec<Tensor>) -> Result<()> + Send + Sync,
{
    fn run(
        &self,
        inputs: &mut [Tensor],
        memory: &dyn Allocator,
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        (self.run)(inputs, memory, outputs)
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        (self.cost)(inputs)
    }
}

/// The cost of a kernel that takes `nanos` for each element of its inputs.
pub fn per_element(nanos: u64) -> impl Fn(&[Tensor]) -> u64 + Copy {
    move |inputs| inputs.iter().map(|input| input.len() as u64).sum::<u64>().saturating_mul(nanos)
}

/// Allocates a tensor and calls `fill`, which must write all its bytes.
///
/// `fill` is not called for an empty tensor. That saves every kernel from handling the empty case,
/// in which the other dimensions may be far too large to loop over.
#[inline]
pub fn produce(
    memory: &dyn Allocator,
    dtype: DType,
    dims: &[usize],
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    let shape = Shape::new(dims)?;
    let mut buffer = BufferMut::new(memory, shape.bytes(dtype)?)?;
    if !buffer.is_empty() {
        fill(&mut buffer)?;
    }
    raw::from_parts(dtype, shape, buffer.freeze())
}

/// An input's bytes, made writable. Dropping this stores them back in the input, as a variable
/// update needs; [`finish`](Self::finish) turns them into an output instead.
pub struct Writable<'a> {
    slot: Option<&'a mut Tensor>,
    dtype: DType,
    shape: Shape,
    buffer: BufferMut,
}

impl<'a> Writable<'a> {
    /// The bytes of `input`, copied first if anything else holds them. Strings are refused.
    pub fn new(input: &'a mut Tensor, memory: &dyn Allocator) -> Result<Self> {
        input.as_bytes()?;
        Self::unique(input).or_else(|input| {
            let buffer = BufferMut::copy_of(memory, bytes(input))?;
            let dtype = input.dtype();
            let shape = raw::shape(input).clone();
            Ok(Self { slot: Some(input), dtype, shape, buffer })
        })
    }

    /// Takes the buffer of `input` for reuse as an output, like TensorFlow's `forward_input`. It
    /// must be unshared, and in registered memory, or sending the output would cost the copy that
    /// this saves.
    #[inline]
    pub fn forward(input: &'a mut Tensor) -> Option<Self> {
        raw::buffer(input).place().filter(|_| input.dtype() != DType::String)?;
        Self::unique(input).ok()
    }

    fn unique(input: &'a mut Tensor) -> Result<Self, &'a mut Tensor> {
        let (dtype, shape, buffer) = raw::into_parts(take(input));
        match buffer.thaw() {
            Ok(buffer) => Ok(Self { slot: Some(input), dtype, shape, buffer }),
            Err(buffer) => {
                *input = raw::from_parts(dtype, shape, buffer).expect("the parts are unchanged");
                Err(input)
            }
        }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes as a tensor of the same shape and of `dtype`, which must have the same element
    /// size.
    pub fn finish(mut self, dtype: DType) -> Result<Tensor> {
        self.slot = None;
        self.freeze(dtype)
    }

    fn freeze(&mut self, dtype: DType) -> Result<Tensor> {
        let buffer = std::mem::take(&mut self.buffer).freeze();
        raw::from_parts(dtype, std::mem::take(&mut self.shape), buffer)
    }
}

impl Drop for Writable<'_> {
    fn drop(&mut self) {
        // This fails only if a kernel wrote a bool that is neither 0 nor 1.
        if let Some(slot) = self.slot.take()
            && let Ok(tensor) = self.freeze(self.dtype)
        {
            *slot = tensor;
        }
    }
}

impl Deref for Writable<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl DerefMut for Writable<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }
}

/// Moves an input out of its slot. Unlike a clone, the result can be the only holder of its buffer.
#[inline]
pub fn take(input: &mut Tensor) -> Tensor {
    std::mem::replace(input, Tensor::scalar(0u8))
}

/// The bytes of a tensor's elements.
#[inline]
pub fn bytes(tensor: &Tensor) -> &[u8] {
    raw::buffer(tensor)
}

/// The bytes in one element. Kernels reject strings, or replace them with indices, before calling
/// this.
#[inline]
pub fn width(dtype: DType) -> usize {
    dtype.size().unwrap_or(0)
}
