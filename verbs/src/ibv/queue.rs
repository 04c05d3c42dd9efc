//! A reliable queue pair: its states, and posting to it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::mem::zeroed;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdma_mummy_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use smallvec::SmallVec;
use tensorlane_base::{Context, Result, error};

use super::context::check_status;
use super::memlock::explain;
use super::receives::SharedReceiveQueue;
use super::resources::{CompletionQueue, ENTRY, MemoryRegion, Owned, ProtectionDomain};
use crate::rc::device::{Ece, Limits, QpInfo, ReadRequest, SendRequest, WrId};
use crate::rc::path::{Fabric, Path};

/// The most bytes that we ever send inline, which fill four of mlx5's 64-byte blocks.
pub const MAX_INLINE: usize = 220;
/// A packet is sent up to seven times. One more retry is allowed, but rxe takes that to mean for ever.
const RETRIES: u8 = 6;
/// Credits prevent RNR NAKs, except just after a peer has moved to another rail. It then retries
/// without end, every 0.64 ms, which is timer code 12.
const RNR_RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;
const HOP_LIMIT: u8 = 255;

/// `struct ibv_ece`.
#[repr(C)]
#[derive(Default)]
struct RawEce {
    vendor_id: u32,
    options: u32,
    comp_mask: u32,
}

// The Rust bindings lack these, though their C shim has them. They fail if libibverbs lacks them.
unsafe extern "C" {
    fn ibv_query_ece(qp: *mut sys::ibv_qp, ece: *mut RawEce) -> c_int;
    fn ibv_set_ece(qp: *mut sys::ibv_qp, ece: *mut RawEce) -> c_int;
}

/// What all the queue pairs of one port are made in.
pub struct Parents {
    pub receives: Option<Arc<SharedReceiveQueue>>,
    pub completions: Arc<CompletionQueue>,
    pub domain: Arc<ProtectionDomain>,
}

/// The sizes of a queue pair's queues.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub requests: usize,
    /// It is ignored with a shared receive queue.
    pub receives: usize,
    pub inline: usize,
}

/// The code of the longest wait for an acknowledgement, 4.096 µs × 2^code, with which all the tries of
/// a packet take no more than `total` and an eighth.
pub fn ack_timeout(total: Duration) -> u8 {
    let units = total.as_nanos() / (4096 * (u128::from(RETRIES) + 1));
    (units + units / 8).max(2).ilog2().min(31) as u8
}

/// The local half of every address vector from one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalPort {
    pub port: u8,
    pub path: Path,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub service_level: u8,
    pub traffic_class: u8,
    pub ack_timeout: u8,
}

pub struct QueuePair {
    qp: Owned<sys::ibv_qp, Arc<Parents>>,
    pub info: QpInfo,
}

impl LocalPort {
    fn address_of(&self, remote: Path) -> sys::ibv_ah_attr {
        let (dlid, is_global) = match (self.path.fabric, remote.fabric) {
            (
                Fabric::InfiniBand { needs_grh: here, .. },
                Fabric::InfiniBand { lid, needs_grh, .. },
            ) => (lid, here || needs_grh),
            _ => (0, true),
        };
        let grh = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: remote.gid.octets() },
            // The kernel then spreads connections over UDP source ports by their QPNs.
            flow_label: 0,
            sgid_index: self.gid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: self.traffic_class,
        };
        let sl = self.service_level;
        let port_num = self.port;
        let is_global = is_global.into();
        sys::ibv_ah_attr { grh, dlid, sl, src_path_bits: 0, static_rate: 0, is_global, port_num }
    }
}

impl QueuePair {
    /// A queue pair in the INIT state, whose peer will be able to read and not to write.
    pub fn new(parents: &Arc<Parents>, local: &LocalPort, capacity: Capacity) -> Result<Self> {
        let Capacity { requests, receives, inline } = capacity;
        // SAFETY: the attributes are plain data, and the objects that they name are kept as
        // parents.
        let qp = unsafe {
            let mut init: sys::ibv_qp_init_attr = zeroed();
            init.send_cq = parents.completions.raw();
            init.recv_cq = parents.completions.raw();
            init.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            init.cap.max_send_wr = requests as u32;
            init.cap.max_send_sge = 1;
            init.cap.max_inline_data = inline as u32;
            match &parents.receives {
                Some(shared) => init.srq = shared.raw(),
                None => (init.cap.max_recv_wr, init.cap.max_recv_sge) = (receives as u32, 1),
            }
            let raw = sys::ibv_create_qp(parents.domain.raw(), &mut init);
            Owned::new(raw, sys::ibv_destroy_qp, parents.clone())
                .map_err(|cause| explain("make a queue pair", requests * (ENTRY + inline), cause))?
        };
        // SAFETY: the queue pair is valid, and its number never changes.
        let qpn = unsafe { (*qp.raw()).qp_num };
        let psn = getrandom::u32().map_err(io::Error::from)? & 0xff_ffff;
        let mut queue = Self { qp, info: QpInfo { qpn, psn, ece: None } };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let initialised = queue.modify(State::IBV_QPS_INIT, mask, |attr| {
            attr.pkey_index = local.pkey_index;
            attr.port_num = local.port;
            attr.qp_access_flags = sys::ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
        });
        initialised.context(|| "cannot initialise a queue pair")?;
        queue.info.ece = queue.query_ece();
        Ok(queue)
    }

