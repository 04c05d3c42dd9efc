//! One reliable datagram endpoint, with a domain, an address vector and a completion queue of its own.
//!
//! Closing it is the only way that libfabric has to cancel a read, or to stop one that a peer has begun.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use foldhash::HashMap;
use slab::Slab;
use tensorlane_base::{Result, bail, ensure, error};

use super::abi::{self, FI_ADDR_UNSPEC, FI_MR_ENDPOINT};
use super::buffers::{Buffers, Context, OPERATIONS, RECEIVES, Sizes};
use super::domain::{Domain, Keys};
use super::events::EventQueue;
use super::frame::{Frame, RemoteRegion, malformed};
use super::info::{Info, is_socket_address, socket_address};
use super::library::{Handle, Version, check, describe, failure, keeping_signals};
use super::queue::{CompletionQueue, Entry};
use super::registry::Registry;
use super::sockets::{self, Accepted};

/// No provider's names are longer.
const MAX_NAME: usize = 256;
/// The longest frame that is built on the stack and injected, which needs no completion.
const MAX_INJECT: usize = 256;
/// How long to wait for an endpoint to close if none is to follow it.
pub const LAST_CLOSE: Duration = Duration::from_secs(5);

/// A peer's endpoint, in this one's address vector.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Target(u64);

pub enum Posted {
    /// There is no room now, or the provider is still connecting.
    Refused,
    /// It will have no completion.
    Injected,
    InFlight,
}

pub enum Completion {
    /// A frame is in this buffer, until the next poll.
    Received { buffer: usize, len: usize },
    /// A send has ended, or else the read of this piece has.
    Ended { wire: usize, piece: Option<usize>, result: Result<()> },
    /// A receive has failed, or an error names no operation. A wire that is hurt will stall.
    Stray,
}

enum Operation {
    Send { wire: usize, buffer: usize },
    Read { wire: usize, piece: usize, peer: Target },
}

/// It must be [closed](Self::close) once a region or an operation has used it.
pub struct Endpoint {
    buffers: Buffers,
    endpoint: Handle<abi::Ep>,
    vector: Handle<abi::Av>,
    queue: CompletionQueue,
    events: Option<EventQueue>,
    domain: Arc<Domain>,
    name: Vec<u8>,
    targets: HashMap<Vec<u8>, Target>,
    operations: Slab<Operation>,
    /// The most operations in flight.
    depth: usize,
    idle_sends: Vec<usize>,
    idle_receives: Vec<usize>,
}

impl Endpoint {
    /// Opens one for about this many peers, and registers all the regions of `registry` with it.
    pub fn open(info: &Info, peers: usize, registry: &Arc<Registry>) -> Result<Self> {
        let mut endpoint = keeping_signals(|| Self::open_bare(info, peers))?;
        if let Err(error) = endpoint.post_receives() {
            return endpoint.close(registry, LAST_CLOSE).and(Err(error));
        }
        registry.enter(&endpoint.domain);
        Ok(endpoint)
    }

    fn open_bare(info: &Info, peers: usize) -> Result<Self> {
        let domain = Arc::new(Domain::open(info)?);
        let rules = domain.rules;
        let candidate = domain.info.candidate();
        let sizes = Sizes::of(&candidate);
        let max_frame = sizes.max_frame();
        let is_enough = rules.max_transfer >= max_frame;
        ensure!(is_enough, FailedPrecondition, "it cannot send {max_frame} bytes in a message");
        let provider = candidate.core_provider();
        // `cxi` also sizes the NIC's queue of unexpected messages by this, so it gets its default.
        let size = if provider == "cxi" { 0 } else { RECEIVES + OPERATIONS };
        let queue = CompletionQueue::open(&domain, size)?;
        let events = (provider == "efa").then(|| EventQueue::open(&domain)).transpose()?;
        let mut attributes = abi::AvAttr { kind: abi::FI_AV_TABLE, count: peers, ..<_>::default() };
        let mut name = vec![0; MAX_NAME];
        let mut name_len = MAX_NAME;
        // SAFETY: each call has the arguments that its manual page asks for. Locals here, and fields
        // later, are dropped in an order that closes each object before those that it is bound to.
        let (vector, endpoint) = unsafe {
            let parent = domain.domain.get();
            let ops = &*(*parent).ops;
            let none = ptr::null_mut();
            let vector = Handle::open("fi_av_open", |new| {
                (ops.av_open)(parent, &mut attributes, new, none)
            })?;
            let info = domain.info.raw();
            let endpoint =
                Handle::open("fi_endpoint", |new| (ops.endpoint)(parent, info, new, none))?;
            if provider == "efa" {
                // Its shortcut within a host leaves files behind. Old versions lack the option.
                let option = abi::FI_OPT_SHARED_MEMORY_PERMITTED;
                let set = (*(*endpoint.get()).ops).setopt;
                set(endpoint.fid(), abi::FI_OPT_ENDPOINT, option, ptr::from_ref(&false).cast(), 1);
            }
            endpoint.bind(vector.fid(), 0)?;
            endpoint.bind(queue.fid(), abi::FI_SEND | abi::FI_RECV)?;
            events.iter().try_for_each(|it| endpoint.bind(it.fid(), 0))?;
            endpoint.enable()?;
            let getname = (*(*endpoint.get()).cm).getname;
            check("fi_getname", getname(endpoint.fid(), name.as_mut_ptr(), &mut name_len))?;
            domain.set_endpoint(endpoint.fid());
            (vector, endpoint)
        };
        name.truncate(name_len);
        Ok(Self {
            buffers: Buffers::new(&domain, sizes)?,
            endpoint,
            vector,
            queue,
            events,
            domain,
            name,
            targets: HashMap::default(),
            operations: Slab::new(),
            depth: rules.transmit_depth.min(OPERATIONS),
            idle_sends: (0..sizes.sends).collect(),
            idle_receives: (0..rules.receive_depth.min(sizes.receives)).collect(),
        })
    }

