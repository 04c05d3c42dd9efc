//! Event channels and ids, and the contexts that all ids of a device share.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use rdma_mummy_sys::{self as sys, rdma_port_space::RDMA_PS_TCP};
use tensorlane_os::Origin;
use tensorlane_soft_roce::adapter::MAX_PORTS;
use tensorlane_soft_roce::{HOPS, gid};

use super::sockaddr;
use crate::channel::Channel;
use crate::connections::{IdState, Notice};
use crate::objects::{Domain, Raw, publish};
use crate::profile::PROFILE;
use crate::refusal::{Outcome, Refusal, given, made, or_minus_one, or_null, require};
use crate::runtime::{self, Guard};
use crate::verbs::context::{ibv_close_device, ibv_open_device};
use crate::verbs::device::{DEFAULT_PKEY, DEVICES, mtu_code, null_terminated};
use crate::verbs::memory::{ibv_alloc_pd, ibv_dealloc_pd};
use crate::verbs::post::array;

/// `IBV_RATE_25_GBPS`, and the selector that says "exactly".
const RATE: u8 = 15;
const EXACTLY: u8 = 2;

#[repr(C)]
pub struct EventChannel {
    raw: sys::rdma_event_channel,
    pub channel: Arc<Channel<Notice>>,
}

/// The program makes one call on an id at a time, and the device's thread never touches this.
#[repr(C)]
pub struct Id {
    pub raw: Raw<sys::rdma_cm_id>,
    /// Its key in the process's table.
    pub key: usize,
    /// Its channel is its own, and each call waits for its event.
    pub is_synchronous: Cell<bool>,
    /// For a listener of `rdma_create_ep`, the queue pair that each request gets.
    pub template: Cell<Option<sys::ibv_qp_init_attr>>,
    path: Raw<sys::ibv_sa_path_rec>,
    origin: Origin,
}

/// The protection domain, and so the context, that a device's ids share. They are never closed.
pub fn shared_domain(device: usize) -> Outcome<&'static Domain> {
    static DOMAINS: [AtomicPtr<Domain>; MAX_PORTS] =
        [const { AtomicPtr::new(ptr::null_mut()) }; MAX_PORTS];
    // SAFETY: what is stored is never freed, and what is not stored has been seen by nobody.
    unsafe {
        let known = DOMAINS[device].load(Ordering::Acquire);
        if let Some(domain) = known.as_ref().filter(|it| it.member.check().is_ok()) {
            return Ok(domain);
        }
        let context = made(ibv_open_device(DEVICES.get(device)))?;
        let domain = made(ibv_alloc_pd(context)).inspect_err(|_| _ = ibv_close_device(context))?;
        match DOMAINS[device].compare_exchange(known, domain, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => Ok(&*domain),
            Err(other) => {
                ibv_dealloc_pd(domain);
                ibv_close_device(context);
                Ok(&*other)
            }
        }
    }
}

impl Id {
    /// Gives the table's entry `key` a struct for the program.
    pub fn publish(
        key: usize,
        channel: *mut EventChannel,
        context: *mut c_void,
    ) -> Outcome<*mut Self> {
        let fill = |raw: &mut sys::rdma_cm_id| {
            raw.channel = channel.cast();
            raw.context = context;
            raw.ps = RDMA_PS_TCP;
            raw.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
        };
        // SAFETY: it is one of rdma-core's structs.
        let raw = unsafe { Raw::new(fill) };
        // SAFETY: so is this.
        let path = unsafe { Raw::new(|_| ()) };
        let mut state = runtime::lock()?;
        let entry = given(state.connections.ids.get_mut(&key))?;
        let origin = Origin::here();
        let id = publish(Self {
            raw,
            key,
            is_synchronous: false.into(),
            template: None.into(),
            path,
            origin,
        });
        entry.handle = id.expose_provenance();
        Ok(id)
    }

