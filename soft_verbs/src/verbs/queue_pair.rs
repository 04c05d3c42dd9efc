//! Making and destroying queue pairs.

use std::ffi::c_int;
use std::mem::zeroed;
use std::sync::{Arc, Mutex};

use rdma_mummy_sys::{self as sys, ibv_qp_type::*};
use tensorlane_soft_roce::engine::{QpInit, ReceiveQueue};

use crate::objects::{
    CompletionQueue, Domain, Kind, Membership, QueuePair, Raw, SharedReceiveQueue, object, publish,
};
use crate::profile::PROFILE;
use crate::refusal::{Outcome, given, or_errno, or_null, refusal, require};
use crate::state::Subscriber;

/// What a queue pair gets when it asks for `asked`. The device rounds nothing up, so that a program
/// which relies on that finds out.
fn capacity(asked: sys::ibv_qp_cap, has_shared_receives: bool) -> Outcome<sys::ibv_qp_cap> {
    let limits = &PROFILE.limits;
    let mut given = asked;
    given.max_send_sge = asked.max_send_sge.max(1);
    given.max_recv_sge = if has_shared_receives { 0 } else { asked.max_recv_sge.max(1) };
    given.max_recv_wr = if has_shared_receives { 0 } else { asked.max_recv_wr };
    for (name, value, most) in [
        ("max_send_wr", given.max_send_wr, limits.max_qp_wr),
        ("max_recv_wr", given.max_recv_wr, limits.max_qp_wr),
        ("max_send_sge", given.max_send_sge, limits.max_sge),
        ("max_recv_sge", given.max_recv_sge, limits.max_sge),
        ("max_inline_data", given.max_inline_data, limits.max_inline_data),
    ] {
        require!(value as usize <= most, EINVAL, "{name} is {value}, and can be at most {most}");
    }
    Ok(given)
}

/// # Safety
///
/// The queues that `init` names must be null or alive.
pub unsafe fn create(
    domain: &Domain,
    init: &mut sys::ibv_qp_init_attr,
    operations: Option<u64>,
) -> Outcome<*mut QueuePair> {
    let kind = init.qp_type;
    require!(
        matches!(kind, IBV_QPT_RC | IBV_QPT_UD),
        EOPNOTSUPP,
        "there are only RC and UD queue pairs"
    );
    let no_queue = |_| refusal!(EINVAL, "a queue pair needs both its completion queues");
    // SAFETY: the caller's promise.
    let cq = |pointer| unsafe { object::<CompletionQueue>(pointer) }.map_err(no_queue);
    let send_cq = cq(init.send_cq)?;
    let recv_cq = cq(init.recv_cq)?;
    // SAFETY: the caller's promise.
    let srq = unsafe { object::<SharedReceiveQueue>(init.srq) }.ok();
    let owner = &domain.member.owner;
    for queue in [&send_cq.member, &recv_cq.member].into_iter().chain(srq.map(|it| &it.member)) {
        require!(Arc::ptr_eq(&queue.owner, owner), EINVAL, "a queue is of another context");
        queue.check()?;
    }
    let capacity = capacity(init.cap, srq.is_some())?;
    let member = Membership::new(owner, Kind::QueuePair)?;
    let mut state = member.lock()?;
    let receive_queues = &mut state.adapter.machine.shared.receive_queues;
    let own_queue = || ReceiveQueue::new(domain.id, capacity.max_recv_wr as usize, false);
    let receive_queue = srq.map_or_else(|| receive_queues.insert(own_queue()), |srq| srq.id);
    let is_reliable = kind == IBV_QPT_RC;
    let Some(qpn) = state.adapter.create_qp(QpInit {
        is_reliable,
        domain: domain.id,
        send_cq: send_cq.id,
        recv_cq: recv_cq.id,
        receive_queue,
        send_depth: capacity.max_send_wr as usize,
    }) else {
        if srq.is_none() {
            state.adapter.machine.shared.receive_queues.remove(receive_queue);
        }
        return Err(refusal!(ENOMEM, "this process has used all its queue pair numbers"));
    };
    init.cap = capacity;
    let fill = |whole: &mut sys::ibv_qp_ex| {
        let raw = &mut whole.qp_base;
        raw.context = domain.context;
        raw.qp_context = init.qp_context;
        raw.pd = domain.raw.get();
        raw.send_cq = init.send_cq;
        raw.recv_cq = init.recv_cq;
        raw.srq = init.srq;
        raw.handle = qpn;
        raw.qp_num = qpn;
        raw.qp_type = kind;
    };
    let parents = [&domain.users, &send_cq.users, &recv_cq.users];
    let qp = publish(QueuePair {
        // SAFETY: it is one of rdma-core's structs.
        raw: unsafe { Raw::new(fill) },
        member,
        qpn,
        domain: domain.id,
        is_reliable,
        has_shared_receives: srq.is_some(),
        signals_all: init.sq_sig_all != 0,
        capacity,
        operations,
        // SAFETY: it holds only integers.
        attributes: Mutex::new(unsafe { zeroed() }),
        built: Ok(Vec::new()).into(),
        _parents: parents.into_iter().chain(srq.map(|it| &it.users)).cloned().collect(),
    });
    state.queue_pairs.insert(qpn, Subscriber::new(owner, qp));
    Ok(qp)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(
    domain: Option<&Domain>,
    init: Option<&mut sys::ibv_qp_init_attr>,
) -> *mut QueuePair {
    // SAFETY: the program's queues.
    or_null("ibv_create_qp", || unsafe { create(given(domain)?, given(init)?, None) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(pointer: *mut QueuePair) -> c_int {
    or_errno("ibv_destroy_qp", || {
        // SAFETY: the program's queue pair.
        let qp = unsafe { object::<QueuePair>(pointer) }?;
        if let Some(mut state) = qp.member.lock_if_live()? {
            state.adapter.machine.destroy(qp.qpn);
            state.queue_pairs.remove(&qp.qpn);
            state.ring_doorbell();
            drop(state);
            qp.member.owner.events.forget("ibv_destroy_qp", pointer.addr());
        }
        // SAFETY: it was published, and the program does not use it again.
        drop(unsafe { Box::from_raw(pointer) });
        Ok(())
    })
}

/// Only the last byte of a packet is sure to land after the others.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order() -> c_int {
    0
}
