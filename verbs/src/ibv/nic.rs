//! One port of an open device, as a [`Device`].
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::CStr;
use std::os::fd::RawFd;
use std::sync::Arc;

use foldhash::HashMap;
use rdma_mummy_sys::{self as sys, ibv_wc_status as Status};
use tensorlane_base::settings::Rdma;
use tensorlane_base::{Context as _, Error, Rank, Result, ensure, error};

use super::context::{AsyncEvent, Context};
use super::info::DeviceInfo;
use super::queue::{DEPTH, LocalPort, QueuePair};
use super::registration::{Registration, Registrations};
use super::resources::{CompletionQueue, MemoryRegion, ProtectionDomain, RECEIVE, ReceivePool};
use super::select::Choice;
use crate::rc::device::{
    Completion, Device, Limits, Port, QpAttributes, QpInfo, READ_DEPTH, RECEIVES, ReadRequest,
    RemoteKey, STAGED_DEPTH, WrId,
};
use tensorlane_transport::{MAX_MESSAGE, MessageBuffer, Region};

/// No call gives a device's limit on inline bytes, so these are tried in turn. The first fills four
/// of mlx5's 64-byte blocks.
const INLINE: [usize; 4] = [220, 96, 32, 0];

pub struct Nic {
    // Queue pairs are dropped first, so that the NIC has stopped using the other resources.
    queues: HashMap<Rank, QueuePair>,
    /// The peer of each queue pair, by QPN.
    peers: HashMap<u32, Rank>,
    max_peers: usize,
    receives: ReceivePool,
    completions: Arc<CompletionQueue>,
    /// The regions that the provider has registered. `registrations` also has those only pinned.
    regions: HashMap<u64, Arc<Registration>>,
    registrations: Arc<Registrations>,
    domain: Arc<ProtectionDomain>,
    port: Port,
    local: LocalPort,
    /// Completions and asynchronous errors that have not been reported yet.
    pending: VecDeque<Pending>,
    /// The failure of the port or the device, while it lasts. No queue pair is made meanwhile.
    fault: Option<Error>,
}

enum Pending {
    /// The peer is looked up at once, since a destroyed queue pair's number is used again.
    Entry(Option<Rank>, sys::ibv_wc),
    /// One that did not come from the completion queue.
    Synthetic(Rank, Completion),
}

impl Nic {
    /// Makes the queues for a job in which this rank has `peers` peers.
    pub fn new(
        context: Arc<Context>,
        device: &DeviceInfo,
        choice: &Choice,
        rdma: &Rdma,
        peers: usize,
    ) -> Result<Self> {
        // One block more than there are peers makes up for receives that ended queue pairs may
        // lose.
        let block = (device.max_receives / (peers + 1)).clamp(*RECEIVES.start(), *RECEIVES.end());
        let blocks = (peers + 1)
            .min(device.max_receives / block)
            .min(device.max_completions / (block + DEPTH));
        ensure!(blocks > 1, ResourceExhausted, "its queues are too short");
        // When a queue pair fails, every request on it completes, signalled or not.
        let completions = CompletionQueue::new(&context, blocks * (block + DEPTH))?;
        let domain = ProtectionDomain::of(context)?;
        let receives = ReceivePool::new(&domain, blocks * block, block)?;
        let local = LocalPort {
            port: choice.port,
            path: choice.path(device),
            gid_index: choice.gid.index,
            pkey_index: choice.pkey_index,
            service_level: rdma.service_level,
            traffic_class: rdma.traffic_class.unwrap_or(0),
        };
        let trial =
            |inline| QueuePair::new(&receives.queue, &completions, &local, inline).map(|_| inline);
        let inline =
            INLINE[1..].iter().fold(trial(INLINE[0]), |it, &less| it.or_else(|_| trial(less)))?;
        let port = choice.port_of(device);
        let limits = Limits {
            mtu: port.mtu.min(rdma.mtu),
            max_message: port.max_message,
            // Drivers round this up to a power of two.
            reads: 1 << device.max_reads.min(READ_DEPTH).ilog2(),
            receives: block,
        };
        let name = format!("{}:{}", device.name, port.number);
        Ok(Self {
            queues: HashMap::default(),
            peers: HashMap::default(),
            max_peers: blocks - 1,
            receives,
            completions,
            regions: HashMap::default(),
            registrations: Registrations::new(domain.clone()),
            domain,
            port: Port { name, path: local.path, limits, inline },
            local,
            pending: VecDeque::new(),
            fault: None,
        })
    }