    /// Discards all its operations, and closes every memory region. After an error everything is
    /// leaked, and reads may go on in both directions.
    ///
    /// A NIC's provider is given up on after `limit`. Before libfabric 2.3, `efa` waits for as long as
    /// a stopped peer refuses a frame.
    pub fn close(self, registry: &Arc<Registry>, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        if !self.domain.is_hardware {
            return self.close_here(registry, deadline);
        }
        let endpoint = ManuallyDrop::new(self);
        let registry = registry.clone();
        let (sender, receiver) = mpsc::channel();
        let close = move || {
            let closed = ManuallyDrop::into_inner(endpoint).close_here(&registry, deadline);
            drop(sender.send(closed));
        };
        let closer = thread::Builder::new().name("tl-ofi-close".into()).spawn(close)?;
        let Ok(closed) = receiver.recv_timeout(limit) else {
            bail!(DeadlineExceeded, "libfabric has not closed an endpoint in {limit:.1?}");
        };
        drop(closer.join());
        closed
    }

    fn close_here(mut self, registry: &Registry, deadline: Instant) -> Result<()> {
        let is_bound = self.domain.rules.has_mode(FI_MR_ENDPOINT);
        // `cxi` leaves a read's destination mapped if it is closed first. Its NIC lands or fails each.
        while is_bound && self.reads() > 0 {
            if Instant::now() >= deadline {
                std::mem::forget(self);
                bail!(DeadlineExceeded, "libfabric has neither finished nor failed a read");
            }
            if !matches!(self.poll(), Ok(Some(_))) {
                thread::sleep(Duration::from_micros(100));
            }
        }
        let info = &self.domain.info;
        let is_on_sockets = matches!(info.candidate().core_provider(), "tcp" | "net");
        if is_on_sockets && info.library().version < Version::new(1, 18) && self.reads() > 0 {
            self.fail_reads();
        }
        // `ofi_rxm` over `verbs` crashes if it finds a frame waiting at a connection that it has closed.
        self.discard_completions();
        let address = socket_address(&self.name).filter(|_| is_on_sockets);
        let accepted = address.map(Accepted::at).unwrap_or_default();
        let Self { mut buffers, endpoint, vector, queue, events, domain, .. } = self;
        // A region must outlast the operations that name it, unless it is bound to the endpoint.
        let mut endpoint = Some(endpoint);
        if let Err(error) = endpoint.take_if(|_| !is_bound).map_or(Ok(()), Handle::close) {
            std::mem::forget((buffers, vector, queue, events, domain));
            return Err(error);
        }
        buffers.deregister();
        let domain = registry.leave(domain);
        if let Err(error) = endpoint.map_or(Ok(()), Handle::close) {
            std::mem::forget((buffers, vector, queue, events, domain));
            return Err(error);
        }
        drop(vector);
        drop(queue);
        drop(events);
        // Its regions and its endpoint have gone, so a domain that stays open can reach no memory.
        if domain.close().is_ok() {
            // SAFETY: all three have been closed.
            unsafe { accepted.close_leaked() };
        }
        Ok(())
    }

    /// Polls until it has found nothing a few times, or a peer has kept it busy for too long.
    fn discard_completions(&mut self) {
        let mut idle_polls = 0;
        for _ in 0..2 * (RECEIVES + OPERATIONS) {
            idle_polls += usize::from(!matches!(self.poll(), Ok(Some(_))));
            if idle_polls == 4 {
                break;
            }
        }
    }

