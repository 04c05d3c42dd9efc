//! One port of an open device, as a [`Device`].
#![allow(unsafe_code)]

use std::net::Ipv6Addr;
use std::os::fd::RawFd;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use tensorlane_base::settings::{GPU_PATH, GpuPolicy};
use tensorlane_base::{Context as _, Error, Result, Settings, error};
use tensorlane_transport::{Region, Registrar};

use super::completions::{Completions, Entry, Owner, Pending};
use super::connector::{Connector, Made};
use super::context::{AsyncEvent, Context};
use super::info::DeviceInfo;
use super::queue::{Capacity, MAX_INLINE, Parents, QueuePair, ack_timeout};
use super::receives::{Buffers, RECEIVE, ReceivePool, ReceiveQueue, STANDBY};
use super::registration::{NicRegistrar, Registration, Registrations};
use super::resources::{CompletionQueue, MemoryRegion, ProtectionDomain};
use super::select::Choice;
use super::sizes::Sizes;
use super::tuning;
use crate::rc::device::{
    Completion, Device, MAX_FRAME, Port, QpInfo, RailEnd, RailId, ReadRequest, RemoteKey,
    SEND_DEPTH, STAGING, SendRequest, Step,
};

/// No call gives a device's limit on inline bytes, so these are tried in turn.
const INLINE: [usize; 4] = [MAX_INLINE, 96, 32, 0];

pub struct Nic {
    // Queue pairs are dropped first, so that the NIC has stopped using the other resources.
    /// By id. A destroyed rail stays until its last completion, which may name its buffers.
    rails: Vec<Option<Rail>>,
    max_rails: usize,
    connector: Arc<Connector>,
    pool: Option<ReceivePool>,
    completions: Completions,
    /// The receive that the last poll gave, which the next posts again.
    held: Option<Held>,
    /// The regions that the provider has registered. `registrations` also has those only pinned.
    regions: HashMap<u64, Arc<Registration>>,
    registrations: Arc<Registrations>,
    port: Port,
}

#[derive(Default)]
struct Rail {
    /// A task fills it, and shares it until it has connected them.
    made: Arc<OnceLock<Made>>,
    is_enabled: bool,
    has_reserved: bool,
    /// A queue pair could not be stopped, so its buffers are never freed.
    is_stuck: bool,
    staging: Option<MemoryRegion>,
    /// Those of its first queue pair, if the device has no shared receive queue.
    buffers: Buffers,
}

struct Held {
    rail: Option<RailId>,
    slot: usize,
    bytes: NonNull<[u8]>,
}

// SAFETY: the bytes are in a buffer that the same `Nic` owns.
unsafe impl Send for Held {}

fn no_rail() -> Error {
    error!(Internal, "there is no queue pair")
}

fn port_down() -> Error {
    error!(Unavailable, "the port went down")
}

impl Rail {
    #[inline]
    fn queue_pair(&self, lane: usize) -> Result<&QueuePair> {
        self.made.get().and_then(|made| made.qps.get(lane)).ok_or_else(no_rail)
    }
}