    #[inline]
    pub fn raw(&self) -> *mut sys::ibv_qp {
        self.qp.raw()
    }

    /// The options that it has or, once it is connected, those in use. `None` if the device has none.
    fn query_ece(&self) -> Option<Ece> {
        let mut ece = RawEce::default();
        // SAFETY: the queue pair is valid, and the structure is as the library declares it.
        let status = unsafe { ibv_query_ece(self.raw(), &mut ece) };
        (status == 0 && ece.vendor_id != 0)
            .then_some(Ece { vendor: ece.vendor_id, options: ece.options })
    }

    /// Takes the peer's options, as far as this device has them. Says false if it has none of them.
    fn accept_ece(&self, theirs: Option<Ece>) -> bool {
        let is_known = |theirs: &Ece| self.info.ece.is_some_and(|it| it.vendor == theirs.vendor);
        theirs.filter(is_known).is_some_and(|Ece { vendor, options }| {
            let mut ece = RawEce { vendor_id: vendor, options, comp_mask: 0 };
            // SAFETY: as in `query_ece`.
            unsafe { ibv_set_ece(self.raw(), &mut ece) == 0 }
        })
    }

    fn modify(
        &self,
        state: State::Type,
        mask: Mask,
        fill: impl FnOnce(&mut sys::ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: the queue pair is valid, and the attributes are plain integers.
        unsafe {
            let mut attr: sys::ibv_qp_attr = zeroed();
            attr.qp_state = state;
            fill(&mut attr);
            check_status(sys::ibv_modify_qp(
                self.qp.raw(),
                &mut attr,
                (mask | Mask::IBV_QP_STATE).0 as _,
            ))
        }
    }

    /// Goes through ready-to-receive to ready-to-send. On RoCE that can block for a second, while the
    /// kernel resolves the neighbour. Gives what the peer needs, if it has yet to connect.
    pub fn connect(
        &self,
        local: &LocalPort,
        path: Path,
        remote: QpInfo,
        limits: Limits,
    ) -> Result<QpInfo> {
        let has_ece = self.accept_ece(remote.ece);
        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let mask = mask | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC;
        self.modify(State::IBV_QPS_RTR, mask | Mask::IBV_QP_MIN_RNR_TIMER, |attr| {
            attr.ah_attr = local.address_of(path);
            attr.path_mtu = limits.mtu.ilog2() - 7;
            attr.dest_qp_num = remote.qpn;
            attr.rq_psn = remote.psn;
            attr.max_dest_rd_atomic = limits.reads as u8;
            attr.min_rnr_timer = RNR_TIMER;
        })
        .map_err(|cause| error!(Unavailable, "cannot find a route: {cause}"))?;
        let mask = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        let mask = mask | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(State::IBV_QPS_RTS, mask, |attr| {
            attr.timeout = local.ack_timeout;
            attr.retry_cnt = RETRIES;
            attr.rnr_retry = RNR_RETRIES;
            attr.sq_psn = self.info.psn;
            attr.max_rd_atomic = limits.reads as u8;
        })
        .context(|| "cannot make a queue pair ready to send")?;
        Ok(QpInfo { ece: self.query_ece().filter(|_| has_ece), ..self.info })
    }

    /// Moves to the error state, which stops all traffic. EIO means that the device has been
    /// removed, so traffic has stopped too.
    pub fn stop(&self) -> io::Result<()> {
        let stopped = self.modify(State::IBV_QPS_ERR, Mask(0), |_| ());
        stopped.or_else(|it| if it.raw_os_error() == Some(libc::EIO) { Ok(()) } else { Err(it) })
    }

    /// # Safety
    ///
    /// The NIC must have finished with the part of `staging` that the request names.
    #[inline]
    pub unsafe fn send(&self, send: SendRequest<'_>, staging: &MemoryRegion) -> io::Result<()> {
        let [first, second] = send.parts;
        let len = first.len() + second.len();
        let mut request = request(send.wr_id, sys::ibv_wr_opcode::IBV_WR_SEND_WITH_IMM);
        request.imm_data_invalidated_rkey_union.imm_data = send.immediate.to_be();
        let joined: SmallVec<[u8; MAX_INLINE]>;
        let mut sge = if let Some(offset) = send.staged_at {
            let (sge, start) = staging.range(offset, len);
            // SAFETY: the range is in the ring, to which no reference exists, and the rest is the
            // caller's promise.
            unsafe {
                start.copy_from_nonoverlapping(first.as_ptr(), first.len());
                start.add(first.len()).copy_from_nonoverlapping(second.as_ptr(), second.len());
            }
            sge
        } else {
            request.send_flags |= sys::ibv_send_flags::IBV_SEND_INLINE.0;
            let mut bytes = first;
            if !second.is_empty() {
                joined = first.iter().chain(second).copied().collect();
                bytes = &joined;
            }
            sys::ibv_sge {
                addr: bytes.as_ptr().expose_provenance() as u64,
                length: len as u32,
                lkey: 0,
            }
        };
        // To some hardware an entry of length 0 means 2 GiB.
        request.sg_list = &mut sge;
        request.num_sge = (len > 0).into();
        // SAFETY: inline bytes are copied during the call, and staged ones outlive the queue pair.
        unsafe { check_status(sys::ibv_post_send(self.raw(), &mut request, &mut ptr::null_mut())) }
    }

    /// Posts `chain` with one ring of the doorbell.
    ///
    /// # Safety
    ///
    /// As for `Device::read`.
    #[inline]
    pub unsafe fn read<'a>(
        &self,
        chain: &[ReadRequest],
        memory: impl Fn(u64) -> &'a MemoryRegion,
    ) -> io::Result<()> {
        let mut entries = SmallVec::<[_; 4]>::new();
        entries.reserve_exact(chain.len());
        for read in chain {
            let mut request = request(read.wr_id, sys::ibv_wr_opcode::IBV_WR_RDMA_READ);
            request.wr.rdma = sys::rdma_t { remote_addr: read.from.address, rkey: read.from.rkey };
            entries.push((request, memory(read.region).range(read.offset, read.len).0));
        }
        let mut next = ptr::null_mut();
        for (request, sge) in entries.iter_mut().rev() {
            request.next = next;
            request.sg_list = sge;
            request.num_sge = 1;
            next = request;
        }
        // SAFETY: the list is valid during the call, and the caller keeps the destinations valid.
        unsafe { check_status(sys::ibv_post_send(self.qp.raw(), next, &mut ptr::null_mut())) }
    }
}

