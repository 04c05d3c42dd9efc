//! What another language needs beyond the public API: the same calls, on descriptors of its own
//! arrays and with receipts, so that it can give a result back if an interrupt comes. Not public API.

use tensorlane_base::{Wait, error};
pub use tensorlane_collective::{Arguments, GpuArguments, GpuResults, Kind, Operation, Results};
pub use tensorlane_memory_registry::{
    Descriptor, DescriptorMut, Exported, GpuArray, GpuExport, HostArray, HostArrayMut, Layout,
    Registration,
};
use tensorlane_rendezvous_rdma::Key;
pub use tensorlane_rendezvous_rdma::{
    Collective, Completion, Fit, GpuRead, GpuTarget, Landed, LocalGpu, PartRead, Receipt, Request,
    SetEntry, SetMember, SetTensor, Subscription, close_before_exit,
};
pub use tensorlane_tensor::Fields;
use tensorlane_tensor::{BufferMut, Heap, Shape, raw};

pub use crate::several::wait_on;
pub use crate::wait::WaitOptions;
use crate::{DType, Envelope, Error, Group, PublishedSet, Result, Sources, Tensor, World};

/// Whether a send or a publication may read an array where it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// The program may write to the array as soon as the call returns.
    Copy,
    /// If the array is in registered memory, the program leaves it alone while peers may read it.
    InPlace,
}

/// A result's bytes, for a language that may write to them. They are copied if anything else has them. That copy
/// is on the heap, since a full arena must not lose a tensor that has been received.
pub fn into_writable(tensor: Tensor) -> Result<(DType, Shape, BufferMut)> {
    let (dtype, shape, buffer) = raw::into_parts(tensor);
    Ok((dtype, shape, buffer.thaw().or_else(|shared| BufferMut::copy_of(&Heap, &shared))?))
}

/// Checks that the argument with this name is below `count`.
#[inline(always)]
fn check_below(argument: &str, number: i64, count: usize) -> Result<usize> {
    let index = usize::try_from(number).ok().filter(|&it| it < count);
    let last = count - 1;
    index.ok_or_else(|| {
        error!(InvalidArgument, "{argument} must be from 0 to {last}, but is {number}")
    })
}

#[doc(hidden)]
impl World {
    /// How this handle waits.
    #[inline]
    pub fn wait_options(&self) -> &WaitOptions {
        &self.wait_options
    }

    /// Checks that the argument with this name is a rank of this world.
    #[inline(always)]
    pub fn check_rank(&self, argument: &str, number: i64) -> Result<usize> {
        check_below(argument, number, self.size())
            .or_else(|_| check_below(argument, number, self.endpoint().rank_limit()?))
    }

    /// The same for a source. A negative one is MPI's wildcard, for which the binding has the call `any`.
    #[inline(always)]
    pub fn check_source(&self, number: i64, any: &str) -> Result<usize> {
        self.check_rank("source", number).map_err(|error| match number {
            ..0 => error.with_note(format_args!("to receive from any rank, call {any}")),
            _ => error,
        })
    }

    /// As [`empty`](Self::empty), for any dtype but string.
    pub fn empty_bytes(&self, dtype: DType, dims: &[usize]) -> Result<BufferMut> {
        self.endpoint().check_open()?;
        let mut buffer = self.allocate(Shape::new(dims)?.bytes(dtype)?)?;
        if dtype == DType::Bool {
            buffer.fill(0);
        }
        Ok(buffer)
    }

    /// As [`register`](Self::register), for an array that the program goes on using.
    ///
    /// # Safety
    ///
    /// As for [`Registration::new`].
    #[allow(unsafe_code)]
    pub unsafe fn register_array(
        &self,
        array: &HostArray<'_>,
        guard: impl Send + Sync + 'static,
    ) -> Result<Registration> {
        let endpoint = self.endpoint();
        endpoint.check_open()?;
        // SAFETY: the caller's promise is passed on.
        unsafe { Registration::new(endpoint.arena(), array, guard, |it| endpoint.adopt(it)) }
    }

    /// As [`tensor`](Self::tensor).
    pub fn tensor_of(&self, array: &HostArray<'_>, sharing: Sharing) -> Result<Tensor> {
        self.endpoint().check_open()?;
        let copy =
            || array.to_tensor(&self.endpoint().with_backpressure(self.wait_options.start()));
        self.shared(array, sharing).unwrap_or_else(copy)
    }

