//! An id's queue pair and queues, and the attributes that its connection calls for.

use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr;

use rdma_mummy_sys::{self as sys, ibv_qp_init_attr_mask as InitMask, ibv_qp_state::*};
use tensorlane_soft_roce::engine::{Access, QpState};

use super::id::Id;
use crate::connections::IdState;
use crate::objects::object;
use crate::profile::PROFILE;
use crate::refusal::{Outcome, given, made, or_minus_one, refusal, require, succeeded};
use crate::verbs::address::address_vector;
use crate::verbs::builder::create_qp_ex;
use crate::verbs::completion::{
    ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq,
};
use crate::verbs::device::mtu_code;
use crate::verbs::queue_pair::ibv_destroy_qp;
use crate::verbs::shared_receive::{ibv_create_srq, ibv_destroy_srq};
use crate::verbs::transition::{Mask, ibv_modify_qp, masks};

/// Sets the attributes for the state that `attr` names, and gives their mask. They are those that
/// the kernel's connection manager would give.
fn attributes(entry: &IdState, attr: &mut sys::ibv_qp_attr) -> Outcome<Mask> {
    let port = entry.port.ok_or_else(|| refusal!(EINVAL, "the id has no device yet"))?;
    let port_num = PROFILE.port_number(port);
    let connected = entry.peer.as_ref().zip(entry.flow);
    let (from, to) = match (attr.qp_state, connected) {
        (IBV_QPS_INIT, _) => {
            let mut access = Access::empty();
            access.set(Access::REMOTE_WRITE, connected.is_some());
            let serves = connected.is_some() && entry.responder_resources > 0;
            access.set(Access::REMOTE_READ | Access::REMOTE_ATOMIC, serves);
            attr.qp_access_flags = access.bits();
            attr.pkey_index = 0;
            attr.port_num = port_num;
            (QpState::Reset, QpState::Init)
        }
        (IBV_QPS_RTR, Some((peer, flow))) => {
            attr.ah_attr = address_vector(port_num, flow.to.ip(), entry.traffic_class);
            attr.path_mtu = mtu_code(entry.mtu);
            attr.dest_qp_num = peer.qpn;
            attr.rq_psn = entry.psn;
            attr.max_dest_rd_atomic = entry.responder_resources.min(max_reads());
            attr.min_rnr_timer = 0;
            (QpState::Init, QpState::ReadyToReceive)
        }
        (IBV_QPS_RTS, Some((peer, _))) => {
            attr.sq_psn = peer.psn;
            attr.timeout = entry.ack_timeout;
            attr.retry_cnt = entry.retry_count;
            attr.rnr_retry = peer.rnr_retry_count;
            attr.max_rd_atomic = entry.initiator_depth.min(max_reads());
            (QpState::ReadyToReceive, QpState::ReadyToSend)
        }
        (state, _) => {
            return Err(refusal!(EINVAL, "the id has no attributes for the state {state} yet"));
        }
    };
    Ok(Mask::STATE | given(masks(from, to, true))?.0)
}

pub fn max_reads() -> u8 {
    PROFILE.limits.max_qp_rd_atom as u8
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    id: Option<&Id>,
    attr: Option<&mut sys::ibv_qp_attr>,
    mask: Option<&mut u32>,
) -> c_int {
    or_minus_one("rdma_init_qp_attr", || {
        *given(mask)? = given(id)?.with(|entry| attributes(entry, given(attr)?))?.bits();
        Ok(())
    })
}

/// Takes the id's queue pair, if it has one, through these states.
pub fn move_qp(id: &Id, states: &[sys::ibv_qp_state::Type]) -> Outcome {
    // SAFETY: an id's queue pair is null or alive.
    let qp = unsafe { object(id.qp()) }.ok();
    // SAFETY: the attributes are only integers.
    let mut attr: sys::ibv_qp_attr = unsafe { zeroed() };
    for &state in states.iter().filter(|_| qp.is_some()) {
        attr.qp_state = state;
        let mask = match state {
            IBV_QPS_ERR => Mask::STATE,
            _ => id.with(|entry| attributes(entry, &mut attr))?,
        };
        succeeded(ibv_modify_qp(qp, Some(&attr), mask.bits()))?;
    }
    Ok(())
}

/// Gives an id a completion queue with a channel of its own, unless it has one.
///
/// # Safety
///
/// `context` must be open.
unsafe fn provide_cq(
    id: &Id,
    context: *mut sys::ibv_context,
    depth: u32,
    channel: &mut *mut sys::ibv_comp_channel,
    cq: &mut *mut sys::ibv_cq,
) -> Outcome<*mut sys::ibv_cq> {
    if cq.is_null() {
        // SAFETY: the caller's promise, and a new channel.
        unsafe {
            let new = made(ibv_create_comp_channel(context))?;
            *channel = new.cast();
            let depth = depth.max(1) as c_int;
            *cq = made(ibv_create_cq(context, depth, id.raw.get().cast(), new.as_ref(), 0))?.cast();
        }
    }
    Ok(*cq)
}

