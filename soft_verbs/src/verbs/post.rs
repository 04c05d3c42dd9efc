//! Posting work requests, and what a device refuses at once.

use std::ffi::c_int;
use std::ptr;

use rdma_mummy_sys::{self as sys, ibv_send_flags as Flags, ibv_wr_opcode::*};
use tensorlane_soft_roce::engine::{
    Buffer, Destination, Operation, PostError, ReceiveRequest, ScatterList, SendRequest, Sge,
};
use tensorlane_soft_roce::{Atomic, NUMBER_MASK};

use super::transition::state_name;
use crate::objects::{AddressHandle, QueuePair, object};
use crate::refusal::{Outcome, Refusal, or_errno, refusal, require};

impl From<PostError> for Refusal {
    #[cold]
    fn from(error: PostError) -> Self {
        match error {
            PostError::Full(depth) => refusal!(
                ENOMEM,
                "the queue is full with {depth} work requests; a place is free only once its \
                 completion, or a later one, has been polled"
            ),
            PostError::State(state) => {
                refusal!(EINVAL, "the queue pair is in the state {}", state_name(state))
            }
        }
    }
}

/// The program's array of `count` items.
///
/// # Safety
///
/// It must be null or have that many, and outlive the result.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> Outcome<&'a [T]> {
    require!(count == 0 || !start.is_null(), EINVAL, "a list of {count} entries is null");
    // SAFETY: the caller's promise.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } })
}

#[inline]
pub fn check_entries(count: usize, most: u32) -> Outcome<usize> {
    require!(
        count <= most as usize,
        EINVAL,
        "{} scatter entries are more than the queue's {most}",
        count as isize
    );
    Ok(count)
}

#[inline]
pub fn scatter_list(entries: &[sys::ibv_sge]) -> ScatterList {
    entries
        .iter()
        .map(|it| Sge { address: it.addr, len: it.length as usize, key: it.lkey })
        .collect()
}

/// A copy of these pieces, each an address and a length.
///
/// # Safety
///
/// Each must be readable.
#[inline]
pub unsafe fn inline_data(
    qp: &QueuePair,
    operation: &Operation,
    pieces: impl Iterator<Item = (usize, usize)> + Clone,
) -> Outcome<Buffer> {
    let most = qp.capacity.max_inline_data as usize;
    let len = pieces.clone().fold(0, |sum: usize, (_, len)| sum.saturating_add(len));
    require!(!operation.fetches(), EINVAL, "a READ or an atomic cannot be inline");
    require!(len <= most, EINVAL, "{len} bytes inline are more than max_inline_data, {most}");
    let mut bytes = Vec::with_capacity(len);
    for (address, len) in pieces {
        // SAFETY: the caller's promise.
        bytes.extend_from_slice(unsafe { array(ptr::with_exposed_provenance(address), len) }?);
    }
    Ok(Buffer::Inline(bytes))
}

/// A SEND on a datagram queue pair.
///
/// # Safety
///
/// `handle` must be null or an address handle.
#[inline]
pub unsafe fn datagram(
    qp: &QueuePair,
    handle: *mut sys::ibv_ah,
    qpn: u32,
    qkey: u32,
    immediate: Option<u32>,
) -> Outcome<Operation> {
    // SAFETY: the caller's promise.
    let handle = unsafe { object::<AddressHandle>(handle) }
        .map_err(|_| refusal!(EINVAL, "a datagram needs an address handle"))?;
    require!(
        handle.domain == qp.domain,
        EINVAL,
        "the address handle is of another protection domain"
    );
    let to = Box::new(Destination { flow: handle.flow, qpn: qpn & NUMBER_MASK, qkey });
    Ok(Operation::Datagram { to, immediate })
}

#[inline]
pub fn request(
    qp: &QueuePair,
    id: u64,
    flags: u32,
    operation: Operation,
    buffer: Buffer,
) -> SendRequest {
    let has = |flag: Flags| flags & flag.0 != 0;
    SendRequest {
        id,
        operation,
        buffer,
        signalled: qp.signals_all || has(Flags::IBV_SEND_SIGNALED),
        solicited: has(Flags::IBV_SEND_SOLICITED),
        fenced: has(Flags::IBV_SEND_FENCE),
    }
}