    /// The struct that the program sees.
    ///
    /// # Safety
    ///
    /// The result must be the only reference to it while it lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn fields(&self) -> &mut sys::rdma_cm_id {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.raw.get() }
    }

    pub fn qp(&self) -> *mut sys::ibv_qp {
        // SAFETY: the field is written only while the program makes or destroys the queue pair.
        unsafe { (*self.raw.get()).qp }
    }

    pub fn lock(&self) -> Outcome<Guard> {
        require!(!self.origin.is_inherited(), EIO, "the id was made before a fork");
        let mut state = runtime::lock()?;
        state.adapter.read_clock();
        Ok(state)
    }

    /// Applies `action` to its entry in the table.
    pub fn with<T>(&self, action: impl FnOnce(&mut IdState) -> Outcome<T>) -> Outcome<T> {
        action(given(self.lock()?.connections.ids.get_mut(&self.key))?)
    }

    /// Shows the program the addresses, the device and the path that its entry has now.
    pub fn refresh(&self) -> Outcome {
        let port = self.with(|entry| Ok(entry.port))?;
        let domain = port.map(|port| shared_domain(PROFILE.device_of(port))).transpose()?;
        self.with(|entry| {
            // SAFETY: nothing here makes another reference, and each union's widest member is used.
            let raw = unsafe {
                let raw = self.fields();
                let addr = &mut raw.route.addr;
                sockaddr::write(entry.source, &mut addr.src_addr_union.src_storage);
                if let Some(address) = entry.destination {
                    sockaddr::write(address, &mut addr.dst_addr_union.dst_storage);
                }
                raw
            };
            if let Some((port, domain)) = port.zip(domain).filter(|_| raw.verbs.is_null()) {
                raw.verbs = domain.context;
                raw.pd = domain.raw.get();
                raw.port_num = PROFILE.port_number(port);
            }
            let Some(flow) = entry.flow else { return Ok(()) };
            let sgid = sys::ibv_gid { raw: gid(flow.from.ip()).octets() };
            let dgid = sys::ibv_gid { raw: gid(flow.to.ip()).octets() };
            raw.route.addr.addr.ibaddr = sys::rdma_ib_addr { sgid, dgid, pkey: DEFAULT_PKEY };
            if entry.mtu > 0 {
                // SAFETY: the program reads the path only between its calls on the id.
                let path = unsafe { &mut *self.path.get() };
                *path = sys::ibv_sa_path_rec {
                    dgid,
                    sgid,
                    hop_limit: HOPS,
                    traffic_class: entry.traffic_class,
                    reversible: 1,
                    numb_path: 1,
                    pkey: DEFAULT_PKEY,
                    mtu_selector: EXACTLY,
                    mtu: mtu_code(entry.mtu) as u8,
                    rate_selector: EXACTLY,
                    rate: RATE,
                    packet_life_time_selector: EXACTLY,
                    packet_life_time: entry.ack_timeout.saturating_sub(1),
                    ..*path
                };
                raw.route.path_rec = self.path.get();
                raw.route.num_paths = 1;
            }
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_create_event_channel() -> *mut EventChannel {
    or_null("rdma_create_event_channel", || {
        if DEVICES.is_empty() {
            return Err(Refusal::quiet(libc::ENODEV));
        }
        let channel = Arc::new(Channel::new()?);
        Ok(publish(EventChannel { raw: sys::rdma_event_channel { fd: channel.fd() }, channel }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_event_channel(channel: Option<Box<EventChannel>>) {
    drop(channel);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_id(
    channel: *mut EventChannel,
    id: Option<&mut *mut Id>,
    context: *mut c_void,
    space: u32,
) -> c_int {
    or_minus_one("rdma_create_id", || {
        let id = given(id)?;
        require!(space == RDMA_PS_TCP, EOPNOTSUPP, "the only port space is RDMA_PS_TCP");
        runtime::lock()?;
        let is_synchronous = channel.is_null();
        let channel = if is_synchronous { made(rdma_create_event_channel())? } else { channel };
        // SAFETY: the program's channel or a new one, and an id that the program does not have yet.
        unsafe {
            let entry = IdState::new((*channel).channel.clone());
            let key = runtime::lock()?.connections.insert(entry);
            *id = Id::publish(key, channel, context)?;
            (**id).is_synchronous.set(is_synchronous);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Option<&mut c_int>) -> *mut *mut sys::ibv_context {
    or_null("rdma_get_devices", || {
        let domains = (0..DEVICES.len()).map(shared_domain).collect::<Outcome<Vec<_>>>()?;
        count.into_iter().for_each(|count| *count = domains.len() as c_int);
        null_terminated(domains.iter().map(|domain| domain.context))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_free_devices(list: *mut *mut sys::ibv_context) {
    // SAFETY: it is from `null_terminated`.
    unsafe { libc::free(list.cast()) }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: Option<&Id>) -> u16 {
    given(id).and_then(|id| id.with(|entry| Ok(entry.source.port().to_be()))).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: Option<&Id>) -> u16 {
    let address = given(id).and_then(|id| id.with(|entry| Ok(entry.destination)));
    address.ok().flatten().map_or(0, |address| address.port().to_be())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(
    id: Option<&Id>,
    level: c_int,
    name: c_int,
    value: *const u8,
    len: usize,
) -> c_int {
    const TOS: c_int = 0;
    const REUSEADDR: c_int = 1;
    const AFONLY: c_int = 2;
    const ACK_TIMEOUT: c_int = 3;
    or_minus_one("rdma_set_option", || {
        let is_known = level == 0 && (TOS..=ACK_TIMEOUT).contains(&name);
        require!(is_known, ENOSYS, "there is no option {name} at level {level}");
        let size = if matches!(name, REUSEADDR | AFONLY) { size_of::<c_int>() } else { 1 };
        require!(len == size, EINVAL, "the option takes {size} bytes");
        // SAFETY: the program's value, of `len` bytes.
        let bytes = unsafe { array(value, len) }?;
        let value = bytes[0];
        let is_set = bytes.iter().any(|&byte| byte != 0);
        given(id)?.with(|entry| {
            match name {
                TOS => entry.traffic_class = value,
                ACK_TIMEOUT => entry.ack_timeout = value.min(31),
                AFONLY => entry.is_one_family = is_set,
                _ => entry.reuses_address = is_set,
            }
            Ok(())
        })
    })
}