    #[inline(always)]
    fn shared(&self, array: &HostArray<'_>, sharing: Sharing) -> Option<Result<Tensor>> {
        (sharing == Sharing::InPlace).then(|| array.share(self.endpoint().arena()))?
    }

    /// As [`send_slice`](Self::send_slice). For an array that is read in place, it waits for the receiver.
    #[inline(always)]
    pub fn send_array(
        &self,
        to: usize,
        name: &str,
        array: &HostArray<'_>,
        sharing: Sharing,
    ) -> Result<()> {
        let key = Key::user(to, name);
        let wait = self.wait_options.start();
        match self.shared(array, sharing) {
            Some(tensor) => self.endpoint().start_send(key, &tensor?, wait)?.wait(wait),
            None => self.endpoint().send(key, array, wait),
        }
    }

    /// As [`start_send`](Self::start_send).
    pub fn start_send_array(
        &self,
        to: usize,
        name: &str,
        array: &HostArray<'_>,
        sharing: Sharing,
    ) -> Result<Request<()>> {
        let shared = self.shared(array, sharing).transpose()?;
        let source = shared.as_ref().map_or(array.into(), Descriptor::Owned);
        self.endpoint().start_send(Key::user(to, name), source, self.wait_options.start())
    }

    /// The same two for an array on the GPU. Only one that is read in place is waited for.
    pub fn send_gpu_array(
        &self,
        to: usize,
        name: &str,
        array: &GpuArray,
        sharing: Sharing,
    ) -> Result<()> {
        let wait = self.wait_options.start();
        let arena = &self.endpoint().gpu()?.arena;
        if sharing == Sharing::InPlace && to != self.rank() && array.share(arena).is_some() {
            return self.start_send_gpu_array(to, name, array, sharing)?.wait(wait);
        }
        self.endpoint().send_gpu_array(Key::user(to, name), array, wait)
    }

    /// See [`send_gpu_array`](Self::send_gpu_array).
    pub fn start_send_gpu_array(
        &self,
        to: usize,
        name: &str,
        array: &GpuArray,
        sharing: Sharing,
    ) -> Result<Request<()>> {
        let may_share = sharing == Sharing::InPlace;
        let wait = self.wait_options.start();
        self.endpoint().start_send_gpu_array(Key::user(to, name), array, may_share, wait)
    }

    /// As [`recv_from`](Self::recv_from).
    #[inline]
    pub fn recv_with_receipt(&self, from: Sources<'_>, name: &str) -> Result<(Tensor, Receipt)> {
        self.endpoint().recv_from(from, name, self.wait_options.start())
    }

    /// As [`recv_slice_from`](Self::recv_slice_from).
    #[inline(always)]
    pub fn recv_array(
        &self,
        from: Sources<'_>,
        name: &str,
        into: HostArrayMut<'_>,
    ) -> Result<Receipt> {
        self.endpoint().recv_into_from(from, name, into, self.wait_options.start())
    }

    /// As [`recv_prefix`](Self::recv_prefix).
    pub fn recv_array_prefix(
        &self,
        from: Sources<'_>,
        name: &str,
        into: HostArrayMut<'_>,
    ) -> Result<(Envelope, Receipt)> {
        self.endpoint().recv_prefix(from, name, into, self.wait_options.start())
    }

    /// As [`start_recv_into`](Self::start_recv_into).
    pub fn start_recv_array(
        &self,
        from: Sources<'_>,
        name: &str,
        into: HostArray<'static>,
        fit: Fit,
    ) -> Result<Request<Envelope>> {
        self.endpoint().start_recv_borrowed(from, name, into, fit, self.wait_options.start())
    }

    /// Leaves a copy of what a receive has given for the next receive of `name`.
    pub fn give_back(&self, name: &str, receipt: Receipt, result: Descriptor<'_>) {
        self.endpoint().give_back(name, receipt, result);
    }

    /// The same for an array on the GPU.
    pub fn give_back_gpu_array(&self, name: &str, receipt: Receipt, result: &GpuArray) {
        let endpoint = self.endpoint();
        let tensor =
            endpoint.gpu().and_then(|gpu| result.load(&gpu.memory(Wait::FOREVER), Wait::FOREVER));
        let tensor = tensor.as_ref().map(Descriptor::Gpu).map_err(Clone::clone);
        endpoint.give_back_or_fail(name, receipt, tensor);
    }
}

