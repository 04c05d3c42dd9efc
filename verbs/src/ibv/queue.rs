//! A reliable queue pair: its states, and posting to it.
#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::ptr;
use std::sync::Arc;

use rdma_mummy_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use smallvec::SmallVec;
use tensorlane_base::{Context, Result};

use super::context::done;
use super::memlock::explain;
use super::resources::{Completions, ENTRY, Memory, Owned, SLOT, SharedQueue};
use crate::rc::address::{Fabric, Path};
use crate::rc::device::{Numbers, Piece, READ_DEPTH, SEND_DEPTH, STAGED_DEPTH, Terms, Ticket};

/// The entries of a send queue.
pub const DEPTH: usize = SEND_DEPTH + READ_DEPTH;
/// A packet is sent again after 4.096 µs × 2^18, about a second, and six times. Seven is allowed, but
/// rxe takes it to mean for ever.
const ACK_TIMEOUT: u8 = 18;
const RETRIES: u8 = 6;
/// Credits keep a receiver ready, unless the two ends have chosen different rails for messages. The
/// sender then retries six times, every 0.49 s (31).
const NOT_READY: (u8, u8) = (6, 31);
const HOP_LIMIT: u8 = 255;

/// Our side of every path from one port.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub port: u8,
    pub path: Path,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub service_level: u8,
    pub traffic_class: u8,
}

pub struct Queue {
    qp: Owned<sys::ibv_qp, (Arc<SharedQueue>, Arc<Completions>)>,
    pub numbers: Numbers,
    inline: usize,
    /// Buffers for messages that do not go inline, used in turn.
    staging: Option<Memory>,
    staged: usize,
}

impl Source {
    fn address_of(&self, far: Path) -> sys::ibv_ah_attr {
        let (dlid, is_global) = match (self.path.fabric, far.fabric) {
            (
                Fabric::InfiniBand { needs_grh: here, .. },
                Fabric::InfiniBand { lid, needs_grh, .. },
            ) => (lid, here || needs_grh),
            _ => (0, true),
        };
        let grh = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: far.gid.octets() },
            // The kernel then spreads connections over UDP source ports by their queue numbers.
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

impl Queue {
    /// A queue pair in the INIT state, whose peer will be able to read and not to write.
    pub fn new(
        receives: &Arc<SharedQueue>,
        completions: &Arc<Completions>,
        source: &Source,
        inline: usize,
    ) -> Result<Self> {
        // SAFETY: the attributes are plain data, and the objects that they name are kept as parents.
        let (qp, queue) = unsafe {
            let mut init: sys::ibv_qp_init_attr = zeroed();
            init.send_cq = completions.raw();
            init.recv_cq = completions.raw();
            init.srq = receives.raw();
            init.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            init.cap.max_send_wr = DEPTH as u32;
            init.cap.max_send_sge = 1;
            init.cap.max_inline_data = inline as u32;
            let raw = sys::ibv_create_qp(receives.parents.raw(), &mut init);
            let qp = Owned::new(raw, sys::ibv_destroy_qp, (receives.clone(), completions.clone()))
                .map_err(|cause| explain("make a queue pair", DEPTH * (ENTRY + inline), cause))?;
            (qp, (*raw).qp_num)
        };
        let first_psn = getrandom::u32().map_err(io::Error::from)? & 0xff_ffff;
        let numbers = Numbers { queue, first_psn };
        let queue = Self { qp, numbers, inline, staging: None, staged: 0 };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let initialised = queue.change(State::IBV_QPS_INIT, mask, |attr| {
            attr.pkey_index = source.pkey_index;
            attr.port_num = source.port;
            attr.qp_access_flags = sys::ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
        });
        initialised.map(|()| queue).context(|| "cannot initialise a queue pair")
    }

    fn change(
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
            done(sys::ibv_modify_qp(self.qp.raw(), &mut attr, (mask | Mask::IBV_QP_STATE).0 as _))
        }
    }

