//! Listing, opening and querying devices, and their asynchronous events.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit, zeroed};
use std::net::Ipv6Addr;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::{Arc, Once};

use rdma_mummy_sys as sys;
use tensorlane_os::Private;
use tensorlane_os::limits::explain_open;
use tensorlane_soft_roce::Interface;
use tensorlane_soft_roce::adapter::VENDOR_ID;

use super::info::{DeviceInfo, Gid, GidKind, Link, PortInfo, PortState};
use super::memlock;

/// `IBV_QPF_GRH_REQUIRED` and `IBV_LINK_LAYER_ETHERNET`, which the bindings do not name.
const GRH_REQUIRED: u8 = 1;
const ETHERNET: u8 = 2;

/// Converts the outcome of a call that fails by returning null and setting errno.
pub fn check_pointer<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| explain_open(io::Error::last_os_error()))
}

/// Converts the outcome of a call that fails by returning an errno, or in some drivers -1.
pub fn check_status(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.abs())),
    }
}

/// Keeps forked children from inheriting a descriptor that libibverbs owns.
///
/// # Safety
///
/// `fd` must stay open for as long as the result lives.
pub unsafe fn keep_private(fd: RawFd) -> io::Result<Private<RawFd>> {
    Private::open(|| Ok(fd))
}

/// # Safety
///
/// `fd` must be open.
pub unsafe fn set_nonblocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: the caller's promise.
    Ok(rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(fd) }, true)?)
}

/// Every device by name, open or with the reason that it is not. EOPNOTSUPP means that there is no
/// libibverbs.
pub fn open_all() -> io::Result<Vec<(String, io::Result<Arc<Context>>)>> {
    static FORK: Once = Once::new();
    let mut count = 0;
    // SAFETY: the list has `count` valid devices and is freed once, after its last use. A device
    // that has been opened outlives the list.
    unsafe {
        let list = check_pointer(sys::ibv_get_device_list(&mut count))?;
        // Before Linux 5.12 a fork could take registered private pages away from the parent. This
        // fails if the program has used verbs already, and then forking is its own concern.
        FORK.call_once(|| {
            if sys::ibv_is_fork_initialized() != sys::IBV_FORK_UNNEEDED {
                sys::ibv_fork_init();
            }
        });
        let open = |&device: &*mut sys::ibv_device| {
            let name = CStr::from_ptr(sys::ibv_get_device_name(device)).to_string_lossy();
            (
                name.into_owned(),
                check_pointer(sys::ibv_open_device(device)).and_then(|it| Context::new(it)),
            )
        };
        let devices = std::slice::from_raw_parts(list.as_ptr(), count as usize);
        let mut all: Vec<_> = devices.iter().map(open).collect();
        sys::ibv_free_device_list(list.as_ptr());
        // The same order on every host, with mlx5_10 after mlx5_9.
        all.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        Ok(all)
    }
}

/// An open device.
pub struct Context {
    raw: NonNull<sys::ibv_context>,
    private: ManuallyDrop<Vec<Private<RawFd>>>,
}

// SAFETY: libibverbs is thread-safe, and nothing here is written after it is made.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

