//! A queue pair's attributes, and which of them each change of state needs and allows, as in
//! section 11.2.4.2 of the InfiniBand Architecture Specification.

use std::ffi::c_int;
use std::sync::PoisonError;
use std::thread;
use std::time::Duration;

use rdma_mummy_sys as sys;
use tensorlane_soft_roce::NUMBER_MASK;
use tensorlane_soft_roce::engine::{Access, QpAttributes, QpState, QpState::*};

use super::address::resolve;
use crate::objects::QueuePair;
use crate::profile::PROFILE;
use crate::refusal::{Outcome, given, or_errno, refusal, require};
use crate::runtime::Uncancellable;
use crate::state::State;

bitflags::bitflags! {
    /// `enum ibv_qp_attr_mask`, without its prefix.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct Mask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

/// In the order of `enum ibv_qp_state`.
const STATES: [(QpState, &str); 7] = [
    (Reset, "RESET"),
    (Init, "INIT"),
    (ReadyToReceive, "RTR"),
    (ReadyToSend, "RTS"),
    (SendDrained, "SQD"),
    (SendError, "SQE"),
    (Error, "ERR"),
];
/// The shortest ACK timeout, 4.096 µs × 2^14. Hardware has one too, and a peer in software may be
/// descheduled for tens of milliseconds.
const MIN_TIMEOUT: u8 = 14;

pub fn state_name(state: QpState) -> &'static str {
    STATES[state as usize].1
}

fn names(mask: Mask) -> String {
    Vec::from_iter(mask.iter_names().map(|(name, _)| format!("IBV_QP_{name}"))).join(", ")
}

/// The attributes that a transition needs, and those that it allows besides.
pub fn masks(from: QpState, to: QpState, is_reliable: bool) -> Option<(Mask, Mask)> {
    let none = Mask::empty();
    let access = if is_reliable { Mask::ACCESS_FLAGS } else { Mask::QKEY };
    let reliable = |mask| if is_reliable { mask } else { none };
    let initial = Mask::PKEY_INDEX | Mask::PORT | access;
    let path = Mask::AV | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
    let running = Mask::CUR_STATE | access | reliable(Mask::MIN_RNR_TIMER | Mask::PATH_MIG_STATE);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (initial, none),
        (Init, Init) => (none, initial),
        (Init, ReadyToReceive) => {
            let needed = path | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
            (reliable(needed), access | Mask::PKEY_INDEX)
        }
        (ReadyToReceive, ReadyToSend) => (Mask::SQ_PSN | reliable(retries), running),
        (ReadyToSend | SendDrained | SendError, ReadyToSend) => (none, running),
        (ReadyToSend, SendDrained) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (SendDrained, SendDrained) => (none, access | Mask::PKEY_INDEX | reliable(path | retries)),
        _ => return None,
    })
}

/// The state that the call asks for, if it may be reached with these attributes.
fn check_transition(
    qp: &QueuePair,
    from: QpState,
    attr: &sys::ibv_qp_attr,
    mask: Mask,
) -> Outcome<QpState> {
    let state = |code: u32| {
        let found = STATES.get(code as usize).map(|it| it.0);
        found.ok_or_else(|| refusal!(EINVAL, "there is no state {code}"))
    };
    let to = if mask.contains(Mask::STATE) { state(attr.qp_state)? } else { from };
    let change = format!("from {} to {}", state_name(from), state_name(to));
    let (needed, allowed) = masks(from, to, qp.is_reliable)
        .ok_or_else(|| refusal!(EINVAL, "a queue pair cannot go {change}"))?;
    let lacking = mask & (Mask::ALT_PATH | Mask::RATE_LIMIT);
    require!(lacking.is_empty(), EOPNOTSUPP, "the device does not support {}", names(lacking));
    require!(mask.contains(needed), EINVAL, "going {change} needs {}", names(needed - mask));
    let extra = mask - needed - allowed - Mask::STATE;
    require!(
        extra.is_empty(),
        EINVAL,
        "going {change} does not allow {:#x} {}",
        extra.bits(),
        names(extra)
    );
    if mask.contains(Mask::CUR_STATE) {
        require!(state(attr.cur_qp_state)? == from, EINVAL, "its state is {}", state_name(from));
    }
    Ok(to)
}