    /// Goes through ready-to-receive to ready-to-send.
    pub fn connect(&self, source: &Source, terms: &Terms) -> Result<()> {
        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let mask = mask | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC;
        self.change(State::IBV_QPS_RTR, mask | Mask::IBV_QP_MIN_RNR_TIMER, |attr| {
            attr.ah_attr = source.address_of(terms.path);
            attr.path_mtu = terms.mtu.ilog2() - 7;
            attr.dest_qp_num = terms.numbers.queue;
            attr.rq_psn = terms.numbers.first_psn;
            attr.max_dest_rd_atomic = terms.reads as u8;
            attr.min_rnr_timer = NOT_READY.1;
        })
        .context(|| "cannot find a route")?;
        let mask = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        let mask = mask | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.change(State::IBV_QPS_RTS, mask, |attr| {
            attr.timeout = ACK_TIMEOUT;
            attr.retry_cnt = RETRIES;
            attr.rnr_retry = NOT_READY.0;
            attr.sq_psn = self.numbers.first_psn;
            attr.max_rd_atomic = terms.reads as u8;
        })
        .context(|| "cannot make a queue pair ready to send")
    }

    /// Stops all traffic. EIO says that the device has gone, which has done the same.
    pub fn halt(&self) -> io::Result<()> {
        let halted = self.change(State::IBV_QPS_ERR, Mask(0), |_| ());
        halted.or_else(|it| if it.raw_os_error() == Some(libc::EIO) { Ok(()) } else { Err(it) })
    }

    pub fn carries_messages(&self) -> bool {
        self.staging.is_some()
    }

    pub fn set_staging(&mut self, staging: Memory) {
        self.staging = Some(staging);
    }

    /// The caller keeps to [`STAGED_DEPTH`], so the buffer whose turn it is has been sent.
    #[inline]
    pub fn send(&mut self, ticket: Ticket, immediate: u32, message: &[u8]) -> io::Result<()> {
        let mut request = request(ticket, sys::ibv_wr_opcode::IBV_WR_SEND_WITH_IMM);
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
        unsafe { done(sys::ibv_post_send(self.qp.raw(), &mut request, &mut ptr::null_mut())) }
    }

    /// Posts `chain` with one ring of the doorbell.
    ///
    /// # Safety
    ///
    /// As for `Device::read`.
    #[inline]
    pub unsafe fn read<'a>(
        &mut self,
        chain: &[Piece],
        memory: impl Fn(u64) -> &'a Memory,
    ) -> io::Result<()> {
        let entry = |piece: &Piece| {
            let mut request = request(piece.ticket, sys::ibv_wr_opcode::IBV_WR_RDMA_READ);
            request.wr.rdma =
                sys::rdma_t { remote_addr: piece.from.address, rkey: piece.from.rkey };
            (request, memory(piece.region).range(piece.offset, piece.len).0)
        };
        let mut entries: SmallVec<[_; 4]> = chain.iter().map(entry).collect();
        let mut next = ptr::null_mut();
        for (request, sge) in entries.iter_mut().rev() {
            request.next = next;
            request.sg_list = sge;
            request.num_sge = 1;
            next = request;
        }
        // SAFETY: the list is valid during the call, and the caller answers for the destinations.
        unsafe { done(sys::ibv_post_send(self.qp.raw(), next, &mut ptr::null_mut())) }
    }
}

#[inline]
fn request(ticket: Ticket, opcode: sys::ibv_wr_opcode::Type) -> sys::ibv_send_wr {
    // SAFETY: it holds only integers and raw pointers.
    let mut request: sys::ibv_send_wr = unsafe { zeroed() };
    request.wr_id = ticket.id;
    request.opcode = opcode;
    if ticket.signalled {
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
        let address = |path, far| {
            let service_level = 3;
            let traffic_class = 106;
            let source =
                Source { port: 2, path, gid_index: 7, pkey_index: 0, service_level, traffic_class };
            let it = source.address_of(far);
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