/// An asynchronous event that matters to us.
pub enum AsyncEvent {
    PortDown(u8),
    /// Its GIDs, its LID or its partitions have changed.
    PortChanged(u8),
    /// The queue pair with this number has failed.
    QueuePair(u32),
    /// It has refused a request of its peer's, for this reason.
    Refusal(u32, &'static str),
    Device(&'static str),
}

impl Context {
    /// # Safety
    ///
    /// `raw` must be an open device that nothing else will close.
    unsafe fn new(raw: NonNull<sys::ibv_context>) -> io::Result<Arc<Self>> {
        let mut context = Self { raw, private: ManuallyDrop::default() };
        // SAFETY: the caller's promise; an open device has both descriptors.
        unsafe {
            for fd in [(*raw.as_ptr()).cmd_fd, context.async_fd()] {
                context.private.push(keep_private(fd)?);
            }
            set_nonblocking(context.async_fd())?;
        }
        Ok(Arc::new(context))
    }

    pub fn raw(&self) -> *mut sys::ibv_context {
        self.raw.as_ptr()
    }

    pub fn async_fd(&self) -> RawFd {
        // SAFETY: the context is open, and the field never changes.
        unsafe { (*self.raw()).async_fd }
    }

    pub fn query(&self, name: &str) -> io::Result<DeviceInfo> {
        // SAFETY: the context is open and keeps its device; the attributes are plain integers.
        let (attr, transport) = unsafe {
            let mut attr: sys::ibv_device_attr = zeroed();
            check_status(sys::ibv_query_device(self.raw(), &mut attr))?;
            (attr, (*(*self.raw()).device).transport_type)
        };
        if attr.vendor_id == VENDOR_ID {
            memlock::waive();
        }
        let count = |value: c_int| value.max(0) as usize;
        let reliable = transport == sys::ibv_transport_type::IBV_TRANSPORT_IB;
        let reads = count(attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom));
        Ok(DeviceInfo {
            name: name.into(),
            iwarp: transport == sys::ibv_transport_type::IBV_TRANSPORT_IWARP,
            max_reads: if reliable { reads } else { 0 },
            max_receives: if attr.max_srq > 0 { count(attr.max_srq_wr) } else { 0 },
            max_requests: count(attr.max_qp_wr),
            max_completions: count(attr.max_cqe),
            ports: (1..=attr.phys_port_cnt).map(|it| self.port(it)).collect::<io::Result<_>>()?,
        })
    }

    fn port_attributes(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        // SAFETY: the context is open, and the attributes are plain integers.
        unsafe {
            let mut attr: sys::ibv_port_attr = zeroed();
            check_status(sys::ibv_query_port(self.raw(), number, &mut attr)).map(|()| attr)
        }
    }

    pub fn is_down(&self, port: u8) -> bool {
        let is_down = |it: sys::ibv_port_attr| it.state != sys::ibv_port_state::IBV_PORT_ACTIVE;
        // Queried twice, since rxe copies the state and only then waits for a change that is under
        // way.
        (0..2).any(|_| self.port_attributes(port).is_ok_and(is_down))
    }

    pub fn port(&self, number: u8) -> io::Result<PortInfo> {
        let attr = self.port_attributes(number)?;
        let interfaces = Interface::list()?;
        let state = match attr.state {
            sys::ibv_port_state::IBV_PORT_ACTIVE => PortState::Active,
            sys::ibv_port_state::IBV_PORT_INIT | sys::ibv_port_state::IBV_PORT_ARMED => {
                PortState::Initializing
            }
            _ => PortState::Down,
        };
        let pkey = |index| {
            let mut key = 0;
            // SAFETY: the context is open. On failure the key stays 0, which is no partition.
            unsafe { sys::ibv_query_pkey(self.raw(), number, index, &mut key) };
            u16::from_be(key)
        };
        // An address handle can name only the first 256.
        let indexes = (0..=u8::MAX).take(attr.gid_tbl_len.max(0) as usize);
        let gids = indexes.filter_map(|index| self.gid(number, index, &interfaces).transpose());
        Ok(PortInfo {
            number,
            state,
            link: if attr.link_layer == ETHERNET { Link::Ethernet } else { Link::InfiniBand },
            mbit_per_s: speed(
                attr.active_width,
                attr.active_speed_ex.max(attr.active_speed.into()),
            ),
            mtu: 128 << attr.active_mtu.clamp(1, 5),
            max_message: attr.max_msg_sz as usize,
            lid: attr.lid,
            needs_grh: attr.flags & GRH_REQUIRED != 0,
            gids: gids.collect::<io::Result<_>>()?,
            pkeys: (0..attr.pkey_tbl_len.into()).map(pkey).collect(),
        })
    }

    /// `None` for an entry that is unused, or that this process may not see.
    fn gid(&self, port: u8, index: u8, interfaces: &[Interface]) -> io::Result<Option<Gid>> {
        // SAFETY: the context is open, the entry is plain integers, and a name fits its buffer.
        let (entry, address, interface) = unsafe {
            let mut entry: sys::ibv_gid_entry = zeroed();
            let status =
                sys::ibv_query_gid_ex(self.raw(), port.into(), index.into(), &mut entry, 0);
            match check_status(status) {
                Ok(()) => {}
                // The bindings say this of a call that the library lacks.
                Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => return Err(cause),
                Err(_) => return Ok(None),
            }
            let mut name = [0; libc::IF_NAMESIZE];
            let name = NonNull::new(libc::if_indextoname(entry.ndev_ifindex, name.as_mut_ptr()));
            let name = name.map(|it| CStr::from_ptr(it.as_ptr()).to_string_lossy().into_owned());
            (entry, Ipv6Addr::from(entry.gid.raw), name)
        };
        let kinds = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];
        let is_ours = Interface::with_address(interfaces, address.to_canonical()).is_some();
        // An unassigned entry is zero, or on InfiniBand the subnet prefix alone.
        let kind = kinds.get(entry.gid_type as usize).filter(|_| address.to_bits() as u64 != 0);
        Ok(kind.map(|&kind| Gid { index, kind, address, interface, is_ours }))
    }