    pub fn registrations(&self) -> &Arc<Registrations> {
        &self.registrations
    }

    #[inline]
    fn queue(queues: &mut HashMap<Rank, QueuePair>, peer: Rank) -> Result<&mut QueuePair> {
        queues.get_mut(&peer).ok_or_else(|| error!(Internal, "there is no queue pair"))
    }

    #[inline]
    fn next_entry(&mut self) -> Option<Pending> {
        let entry = self.completions.poll().unwrap_or_else(|cause| {
            self.fail(error!(Unavailable, "the completion queue failed: {cause}"));
            None
        })?;
        Some(Pending::Entry(self.peers.get(&entry.qp_num).copied(), entry))
    }

    fn drain(&mut self) {
        while let Some(entry) = self.next_entry() {
            self.pending.push_back(entry);
        }
    }

    /// Fails every queue pair, once.
    #[cold]
    fn fail(&mut self, error: Error) {
        if self.fault.is_none() {
            let failure = |&peer| Pending::Synthetic(peer, Completion::Failed(error.clone()));
            self.pending.extend(self.queues.keys().map(failure));
            self.fault = Some(error);
        }
    }

    #[inline]
    fn interpret(&mut self, entry: &sys::ibv_wc, message: &mut MessageBuffer) -> Completion {
        let succeeded = entry.status == Status::IBV_WC_SUCCESS;
        let id = entry.wr_id;
        let len = if succeeded { MAX_MESSAGE.min(entry.byte_len as usize) } else { 0 };
        // SAFETY: the entry is of our receive queue, and each is interpreted once.
        if id & RECEIVE != 0 && unsafe { self.receives.take(id, &mut message[..len]) }.is_err() {
            self.fail(error!(Unavailable, "the receive queue failed"));
        }
        if !succeeded {
            Completion::Failed(self.diagnose(entry))
        } else if id & RECEIVE == 0 {
            Completion::Done(id)
        } else {
            // SAFETY: both members of the union are the same integer.
            let immediate = u32::from_be(unsafe { entry.imm_data_invalidated_rkey_union.imm_data });
            Completion::Message { immediate, len }
        }
    }

    /// The error for a failed completion. It checks the port, since the completion may come before
    /// the event which says that the port is down.
    #[cold]
    fn diagnose(&self, entry: &sys::ibv_wc) -> Error {
        let is_first = entry.status != Status::IBV_WC_WR_FLUSH_ERR;
        if is_first && self.domain.parents.is_down(self.local.port) {
            return port_down();
        }
        failure(entry)
    }
}

fn port_down() -> Error {
    error!(Unavailable, "the port went down")
}

fn failure(entry: &sys::ibv_wc) -> Error {
    // SAFETY: libibverbs is loaded, and gives a static string for any number.
    let status = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(entry.status)) }.to_string_lossy();
    let hint = match entry.status {
        Status::IBV_WC_RETRY_EXC_ERR => {
            "; nothing came back, so check the far port, the route, the partition, and \
             whether a switch needs a lower TENSORLANE_RDMA_MTU"
        }
        Status::IBV_WC_RNR_RETRY_EXC_ERR => "; the peer may have found this rail broken",
        _ => "",
    };
    error!(Unavailable, "{status} (vendor error {:#x}){hint}", entry.vendor_err)
}