impl Nic {
    pub fn new(
        context: Arc<Context>,
        device: &DeviceInfo,
        choice: &Choice,
        is_near: bool,
        settings: &Settings,
    ) -> Result<Self> {
        let rdma = &settings.rdma;
        let port = choice.port_of(device);
        let by_port = || tuning::queue_pairs(Path::new("/sys"), port.mbit_per_s, &choice.gid);
        let queue_pairs = rdma.queue_pairs.unwrap_or_else(by_port);
        let peers = settings.job.as_ref().map_or(1, |job| job.size.unwrap_or(2).max(2) - 1);
        let sizes = Sizes::of(device, peers, queue_pairs)?;
        let completions = CompletionQueue::new(&context, sizes.completions)?;
        let domain = ProtectionDomain::of(context)?;
        let pool = |capacity| ReceivePool::new(&domain, capacity, sizes.receives);
        let pool = sizes.shared_receives.map(pool).transpose()?;
        let receives = pool.as_ref().map(|pool| pool.queue.clone());
        let requests = SEND_DEPTH + sizes.read_depth;
        let mut connector = Connector {
            parents: Arc::new(Parents { receives, completions, domain: domain.clone() }),
            device: device.clone(),
            port: choice.port,
            rdma: rdma.clone(),
            ack_timeout: ack_timeout(settings.link_timeout()),
            capacity: Capacity { requests, receives: sizes.receives, inline: 0 },
        };
        let local = connector.local_port(port, choice);
        let trial = |inline| {
            let capacity = Capacity { inline, ..connector.capacity };
            QueuePair::new(&connector.parents, &local, capacity).map(|_| inline)
        };
        let inline =
            INLINE[1..].iter().fold(trial(INLINE[0]), |it, &less| it.or_else(|_| trial(less)))?;
        connector.capacity.inline = inline;
        let is_far_from_gpu = settings.gpu_path == GpuPolicy::Auto
            && rdma.beside_gpu.as_ref().is_some_and(|nics| !nics.contains(&device.name));
        let why_not_gpu = is_far_from_gpu.then(|| {
            format!(
                "{} shares no PCIe switch with the GPU ({GPU_PATH}=direct overrules)",
                device.name
            )
        });
        Ok(Self {
            rails: Vec::new(),
            max_rails: sizes.rails,
            completions: Completions::new(connector.parents.completions.clone()),
            connector: Arc::new(connector),
            pool,
            held: None,
            regions: HashMap::default(),
            registrations: Registrations::new(domain),
            port: Port {
                name: format!("{}:{}", device.name, port.number),
                paths: choice.alternatives.iter().map(|gid| port.path(&device.name, gid)).collect(),
                is_near,
                why_not_gpu,
                queue_pairs,
                receives: sizes.receives,
                inline,
                read_depth: sizes.read_depth,
                shared_reads: sizes.shared_reads,
            },
        })
    }

    fn context(&self) -> &Context {
        &self.connector.parents.domain.parents
    }

    #[inline]
    fn rail(rails: &mut [Option<Rail>], id: RailId) -> Result<&mut Rail> {
        rails.get_mut(id).and_then(Option::as_mut).ok_or_else(no_rail)
    }

    /// Gives a rail with no shared receive queue `count` receives in all.
    fn post_own_receives(&mut self, id: RailId, count: usize) -> Result<()> {
        let rail = Self::rail(&mut self.rails, id)?;
        let queue = ReceiveQueue::Own(rail.queue_pair(0)?.raw());
        let more = count - rail.buffers.len();
        let mut slots = rail.buffers.grow(&self.connector.parents.domain, more)?;
        // SAFETY: the buffers are new, and the queue pair is destroyed before they are.
        Ok(slots.try_for_each(|slot| unsafe { rail.buffers.post(queue, slot) })?)
    }

    /// The buffers of `rail`'s receives.
    #[inline]
    fn buffers(&self, rail: Option<RailId>) -> Option<&Buffers> {
        match &self.pool {
            Some(pool) => Some(&pool.buffers),
            None => self.rails[rail?].as_ref().map(|rail| &rail.buffers),
        }
    }

    #[inline]
    fn post_again(&mut self, Held { rail, slot, .. }: Held) {
        if let Some(pool) = &mut self.pool {
            // SAFETY: the receive has completed, and its bytes have been let go.
            if unsafe { pool.post(slot) }.is_err() {
                self.completions.fail(error!(Unavailable, "the receive queue failed"));
            }
        } else if let Some(rail) = rail.and_then(|id| self.rails[id].as_ref())
            && let Ok(qp) = rail.queue_pair(0)
        {
            // SAFETY: as above. Only a queue pair that has failed refuses, and that is reported.
            let _ = unsafe { rail.buffers.post(ReceiveQueue::Own(qp.raw()), slot) };
        }
    }

    #[inline]
    fn interpret(&mut self, owner: Option<Owner>, entry: Entry) -> Option<Completion> {
        let is_receive = entry.id & RECEIVE != 0;
        let rail = owner.map(|it| it.0);
        if is_receive && (entry.has_succeeded() || self.pool.is_some()) {
            let slot = (entry.id & !RECEIVE) as usize;
            let start = NonNull::new(self.buffers(rail)?.buffer(slot).1)?;
            let bytes = NonNull::slice_from_raw_parts(start, MAX_FRAME.min(entry.len as usize));
            self.held = Some(Held { rail, slot, bytes });
        }
        let (rail, lane) = owner?;
        Some(match (entry.has_succeeded(), is_receive) {
            (true, true) => Completion::Message { rail, immediate: entry.immediate },
            (true, false) => Completion::Done { rail, lane, id: entry.id },
            (false, _) => self.diagnose(rail, entry),
        })
    }