#[doc(hidden)]
impl Group {
    /// A handle on the same group that waits in another way.
    #[inline]
    #[must_use]
    pub fn with_wait_options(&self, wait_options: WaitOptions) -> Self {
        Self { shared: self.shared.clone(), world: self.world.with_wait_options(wait_options) }
    }

    /// How this handle waits.
    pub fn wait_options(&self) -> &WaitOptions {
        &self.world.wait_options
    }

    /// Checks that the argument with this name is a member's index.
    pub fn check_index(&self, argument: &str, number: i64) -> Result<usize> {
        check_below(argument, number, self.ranks().len())
    }

    /// As [`call`](Self::call), by the short cut that its arguments allow.
    #[inline(always)]
    pub fn perform(&self, arguments: Arguments<'_, '_>) -> Result<Results> {
        let Arguments { operation, input, output, counts, locations } = arguments;
        let is_plain = !operation.kind.has_counts() && operation.kind != Kind::AllReduceLoc;
        match (input, output) {
            _ if operation.kind == Kind::Barrier => self.barrier()?,
            (None, Some(memory)) if is_plain => self.in_place(operation, memory)?,
            (Some(input), Some(DescriptorMut::Borrowed(array))) if is_plain => {
                self.to_array(operation, input, array)?;
            }
            (Some(input), None) if is_plain => {
                let tensor = Some(self.to_new(operation, input)?);
                return Ok(Results { tensor, ..Results::default() });
            }
            (input, output) => {
                return self.call(Arguments { operation, input, output, counts, locations });
            }
        }
        Ok(Results::default())
    }

    /// Any call whose result goes into an array other than its input.
    pub fn to_array(
        &self,
        operation: Operation,
        input: Descriptor<'_>,
        into: HostArrayMut<'_>,
    ) -> Result<()> {
        self.shared.to_array(operation, input, into, self.wait())
    }

    /// Any call on GPU memory.
    pub fn perform_on_gpu(&self, arguments: GpuArguments<'_>) -> Result<Results> {
        self.shared.call_on_gpu(arguments, self.wait())
    }

    /// As [`start`](Self::start), with a request, and with no timeout or cancellation.
    pub fn start_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<Request<T>> {
        let group = self.with_wait_options(WaitOptions::default());
        self.shared.start_blocking(move || work(&group))
    }

    /// Whether a call would first wait for work that was [started](Self::start).
    pub fn has_started_work(&self) -> bool {
        self.shared.has_started_work()
    }

    /// The world that it is of.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// Poisons the group with an error that kept this member from making a call.
    pub fn give_up(&self, error: Error) {
        self.shared.give_up(error);
    }

    /// Waits for all that was [started](Self::start), unless the caller is part of that.
    pub fn drain(&self) -> Result<()> {
        self.shared.drain(self.wait())
    }

    /// From inside work that was [started](Self::start), runs the next that is waiting, if any is.
    pub fn run_next(&self) -> bool {
        self.shared.run_next()
    }

    /// Whether the caller is work that was [started](Self::start).
    pub fn is_started_work(&self) -> bool {
        self.shared.is_started_work()
    }
}

#[doc(hidden)]
impl PublishedSet {
    /// Each tensor's [fields](Tensor::fields), in the order of [`list`](Self::list).
    pub fn fields(&self) -> impl Iterator<Item = Option<&str>> {
        self.set.tensors().iter().map(|it| it.shape().fields().map(Fields::as_str))
    }

    /// The tensor with this name.
    pub fn find(&self, name: &str) -> Result<&SetTensor> {
        self.set.find(name)
    }

    /// [`read`](Self::read) and [`read_into`](Self::read_into) in one call, to the host and to the GPU. Gives
    /// in order the parts that have no destination.
    pub fn read_parts(
        &self,
        to_host: Vec<PartRead<'_>>,
        to_gpu: &[GpuRead<'_>],
        wait_options: &WaitOptions,
    ) -> Result<(Vec<Tensor>, Vec<tensorlane_gpu::GpuTensor>)> {
        self.set.read_with_gpu(to_host, to_gpu, wait_options.start())
    }
}