    /// The completion vector for a thread on this processor, which spreads the ranks of a host over
    /// the device's interrupts.
    pub fn completion_vector(&self) -> c_int {
        // SAFETY: the context is open, and the field never changes.
        let vectors = unsafe { (*self.raw()).num_comp_vectors };
        (rustix::thread::sched_getcpu() % vectors.max(1) as usize) as c_int
    }

    /// Every event that has come and matters.
    pub fn async_events(&self) -> Vec<AsyncEvent> {
        use sys::ibv_event_type::*;
        let mut events = Vec::new();
        let mut slot = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let event = slot.as_mut_ptr();
        // SAFETY: the context is open. The type is read as an integer, since a newer library may
        // know more types, and it says which member of the union is set. A queue pair cannot be
        // destroyed until its event is acknowledged.
        unsafe {
            while sys::ibv_get_async_event(self.raw(), event) == 0 {
                let kind = (&raw const (*event).event_type).cast::<u32>().read();
                let is = |known: sys::ibv_event_type| kind == known as u32;
                let port = (*event).element.port_num as u8;
                let qpn = || (*(*event).element.qp).qp_num;
                let queue = |why| Some(AsyncEvent::Refusal(qpn(), why));
                let changes = [IBV_EVENT_GID_CHANGE, IBV_EVENT_LID_CHANGE, IBV_EVENT_PKEY_CHANGE];
                events.extend(match () {
                    () if is(IBV_EVENT_PORT_ERR) => Some(AsyncEvent::PortDown(port)),
                    () if changes.into_iter().any(is) => Some(AsyncEvent::PortChanged(port)),
                    () if is(IBV_EVENT_QP_FATAL) => Some(AsyncEvent::QueuePair(qpn())),
                    () if is(IBV_EVENT_QP_REQ_ERR) => queue("the peer sent an invalid request"),
                    () if is(IBV_EVENT_QP_ACCESS_ERR) => queue("the peer read what it may not"),
                    () if is(IBV_EVENT_DEVICE_FATAL) => Some(AsyncEvent::Device("the device")),
                    () if is(IBV_EVENT_CQ_ERR) => Some(AsyncEvent::Device("the completion queue")),
                    () if is(IBV_EVENT_SRQ_ERR) => Some(AsyncEvent::Device("the receive queue")),
                    () => None,
                });
                sys::ibv_ack_async_event(event);
            }
        }
        events
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the field is not used again. Every object made from the context keeps it alive,
        // so none is left.
        unsafe {
            ManuallyDrop::drop(&mut self.private);
            sys::ibv_close_device(self.raw());
        }
    }
}

/// Megabits a second, from the codes for a link's width and its lanes' speed.
fn speed(width: u8, lane: u32) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const MBIT: [u32; 9] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    let decode = |table: &[u32], code: u32| table.get(code.trailing_zeros() as usize).copied();
    decode(&LANES, width.into()).unwrap_or(0) * decode(&MBIT, lane).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn link_codes_give_the_speeds_that_cards_are_sold_by() {
        let fdr = (2, 16);
        let edr = (2, 32);
        let hdr100 = (16, 64);
        let ndr = (2, 128);
        let unknown = (0, 0);
        let speeds =
            [fdr, edr, hdr100, ndr, unknown].map(|(width, lane)| super::speed(width, lane));
        assert_eq!(speeds, [56_000, 100_000, 100_000, 400_000, 0]);
    }
}