    /// Ends the [`sockets`] that reads are waiting on, and lets the provider see that.
    fn fail_reads(&mut self) {
        let is_read = |target: Target| {
            let mut all = self.operations.iter();
            all.any(|(_, it)| matches!(it, Operation::Read { peer, .. } if *peer == target))
        };
        let names = self.targets.iter().filter(|(_, target)| is_read(**target));
        let theirs = Vec::from_iter(names.filter_map(|(name, _)| socket_address(name)));
        socket_address(&self.name).inspect(|&ours| sockets::end_input(ours, &theirs));
        let deadline = Instant::now() + Duration::from_secs(1);
        while self.poll().is_ok() && self.reads() > 0 && Instant::now() < deadline {}
    }

    #[inline]
    fn reads(&self) -> usize {
        self.operations.len() - (self.buffers.sizes().sends - self.idle_sends.len())
    }

    #[inline]
    fn max_frame(&self) -> usize {
        self.buffers.sizes().max_frame()
    }

    pub fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    pub fn name(&self) -> &[u8] {
        &self.name
    }

    pub fn wait_fd(&self) -> Option<RawFd> {
        self.queue.wait_fd()
    }

    pub fn forget_wait_fd(&mut self) {
        self.queue.forget_wait_fd();
    }

    /// Says whether it is safe to sleep, on the descriptor if there is one.
    pub fn try_wait(&self) -> bool {
        self.queue.try_wait(&self.domain)
    }

    /// Discards the errors that belong to no operation, and counts them.
    pub fn discard_errors(&self) -> u64 {
        self.events.as_ref().map_or(0, EventQueue::discard_errors)
    }

    /// Whether it has work that only a poll can finish.
    pub fn is_busy(&self) -> bool {
        !self.operations.is_empty()
    }

    pub fn targets(&self) -> usize {
        self.targets.len()
    }

    /// The endpoint that has this name, which came from a peer. Entries are never removed, since
    /// an injected frame gives no sign of when it has stopped using one.
    pub fn target(&mut self, name: &[u8]) -> Result<Target> {
        if let Some(&target) = self.targets.get(name) {
            return Ok(target);
        }
        let format = self.domain.rules.address_format;
        if is_socket_address(format) {
            let theirs = socket_address(name).ok_or_else(|| malformed("address"))?;
            let is_alike =
                socket_address(&self.name).is_some_and(|it| it.is_ipv4() == theirs.is_ipv4());
            ensure!(is_alike, FailedPrecondition, "its address, {theirs}, is of another family");
        }
        let is_text = format == abi::FI_ADDR_STR;
        // fi_av(3) has such a name passed by a pointer to a pointer, which `shm` does not follow.
        let is_known = !is_text || self.domain.info.candidate().core_provider() == "shm";
        ensure!(is_known, FailedPrecondition, "the provider's addresses are text; choose another");
        if name.len() > MAX_NAME || (!is_text && name.len() != self.name.len()) {
            return Err(malformed("address"));
        }
        let mut padded = [0u64; MAX_NAME / 8 + 1];
        let mut address = FI_ADDR_UNSPEC;
        // SAFETY: the name fits, and leaves a zero after it, so the provider reads nothing beyond.
        let count = unsafe {
            ptr::copy_nonoverlapping(name.as_ptr(), padded.as_mut_ptr().cast(), name.len());
            let insert = (*(*self.vector.get()).ops).insert;
            insert(self.vector.get(), padded.as_ptr().cast(), 1, &mut address, 0, ptr::null_mut())
        };
        check("fi_av_insert", count)?;
        ensure!(count == 1, Unavailable, "libfabric cannot resolve its address");
        self.targets.insert(name.to_vec(), Target(address));
        Ok(Target(address))
    }

    /// Sends a copy of a frame.
    #[inline]
    pub fn send(&mut self, wire: usize, to: Target, frame: &Frame<'_>) -> Result<Posted> {
        let endpoint = self.endpoint.get();
        let len = frame.len();
        if len <= self.domain.rules.max_inject.min(MAX_INJECT) {
            let mut bytes = [0; MAX_INJECT];
            frame.emit(&mut bytes);
            // SAFETY: the provider copies the bytes before it returns, and needs no registration.
            let status =
                unsafe { ((*(*endpoint).msg).inject)(endpoint, bytes.as_ptr(), len, to.0) };
            return Ok(if is_taken("fi_inject", status)? {
                Posted::Injected
            } else {
                Posted::Refused
            });
        }
        let has_room = self.operations.len() < self.depth;
        let Some(&buffer) = self.idle_sends.last().filter(|_| has_room) else {
            return Ok(Posted::Refused);
        };
        let bytes = self.buffers.for_send(buffer);
        let context = self.buffers.pointer(Context::Operation(self.operations.vacant_key()));
        // SAFETY: the buffer and the context are idle, and stay the provider's until the completion.
        let status = unsafe {
            frame.emit(std::slice::from_raw_parts_mut(bytes, self.max_frame()));
            ((*(*endpoint).msg).send)(
                endpoint,
                bytes,
                len,
                self.buffers.descriptor(),
                to.0,
                context,
            )
        };
        if !is_taken("fi_send", status)? {
            return Ok(Posted::Refused);
        }
        self.idle_sends.pop();
        self.operations.insert(Operation::Send { wire, buffer });
        Ok(Posted::InFlight)
    }