/// # Safety
///
/// The members of `wr` that its opcode calls for must be set.
#[inline]
unsafe fn convert(qp: &QueuePair, wr: &sys::ibv_send_wr) -> Outcome<SendRequest> {
    let opcode = wr.opcode;
    // SAFETY: the caller's promise.
    unsafe {
        let immediate = matches!(opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM)
            .then(|| u32::from_be(wr.imm_data_invalidated_rkey_union.imm_data));
        let atomic = |operation| {
            let sys::atomic_t { remote_addr, rkey, .. } = wr.wr.atomic;
            Operation::Atomic { address: remote_addr, rkey, operation }
        };
        let operation = match opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if qp.is_reliable => Operation::Send { immediate },
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                let sys::ud_t { ah, remote_qpn, remote_qkey } = wr.wr.ud;
                datagram(qp, ah, remote_qpn, remote_qkey, immediate)?
            }
            _ if !qp.is_reliable => {
                return Err(refusal!(EINVAL, "a datagram queue pair can only SEND"));
            }
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => Operation::Write {
                address: wr.wr.rdma.remote_addr,
                rkey: wr.wr.rdma.rkey,
                immediate,
            },
            IBV_WR_RDMA_READ => {
                Operation::Read { address: wr.wr.rdma.remote_addr, rkey: wr.wr.rdma.rkey }
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => atomic(Atomic::FetchAdd(wr.wr.atomic.compare_add)),
            IBV_WR_ATOMIC_CMP_AND_SWP => atomic(Atomic::CompareSwap {
                compare: wr.wr.atomic.compare_add,
                swap: wr.wr.atomic.swap,
            }),
            _ => return Err(refusal!(EINVAL, "the opcode {opcode} is not supported")),
        };
        let entries =
            array(wr.sg_list, check_entries(wr.num_sge as usize, qp.capacity.max_send_sge)?)?;
        let buffer = match wr.send_flags & Flags::IBV_SEND_INLINE.0 {
            0 => Buffer::Registered(scatter_list(entries)),
            _ => inline_data(
                qp,
                &operation,
                entries.iter().map(|it| (it.addr as usize, it.length as usize)),
            )?,
        };
        Ok(request(qp, wr.wr_id, wr.send_flags, operation, buffer))
    }
}

/// Tells the program which work request was the first not to be posted.
///
/// # Safety
///
/// `bad` must be null or writable.
pub unsafe fn blame<T>(bad: *mut *mut T, wr: *mut T) {
    if !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(wr) };
    }
}

pub unsafe extern "C" fn post_send(
    qp: *mut sys::ibv_qp,
    mut next: *mut sys::ibv_send_wr,
    bad: *mut *mut sys::ibv_send_wr,
) -> c_int {
    // SAFETY: the program's queue pair, and its list of work requests.
    or_errno("ibv_post_send", || unsafe {
        let qp = object::<QueuePair>(qp)?;
        let mut state = qp.member.lock().inspect_err(|_| blame(bad, next))?;
        state.adapter.read_clock();
        let mut post = || {
            while let Some(wr) = next.as_ref() {
                state.adapter.machine.post_send(qp.qpn, convert(qp, wr)?)?;
                next = wr.next;
            }
            Ok(())
        };
        let outcome = post();
        state.ring_doorbell();
        outcome.inspect_err(|_| blame(bad, next))
    })
}

/// Gives `post` each receive of a list.
///
/// # Safety
///
/// `next` must be such a list, and `bad` null or writable.
#[inline]
pub unsafe fn post_receives(
    mut next: *mut sys::ibv_recv_wr,
    bad: *mut *mut sys::ibv_recv_wr,
    max_sge: u32,
    mut post: impl FnMut(ReceiveRequest) -> Result<(), PostError>,
) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(wr) = next.as_ref() {
            let entries =
                check_entries(wr.num_sge as usize, max_sge).and_then(|it| array(wr.sg_list, it));
            let posted = entries.and_then(|it| {
                Ok(post(ReceiveRequest { id: wr.wr_id, buffer: scatter_list(it) })?)
            });
            posted.inspect_err(|_| blame(bad, next))?;
            next = wr.next;
        }
    }
    Ok(())
}

pub unsafe extern "C" fn post_recv(
    qp: *mut sys::ibv_qp,
    first: *mut sys::ibv_recv_wr,
    bad: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: the program's queue pair, and its list of work requests.
    or_errno("ibv_post_recv", || unsafe {
        let qp = object::<QueuePair>(qp)?;
        let lock = || {
            require!(!qp.has_shared_receives, EINVAL, "the queue pair has a shared receive queue");
            qp.member.lock()
        };
        let mut state = lock().inspect_err(|_| blame(bad, first))?;
        let machine = &mut state.adapter.machine;
        let max_sge = qp.capacity.max_recv_sge;
        let outcome = post_receives(first, bad, max_sge, |it| machine.post_receive(qp.qpn, it));
        // A queue pair that has failed completes them at once.
        if !machine.shared.events.is_empty() {
            state.ring_doorbell();
        }
        outcome
    })
}
