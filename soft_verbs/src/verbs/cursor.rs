//! The extended calls of a completion queue, which step through it and read one field at a time.

use std::ffi::c_int;

use rdma_mummy_sys::{
    self as sys, ibv_cq_init_attr_mask as Mask, ibv_create_cq_attr_flags as Flags,
};
use tensorlane_soft_roce::engine::WorkCompletion;

use super::completion::{flags, ibv_create_cq, poll, service_level};
use crate::objects::{CompletionQueue, object};
use crate::refusal::{Refusal, given, made, or_errno, or_null, require};

/// `IBV_WC_STANDARD_FLAGS`: the fields of an `ibv_wc`.
const STANDARD_FIELDS: u64 = 0x7f;

pub unsafe extern "C" fn create_cq_ex(
    context: *mut sys::ibv_context,
    attr: *mut sys::ibv_cq_init_attr_ex,
) -> *mut sys::ibv_cq_ex {
    or_null("ibv_create_cq_ex", || {
        // SAFETY: the program's attributes.
        let attr = given(unsafe { attr.as_ref() })?;
        let has_flags = attr.comp_mask == Mask::IBV_CQ_INIT_ATTR_MASK_FLAGS.0;
        require!(has_flags || attr.comp_mask == 0, EOPNOTSUPP, "there are no parent domains");
        let is_plain = !has_flags || attr.flags & !Flags::IBV_CREATE_CQ_ATTR_SINGLE_THREADED.0 == 0;
        require!(is_plain, EOPNOTSUPP, "a queue cannot ignore overruns");
        let is_standard = attr.wc_flags & !STANDARD_FIELDS == 0;
        require!(is_standard, EOPNOTSUPP, "completions have no timestamps, tags or VLANs");
        let depth = attr.cqe as c_int;
        let vector = attr.comp_vector as c_int;
        // SAFETY: the program's context and channel, and a queue that it does not have yet.
        let cq = unsafe {
            let channel = object(attr.channel).ok();
            let cq = made(ibv_create_cq(context, depth, attr.cq_context, channel, vector))?;
            &mut *cq.cast::<sys::ibv_cq_ex>()
        };
        cq.start_poll = Some(start_poll);
        cq.next_poll = Some(next_poll);
        cq.end_poll = Some(end_poll);
        cq.read_opcode = Some(read_opcode);
        cq.read_byte_len = Some(read_byte_len);
        cq.read_imm_data = Some(read_imm_data);
        cq.read_qp_num = Some(read_qp_num);
        cq.read_src_qp = Some(read_src_qp);
        cq.read_wc_flags = Some(read_wc_flags);
        cq.read_vendor_err = Some(read_zero);
        cq.read_slid = Some(read_zero);
        cq.read_sl = Some(read_sl);
        cq.read_dlid_path_bits = Some(read_zero);
        Ok(cq)
    })
}

unsafe extern "C" fn start_poll(
    cq: *mut sys::ibv_cq_ex,
    _attr: *mut sys::ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: the program's queue, whose mutex began as zeros, which is unlocked.
    unsafe {
        libc::pthread_mutex_lock(&raw mut (*cq).mutex);
        let errno = next_poll(cq);
        if errno != 0 {
            end_poll(cq);
        }
        errno
    }
}

unsafe extern "C" fn next_poll(raw: *mut sys::ibv_cq_ex) -> c_int {
    // SAFETY: the program's queue, whose mutex this thread has held since `start_poll`.
    or_errno("ibv_next_poll", || unsafe {
        let cq = object::<CompletionQueue>(raw)?;
        let count = poll(cq, 1, |_, completion| {
            (*raw).wr_id = completion.id;
            (*raw).status = completion.status as u32;
            *cq.current.get() = Some(completion);
        })?;
        if count == 0 { Err(Refusal::quiet(libc::ENOENT)) } else { Ok(()) }
    })
}

unsafe extern "C" fn end_poll(cq: *mut sys::ibv_cq_ex) {
    // SAFETY: as in `next_poll`.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*cq).mutex) };
}

/// Defines the call that reads one field of the current completion.
macro_rules! reader {
    ($name:ident -> $result:ty, $field:expr) => {
        unsafe extern "C" fn $name(cq: *mut sys::ibv_cq_ex) -> $result {
            let field: fn(WorkCompletion) -> $result = $field;
            // SAFETY: as in `next_poll`.
            unsafe { *(*cq.cast::<CompletionQueue>()).current.get() }.map_or(0, field)
        }
    };
}

reader!(read_opcode -> u32, |it| it.opcode as u32);
reader!(read_byte_len -> u32, |it| it.len as u32);
reader!(read_imm_data -> u32, |it| it.immediate.unwrap_or(0).to_be());
reader!(read_qp_num -> u32, |it| it.qpn);
reader!(read_src_qp -> u32, |it| it.sender.map_or(0, |sender| sender.qpn));
reader!(read_sl -> u8, |it| service_level(&it));
reader!(read_wc_flags -> u32, |it| flags(&it));

extern "C" fn read_zero<T: Default>(_cq: *mut sys::ibv_cq_ex) -> T {
    T::default()
}