    /// It checks the port, since a completion may come before the event which says that that is down.
    #[cold]
    fn diagnose(&self, rail: RailId, entry: Entry) -> Completion {
        let is_down = !entry.was_flushed() && self.context().is_down(self.connector.port);
        let error = if is_down { port_down() } else { entry.failure() };
        Completion::Failed { rail, error, is_fatal: entry.was_refused() }
    }

    /// Fails the rails whose address or partition the port no longer has in the same place.
    fn check_addresses(&mut self) {
        let mut known = Vec::new();
        for (id, rail) in self.rails.iter().enumerate() {
            let made = rail.as_ref().filter(|it| it.is_enabled).and_then(|it| it.made.get());
            let Some(&Made { local, .. }) = made else { continue };
            if known.iter().all(|(checked, _)| *checked != local) {
                // A port that is down shows no addresses, and may come back with the same.
                let is_down = self.context().is_down(self.connector.port);
                let now = self.connector.locate(local.path.gid);
                known.push((local, is_down || now.is_ok_and(|now| now.1 == local)));
            }
            if known.contains(&(local, false)) {
                let error = error!(Unavailable, "the port's address has changed");
                self.completions.push(Completion::Failed { rail: id, error, is_fatal: false });
            }
        }
    }

    fn report_failure(&mut self, qpn: u32, why: &str, is_fatal: bool) {
        if let Some(&(rail, _)) = self.completions.owners.get(&qpn) {
            self.completions.push(Completion::Failed {
                rail,
                error: error!(Unavailable, "{why}"),
                is_fatal,
            });
        }
    }
}

