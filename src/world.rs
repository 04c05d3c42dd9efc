//! A rank's handle on its job.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::complain;
use tensorlane_collective::Groups;
use tensorlane_rendezvous_rdma::{Endpoint, Key, Request, Take};
use tensorlane_tensor::{Allocator, BufferMut, Shape, raw};

use crate::wait::WaitOptions;
use crate::{
    Cancel, Element, Locality, MemoryUsage, Pending, Published, PublishedSet, Result, Route,
    Tensor, TensorMut, Version,
};

/// This process's place in a job.
///
/// A world may be used from any number of threads. Clones share the one membership, which ends at
/// [`close`](Self::close) or when the last clone drops. A process may hold several worlds, each with
/// registered memory of its own.
///
/// Tensors meet by name. Those sent from one rank to another under one name arrive in order, either
/// side may call first, and a rank may send to itself. A name is any text of up to 1024 bytes.
///
/// A call waits for as long as the rank that it depends on is alive, unless it is made through
/// [`with_timeout`](Self::with_timeout) or [`with_cancel`](Self::with_cancel).
#[derive(Clone)]
pub struct World {
    member: Arc<Member>,
    pub(crate) wait_options: WaitOptions,
}

/// Leaves the job when dropped.
struct Member {
    endpoint: Endpoint,
    groups: Groups,
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.endpoint.is_closed() {
            self.endpoint.close_on_drop();
        }
    }
}

pub(crate) fn warn(message: impl fmt::Display) {
    complain(format_args!("warning: {message}"));
}

impl World {
    /// For the `tensorlane` command, whose flags override settings. Not public API.
    #[doc(hidden)]
    pub fn of_endpoint(endpoint: Endpoint) -> Self {
        endpoint.close_at_exit();
        Self {
            member: Arc::new(Member { endpoint, groups: Groups::default() }),
            wait_options: WaitOptions::default(),
        }
    }

