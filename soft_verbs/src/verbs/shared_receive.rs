//! Shared receive queues.

use std::ffi::c_int;

use rdma_mummy_sys::{self as sys, ibv_srq_attr_mask as Mask};
use tensorlane_soft_roce::engine::ReceiveQueue;

use super::post::{blame, post_receives};
use crate::objects::{Domain, Kind, Membership, Raw, SharedReceiveQueue, Users, object, publish};
use crate::profile::PROFILE;
use crate::refusal::{Outcome, given, or_errno, or_null, require};
use crate::state::Subscriber;

fn check_depth(depth: u32) -> Outcome<usize> {
    let most = PROFILE.limits.max_srq_wr;
    let depth = depth as usize;
    require!(
        (1..=most).contains(&depth),
        EINVAL,
        "max_wr is {depth}, and must be from 1 to {most}"
    );
    Ok(depth)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_srq(
    domain: Option<&Domain>,
    init: Option<&mut sys::ibv_srq_init_attr>,
) -> *mut SharedReceiveQueue {
    or_null("ibv_create_srq", || {
        let domain = given(domain)?;
        let init = given(init)?;
        require!(PROFILE.limits.max_srq > 0, EOPNOTSUPP, "the device has no shared receive queues");
        let queue = ReceiveQueue::new(domain.id, check_depth(init.attr.max_wr)?, true);
        let max_sge = init.attr.max_sge.max(1);
        let most = PROFILE.limits.max_sge;
        require!(
            max_sge as usize <= most,
            EINVAL,
            "max_sge is {max_sge}, and can be at most {most}"
        );
        init.attr.max_sge = max_sge;
        let owner = &domain.member.owner;
        let member = Membership::new(owner, Kind::ReceiveQueue)?;
        let mut state = member.lock()?;
        let id = state.adapter.machine.shared.receive_queues.insert(queue);
        let fill = |raw: &mut sys::ibv_srq| {
            raw.context = domain.context;
            raw.srq_context = init.srq_context;
            raw.pd = domain.raw.get();
            raw.handle = id as u32;
        };
        // SAFETY: it is one of rdma-core's structs.
        let raw = unsafe { Raw::new(fill) };
        let users = Users::default();
        let srq =
            SharedReceiveQueue { raw, member, id, max_sge, users, _domain: domain.users.clone() };
        let srq = publish(srq);
        state.receive_queues.insert(id, Subscriber::new(owner, srq));
        Ok(srq)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(
    srq: Option<&SharedReceiveQueue>,
    attr: Option<&sys::ibv_srq_attr>,
    mask: u32,
) -> c_int {
    or_errno("ibv_modify_srq", || {
        let srq = given(srq)?;
        let attr = given(attr)?;
        let has = |bit: Mask| mask & bit.0 != 0;
        let known = Mask::IBV_SRQ_MAX_WR | Mask::IBV_SRQ_LIMIT;
        require!(mask & !known.0 == 0, EINVAL, "the mask {mask:#x} is unknown");
        let mut state = srq.member.lock()?;
        let queue = &mut state.adapter.machine.shared.receive_queues[srq.id];
        let depth =
            if has(Mask::IBV_SRQ_MAX_WR) { check_depth(attr.max_wr)? } else { queue.depth() };
        let limit = if has(Mask::IBV_SRQ_LIMIT) { attr.srq_limit as usize } else { queue.limit };
        require!(limit <= depth, EINVAL, "srq_limit is {limit}, which is above max_wr, {depth}");
        require!(queue.resize(depth), EINVAL, "the queue holds more than {depth} receives");
        queue.limit = limit;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(
    srq: Option<&SharedReceiveQueue>,
    attr: Option<&mut sys::ibv_srq_attr>,
) -> c_int {
    or_errno("ibv_query_srq", || {
        let srq = given(srq)?;
        let state = srq.member.lock()?;
        let queue = &state.adapter.machine.shared.receive_queues[srq.id];
        let max_wr = queue.depth() as u32;
        *given(attr)? =
            sys::ibv_srq_attr { max_wr, max_sge: srq.max_sge, srq_limit: queue.limit as u32 };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(pointer: *mut SharedReceiveQueue) -> c_int {
    or_errno("ibv_destroy_srq", || {
        // SAFETY: the program's queue.
        let srq = unsafe { object::<SharedReceiveQueue>(pointer) }?;
        srq.users.check_none("shared receive queue")?;
        if let Some(mut state) = srq.member.lock_if_live()? {
            state.adapter.machine.shared.receive_queues.remove(srq.id);
            state.receive_queues.remove(&srq.id);
            drop(state);
            srq.member.owner.events.forget("ibv_destroy_srq", pointer.addr());
        }
        // SAFETY: it was published, and the program does not use it again.
        drop(unsafe { Box::from_raw(pointer) });
        Ok(())
    })
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut sys::ibv_srq,
    first: *mut sys::ibv_recv_wr,
    bad: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: the program's queue, and its list of work requests.
    or_errno("ibv_post_srq_recv", || unsafe {
        let srq = object::<SharedReceiveQueue>(srq)?;
        let mut state = srq.member.lock().inspect_err(|_| blame(bad, first))?;
        let queue = &mut state.adapter.machine.shared.receive_queues[srq.id];
        post_receives(first, bad, srq.max_sge, |request| queue.post(request))
    })
}
