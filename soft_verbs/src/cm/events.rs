//! Taking and acknowledging events, and what must wait for them: moving an id, and destroying it.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use rdma_mummy_sys::{self as sys, ibv_qp_state::*, rdma_cm_event_type::*};

use super::id::{EventChannel, Id, rdma_create_event_channel, rdma_destroy_event_channel};
use super::queues::move_qp;
use crate::channel::Channel;
use crate::connections::{Notice, Phase};
use crate::objects::{Raw, object, publish};
use crate::refusal::{Outcome, Refusal, given, made, or_minus_one, require, succeeded};
use crate::runtime;

#[repr(C)]
pub struct Event {
    pub raw: Raw<sys::rdma_cm_event>,
    /// The channel that it came from, and its id's key there.
    channel: Arc<Channel<Notice>>,
    key: usize,
    _private_data: Vec<u8>,
}

/// Takes the peer's reply: readies the queue pair, and tells the peer.
pub fn establish(id: &Id) -> Outcome {
    let readied = move_qp(id, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]);
    let mut state = id.lock()?;
    let is_replied = match given(state.connections.ids.get(&id.key))?.phase {
        Phase::Connecting(connection) if readied.is_ok() => {
            state.adapter.manager.establish(connection)
        }
        Phase::Connecting(connection) => {
            state.adapter.manager.disconnect(connection);
            false
        }
        _ => false,
    };
    state.ring_doorbell();
    readied?;
    require!(is_replied, EINVAL, "the id has no reply to take");
    Ok(())
}

/// Gives a request that has come to `listener` its id.
fn adopt(listener: &Id, child: usize) -> Outcome<*mut Id> {
    // SAFETY: the program does not change these fields of a listener while it takes its events.
    let sys::rdma_cm_id { channel, context, .. } = unsafe { listener.raw.get().read() };
    listener.with(|entry| {
        if let Phase::Listening(room) = &mut entry.phase {
            *room += 1;
        }
        Ok(())
    })?;
    let id = Id::publish(child, channel.cast(), context)?;
    // SAFETY: the id is new, and the program does not have it.
    unsafe {
        let is_moved =
            !listener.is_synchronous.get() || rdma_migrate_id(id.as_ref(), ptr::null_mut()) == 0;
        let ready = if is_moved { (*id).refresh() } else { Err(Refusal::last()) };
        ready.inspect_err(|_| _ = rdma_destroy_id(id))?;
    }
    Ok(id)
}

/// Does what librdmacm does before it shows an event, and gives the event. `None` if its id has
/// gone.
fn present(
    channel: &Arc<Channel<Notice>>,
    key: usize,
    mut notice: Notice,
) -> Outcome<Option<Event>> {
    let handle = runtime::lock()?.connections.ids.get(&key).map_or(0, |entry| entry.handle);
    let mut subject = ptr::with_exposed_provenance_mut::<Id>(handle);
    let mut listener = ptr::null_mut();
    // SAFETY: an id lives until its events are acknowledged.
    let Some(id) = (unsafe { subject.as_ref() }) else { return Ok(None) };
    if notice.kind == RDMA_CM_EVENT_CONNECT_RESPONSE {
        id.refresh()?;
    }
    match (notice.kind, notice.child) {
        (_, Some(child)) => listener = std::mem::replace(&mut subject, adopt(id, child)?),
        (RDMA_CM_EVENT_CONNECT_RESPONSE, _) if !id.qp().is_null() => {
            (notice.kind, notice.status) = match establish(id) {
                Ok(()) => (RDMA_CM_EVENT_ESTABLISHED, 0),
                Err(refusal) => (RDMA_CM_EVENT_CONNECT_ERROR, -refusal.errno),
            };
        }
        (RDMA_CM_EVENT_REJECTED, _) => drop(move_qp(id, &[IBV_QPS_ERR])),
        _ => {}
    }
    let retry_count = match notice.child {
        Some(child) => runtime::lock()?.connections.ids.get(&child).map_or(0, |it| it.retry_count),
        None => 0,
    };
    let peer = notice.parameters;
    let conn = sys::rdma_conn_param {
        private_data: if peer.private_data.is_empty() {
            ptr::null()
        } else {
            peer.private_data.as_ptr().cast()
        },
        private_data_len: peer.private_data.len() as u8,
        // The program is shown what it would pass to `rdma_accept`.
        responder_resources: peer.initiator_depth,
        initiator_depth: peer.responder_resources,
        flow_control: peer.flow_control.into(),
        retry_count,
        rnr_retry_count: peer.rnr_retry_count,
        srq: peer.srq.into(),
        qp_num: peer.qpn,
    };
    let fill = |raw: &mut sys::rdma_cm_event| {
        raw.id = subject.cast();
        raw.listen_id = listener.cast();
        raw.event = notice.kind;
        raw.status = notice.status;
        raw.param.conn = conn;
    };
    // SAFETY: it is one of rdma-core's structs.
    let raw = unsafe { Raw::new(fill) };
    Ok(Some(Event { raw, channel: channel.clone(), key, _private_data: peer.private_data }))
}