    /// Not public API.
    #[doc(hidden)]
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.member.endpoint
    }

    pub(crate) fn groups(&self) -> &Groups {
        &self.member.groups
    }

    /// A handle on the same world that waits in another way. Not public API.
    #[doc(hidden)]
    #[inline]
    #[must_use]
    pub fn with_wait_options(&self, wait_options: WaitOptions) -> Self {
        Self { member: self.member.clone(), wait_options }
    }

    /// This process's number, from 0. In a process that has [attached](Self::attach) it is at or past the size.
    #[inline]
    pub fn rank(&self) -> usize {
        self.endpoint().rank()
    }

    /// The number of ranks in the job, without any processes that have attached.
    #[inline]
    pub fn size(&self) -> usize {
        self.endpoint().size()
    }

    /// A handle on the same world, through which each wait fails with
    /// [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded) after `timeout`.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        let mut world = self.clone();
        world.wait_options.timeout = Some(timeout);
        world
    }

    /// A handle on the same world, through which each wait fails with
    /// [`Cancelled`](crate::ErrorKind::Cancelled) once `cancel` is thrown.
    #[must_use]
    pub fn with_cancel(&self, cancel: &Cancel) -> Self {
        let mut world = self.clone();
        world.wait_options.cancel = Some(cancel.clone());
        world
    }

    /// A tensor of zeros in registered memory, which can be sent and received into with no copy.
    ///
    /// While the arena is full of tensors that have been sent, this waits for their receivers. It
    /// fails with [`ResourceExhausted`](crate::ErrorKind::ResourceExhausted) at this handle's
    /// timeout, or when they have taken nothing for 30 s or the peer timeout.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<TensorMut<T>> {
        let mut tensor = self.empty(shape)?;
        tensor.as_mut_slice().fill(T::default());
        Ok(tensor)
    }

    /// As [`zeros`](Self::zeros), but the elements are whatever the memory last held.
    #[inline]
    pub fn empty<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<TensorMut<T>> {
        let shape = Shape::new(shape.as_ref())?;
        let buffer = self.allocate(shape.bytes(T::DTYPE)?)?;
        raw::scratch_in(shape, buffer)
    }

    /// A copy of `values` in registered memory.
    pub fn tensor<T: Element>(&self, shape: impl AsRef<[usize]>, values: &[T]) -> Result<Tensor> {
        let memory = self.endpoint().with_backpressure(self.wait_options.start());
        raw::from_slice(&memory, shape.as_ref(), values)
    }

    #[inline]
    pub(crate) fn allocate(&self, len: usize) -> Result<BufferMut> {
        self.endpoint().with_backpressure(self.wait_options.start()).allocate(len)
    }

    /// A tensor of the elements that `buffer` holds, in place. Use it for a long-lived buffer that
    /// something else allocated, such as a `Vec`.
    ///
    /// Receives land in it with no copy, and over a network so do sends. A peer on this host cannot
    /// map it, so what is sent there is copied first. The tensor owns `buffer`, which is dropped on
    /// another thread soon after the tensor's last clone has gone and every peer has released it.
    pub fn register<T: Element>(
        &self,
        shape: impl AsRef<[usize]>,
        buffer: impl AsMut<[T]> + Send + 'static,
    ) -> Result<TensorMut<T>> {
        raw::in_place(Shape::new(shape.as_ref())?, self.endpoint().adopt(BufferMut::adopt(buffer))?)
    }

    /// Offers `tensor` to rank `to` and returns, without waiting for a receive.
    ///
    /// The tensor's memory is held until the receiver has finished with it. A view, or a large
    /// tensor that is not in this world's registered memory, is copied first. The call waits only
    /// while the connection is full, or [the arena](Self::zeros) has no room for that copy, and has
    /// sent nothing if that wait fails.
    #[inline]
    pub fn send(&self, to: usize, name: &str, tensor: impl Borrow<Tensor>) -> Result<()> {
        self.endpoint().send(Key::user(to, name), tensor.borrow(), self.wait_options.start())
    }

    /// Waits for the next tensor that rank `from` sends under `name`, and reads it into this rank's
    /// registered memory.
    ///
    /// A receive that times out, is cancelled or finds no memory consumes nothing, even if the bytes
    /// had begun to arrive. The next receive of that name gets the tensor.
    #[inline]
    pub fn recv(&self, from: usize, name: &str) -> Result<Tensor> {
        self.endpoint().recv(Key::user(from, name), Take::Copy, self.wait_options.start())
    }

    /// As [`recv`](Self::recv), into a tensor of the caller's.
    ///
    /// If the dtype or the shape differs, the call fails and the tensor waits for the next receive.
    /// After any error the elements of `into` are unspecified. If it is given up while a NIC may
    /// still write to it, it gets a new buffer.
    #[inline]
    pub fn recv_into<T: Element>(
        &self,
        from: usize,
        name: &str,
        into: &mut TensorMut<T>,
    ) -> Result<()> {
        self.endpoint().recv_into(Key::user(from, name), into, self.wait_options.start()).map(drop)
    }

    /// As [`recv`](Self::recv), but on one host the result is the sender's own bytes, read-only.
    /// The sender's memory is held until the result and all its clones have dropped.
    #[inline]
    pub fn recv_view(&self, from: usize, name: &str) -> Result<Tensor> {
        self.endpoint().recv(Key::user(from, name), Take::View, self.wait_options.start())
    }

    /// As [`send`](Self::send), with a result that is ready when the tensor's memory is no longer
    /// held: at once if it was small enough to copy, and otherwise when the receiver releases it.
    /// Dropping the result does not take the offer back.
    pub fn start_send(
        &self,
        to: usize,
        name: &str,
        tensor: impl Borrow<Tensor>,
    ) -> Result<Pending<()>> {
        self.pending(self.endpoint().start_send(
            Key::user(to, name),
            tensor.borrow(),
            self.wait_options.start(),
        ))
    }

    /// Starts a [`recv`](Self::recv), which goes on while the caller does something else.
    pub fn start_recv(&self, from: usize, name: &str) -> Result<Pending<Tensor>> {
        self.pending(self.endpoint().start_recv(Key::user(from, name), Take::Copy))
    }

    /// Starts a [`recv_into`](Self::recv_into), which owns `into` until it is done.
    pub fn start_recv_into<T: Element>(
        &self,
        from: usize,
        name: &str,
        into: TensorMut<T>,
    ) -> Result<Pending<TensorMut<T>>> {
        self.pending(self.endpoint().start_recv_into(Key::user(from, name), into))
    }

    /// Starts a [`recv_view`](Self::recv_view).
    pub fn start_recv_view(&self, from: usize, name: &str) -> Result<Pending<Tensor>> {
        self.pending(self.endpoint().start_recv(Key::user(from, name), Take::View))
    }

    pub(crate) fn pending<T>(&self, started: Result<Request<T>>) -> Result<Pending<T>> {
        Ok(Pending::new(started?, &self.wait_options))
    }

    /// Lets any rank read `tensor` under `name`, with no call on this rank's part. It replaces what
    /// had that name; ranks that have the old one open keep it.
    pub fn publish(&self, name: &str, tensor: impl Borrow<Tensor>) -> Result<()> {
        self.endpoint().publish(name, tensor.borrow())
    }

    /// Lets any rank read these named tensors as one set, with no call on this rank's part. It replaces
    /// what had that name, whose `version` must be lower; ranks that have that open keep it.
    ///
    /// A tensor that is not in this world's registered memory is copied. The others are read where they are.
    pub fn publish_set<N: AsRef<str>, T: Borrow<Tensor>>(
        &self,
        name: &str,
        version: u64,
        tensors: impl IntoIterator<Item = (N, T)>,
    ) -> Result<()> {
        self.publish_shards(
            name,
            version,
            1,
            tensors.into_iter().map(|(name, it)| (name, it, None)),
        )
    }

    /// Takes hold of a version of the set that rank `from` publishes as `name`. Only
    /// [`Version::AtLeast`] waits for it; the others fail with [`NotFound`](crate::ErrorKind::NotFound).
    pub fn open_set(&self, from: usize, name: &str, version: Version) -> Result<PublishedSet> {
        self.open_shards([from], name, version)
    }

    /// Stops publishing the tensor or the set `name`, and says whether it was published. Its memory is held until every
    /// rank that has it open lets go.
    pub fn withdraw(&self, name: &str) -> Result<bool> {
        self.endpoint().withdraw(name)
    }

    /// Takes hold of what rank `from` now publishes as `name`, to read it any number of times.
    /// Fails with [`NotFound`](crate::ErrorKind::NotFound) if that is nothing.
    pub fn open(&self, from: usize, name: &str) -> Result<Published> {
        let lease = self.endpoint().lease(from, name, self.wait_options.start())?;
        Ok(Published { lease, wait_options: self.wait_options.clone() })
    }

    /// [`open`](Self::open) and one [`read`](Published::read).
    pub fn fetch(&self, from: usize, name: &str) -> Result<Tensor> {
        let wait = self.wait_options.start();
        self.endpoint().lease(from, name, wait)?.read(wait)
    }

    /// Waits until every rank has come to this barrier. It fails if any rank has gone, and a timeout
    /// names those that had not come. After a timeout this rank has not come either, and may again.
    pub fn barrier(&self) -> Result<()> {
        self.endpoint().barrier(self.wait_options.start())
    }

    /// Stores up to 64 KiB under `key`, among this rank's own keys, in place of any earlier value.
    /// Rank 0 keeps it, so it can still be had when this rank has gone.
    pub fn set_value(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.endpoint().set_value(key, value.as_ref(), self.wait_options.start())
    }

    /// What rank `from` has stored under `key`. Waits until it has, or has gone.
    pub fn get_value(&self, from: usize, key: &str) -> Result<Vec<u8>> {
        self.endpoint().get_value(from, key, self.wait_options.start())
    }

    /// The ranks that have not left, died or gone silent, in order. It works without rank 0.
    pub fn alive(&self) -> Result<Vec<usize>> {
        self.endpoint().alive(self.wait_options.start())
    }

    /// Ends the job for all. On every rank, this one too, whatever depends on another rank fails
    /// from now on with [`Aborted`](crate::ErrorKind::Aborted), this rank's number and `why`. No
    /// process is killed. It waits up to 5 s for the other ranks to hear.
    ///
    /// A process that has attached cannot abort the job. There it ends only this world's own calls.
    pub fn abort(&self, why: impl fmt::Display) {
        self.endpoint().abort(&why.to_string());
    }

    /// The transport to another rank, and why it was chosen. Connects if need be.
    pub fn route(&self, peer: usize) -> Result<Route> {
        self.endpoint().route(peer, self.wait_options.start())
    }

    /// Where a rank runs, and the cores, NUMA node, NICs and GPU that it was given. Another rank is
    /// asked once, and answers whatever its program is doing. Fails if it has gone.
    pub fn locality(&self, rank: usize) -> Result<Locality> {
        let devices = self.endpoint().devices_of(&[rank], self.wait_options.start())?;
        Ok(Locality::clone(&devices[0].locality))
    }

    /// How much registered memory this rank has.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.endpoint().memory_usage()
    }

    /// This rank's running totals: `bytes_sent`, `bytes_received`, `reads`, `arena.in_use`, and those
    /// of its transports, such as `soft-roce.retransmits`.
    pub fn counters(&self) -> BTreeMap<String, u64> {
        self.endpoint().counters()
    }

    /// Leaves the job, for every clone. Waiting receives fail, and what is sent here is declined.
    ///
    /// What this rank has sent is served until it is received or declined, for as long as its
    /// receiver is alive, or until this handle's timeout. The error says what was not delivered; a
    /// tensor of up to 1 KiB, or sent to oneself, counts as delivered once it has left. Every `close`
    /// gives the same result. Tensors and views stay valid afterwards.
    ///
    /// Dropping the last clone closes too, and so does exiting with status 0. Serving then goes on
    /// in the background, and only an exit with status 0 waits for it. If a tensor is not delivered,
    /// that is printed and the status becomes 1.
    pub fn close(self) -> Result<()> {
        self.endpoint().close(self.wait_options.start())
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
