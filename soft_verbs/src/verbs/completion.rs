//! Completion queues and their channels.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Instant;
use std::{ptr, thread};

use rdma_mummy_sys::{self as sys, ibv_wc_flags as Flags};
use tensorlane_soft_roce::engine::{self, WorkCompletion};

use crate::channel::Channel;
use crate::objects::{
    CompletionChannel, CompletionQueue, Context, Kind, Membership, Raw, Users, object, publish,
};
use crate::profile::PROFILE;
use crate::refusal::{Outcome, Refusal, given, or_errno, or_minus_one, or_null, require};
use crate::state::Subscriber;

/// Programs spread their queues over this many completion vectors, which all behave alike.
pub const VECTORS: c_int = 4;
/// A thread that has found nothing this many times in a row yields at each poll, since the peer
/// that it waits for needs a core to answer.
const PATIENCE: u32 = 64;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_comp_channel(
    context: *mut sys::ibv_context,
) -> *mut CompletionChannel {
    or_null("ibv_create_comp_channel", || {
        // SAFETY: the program's context.
        unsafe { Context::of(context) }?;
        let channel = Arc::new(Channel::new()?);
        let fd = channel.fd();
        // SAFETY: it is one of rdma-core's structs.
        let raw =
            unsafe { Raw::new(|raw| *raw = sys::ibv_comp_channel { context, fd, refcnt: 0 }) };
        Ok(publish(CompletionChannel { raw, channel, users: Users::default() }))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut CompletionChannel) -> c_int {
    // SAFETY: the program's channel, which it does not use again.
    or_errno("ibv_destroy_comp_channel", || unsafe {
        object::<CompletionChannel>(channel)?.users.check_none("completion channel")?;
        drop(Box::from_raw(channel));
        Ok(())
    })
}

fn check_depth(depth: c_int) -> Outcome<usize> {
    let most = PROFILE.limits.max_cqe;
    let is_valid = depth > 0 && depth as usize <= most;
    require!(is_valid, EINVAL, "{depth} entries are not from 1 to max_cqe, {most}");
    Ok(depth as usize)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut sys::ibv_context,
    depth: c_int,
    cq_context: *mut c_void,
    channel: Option<&CompletionChannel>,
    vector: c_int,
) -> *mut CompletionQueue {
    or_null("ibv_create_cq", || {
        // SAFETY: the program's context.
        let owner = &unsafe { Context::of(context) }?.owner;
        let queue = engine::CompletionQueue::new(check_depth(depth)?);
        let is_known = (0..VECTORS).contains(&vector);
        require!(is_known, EINVAL, "there is no completion vector {vector}; there are {VECTORS}");
        let member = Membership::new(owner, Kind::CompletionQueue)?;
        let mut state = member.lock()?;
        let id = state.adapter.machine.shared.completion_queues.insert(queue);
        let fill = |raw: &mut sys::ibv_cq_ex| {
            raw.context = context;
            raw.channel = channel.map_or(ptr::null_mut(), |channel| channel.raw.get());
            raw.cq_context = cq_context;
            raw.handle = id as u32;
            raw.cqe = depth;
        };
        let cq = publish(CompletionQueue {
            // SAFETY: it is one of rdma-core's structs.
            raw: unsafe { Raw::new(fill) },
            member,
            id,
            channel: channel.map(|it| (it.channel.clone(), it.users.clone())),
            users: Users::default(),
            current: None.into(),
        });
        let channel = channel.map(|it| it.channel.clone());
        state.completion_queues.insert(id, Subscriber { channel, ..Subscriber::new(owner, cq) });
        Ok(cq)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Option<&CompletionQueue>, depth: c_int) -> c_int {
    or_errno("ibv_resize_cq", || {
        let cq = given(cq)?;
        let mut state = cq.member.lock()?;
        let fits =
            state.adapter.machine.shared.completion_queues[cq.id].resize(check_depth(depth)?);
        require!(fits, EINVAL, "the queue holds more than {depth} completions");
        // SAFETY: only this call writes the field, under the lock.
        unsafe { (*cq.raw.get()).cqe = depth };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(pointer: *mut CompletionQueue) -> c_int {
    or_errno("ibv_destroy_cq", || {
        // SAFETY: the program's queue.
        let cq = unsafe { object::<CompletionQueue>(pointer) }?;
        cq.users.check_none("completion queue")?;
        if let Some(mut state) = cq.member.lock_if_live()? {
            state.adapter.machine.shared.completion_queues.remove(cq.id);
            state.completion_queues.remove(&cq.id);
            drop(state);
            cq.member.owner.events.forget("ibv_destroy_cq", pointer.addr());
            cq.channel
                .iter()
                .for_each(|(channel, _)| channel.forget("ibv_destroy_cq", pointer.addr()));
        }
        // SAFETY: it was published, and the program does not use it again.
        drop(unsafe { Box::from_raw(pointer) });
        Ok(())
    })
}

/// Gives `each` up to `most` completions with their places, and says how many.
#[inline]
pub fn poll(
    cq: &CompletionQueue,
    most: usize,
    mut each: impl FnMut(usize, WorkCompletion),
) -> Outcome<usize> {
    thread_local!(static IN_VAIN: Cell<u32> = const { Cell::new(0) });
    let mut state = cq.member.lock()?;
    let is_empty = state.adapter.machine.shared.completion_queues[cq.id].is_empty();
    let has_received = is_empty && state.progress();
    let machine = &mut state.adapter.machine;
    let count = (0..most).map_while(|place| machine.poll(cq.id).map(|it| each(place, it))).count();
    if count == 0 && machine.shared.completion_queues[cq.id].is_overrun() {
        return Err(Refusal::quiet(libc::EOVERFLOW));
    }
    drop(state);
    IN_VAIN.set(if count > 0 || has_received { 0 } else { PATIENCE.min(IN_VAIN.get() + 1) });
    if IN_VAIN.get() == PATIENCE {
        thread::yield_now();
    }
    Ok(count)
}

#[inline]
pub fn flags(completion: &WorkCompletion) -> u32 {
    let immediate = completion.immediate.map_or(0, |_| Flags::IBV_WC_WITH_IMM.0);
    immediate | completion.sender.map_or(0, |_| Flags::IBV_WC_GRH.0)
}

/// RoCE has no service levels. A ConnectX puts the kind of a datagram's headers in that field, and
/// UCX drops datagrams without it: 8 for UDP, plus 2 for IPv4 or 1 for IPv6.
#[inline]
pub fn service_level(completion: &WorkCompletion) -> u8 {
    completion.sender.map_or(0, |sender| if sender.is_ipv4 { 8 + 2 } else { 8 + 1 })
}

pub unsafe extern "C" fn poll_cq(
    cq: *mut sys::ibv_cq,
    most: c_int,
    entries: *mut sys::ibv_wc,
) -> c_int {
    let write = |place, completion: WorkCompletion| {
        let imm_data = completion.immediate.unwrap_or(0).to_be();
        let entry = sys::ibv_wc {
            wr_id: completion.id,
            status: completion.status as u32,
            opcode: completion.opcode as u32,
            vendor_err: 0,
            byte_len: completion.len as u32,
            imm_data_invalidated_rkey_union: sys::imm_data_invalidated_rkey_union_t { imm_data },
            qp_num: completion.qpn,
            src_qp: completion.sender.map_or(0, |sender| sender.qpn),
            wc_flags: flags(&completion),
            pkey_index: 0,
            slid: 0,
            sl: service_level(&completion),
            dlid_path_bits: 0,
        };
        // SAFETY: the program's array has room for `most`.
        unsafe { entries.add(place).write(entry) };
    };
    let mut count = 0;
    let errno = or_errno("ibv_poll_cq", || {
        require!(most <= 0 || !entries.is_null(), EINVAL, "the array of completions is null");
        // SAFETY: the program's queue.
        let cq = unsafe { object(cq) }?;
        let waiting = PROFILE.poll_wait.map(|most| (Instant::now(), most));
        loop {
            count = poll(cq, most.max(0) as usize, write)?;
            if count > 0 || waiting.is_none_or(|(start, most)| start.elapsed() >= most) {
                return Ok(());
            }
        }
    });
    count as c_int - errno
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut sys::ibv_cq, solicited_only: c_int) -> c_int {
    or_errno("ibv_req_notify_cq", || {
        // SAFETY: the program's queue.
        let cq = unsafe { object::<CompletionQueue>(cq) }?;
        let mut state = cq.member.lock()?;
        state.adapter.machine.shared.completion_queues[cq.id].arm(solicited_only != 0);
        state.hand_over();
        Ok(())
    })
}

/// It waits, so a thread may be cancelled in it.
#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: Option<&CompletionChannel>,
    cq: Option<&mut *mut sys::ibv_cq>,
    cq_context: Option<&mut *mut c_void>,
) -> c_int {
    or_minus_one("ibv_get_cq_event", || {
        let cq = given(cq)?;
        let cq_context = given(cq_context)?;
        let (handle, ()) = given(channel)?.channel.clone().take()?;
        *cq = ptr::with_exposed_provenance_mut(handle);
        // SAFETY: the queue lives until its event is acknowledged.
        *cq_context = unsafe { (**cq).cq_context };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_cq_events(cq: *mut CompletionQueue, count: u32) {
    // SAFETY: the program's queue. Another thread may free it once it is acknowledged.
    let channel = unsafe { cq.as_ref() }.and_then(|cq| Some(cq.channel.as_ref()?.0.clone()));
    channel.iter().for_each(|channel| channel.acknowledge(cq.addr(), count.into()));
}