/// Copies the attributes that `mask` names, and checks their ranges.
fn merge(into: &mut sys::ibv_qp_attr, attr: &sys::ibv_qp_attr, mask: Mask) -> Outcome {
    macro_rules! copy {
        ($bit:ident, $field:ident $(, $range:expr)?) => {
            if mask.contains(Mask::$bit) {
                into.$field = attr.$field;
                $(require!(
                    $range.contains(&(attr.$field as usize)),
                    EINVAL,
                    "{} is {}, and must be in {:?}",
                    stringify!($field),
                    attr.$field,
                    $range
                );)?
            }
        };
    }
    let reads = PROFILE.limits.max_qp_rd_atom;
    copy!(EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify);
    copy!(ACCESS_FLAGS, qp_access_flags);
    copy!(PKEY_INDEX, pkey_index, 0..=0);
    copy!(PORT, port_num, 1..=PROFILE.ports);
    copy!(QKEY, qkey);
    copy!(AV, ah_attr);
    copy!(PATH_MTU, path_mtu, 1..=5);
    copy!(TIMEOUT, timeout, 0..=31);
    copy!(RETRY_CNT, retry_cnt, 0..=7);
    copy!(RNR_RETRY, rnr_retry, 0..=7);
    copy!(RQ_PSN, rq_psn);
    copy!(MAX_QP_RD_ATOMIC, max_rd_atomic, 0..=reads);
    copy!(MIN_RNR_TIMER, min_rnr_timer, 0..=31);
    copy!(SQ_PSN, sq_psn);
    copy!(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0..=reads);
    copy!(PATH_MIG_STATE, path_mig_state, 0..=0);
    copy!(DEST_QPN, dest_qp_num, 0..=NUMBER_MASK as usize);
    Ok(())
}

