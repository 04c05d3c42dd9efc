//! Making, refusing and ending connections.

use std::ffi::{c_int, c_void};

use rdma_mummy_sys::{self as sys, ibv_qp_state::*};
use tensorlane_soft_roce::cm::{
    CONSUMER_REJECT, MAX_REJECT_DATA, MAX_REPLY_DATA, MAX_REQUEST_DATA, Manager, Parameters,
    Request,
};

use super::events::{complete, establish};
use super::id::Id;
use super::queues::{max_reads, move_qp};
use crate::connections::{IdState, Phase};
use crate::refusal::{Outcome, Refusal, given, or_minus_one, refusal, require};

/// As a depth or a number of resources, it asks for the most that there can be.
const MOST: u8 = 0xff;
/// The retry counts of a program that gives none.
const RETRIES: u8 = 7;
const VENDOR_OPTION_NOT_SUPPORTED: u16 = 35;

/// # Safety
///
/// `start` must be null or have `len` bytes.
unsafe fn private_data(start: *const c_void, len: u8, most: usize) -> Outcome<Vec<u8>> {
    let len = if start.is_null() { 0 } else { usize::from(len) };
    require!(len <= most, EINVAL, "{len} bytes of private data are more than {most}");
    // SAFETY: the caller's promise.
    Ok((0..len).map(|index| unsafe { start.cast::<u8>().add(index).read() }).collect())
}

/// What we tell the peer. The entry's depths become those that the program asks for.
///
/// # Safety
///
/// `qp` must be null or alive, and `asked` hold its private data.
unsafe fn parameters(
    entry: &mut IdState,
    qp: *mut sys::ibv_qp,
    asked: Option<&sys::rdma_conn_param>,
    most_data: usize,
) -> Outcome<Parameters> {
    let most = max_reads();
    let depth = |asked: Option<u8>, offered: u8| match asked.filter(|&it| it != MOST) {
        Some(asked) if asked > most => {
            Err(refusal!(EINVAL, "{asked} READs at once are more than the device's {most}"))
        }
        asked => Ok(asked.unwrap_or(if entry.peer.is_some() { offered.min(most) } else { most })),
    };
    let responder_resources =
        depth(asked.map(|it| it.responder_resources), entry.responder_resources)?;
    let initiator_depth = depth(asked.map(|it| it.initiator_depth), entry.initiator_depth)?;
    // SAFETY: the caller's promise.
    let data = |it: &sys::rdma_conn_param| unsafe {
        private_data(it.private_data, it.private_data_len, most_data)
    };
    let private_data = asked.map(data).transpose()?;
    // SAFETY: the caller's promise.
    let own = unsafe { qp.as_ref() }.map(|qp| (qp.qp_num, !qp.srq.is_null()));
    let named = asked.map(|it| (it.qp_num, it.srq != 0));
    let (qpn, srq) = own.or(named).ok_or_else(|| refusal!(EINVAL, "there is no queue pair"))?;
    entry.responder_resources = responder_resources;
    entry.initiator_depth = initiator_depth;
    Ok(Parameters {
        qpn,
        psn: entry.psn,
        responder_resources,
        initiator_depth,
        rnr_retry_count: asked.map_or(RETRIES, |it| it.rnr_retry_count.min(7)),
        srq,
        flow_control: asked.is_some_and(|it| it.flow_control != 0),
        private_data: private_data.unwrap_or_default(),
    })
}

