//! The extended calls of a queue pair, which build work requests step by step and then post all of
//! them or none.

use std::ffi::{c_int, c_void};

use rdma_mummy_sys::{
    self as sys, ibv_qp_create_send_ops_flags as Ops, ibv_qp_init_attr_mask as Mask,
};
use tensorlane_soft_roce::Atomic;
use tensorlane_soft_roce::engine::{Buffer, Operation, ScatterList, SendRequest};

use super::post::{array, check_entries, datagram, inline_data, request, scatter_list};
use super::queue_pair::create;
use crate::objects::{Domain, QueuePair, object};
use crate::refusal::{Outcome, given, or_errno, or_null, refusal, require};

type Qp = *mut sys::ibv_qp_ex;

/// The seven operations from WRITE to fetch-and-add, and the two of them that are SENDs.
const RELIABLE: u64 = 0x7f;
const DATAGRAM: u64 = (Ops::IBV_QP_EX_WITH_SEND.0 | Ops::IBV_QP_EX_WITH_SEND_WITH_IMM.0) as u64;

pub unsafe extern "C" fn create_qp_ex(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_qp_init_attr_ex,
) -> *mut sys::ibv_qp {
    or_null("ibv_create_qp_ex", || {
        // SAFETY: the program's attributes.
        let whole = given(unsafe { attr.as_ref() })?;
        let has = |bit: Mask| whole.comp_mask & bit.0 != 0;
        let known = Mask::IBV_QP_INIT_ATTR_PD
            | Mask::IBV_QP_INIT_ATTR_CREATE_FLAGS
            | Mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        let has_flags = has(Mask::IBV_QP_INIT_ATTR_CREATE_FLAGS) && whole.create_flags != 0;
        let is_plain = whole.comp_mask & !known.0 == 0 && !has_flags;
        require!(is_plain, EOPNOTSUPP, "there are no XRC domains, offloads or creation flags");
        require!(has(Mask::IBV_QP_INIT_ATTR_PD), EINVAL, "a queue pair needs a protection domain");
        let operations = has(Mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then_some(whole.send_ops_flags);
        let is_reliable = whole.qp_type == sys::ibv_qp_type::IBV_QPT_RC;
        let lacking = operations.unwrap_or(0) & !if is_reliable { RELIABLE } else { DATAGRAM };
        require!(lacking == 0, EOPNOTSUPP, "this queue pair lacks the operations {lacking:#x}");
        // SAFETY: the program's domain. The extended attributes begin with the plain ones, and the
        // program does not have the queue pair yet.
        let qp = unsafe {
            let domain = object::<Domain>(whole.pd)?;
            require!(domain.context == context, EINVAL, "the domain is of another context");
            &mut *create(domain, &mut *attr.cast(), operations)?.cast::<sys::ibv_qp_ex>()
        };
        qp.wr_start = Some(start);
        qp.wr_complete = Some(complete);
        qp.wr_abort = Some(abort);
        qp.wr_send = Some(send);
        qp.wr_send_imm = Some(send_imm);
        qp.wr_rdma_write = Some(rdma_write);
        qp.wr_rdma_write_imm = Some(rdma_write_imm);
        qp.wr_rdma_read = Some(rdma_read);
        qp.wr_atomic_cmp_swp = Some(atomic_cmp_swp);
        qp.wr_atomic_fetch_add = Some(atomic_fetch_add);
        qp.wr_set_ud_addr = Some(set_ud_addr);
        qp.wr_set_sge = Some(set_sge);
        qp.wr_set_sge_list = Some(set_sge_list);
        qp.wr_set_inline_data = Some(set_inline_data);
        qp.wr_set_inline_data_list = Some(set_inline_data_list);
        Ok(std::ptr::from_mut(qp).cast())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Option<&QueuePair>) -> Qp {
    or_null("ibv_qp_to_qp_ex", || {
        let qp = given(qp)?;
        require!(qp.operations.is_some(), EOPNOTSUPP, "it was made with no send_ops_flags");
        Ok(qp.raw.get())
    })
}

unsafe extern "C" fn start(qp: Qp) {
    // SAFETY: the program's queue pair, whose mutex began as zeros, which is unlocked.
    unsafe { libc::pthread_mutex_lock(&raw mut (*qp).qp_base.mutex) };
}

/// Ends what `start` began, and lets `finish` have what was built.
///
/// # Safety
///
/// As for [`edit`].
unsafe fn end(qp: Qp, finish: impl FnOnce(&QueuePair, Vec<SendRequest>) -> Outcome) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        let own = &*qp.cast::<QueuePair>();
        let outcome = own.built.get().replace(Ok(Vec::new())).and_then(|built| finish(own, built));
        libc::pthread_mutex_unlock(&raw mut (*qp).qp_base.mutex);
        outcome
    }
}

unsafe extern "C" fn abort(qp: Qp) {
    // SAFETY: the program has called `start`.
    let _ = unsafe { end(qp, |_, _| Ok(())) };
}

unsafe extern "C" fn complete(qp: Qp) -> c_int {
    let post = |qp: &QueuePair, built: Vec<SendRequest>| {
        let is_addressed = |it: &SendRequest| matches!(it.operation, Operation::Datagram { .. });
        require!(
            qp.is_reliable || built.iter().all(is_addressed),
            EINVAL,
            "a datagram has no address"
        );
        let mut state = qp.member.lock()?;
        state.adapter.read_clock();
        state.adapter.machine.check_room(qp.qpn, built.len())?;
        built
            .into_iter()
            .try_for_each(|request| state.adapter.machine.post_send(qp.qpn, request))?;
        state.ring_doorbell();
        Ok(())
    };
    // SAFETY: the program has called `start`.
    or_errno("ibv_wr_complete", || unsafe { end(qp, post) })
}

/// Changes what has been built. The first refusal is kept for `complete`.
///
/// # Safety
///
/// `qp` must be a queue pair for which this thread has called `start`.
unsafe fn edit(qp: Qp, change: impl FnOnce(&QueuePair, &mut Vec<SendRequest>) -> Outcome) {
    // SAFETY: the caller's promise.
    let qp = unsafe { &*qp.cast::<QueuePair>() };
    // SAFETY: by that promise this thread holds the mutex.
    let built = unsafe { &mut *qp.built.get() };
    if let Ok(requests) = built
        && let Err(refusal) = change(qp, requests)
    {
        *built = Err(refusal);
    }
}

/// Begins a work request, with the id and the flags that the program has set.
///
/// # Safety
///
/// As for [`edit`].
unsafe fn begin(raw: Qp, needed: Ops, operation: Operation) {
    // SAFETY: the caller's promise.
    unsafe {
        edit(raw, |qp, built| {
            let is_declared = qp.operations.unwrap_or(0) & u64::from(needed.0) != 0;
            require!(is_declared, EINVAL, "the operation {:#x} is not in send_ops_flags", needed.0);
            let buffer = Buffer::Registered(ScatterList::new());
            built.push(request(qp, (*raw).wr_id, (*raw).wr_flags, operation, buffer));
            Ok(())
        });
    }
}

/// Changes the latest work request.
///
/// # Safety
///
/// As for [`edit`].
unsafe fn set(qp: Qp, change: impl FnOnce(&QueuePair, &mut SendRequest) -> Outcome) {
    let none = || refusal!(EINVAL, "data or an address was set before any operation");
    // SAFETY: the caller's promise.
    unsafe { edit(qp, |qp, built| change(qp, built.last_mut().ok_or_else(none)?)) }
}

/// Defines the call that begins one kind of work request.
macro_rules! operation {
    ($name:ident($($argument:ident: $kind:ty),*), $needed:ident, $operation:expr) => {
        unsafe extern "C" fn $name(qp: Qp, $($argument: $kind),*) {
            let operation = $operation;
            // SAFETY: the program has called `start`.
            unsafe { begin(qp, Ops::$needed, operation) }
        }
    };
}

operation!(send(), IBV_QP_EX_WITH_SEND, Operation::Send { immediate: None });
operation!(
    send_imm(data: u32),
    IBV_QP_EX_WITH_SEND_WITH_IMM,
    Operation::Send { immediate: Some(u32::from_be(data)) }
);
operation!(
    rdma_write(rkey: u32, address: u64),
    IBV_QP_EX_WITH_RDMA_WRITE,
    Operation::Write { address, rkey, immediate: None }
);
operation!(
    rdma_write_imm(rkey: u32, address: u64, data: u32),
    IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
    Operation::Write { address, rkey, immediate: Some(u32::from_be(data)) }
);
operation!(
    rdma_read(rkey: u32, address: u64),
    IBV_QP_EX_WITH_RDMA_READ,
    Operation::Read { address, rkey }
);
operation!(
    atomic_cmp_swp(rkey: u32, address: u64, compare: u64, swap: u64),
    IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP,
    Operation::Atomic { address, rkey, operation: Atomic::CompareSwap { compare, swap } }
);
operation!(
    atomic_fetch_add(rkey: u32, address: u64, addend: u64),
    IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
    Operation::Atomic { address, rkey, operation: Atomic::FetchAdd(addend) }
);

unsafe extern "C" fn set_ud_addr(qp: Qp, handle: *mut sys::ibv_ah, qpn: u32, qkey: u32) {
    // SAFETY: the program has called `start`, and gives its address handle.
    unsafe {
        set(qp, |qp, request| match request.operation {
            Operation::Send { immediate } if !qp.is_reliable => {
                datagram(qp, handle, qpn, qkey, immediate).map(|it| request.operation = it)
            }
            _ => Err(refusal!(EINVAL, "only a datagram takes an address, and only one")),
        });
    }
}

unsafe extern "C" fn set_sge(qp: Qp, lkey: u32, addr: u64, length: u32) {
    // SAFETY: the program has called `start`, and the list has one entry.
    unsafe { set_sge_list(qp, 1, &sys::ibv_sge { addr, length, lkey }) }
}

unsafe extern "C" fn set_sge_list(qp: Qp, count: usize, entries: *const sys::ibv_sge) {
    // SAFETY: the program has called `start`, and gives its list.
    unsafe {
        set(qp, |qp, request| {
            let entries = array(entries, check_entries(count, qp.capacity.max_send_sge)?)?;
            request.buffer = Buffer::Registered(scatter_list(entries));
            Ok(())
        });
    }
}

unsafe extern "C" fn set_inline_data(qp: Qp, addr: *mut c_void, length: usize) {
    // SAFETY: the program has called `start`, and the list has one entry.
    unsafe { set_inline_data_list(qp, 1, &sys::ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_data_list(qp: Qp, count: usize, pieces: *const sys::ibv_data_buf) {
    // SAFETY: the program has called `start`, and gives its list of readable buffers.
    unsafe {
        set(qp, |qp, request| {
            let pieces =
                array(pieces, count)?.iter().map(|it| (it.addr.expose_provenance(), it.length));
            request.buffer = inline_data(qp, &request.operation, pieces)?;
            Ok(())
        });
    }
}