/// It waits, so a thread may be cancelled in it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut EventChannel,
    event: Option<&mut *mut Event>,
) -> c_int {
    or_minus_one("rdma_get_cm_event", || {
        let event = given(event)?;
        // SAFETY: the program's channel. Programs destroy it while another thread waits here.
        let channel = unsafe { object::<EventChannel>(channel) }?.channel.clone();
        loop {
            let (key, notice) = channel.take()?;
            match present(&channel, key, notice) {
                Ok(Some(shown)) => break *event = publish(shown),
                outcome => {
                    channel.acknowledge(key, 1);
                    outcome?;
                }
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_ack_cm_event(event: Option<Box<Event>>) -> c_int {
    or_minus_one("rdma_ack_cm_event", || given(event).map(|it| it.channel.acknowledge(it.key, 1)))
}

/// Acknowledges the event that a synchronous id holds, if it holds one.
pub fn release_event(id: &Id) {
    // SAFETY: the reference does not outlive this line, and the id forgets its event.
    let event = unsafe { std::mem::take(&mut id.fields().event) }.cast::<Event>();
    if !event.is_null() {
        // SAFETY: it was published.
        rdma_ack_cm_event(Some(unsafe { Box::from_raw(event) }));
    }
}

/// For a synchronous id, waits for the event that ends a call, and gives its status.
pub fn complete(id: &Id) -> Outcome {
    if !id.is_synchronous.get() {
        return Ok(());
    }
    release_event(id);
    let mut event = ptr::null_mut();
    // SAFETY: the id's own channel, and a new event, which the id then holds.
    let sys::rdma_cm_event { event: kind, status, .. } = unsafe {
        succeeded(rdma_get_cm_event(id.fields().channel.cast(), Some(&mut event)))?;
        id.fields().event = event.cast();
        (*event).raw.get().read()
    };
    match status {
        0 => Ok(()),
        _ if kind == RDMA_CM_EVENT_REJECTED => Err(Refusal::quiet(libc::ECONNREFUSED)),
        _ => Err(Refusal::quiet(status.abs())),
    }
}

/// Gives an id another channel, and destroys the old one if it was the id's own.
fn replace_channel(id: &Id, channel: *mut EventChannel, is_synchronous: bool) {
    // SAFETY: the reference does not outlive this line.
    let old = std::mem::replace(&mut unsafe { id.fields() }.channel, channel.cast());
    if id.is_synchronous.replace(is_synchronous) {
        // SAFETY: it was published for this id alone.
        rdma_destroy_event_channel(Some(unsafe { Box::from_raw(old.cast()) }));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_migrate_id(id: Option<&Id>, channel: *mut EventChannel) -> c_int {
    or_minus_one("rdma_migrate_id", || {
        let id = given(id)?;
        let is_synchronous = channel.is_null();
        require!(
            !(is_synchronous && id.is_synchronous.get()),
            EINVAL,
            "the id is synchronous already"
        );
        let old = id.with(|entry| Ok(entry.channel.clone()))?;
        let channel = if is_synchronous { made(rdma_create_event_channel())? } else { channel };
        // SAFETY: the program's channel, or a new one.
        let new = &unsafe { &*channel }.channel;
        id.lock()?.connections.migrate(id.key, new);
        release_event(id);
        if !Arc::ptr_eq(&old, new) {
            old.forget("rdma_migrate_id", id.key);
        }
        replace_channel(id, channel, is_synchronous);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_id(pointer: *mut Id) -> c_int {
    or_minus_one("rdma_destroy_id", || {
        // SAFETY: the program's id.
        let id = unsafe { object::<Id>(pointer) }?;
        if let Ok(channel) = id.with(|entry| Ok(entry.channel.clone())) {
            let mut guard = id.lock()?;
            let state = &mut *guard;
            state.connections.remove(&mut state.adapter, id.key);
            guard.ring_doorbell();
            drop(guard);
            release_event(id);
            channel.forget("rdma_destroy_id", id.key);
        }
        replace_channel(id, ptr::null_mut(), false);
        // SAFETY: it was published, and the program does not use it again.
        drop(unsafe { Box::from_raw(pointer) });
        Ok(())
    })
}