impl Device for Nic {
    #[inline]
    fn port(&self) -> &Port {
        &self.port
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey> {
        let registration = self.registrations.get_or_register(region)?;
        let memory = registration.memory();
        let key = RemoteKey { address: memory.bytes.addr() as u64, rkey: memory.rkey };
        self.regions.insert(region.id(), registration);
        Ok(key)
    }

    fn deregister(&mut self, region: u64) {
        self.regions.remove(&region);
    }

    fn create(&mut self, peer: Rank) -> Result<QpInfo> {
        self.fault.clone().map_or(Ok(()), Err)?;
        let limit = self.max_peers;
        let room = self.queues.len() < limit;
        ensure!(room, ResourceExhausted, "its queues have room for only {limit} peers at once");
        let queue =
            QueuePair::new(&self.receives.queue, &self.completions, &self.local, self.port.inline)?;
        self.peers.insert(queue.info.qpn, peer);
        Ok(self.queues.entry(peer).insert_entry(queue).get().info)
    }

    fn connect(&mut self, peer: Rank, attributes: &QpAttributes) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)?;
        Self::queue(&mut self.queues, peer)?.connect(&self.local, attributes)
    }

    fn enable_messages(&mut self, peer: Rank) -> Result<()> {
        let queue = Self::queue(&mut self.queues, peer)?;
        let staging = MemoryRegion::slots(&self.domain, STAGED_DEPTH)?;
        self.receives.reserve().map(|()| queue.set_staging(staging))
    }

    fn send(&mut self, peer: Rank, wr_id: WrId, immediate: u32, message: &[u8]) -> Result<()> {
        let queue = Self::queue(&mut self.queues, peer)?;
        queue.send(wr_id, immediate, message).context(|| "cannot post a SEND")
    }

    unsafe fn read(&mut self, peer: Rank, chain: &[ReadRequest]) -> Result<()> {
        let queue = Self::queue(&mut self.queues, peer)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { queue.read(chain, |region| self.regions[&region].memory()) }
            .context(|| "cannot post a READ")
    }

    fn destroy(&mut self, peer: Rank) -> Result<()> {
        let Some(queue) = self.queues.remove(&peer) else { return Ok(()) };
        let stopped = queue.stop();
        let number = queue.info.qpn;
        if queue.carries_messages() {
            self.receives.release();
        }
        // Some drivers drop a destroyed queue pair's completions, and others add some.
        self.drain();
        if stopped.is_ok() {
            drop(queue)
        } else {
            std::mem::forget(queue)
        }
        self.drain();
        self.peers.remove(&number);
        self.pending.push_back(Pending::Synthetic(peer, Completion::Destroyed));
        stopped.context(|| "cannot stop a queue pair")
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<(Rank, Completion)> {
        loop {
            let next = self.pending.pop_front().or_else(|| self.next_entry());
            match next.or_else(|| self.pending.pop_front())? {
                Pending::Synthetic(peer, completion) => return Some((peer, completion)),
                Pending::Entry(peer, entry) => {
                    if let (completion, Some(peer)) = (self.interpret(&entry, message), peer) {
                        return Some((peer, completion));
                    }
                }
            }
        }
    }

    fn arm(&mut self) {
        if let Err(cause) = self.completions.arm() {
            self.fail(error!(Unavailable, "the completion queue failed: {cause}"));
        }
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        vec![self.completions.fd()]
    }

    fn control_fd(&self) -> Option<RawFd> {
        Some(self.domain.parents.async_fd())
    }

    fn handle_control(&mut self) {
        for event in self.domain.parents.async_events() {
            match event {
                AsyncEvent::PortDown(port) if port == self.local.port => self.fail(port_down()),
                AsyncEvent::PortUp(port) if port == self.local.port => {
                    self.fault.take_if(|fault| *fault == port_down());
                }
                AsyncEvent::PortDown(_) | AsyncEvent::PortUp(_) => {}
                AsyncEvent::Device(part) => self.fail(error!(Unavailable, "{part} failed")),
                AsyncEvent::QueuePair(number, why) => {
                    let failure = Completion::Failed(error!(Unavailable, "{why}"));
                    self.pending
                        .extend(self.peers.get(&number).map(|&it| Pending::Synthetic(it, failure)));
                }
            }
        }
    }
}