    /// Posts a read of all of `from`, or says false if there is no room now.
    ///
    /// # Safety
    ///
    /// `into` must have room for it in the region that has these keys, and nothing else may use that
    /// room until the read has ended or this endpoint has been closed.
    #[inline]
    pub unsafe fn read(
        &mut self,
        (wire, piece): (usize, usize),
        (into, keys): (*mut u8, &Keys),
        (peer, from): (Target, RemoteRegion),
    ) -> Result<bool> {
        // Reads leave room for messages.
        if self.operations.len() >= self.depth || self.reads() >= self.depth - self.depth / 4 {
            return Ok(false);
        }
        let endpoint = self.endpoint.get();
        let context = self.buffers.pointer(Context::Operation(self.operations.vacant_key()));
        let RemoteRegion { address, key, len } = from;
        // SAFETY: the context is idle, and the rest is the caller's promise.
        let status = unsafe {
            let read = (*(*endpoint).rma).read;
            read(endpoint, into, len, keys.descriptor(), peer.0, address, key, context)
        };
        let is_posted = is_taken("fi_read", status)?;
        if is_posted {
            self.operations.insert(Operation::Read { wire, piece, peer });
        }
        Ok(is_posted)
    }

    #[inline]
    fn post_receives(&mut self) -> Result<()> {
        let endpoint = self.endpoint.get();
        while let Some(&buffer) = self.idle_receives.last() {
            let bytes = self.buffers.for_receive(buffer);
            let context = self.buffers.pointer(Context::Receive(buffer));
            let descriptor = self.buffers.descriptor();
            // SAFETY: the buffer and the context are idle, and stay the provider's until the
            // completion.
            let status = unsafe {
                let receive = (*(*endpoint).msg).recv;
                receive(endpoint, bytes, self.max_frame(), descriptor, FI_ADDR_UNSPEC, context)
            };
            if !is_taken("fi_recv", status)? {
                break;
            }
            self.idle_receives.pop();
        }
        Ok(())
    }

    /// Drives the provider, which also serves peers' reads. After an error the endpoint is useless.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.post_receives()?;
        let Some(Entry { context, outcome }) = self.queue.poll()? else { return Ok(None) };
        let completion = match self.buffers.context_at(context) {
            Some(Context::Receive(buffer)) if !self.idle_receives.contains(&buffer) => {
                self.idle_receives.push(buffer);
                let received =
                    |len: usize| Completion::Received { buffer, len: len.min(self.max_frame()) };
                outcome.map_or(Completion::Stray, received)
            }
            Some(Context::Operation(index)) if self.operations.contains(index) => {
                let (wire, piece, what) = match self.operations.remove(index) {
                    Operation::Read { wire, piece, .. } => (wire, Some(piece), "read"),
                    Operation::Send { wire, buffer } => {
                        self.idle_sends.push(buffer);
                        (wire, None, "send")
                    }
                };
                let explain = |(number, detail): (c_int, c_int)| {
                    let cause = describe(number);
                    error!(Unavailable, "a {what} failed: {cause} (the provider's error {detail})")
                };
                Completion::Ended { wire, piece, result: outcome.map(drop).map_err(explain) }
            }
            _ => Completion::Stray,
        };
        Ok(Some(completion))
    }

    /// The bytes of the [`Completion::Received`] that the last poll gave.
    #[inline]
    pub fn received(&self, buffer: usize, len: usize) -> &[u8] {
        assert!(self.idle_receives.last() == Some(&buffer) && len <= self.max_frame());
        // SAFETY: the buffer is not posted, and only `poll`, which borrows `self`, can post it.
        unsafe { std::slice::from_raw_parts(self.buffers.for_receive(buffer), len) }
    }
}

#[inline]
fn is_taken(call: &str, status: isize) -> Result<bool> {
    match status {
        0 => Ok(true),
        _ if status == -(libc::EAGAIN as isize) => Ok(false),
        _ => Err(failure(call, status)),
    }
}