/// Applies `action` to an id's connection, and sends what follows.
fn manage<T>(id: &Id, action: impl FnOnce(&mut Manager, u32) -> T) -> Outcome<T> {
    let mut state = id.lock()?;
    let Phase::Connecting(connection) = given(state.connections.ids.get(&id.key))?.phase else {
        return Err(refusal!(EINVAL, "the id has no connection"));
    };
    let result = action(&mut state.adapter.manager, connection);
    state.ring_doorbell();
    Ok(result)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_connect(
    id: Option<&Id>,
    asked: Option<&sys::rdma_conn_param>,
) -> c_int {
    or_minus_one("rdma_connect", || {
        let id = given(id)?;
        let is_synchronous = id.is_synchronous.get();
        let mut state = id.lock()?;
        let entry = given(state.connections.ids.get_mut(&id.key))?;
        require!(entry.phase == Phase::RouteResolved, EINVAL, "the route is not resolved");
        // SAFETY: the id's queue pair, and the program's parameters.
        let parameters = unsafe { parameters(entry, id.qp(), asked, MAX_REQUEST_DATA) }?;
        entry.retry_count = asked.map_or(RETRIES, |it| it.retry_count.min(7));
        let flow = given(entry.flow)?;
        let request = Request {
            source: entry.source,
            destination: given(entry.destination)?,
            mtu: entry.mtu,
            ack_timeout: entry.ack_timeout,
            retry_count: entry.retry_count,
            traffic_class: entry.traffic_class,
            parameters,
        };
        let connection = state.adapter.manager.connect(flow, request);
        let connection =
            connection.ok_or_else(|| refusal!(ENOMEM, "there are too many connections"))?;
        state.connections.attach(id.key, connection);
        state.ring_doorbell();
        drop(state);
        if is_synchronous { complete(id) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(
    id: Option<&Id>,
    asked: Option<&sys::rdma_conn_param>,
) -> c_int {
    or_minus_one("rdma_accept", || {
        let id = given(id)?;
        let is_synchronous = id.is_synchronous.get();
        // The parameters may be those of the event that a synchronous id holds, so they are copied.
        // SAFETY: the id's queue pair, and the program's parameters.
        let parameters =
            id.with(|entry| unsafe { parameters(entry, id.qp(), asked, MAX_REPLY_DATA) })?;
        move_qp(id, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])?;
        if !manage(id, |manager, connection| manager.accept(connection, parameters))? {
            move_qp(id, &[IBV_QPS_ERR])?;
            return Err(refusal!(
                EINVAL,
                "the id has no request to accept, or the peer has withdrawn it"
            ));
        }
        if is_synchronous { complete(id) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: Option<&Id>) -> c_int {
    or_minus_one("rdma_establish", || {
        let id = given(id)?;
        require!(id.qp().is_null(), EINVAL, "an id with a queue pair is established by its event");
        establish(id)
    })
}

/// # Safety
///
/// As for [`private_data`].
unsafe fn reject(id: Option<&Id>, reason: u16, data: *const c_void, len: u8) -> c_int {
    or_minus_one("rdma_reject", || {
        // SAFETY: the caller's promise.
        let data = unsafe { private_data(data, len, MAX_REJECT_DATA) }?;
        let is_done =
            manage(given(id)?, |manager, connection| manager.reject(connection, reason, data))?;
        require!(is_done, EINVAL, "the id has no request to reject");
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_reject(id: Option<&Id>, data: *const c_void, len: u8) -> c_int {
    // SAFETY: the program's data.
    unsafe { reject(id, CONSUMER_REJECT, data, len) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject_ece(id: Option<&Id>, data: *const c_void, len: u8) -> c_int {
    // SAFETY: the program's data.
    unsafe { reject(id, VENDOR_OPTION_NOT_SUPPORTED, data, len) }
}

/// The peer's options are never read, so it seems to have none.
#[unsafe(no_mangle)]
extern "C" fn rdma_get_remote_ece(_id: Option<&Id>, ece: Option<&mut sys::ibv_ece>) -> c_int {
    let none = sys::ibv_ece { vendor_id: 0, options: 0, comp_mask: 0 };
    or_minus_one("rdma_get_remote_ece", || given(ece).map(|ece| *ece = none))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: Option<&Id>, event: u32) -> c_int {
    or_minus_one("rdma_notify", || {
        let is_known = event == sys::ibv_event_type::IBV_EVENT_COMM_EST as u32;
        require!(is_known, EINVAL, "it takes only IBV_EVENT_COMM_EST");
        manage(given(id)?, Manager::notify)?.then_some(()).ok_or(Refusal::quiet(libc::EISCONN))
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_disconnect(id: Option<&Id>) -> c_int {
    or_minus_one("rdma_disconnect", || {
        let id = given(id)?;
        let is_synchronous = id.is_synchronous.get();
        move_qp(id, &[IBV_QPS_ERR])?;
        let is_coming = manage(id, Manager::disconnect)?;
        if is_synchronous && (is_coming || id.with(|entry| Ok(entry.channel.has_events(id.key)))?) {
            complete(id)?;
        }
        Ok(())
    })
}
