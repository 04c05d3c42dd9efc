//! The collective calls that go on while the program does something else.

use std::ffi::c_int;

use tensorlane::binding::Kind;

use crate::array::tl_array;
use crate::collective::{start, tl_op};
use crate::group::tl_group;
use crate::pending::tl_pending;
use crate::status::tl_status;

/// Starts a tl_group_barrier. Each collective call has such a form. It matches the other members' next call, started
/// or not. Leave the elements of its arrays alone until the pending call has been waited for or freed.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_group_barrier(
    group: *mut tl_group,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_group_barrier", group, pending, |call| call.moving(Kind::Barrier, 0).map(drop))
}

/// Starts a tl_all_reduce.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_all_reduce(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_all_reduce", group, pending, |call| {
        call.reducing(Kind::AllReduce, op, 0)?.between(input, output)
    })
}

/// Starts a tl_reduce.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_reduce(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
    root: c_int,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_reduce", group, pending, |call| {
        call.reducing(Kind::Reduce, op, root)?.between(input, output)
    })
}

/// Starts a tl_scan.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_scan(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_scan", group, pending, |call| {
        call.reducing(Kind::Scan, op, 0)?.between(input, output)
    })
}

/// Starts a tl_exclusive_scan.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_exclusive_scan(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_exclusive_scan", group, pending, |call| {
        call.reducing(Kind::ExclusiveScan, op, 0)?.between(input, output)
    })
}

/// Starts a tl_all_reduce_loc.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_all_reduce_loc(
    group: *mut tl_group,
    input: Option<&tl_array>,
    locations: Option<&tl_array>,
    output: Option<&tl_array>,
    found_at: Option<&tl_array>,
    op: tl_op,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_all_reduce_loc", group, pending, |call| {
        call.reducing(Kind::AllReduceLoc, op, 0)?.locating([input, locations, output, found_at])
    })
}

/// Starts a tl_broadcast.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_broadcast(
    group: *mut tl_group,
    array: Option<&tl_array>,
    root: c_int,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_broadcast", group, pending, |call| {
        call.moving(Kind::Broadcast, root)?.broadcasting(array)
    })
}

/// Starts a tl_all_gather.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_all_gather(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_all_gather", group, pending, |call| {
        call.moving(Kind::AllGather, 0)?.between(input, output)
    })
}

/// Starts a tl_gather.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_gather(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    root: c_int,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_gather", group, pending, |call| {
        call.moving(Kind::Gather, root)?.between(input, output)
    })
}

/// Starts a tl_scatter.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_scatter(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    root: c_int,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_scatter", group, pending, |call| {
        call.moving(Kind::Scatter, root)?.between(input, output)
    })
}

/// Starts a tl_reduce_scatter.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_reduce_scatter(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_reduce_scatter", group, pending, |call| {
        call.reducing(Kind::ReduceScatter, op, 0)?.between(input, output)
    })
}

/// Starts a tl_all_to_all.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_all_to_all(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_all_to_all", group, pending, |call| {
        call.moving(Kind::AllToAll, 0)?.between(input, output)
    })
}

/// Starts a tl_all_gatherv. The tensor comes in the envelope of the wait, which also fills `received`.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_all_gatherv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    received: *mut i64,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_all_gatherv", group, pending, |call| {
        call.moving(Kind::AllGatherV, 0)?.gathering(input, received)
    })
}

/// Starts a tl_gatherv. The tensor comes in the envelope of the wait, which also fills `received`.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_gatherv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    root: c_int,
    received: *mut i64,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_gatherv", group, pending, |call| {
        call.moving(Kind::GatherV, root)?.gathering(input, received)
    })
}

/// Starts a tl_scatterv.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_scatterv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    counts: *const i64,
    output: Option<&tl_array>,
    root: c_int,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_scatterv", group, pending, |call| {
        call.moving(Kind::ScatterV, root)?.dealing(counts)?.between(input, output)
    })
}

/// Starts a tl_reduce_scatterv.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_reduce_scatterv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    counts: *const i64,
    output: Option<&tl_array>,
    op: tl_op,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_reduce_scatterv", group, pending, |call| {
        call.reducing(Kind::ReduceScatterV, op, 0)?.dealing(counts)?.between(input, output)
    })
}

/// Starts a tl_all_to_allv. The tensor comes in the envelope of the wait, which also fills `received`.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_all_to_allv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    counts: *const i64,
    received: *mut i64,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    start("tl_start_all_to_allv", group, pending, |call| {
        call.moving(Kind::AllToAllV, 0)?.dealing(counts)?.gathering(input, received)
    })
}
