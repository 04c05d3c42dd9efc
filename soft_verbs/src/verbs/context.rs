//! Opening and closing a device, and its asynchronous events.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rdma_mummy_sys::{self as sys, ibv_event_type::*};
use rustix::event::{EventfdFlags, eventfd};

use super::completion::{self, VECTORS};
use super::{builder, cursor, device, post, shared_receive};
use crate::channel::Channel;
use crate::objects::{Context, Device, Raw, publish};
use crate::refusal::{given, or_minus_one, or_null};
use crate::runtime;
use crate::state::Owner;

/// A call that a table lacks is refused by the header, with EOPNOTSUPP.
fn fill_tables(verbs: &mut sys::verbs_context) {
    verbs.sz = size_of::<sys::verbs_context>();
    verbs.query_port = Some(device::query_port);
    verbs.query_device_ex = Some(device::query_device_ex);
    verbs.create_cq_ex = Some(cursor::create_cq_ex);
    verbs.create_qp_ex = Some(builder::create_qp_ex);
    // This marks the context as one that has the table above.
    verbs.context.abi_compat = ptr::without_provenance_mut(usize::MAX);
    let ops = &mut verbs.context.ops;
    ops._compat_query_device = Some(device::ibv_query_device);
    ops.poll_cq = Some(completion::poll_cq);
    ops.req_notify_cq = Some(completion::req_notify_cq);
    ops.post_send = Some(post::post_send);
    ops.post_recv = Some(post::post_recv);
    ops.post_srq_recv = Some(shared_receive::post_srq_recv);
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(device: Option<&Device>) -> *mut sys::ibv_context {
    or_null("ibv_open_device", || {
        let device = given(device)?;
        let mut state = runtime::lock()?;
        let owner = Arc::new(Owner {
            device: device.index,
            events: Channel::new()?,
            is_closed: false.into(),
            counts: Default::default(),
        });
        let command = eventfd(0, EventfdFlags::CLOEXEC).map_err(std::io::Error::from)?;
        let fill = |verbs: &mut sys::verbs_context| {
            fill_tables(verbs);
            verbs.context.device = device.raw.get();
            verbs.context.cmd_fd = command.as_raw_fd();
            verbs.context.async_fd = owner.events.fd();
            verbs.context.num_comp_vectors = VECTORS;
        };
        // SAFETY: it is one of rdma-core's structs.
        let raw = unsafe { Raw::new(fill) };
        state.contexts.push(owner.clone());
        Ok(Context::handle(publish(Context { raw, owner, command })))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(context: *mut sys::ibv_context) -> c_int {
    or_minus_one("ibv_close_device", || {
        // SAFETY: the program's context.
        let owner = &unsafe { Context::of(context) }?.owner;
        owner.is_closed.store(true, Relaxed);
        // A forked child that has not used the device has nothing to end.
        if let Some(mut state) = runtime::lock_if_open() {
            state.close(owner);
            state.ring_doorbell();
            state.close_if_unused();
        }
        // SAFETY: it was published, and the program does not use it again.
        drop(unsafe { Box::from_raw(Context::pointer(context)) });
        Ok(())
    })
}

fn is_of_port(kind: sys::ibv_event_type) -> bool {
    matches!(kind, IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR | IBV_EVENT_GID_CHANGE)
}

/// It waits, so a thread may be cancelled in it.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut sys::ibv_context,
    event: *mut sys::ibv_async_event,
) -> c_int {
    or_minus_one("ibv_get_async_event", || {
        given((!event.is_null()).then_some(()))?;
        // SAFETY: the program's context.
        let owner = unsafe { Context::of(context) }?.owner.clone();
        let (object, event_type) = owner.events.take()?;
        let element = if is_of_port(event_type) {
            sys::ibv_async_event_element_t { port_num: object as c_int }
        } else {
            sys::ibv_async_event_element_t { cq: ptr::with_exposed_provenance_mut(object) }
        };
        // SAFETY: the program's struct, which need not be initialised.
        unsafe { event.write(sys::ibv_async_event { element, event_type }) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: Option<&sys::ibv_async_event>) {
    let Some(event) = event.filter(|event| !is_of_port(event.event_type)) else { return };
    // SAFETY: the object lives until its event is acknowledged, and each kind begins with its
    // context, as a completion queue does.
    unsafe {
        let object = event.element.cq;
        if let Ok(context) = Context::of((*object).context) {
            context.owner.clone().events.acknowledge(object.addr(), 1);
        }
    }
}