#[inline]
fn request(wr_id: WrId, opcode: sys::ibv_wr_opcode::Type) -> sys::ibv_send_wr {
    // SAFETY: it holds only integers and raw pointers.
    let mut request: sys::ibv_send_wr = unsafe { zeroed() };
    request.wr_id = wr_id.id;
    request.opcode = opcode;
    if wr_id.signalled {
        request.send_flags = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
    }
    request
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn the_tries_of_a_packet_take_about_the_link_timeout() {
        let codes = [100, 500, 3750, 4000, 30_000].map(|ms| ack_timeout(Duration::from_millis(ms)));
        assert_eq!(codes, [11, 14, 17, 17, 20]);
    }

    #[test]
    fn infiniband_goes_by_lid_unless_an_end_needs_a_route_header_and_roce_always_has_one() {
        let path = |fabric| Path { fabric, gid: Ipv6Addr::LOCALHOST };
        let ib = |lid, needs_grh| path(Fabric::InfiniBand { lid, needs_grh, name: 0 });
        let address = |path, remote| {
            let service_level = 3;
            let traffic_class = 106;
            let local = LocalPort {
                port: 2,
                path,
                gid_index: 7,
                pkey_index: 0,
                service_level,
                traffic_class,
                ack_timeout: 17,
            };
            let it = local.address_of(remote);
            assert_eq!(
                (it.port_num, it.sl, it.grh.sgid_index, it.grh.traffic_class),
                (2, 3, 7, 106)
            );
            (it.dlid, it.is_global)
        };
        assert_eq!(address(ib(4, false), ib(9, false)), (9, 0));
        assert_eq!(address(ib(4, true), ib(9, false)), (9, 1));
        assert_eq!(address(ib(4, false), ib(9, true)), (9, 1));
        assert_eq!(address(path(Fabric::RoceV2), path(Fabric::RoceV2)), (0, 1));
    }
}