/// Destroys the completion queues that `provide_cq` made.
fn destroy_cqs(raw: &mut sys::rdma_cm_id) {
    for (channel, cq) in
        [(&mut raw.send_cq_channel, &mut raw.send_cq), (&mut raw.recv_cq_channel, &mut raw.recv_cq)]
    {
        // SAFETY: each is null or was made for the id, which forgets it here.
        unsafe {
            if !cq.is_null() {
                ibv_destroy_cq(std::mem::take(cq).cast());
            }
            if !channel.is_null() {
                ibv_destroy_comp_channel(std::mem::take(channel).cast());
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(
    id: Option<&Id>,
    init: Option<&mut sys::ibv_qp_init_attr_ex>,
) -> c_int {
    or_minus_one("rdma_create_qp", || {
        let id = given(id)?;
        let init = given(init)?;
        // SAFETY: it is not used once `move_qp` has been called.
        let raw = unsafe { id.fields() };
        require!(!raw.verbs.is_null(), EINVAL, "the id has no device yet");
        require!(raw.qp.is_null(), EINVAL, "the id has a queue pair already");
        require!(init.qp_type == raw.qp_type, EINVAL, "the id is for a reliable connection");
        if init.comp_mask & InitMask::IBV_QP_INIT_ATTR_PD.0 == 0 || init.pd.is_null() {
            init.comp_mask |= InitMask::IBV_QP_INIT_ATTR_PD.0;
            init.pd = raw.pd;
        }
        if init.srq.is_null() {
            init.srq = raw.srq;
        }
        // SAFETY: the id's context, and the program's attributes.
        let mut create = || unsafe {
            let context = raw.verbs;
            if init.send_cq.is_null() {
                let depth = init.cap.max_send_wr;
                init.send_cq =
                    provide_cq(id, context, depth, &mut raw.send_cq_channel, &mut raw.send_cq)?;
            }
            if init.recv_cq.is_null() {
                let depth = init.cap.max_recv_wr;
                init.recv_cq =
                    provide_cq(id, context, depth, &mut raw.recv_cq_channel, &mut raw.recv_cq)?;
            }
            raw.qp = made(create_qp_ex(context, init))?;
            raw.pd = init.pd;
            Ok(())
        };
        create()
            .and_then(|()| move_qp(id, &[IBV_QPS_INIT]))
            .inspect_err(|_| rdma_destroy_qp(Some(id)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp(
    id: Option<&Id>,
    domain: *mut sys::ibv_pd,
    init: Option<&mut sys::ibv_qp_init_attr>,
) -> c_int {
    // SAFETY: the extended attributes begin with the plain ones, and zeros are valid for the rest.
    or_minus_one("rdma_create_qp", || unsafe {
        let init = given(init)?;
        let mut whole: sys::ibv_qp_init_attr_ex = zeroed();
        ptr::from_mut(&mut whole).cast::<sys::ibv_qp_init_attr>().write(*init);
        whole.comp_mask = InitMask::IBV_QP_INIT_ATTR_PD.0;
        whole.pd = domain;
        succeeded(rdma_create_qp_ex(id, Some(&mut whole)))?;
        *init = ptr::from_ref(&whole).cast::<sys::ibv_qp_init_attr>().read();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_qp(id: Option<&Id>) {
    // SAFETY: nothing here makes another reference.
    let Some(raw) = id.map(|id| unsafe { id.fields() }) else { return };
    if !raw.qp.is_null() {
        // SAFETY: it is the id's, which forgets it here.
        unsafe { ibv_destroy_qp(std::mem::take(&mut raw.qp).cast()) };
    }
    destroy_cqs(raw);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(
    id: Option<&Id>,
    domain: *mut sys::ibv_pd,
    init: Option<&mut sys::ibv_srq_init_attr>,
) -> c_int {
    // SAFETY: nothing here makes another reference to the id, and the domain is alive.
    or_minus_one("rdma_create_srq", || unsafe {
        let raw = given(id)?.fields();
        require!(!raw.verbs.is_null(), EINVAL, "the id has no device yet");
        let domain = if domain.is_null() { raw.pd } else { domain };
        raw.srq = made(ibv_create_srq(object(domain).ok(), init))?.cast();
        raw.pd = domain;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq_ex(
    id: Option<&Id>,
    init: *mut sys::ibv_srq_init_attr_ex,
) -> c_int {
    use sys::ibv_srq_init_attr_mask as SrqMask;
    // SAFETY: the program's attributes, which begin with the plain ones.
    or_minus_one("rdma_create_srq_ex", || unsafe {
        let whole = *given(init.as_ref())?;
        let has = |bit: SrqMask| whole.comp_mask & bit.0 != 0;
        let is_basic = !has(SrqMask::IBV_SRQ_INIT_ATTR_TYPE)
            || whole.srq_type == sys::ibv_srq_type::IBV_SRQT_BASIC;
        require!(is_basic, EOPNOTSUPP, "the device has only basic shared receive queues");
        let domain = if has(SrqMask::IBV_SRQ_INIT_ATTR_PD) { whole.pd } else { ptr::null_mut() };
        succeeded(rdma_create_srq(id, domain, Some(&mut *init.cast())))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_srq(id: Option<&Id>) {
    // SAFETY: nothing here makes another reference, and the id forgets its queue.
    unsafe {
        if let Some(raw) = id.map(|id| id.fields()).filter(|raw| !raw.srq.is_null()) {
            ibv_destroy_srq(std::mem::take(&mut raw.srq).cast());
        }
    }
}
