//! A reliable queue pair: its states, and posting to it.
#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::ptr;
use std::sync::Arc;

use rdma_mummy_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use smallvec::SmallVec;
use tensorlane_base::{Context, Result};

use super::context::check_status;
use super::memlock::explain;
use super::resources::{CompletionQueue, ENTRY, MemoryRegion, Owned, SLOT, SharedReceiveQueue};
use crate::rc::device::{
    QpAttributes, QpInfo, READ_DEPTH, ReadRequest, SEND_DEPTH, STAGED_DEPTH, WrId,
};
use crate::rc::path::{Fabric, Path};

/// The entries of a send queue.
pub const DEPTH: usize = SEND_DEPTH + READ_DEPTH;
/// A packet is retransmitted after 4.096 µs × 2^18, which is about a second, up to six times. Seven
/// is allowed, but rxe takes it to mean for ever.
const ACK_TIMEOUT: u8 = 18;
const RETRIES: u8 = 6;
/// Credits prevent RNR NAKs, unless the two ends have chosen different primary rails. The sender
/// then retries six times, every 0.49 s, which is timer code 31.
const RNR_RETRIES: u8 = 6;
const RNR_TIMER: u8 = 31;
const HOP_LIMIT: u8 = 255;

/// The local half of every address vector from one port.
#[derive(Clone, Copy, Debug)]
pub struct LocalPort {
    pub port: u8,
    pub path: Path,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub service_level: u8,
    pub traffic_class: u8,
}

pub struct QueuePair {
    qp: Owned<sys::ibv_qp, (Arc<SharedReceiveQueue>, Arc<CompletionQueue>)>,
    pub info: QpInfo,
    inline: usize,
    /// Buffers for messages that do not go inline, used in turn.
    staging: Option<MemoryRegion>,
    staged: usize,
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
    pub fn new(
        receives: &Arc<SharedReceiveQueue>,
        completions: &Arc<CompletionQueue>,
        local: &LocalPort,
        inline: usize,
    ) -> Result<Self> {
        // SAFETY: the attributes are plain data, and the objects that they name are kept as
        // parents.
        let qp = unsafe {
            let mut init: sys::ibv_qp_init_attr = zeroed();
            init.send_cq = completions.raw();
            init.recv_cq = completions.raw();
            init.srq = receives.raw();
            init.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            init.cap.max_send_wr = DEPTH as u32;
            init.cap.max_send_sge = 1;
            init.cap.max_inline_data = inline as u32;
            let raw = sys::ibv_create_qp(receives.parents.raw(), &mut init);
            Owned::new(raw, sys::ibv_destroy_qp, (receives.clone(), completions.clone()))
                .map_err(|cause| explain("make a queue pair", DEPTH * (ENTRY + inline), cause))?
        };
        // SAFETY: the queue pair is valid, and its number never changes.
        let qpn = unsafe { (*qp.raw()).qp_num };
        let psn = getrandom::u32().map_err(io::Error::from)? & 0xff_ffff;
        let info = QpInfo { qpn, psn };
        let queue = Self { qp, info, inline, staging: None, staged: 0 };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let initialised = queue.modify(State::IBV_QPS_INIT, mask, |attr| {
            attr.pkey_index = local.pkey_index;
            attr.port_num = local.port;
            attr.qp_access_flags = sys::ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
        });
        initialised.map(|()| queue).context(|| "cannot initialise a queue pair")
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

    /// Goes through ready-to-receive to ready-to-send.
    pub fn connect(&self, local: &LocalPort, attributes: &QpAttributes) -> Result<()> {
        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let mask = mask | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC;
        self.modify(State::IBV_QPS_RTR, mask | Mask::IBV_QP_MIN_RNR_TIMER, |attr| {
            attr.ah_attr = local.address_of(attributes.path);
            attr.path_mtu = attributes.mtu.ilog2() - 7;
            attr.dest_qp_num = attributes.remote.qpn;
            attr.rq_psn = attributes.remote.psn;
            attr.max_dest_rd_atomic = attributes.reads as u8;
            attr.min_rnr_timer = RNR_TIMER;
        })
        .context(|| "cannot find a route")?;
        let mask = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        let mask = mask | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(State::IBV_QPS_RTS, mask, |attr| {
            attr.timeout = ACK_TIMEOUT;
            attr.retry_cnt = RETRIES;
            attr.rnr_retry = RNR_RETRIES;
            attr.sq_psn = self.info.psn;
            attr.max_rd_atomic = attributes.reads as u8;
        })
        .context(|| "cannot make a queue pair ready to send")
    }

    /// Moves to the error state, which stops all traffic. EIO means that the device has been
    /// removed, so traffic has stopped too.
    pub fn stop(&self) -> io::Result<()> {
        let stopped = self.modify(State::IBV_QPS_ERR, Mask(0), |_| ());
        stopped.or_else(|it| if it.raw_os_error() == Some(libc::EIO) { Ok(()) } else { Err(it) })
    }

    pub fn carries_messages(&self) -> bool {
        self.staging.is_some()
    }

    pub fn set_staging(&mut self, staging: MemoryRegion) {
        self.staging = Some(staging);
    }

    /// The caller has fewer than [`STAGED_DEPTH`] staged SENDs in flight, so the next buffer is
    /// free.
    #[inline]
    pub fn send(&mut self, wr_id: WrId, immediate: u32, message: &[u8]) -> io::Result<()> {
        let mut request = request(wr_id, sys::ibv_wr_opcode::IBV_WR_SEND_WITH_IMM);
        request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
        let mut sge = if message.len() <= self.inline {
            request.send_flags |= sys::ibv_send_flags::IBV_SEND_INLINE.0;
            let addr = message.as_ptr().expose_provenance() as u64;
            sys::ibv_sge { addr, length: message.len() as u32, lkey: 0 }
        } else {
            let staging = self.staging.as_ref().ok_or(io::ErrorKind::NotConnected)?;
            self.staged = (self.staged + 1) % STAGED_DEPTH;
            assert!(message.len() <= SLOT);
            let (sge, start) = staging.range(self.staged * SLOT, message.len());
            // SAFETY: the range is in one slot, with which the NIC has finished, and to which no
            // reference exists.
            unsafe { start.copy_from_nonoverlapping(message.as_ptr(), message.len()) };
            sge
        };
        // To some hardware an entry of length 0 means 2 GiB.
        request.sg_list = &mut sge;
        request.num_sge = (!message.is_empty()).into();
        // SAFETY: inline bytes are copied during the call, and staged ones outlive the queue pair.
        unsafe {
            check_status(sys::ibv_post_send(self.qp.raw(), &mut request, &mut ptr::null_mut()))
        }
    }

    /// Posts `chain` with one ring of the doorbell.
    ///
    /// # Safety
    ///
    /// As for `Device::read`.
    #[inline]
    pub unsafe fn read<'a>(
        &mut self,
        chain: &[ReadRequest],
        memory: impl Fn(u64) -> &'a MemoryRegion,
    ) -> io::Result<()> {
        let entry = |read: &ReadRequest| {
            let mut request = request(read.wr_id, sys::ibv_wr_opcode::IBV_WR_RDMA_READ);
            request.wr.rdma = sys::rdma_t { remote_addr: read.from.address, rkey: read.from.rkey };
            (request, memory(read.region).range(read.offset, read.len).0)
        };
        let mut entries: SmallVec<[_; 4]> = chain.iter().map(entry).collect();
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
