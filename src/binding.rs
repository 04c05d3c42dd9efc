//! What another language needs beyond the public API: the same calls, on descriptors of its own
//! arrays and with receipts, so that it can give a result back if an interrupt comes. Not public API.

pub use tensorlane_collective::{Arguments, Kind, Operation, Results};
pub use tensorlane_memory_registry::{
    Descriptor, DescriptorMut, Exported, HostArray, HostArrayMut, Layout, Registration,
};
use tensorlane_rendezvous_rdma::{Key, Take};
pub use tensorlane_rendezvous_rdma::{PartRead, Receipt, Request, Sources, close_before_exit};
use tensorlane_tensor::{BufferMut, Shape};

pub use crate::wait::WaitOptions;
use crate::{DType, Error, Group, PublishedSet, Result, Tensor, World};

/// Whether a send or a publication may read an array where it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// The program may write to the array as soon as the call returns.
    Copy,
    /// If the array is in registered memory, the program leaves it alone while peers may read it.
    InPlace,
}

#[doc(hidden)]
impl World {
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

    #[inline]
    fn shared(&self, array: &HostArray<'_>, sharing: Sharing) -> Option<Result<Tensor>> {
        (sharing == Sharing::InPlace).then(|| array.share(self.endpoint().arena()))?
    }

    /// As [`send_slice`](Self::send_slice). For an array that is read in place, it waits for the receiver.
    #[inline]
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

    /// As [`recv`](Self::recv).
    #[inline]
    pub fn recv_with_receipt(&self, from: usize, name: &str) -> Result<(Tensor, Receipt)> {
        self.endpoint().recv_with_receipt(
            Key::user(from, name),
            Take::Copy,
            self.wait_options.start(),
        )
    }

    /// As [`recv_slice`](Self::recv_slice).
    #[inline]
    pub fn recv_array(&self, from: usize, name: &str, into: HostArrayMut<'_>) -> Result<Receipt> {
        self.endpoint().recv_into(Key::user(from, name), into, self.wait_options.start())
    }

    /// As [`start_recv_into`](Self::start_recv_into).
    pub fn start_recv_array(
        &self,
        from: Sources<'_>,
        name: &str,
        into: HostArray<'static>,
    ) -> Result<Request<()>> {
        self.endpoint().start_recv_borrowed(from, name, into, self.wait_options.start())
    }

    /// Leaves a copy of what a receive has given for the next receive of `name`.
    pub fn give_back(&self, name: &str, receipt: Receipt, result: Descriptor<'_>) {
        self.endpoint().give_back(name, receipt, result);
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

    /// Any call whose result goes into an array other than its input.
    pub fn to_array(
        &self,
        operation: Operation,
        input: Descriptor<'_>,
        into: HostArrayMut<'_>,
    ) -> Result<()> {
        self.shared.to_array(operation, input, into, self.wait())
    }

    /// Poisons the group with an error that kept this member from making a call.
    pub fn give_up(&self, error: Error) {
        self.shared.give_up(error);
    }

    /// Waits for all that was [started](Self::start), unless the caller is part of that.
    pub fn drain(&self) -> Result<()> {
        self.shared.drain(self.wait())
    }

    /// Whether the caller is work that was [started](Self::start).
    pub fn is_started_work(&self) -> bool {
        self.shared.is_started_work()
    }
}

#[doc(hidden)]
impl PublishedSet {
    /// [`read`](Self::read) and [`read_into`](Self::read_into) in one call. Gives in order the parts that
    /// have no destination.
    pub fn read_parts(
        &self,
        reads: Vec<PartRead<'_>>,
        wait_options: &WaitOptions,
    ) -> Result<Vec<Tensor>> {
        self.set.read(reads, wait_options.start())
    }
}
