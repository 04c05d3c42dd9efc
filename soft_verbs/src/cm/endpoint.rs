//! Endpoints: synchronous ids that are resolved or bound, and given a queue pair, in one call.

use std::ffi::c_int;
use std::ptr;

use rdma_mummy_sys::{self as sys, rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST};

use super::addrinfo::PASSIVE;
use super::events::{complete, rdma_destroy_id};
use super::id::{Id, rdma_create_id};
use super::queues::{rdma_create_qp, rdma_destroy_qp, rdma_destroy_srq};
use super::resolve::{rdma_bind_addr, rdma_resolve_addr, rdma_resolve_route};
use crate::refusal::{Outcome, given, or_minus_one, require, succeeded};

/// # Safety
///
/// As for `rdma_create_ep`.
unsafe fn prepare(
    id: &Id,
    info: &sys::rdma_addrinfo,
    domain: *mut sys::ibv_pd,
    mut init: Option<&mut sys::ibv_qp_init_attr>,
) -> Outcome {
    init.iter_mut().for_each(|init| init.qp_type = info.ai_qp_type as u32);
    // SAFETY: the caller's promise.
    unsafe {
        if info.ai_flags & PASSIVE != 0 {
            succeeded(rdma_bind_addr(Some(id), info.ai_src_addr))?;
            if !domain.is_null() {
                id.fields().pd = domain;
            }
            id.template.set(init.copied());
            return Ok(());
        }
        succeeded(rdma_resolve_addr(Some(id), info.ai_src_addr, info.ai_dst_addr, 0))?;
        succeeded(rdma_resolve_route(Some(id), 0))?;
        init.map_or(Ok(()), |init| succeeded(rdma_create_qp(Some(id), domain, Some(init))))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_ep(
    id: Option<&mut *mut Id>,
    info: Option<&sys::rdma_addrinfo>,
    domain: *mut sys::ibv_pd,
    init: Option<&mut sys::ibv_qp_init_attr>,
) -> c_int {
    // SAFETY: the program's arguments, and a new id.
    or_minus_one("rdma_create_ep", || unsafe {
        let id = given(id)?;
        let info = given(info)?;
        let mut new = ptr::null_mut();
        succeeded(rdma_create_id(
            ptr::null_mut(),
            Some(&mut new),
            ptr::null_mut(),
            info.ai_port_space as u32,
        ))?;
        prepare(&*new, info, domain, init).inspect_err(|_| rdma_destroy_ep(new))?;
        *id = new;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: *mut Id) {
    // SAFETY: the program's id, which it does not use again.
    unsafe {
        rdma_destroy_qp(id.as_ref());
        rdma_destroy_srq(id.as_ref());
        rdma_destroy_id(id);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_request(
    listener: Option<&Id>,
    id: Option<&mut *mut Id>,
) -> c_int {
    // SAFETY: the listener's event is new, and so is its id. No two references to an id overlap.
    or_minus_one("rdma_get_request", || unsafe {
        let listener = given(listener)?;
        let id = given(id)?;
        require!(listener.is_synchronous.get(), EINVAL, "the listener has an event channel");
        complete(listener)?;
        let event = listener.fields().event;
        require!((*event).event == RDMA_CM_EVENT_CONNECT_REQUEST, EINVAL, "the id does not listen");
        let child = (*event).id.cast::<Id>();
        (*child).fields().event = std::mem::take(&mut listener.fields().event);
        if let Some(mut init) = listener.template.get() {
            let created = rdma_create_qp(child.as_ref(), listener.fields().pd, Some(&mut init));
            succeeded(created).inspect_err(|_| rdma_destroy_ep(child))?;
        }
        *id = child;
        Ok(())
    })
}