impl Device for Nic {
    #[inline]
    fn port(&self) -> &Port {
        &self.port
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        Some(Arc::new(NicRegistrar(Arc::downgrade(&self.registrations))))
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

    fn create(&mut self, id: RailId, count: usize, gid: Ipv6Addr) -> Step<RailEnd> {
        if let Some(fault) = &self.completions.fault {
            return Step::Done(Err(fault.clone()));
        }
        let limit = self.max_rails;
        if self.rails.len() >= limit && self.rails.iter().flatten().count() >= limit {
            let error =
                error!(ResourceExhausted, "its queues have room for only {limit} peers at once");
            return Step::Done(Err(error));
        }
        self.rails.resize_with(self.rails.len().max(id + 1), || None);
        let slot = self.rails[id].insert(Rail::default()).made.clone();
        let connector = self.connector.clone();
        Step::Slow(Box::new(move || {
            let (made, end) = connector.create(count, gid)?;
            slot.get_or_init(|| made);
            Ok(end)
        }))
    }

    fn connect(&mut self, id: RailId, remote: &RailEnd) -> Step<Vec<QpInfo>> {
        let made = Self::rail(&mut self.rails, id).map(|rail| rail.made.clone());
        let remote = remote.clone();
        Step::Slow(Box::new(move || made?.get().ok_or_else(no_rail)?.connect(&remote)))
    }

    fn enable(&mut self, id: RailId) -> Result<()> {
        let rail = Self::rail(&mut self.rails, id)?;
        let qps = &rail.made.get().ok_or_else(no_rail)?.qps;
        self.completions
            .owners
            .extend(qps.iter().enumerate().map(|(lane, qp)| (qp.info.qpn, (id, lane))));
        rail.is_enabled = true;
        match &mut self.pool {
            Some(pool) => pool.stand_by(),
            None => self.post_own_receives(id, STANDBY),
        }
    }

    fn reserve_receives(&mut self, id: RailId) -> Result<()> {
        if Self::rail(&mut self.rails, id)?.has_reserved {
            return Ok(());
        }
        match &mut self.pool {
            Some(pool) => pool.reserve()?,
            None => self.post_own_receives(id, self.port.receives)?,
        }
        Self::rail(&mut self.rails, id).map(|rail| rail.has_reserved = true)
    }

    fn reserve_staging(&mut self, id: RailId) -> Result<()> {
        let staging = MemoryRegion::private(&self.connector.parents.domain, STAGING)?;
        Self::rail(&mut self.rails, id).map(|rail| rail.staging = Some(staging))
    }

    fn send(&mut self, id: RailId, request: SendRequest<'_>) -> Result<()> {
        let rail = Self::rail(&mut self.rails, id)?;
        let staging = rail.staging.as_ref().ok_or_else(no_rail)?;
        // SAFETY: the protocol stages a frame only where none is in flight.
        unsafe { rail.queue_pair(0)?.send(request, staging) }.context(|| "cannot post a SEND")
    }

    unsafe fn read(&mut self, id: RailId, lane: usize, chain: &[ReadRequest]) -> Result<()> {
        // A dead device may lack the destination's region.
        self.completions.fault.clone().map_or(Ok(()), Err)?;
        let queue = Self::rail(&mut self.rails, id)?.queue_pair(lane)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { queue.read(chain, |region| self.regions[&region].memory()) }
            .context(|| "cannot post a READ")
    }

    fn destroy(&mut self, id: RailId) -> Result<()> {
        let mut stopped = Ok(());
        if let Ok(rail) = Self::rail(&mut self.rails, id) {
            // One that is not enabled has no work, and a task may still be using it.
            let made = std::mem::take(&mut rail.made);
            let qps = made.get().filter(|_| rail.is_enabled).map_or(&[][..], |it| &it.qps);
            let numbers = Vec::from_iter(qps.iter().map(|qp| qp.info.qpn));
            stopped = qps.iter().map(QueuePair::stop).fold(stopped, Result::and);
            // Some drivers drop a destroyed queue pair's completions, and others add some.
            self.completions.drain();
            if stopped.is_ok() {
                drop(made);
            } else {
                std::mem::forget(made);
            }
            self.completions.drain();
            numbers.iter().for_each(|qpn| _ = self.completions.owners.remove(qpn));
            self.pool.iter_mut().filter(|_| rail.has_reserved).for_each(ReceivePool::release);
            rail.is_stuck = stopped.is_err();
        }
        self.completions.push(Completion::Destroyed(id));
        stopped.context(|| "cannot stop a queue pair")
    }

    fn poll(&mut self) -> Option<Completion> {
        loop {
            if let Some(held) = self.held.take() {
                self.post_again(held);
            }
            match self.completions.next()? {
                Pending::Entry(owner, entry) => {
                    if let Some(completion) = self.interpret(owner, entry) {
                        return Some(completion);
                    }
                }
                Pending::Synthetic(completion) => {
                    if let Completion::Destroyed(id) = completion {
                        let rail = self.rails.get_mut(id).and_then(Option::take);
                        rail.filter(|it| it.is_stuck).into_iter().for_each(std::mem::forget);
                    }
                    return Some(completion);
                }
            }
        }
    }

    #[inline]
    fn received(&self) -> &[u8] {
        // SAFETY: the buffer is not posted until the next poll, and its rail is kept until then.
        self.held.as_ref().map_or(&[], |held| unsafe { held.bytes.as_ref() })
    }

    fn arm(&mut self) {
        if let Err(cause) = self.completions.queue.arm() {
            self.completions.fail(error!(Unavailable, "the completion queue failed: {cause}"));
        }
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        vec![self.completions.queue.fd()]
    }

    fn control_fd(&self) -> Option<RawFd> {
        Some(self.context().async_fd())
    }

    fn is_dead(&mut self) -> bool {
        self.handle_control();
        self.completions.fault.is_some()
    }

    fn handle_control(&mut self) {
        let mut has_changed = false;
        for event in self.context().async_events() {
            match event {
                AsyncEvent::PortDown(port) if port == self.connector.port => {
                    self.completions.push(Completion::PortDown)
                }
                AsyncEvent::PortDown(_) => {}
                AsyncEvent::PortChanged(port) => has_changed |= port == self.connector.port,
                AsyncEvent::Device(part) => {
                    self.completions.fail(error!(Unavailable, "{part} failed"))
                }
                AsyncEvent::QueuePair(qpn) => {
                    self.report_failure(qpn, "the queue pair failed", false)
                }
                AsyncEvent::Refusal(qpn, why) => self.report_failure(qpn, why, true),
            }
        }
        if has_changed {
            self.check_addresses();
        }
    }
}