/// Brings the machine's attributes up to date with `attr`, of which `mask` has just changed.
fn translate(
    qp: &QueuePair,
    state: &State,
    attr: &sys::ibv_qp_attr,
    mask: Mask,
    old: QpAttributes,
) -> Outcome<QpAttributes> {
    let owner = &qp.member.owner;
    let timeout = Duration::from_nanos(4096 << attr.timeout.max(MIN_TIMEOUT));
    let mut new = QpAttributes {
        qkey: attr.qkey,
        dest_qpn: attr.dest_qp_num,
        rq_psn: attr.rq_psn & NUMBER_MASK,
        sq_psn: attr.sq_psn & NUMBER_MASK,
        max_message: PROFILE.limits.max_msg_sz,
        access: Access::from_bits_truncate(attr.qp_access_flags),
        max_reads: attr.max_rd_atomic.into(),
        max_dest_reads: attr.max_dest_rd_atomic.into(),
        ack_timeout: timeout.min(Duration::from_secs(1)),
        // A timeout of 0 and seven RNR retries both mean for ever.
        retry_for: if attr.timeout == 0 {
            Duration::MAX
        } else {
            timeout * (u32::from(attr.retry_cnt) + 1)
        },
        rnr_retries: (attr.rnr_retry < 7).then_some(attr.rnr_retry.into()),
        rnr_timer: attr.min_rnr_timer,
        ..old
    };
    if mask.contains(Mask::PORT) {
        new.port = owner.port(attr.port_num)?;
        new.mtu = state.adapter.ports()[new.port].mtu;
    }
    if mask.contains(Mask::AV) {
        let number = attr.ah_attr.port_num;
        require!(
            number == attr.port_num,
            EINVAL,
            "the address is on port {number}, and the queue pair is not"
        );
        new.flow = resolve(owner, state, &attr.ah_attr)?;
        require!(state.adapter.ports()[new.port].is_up, ETIMEDOUT, "the port is down");
    }
    if mask.contains(Mask::PATH_MTU) {
        // Packets that stay on this host do not cross the port's link.
        let is_local = state.adapter.is_local(new.flow.to.ip());
        let most = if is_local { PROFILE.mtu } else { state.adapter.ports()[new.port].mtu };
        new.mtu = 128 << attr.path_mtu;
        require!(new.mtu <= most, EINVAL, "the path MTU is {}, and the port's is {most}", new.mtu);
    }
    Ok(new)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_modify_qp(
    qp: Option<&QueuePair>,
    attr: Option<&sys::ibv_qp_attr>,
    mask: u32,
) -> c_int {
    or_errno("ibv_modify_qp", || {
        let qp = given(qp)?;
        let attr = given(attr)?;
        let mask = Mask::from_bits_retain(mask);
        let _uncancellable = Uncancellable::new();
        qp.member.check()?;
        let mut kept = qp.attributes.lock().unwrap_or_else(PoisonError::into_inner);
        // A real device resolves the neighbour here, which is slow and may fail.
        let resolves = mask.contains(Mask::AV);
        if resolves {
            thread::sleep(PROFILE.rtr_delay);
        }
        let mut state = qp.member.lock()?;
        let (from, old, _) = given(state.adapter.machine.query(qp.qpn))?;
        let to = check_transition(qp, from, attr, mask)?;
        let mut merged = sys::ibv_qp_attr { ..*kept };
        merge(&mut merged, attr, mask)?;
        let attributes = translate(qp, &state, &merged, mask, old)?;
        require!(
            !(resolves && state.rtr_faults.strikes_next()),
            ETIMEDOUT,
            "--rtr-fail has struck"
        );
        let wants_drained =
            mask.contains(Mask::EN_SQD_ASYNC_NOTIFY) && merged.en_sqd_async_notify != 0;
        if from != to {
            state.queue_pairs.entry(qp.qpn).and_modify(|it| it.wants_drained = wants_drained);
        }
        state.adapter.read_clock();
        state.adapter.machine.modify(qp.qpn, to, &attributes);
        state.ring_doorbell();
        // SAFETY: the attributes are only integers, and the state is written under their lock.
        unsafe {
            *kept = if to == Reset { std::mem::zeroed() } else { merged };
            (*qp.raw.get()).qp_base.state = to as u32;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Option<&QueuePair>,
    attr: Option<&mut sys::ibv_qp_attr>,
    _mask: u32,
    init: Option<&mut sys::ibv_qp_init_attr>,
) -> c_int {
    or_errno("ibv_query_qp", || {
        let qp = given(qp)?;
        let attr = given(attr)?;
        let init = given(init)?;
        qp.member.check()?;
        let kept = qp.attributes.lock().unwrap_or_else(PoisonError::into_inner);
        let (state, current, is_draining) = given(qp.member.lock()?.adapter.machine.query(qp.qpn))?;
        *attr = sys::ibv_qp_attr {
            qp_state: state as u32,
            cur_qp_state: state as u32,
            rq_psn: current.rq_psn,
            sq_psn: current.sq_psn,
            cap: qp.capacity,
            sq_draining: is_draining.into(),
            ..*kept
        };
        // SAFETY: the state is written under the lock of the attributes, and the rest never is.
        unsafe {
            let raw = &raw mut (*qp.raw.get()).qp_base;
            (*raw).state = state as u32;
            init.qp_context = (*raw).qp_context;
            init.send_cq = (*raw).send_cq;
            init.recv_cq = (*raw).recv_cq;
            init.srq = (*raw).srq;
            init.qp_type = (*raw).qp_type;
        }
        init.cap = qp.capacity;
        init.sq_sig_all = qp.signals_all.into();
        Ok(())
    })
}
