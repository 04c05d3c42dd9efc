//! The collective calls that wait for their results.

use std::ffi::c_int;

use tensorlane::binding::Kind;

use crate::array::tl_array;
use crate::collective::{run, tl_op};
use crate::group::tl_group;
use crate::status::tl_status;
use crate::tensor::tl_tensor;

/// Waits until every member has called it.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_barrier(group: *mut tl_group) -> tl_status {
    run("tl_group_barrier", group, None, |call| call.moving(Kind::Barrier, 0).map(drop))
}

/// Combines the members' inputs, element by element, into each one's `output`. Every member gets the same bits.
/// To reduce in place, give one array as both.
#[unsafe(no_mangle)]
pub extern "C" fn tl_all_reduce(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
) -> tl_status {
    run("tl_all_reduce", group, None, |call| {
        call.reducing(Kind::AllReduce, op, 0)?.between(input, output)
    })
}

/// As tl_all_reduce, but only the member at index `root` gets the result. The others' `output` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_reduce(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
    root: c_int,
) -> tl_status {
    run("tl_reduce", group, None, |call| {
        call.reducing(Kind::Reduce, op, root)?.between(input, output)
    })
}

/// Combines the inputs of the members up to and including this one.
#[unsafe(no_mangle)]
pub extern "C" fn tl_scan(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
) -> tl_status {
    run("tl_scan", group, None, |call| call.reducing(Kind::Scan, op, 0)?.between(input, output))
}

/// Combines the inputs of the members before this one. The first member gets zeros.
#[unsafe(no_mangle)]
pub extern "C" fn tl_exclusive_scan(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
) -> tl_status {
    run("tl_exclusive_scan", group, None, |call| {
        call.reducing(Kind::ExclusiveScan, op, 0)?.between(input, output)
    })
}

/// Gives the TL_MIN or the TL_MAX of each element in `output`, and its location in `found_at`, which is of TL_INT64.
/// That is the index of the member that had it, unless `locations` gives one for each element. `locations` may be
/// NULL. All four have one shape.
#[unsafe(no_mangle)]
pub extern "C" fn tl_all_reduce_loc(
    group: *mut tl_group,
    input: Option<&tl_array>,
    locations: Option<&tl_array>,
    output: Option<&tl_array>,
    found_at: Option<&tl_array>,
    op: tl_op,
) -> tl_status {
    run("tl_all_reduce_loc", group, None, |call| {
        call.reducing(Kind::AllReduceLoc, op, 0)?.locating([input, locations, output, found_at])
    })
}

/// Copies the root's array into every other member's.
#[unsafe(no_mangle)]
pub extern "C" fn tl_broadcast(
    group: *mut tl_group,
    array: Option<&tl_array>,
    root: c_int,
) -> tl_status {
    run("tl_broadcast", group, None, |call| call.moving(Kind::Broadcast, root)?.broadcasting(array))
}

/// Puts the members' inputs one after another in each one's `output`. That is contiguous with as many elements, or
/// has their shape under a new first axis.
#[unsafe(no_mangle)]
pub extern "C" fn tl_all_gather(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
) -> tl_status {
    run("tl_all_gather", group, None, |call| {
        call.moving(Kind::AllGather, 0)?.between(input, output)
    })
}

/// As tl_all_gather, but only `root` gets the result. The others' `output` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_gather(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    root: c_int,
) -> tl_status {
    run("tl_gather", group, None, |call| call.moving(Kind::Gather, root)?.between(input, output))
}

/// Cuts the first axis of the root's `input` into equal parts, and gives part i to member i. The others' `input` may
/// be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_scatter(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    root: c_int,
) -> tl_status {
    run("tl_scatter", group, None, |call| call.moving(Kind::Scatter, root)?.between(input, output))
}

/// As tl_all_reduce, but each member gets only its part of the first axis.
#[unsafe(no_mangle)]
pub extern "C" fn tl_reduce_scatter(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
    op: tl_op,
) -> tl_status {
    run("tl_reduce_scatter", group, None, |call| {
        call.reducing(Kind::ReduceScatter, op, 0)?.between(input, output)
    })
}

/// Cuts the first axis into equal parts, and sends part i to member i. Part i of `output` is what that member sent.
#[unsafe(no_mangle)]
pub extern "C" fn tl_all_to_all(
    group: *mut tl_group,
    input: Option<&tl_array>,
    output: Option<&tl_array>,
) -> tl_status {
    run("tl_all_to_all", group, None, |call| call.moving(Kind::AllToAll, 0)?.between(input, output))
}

/// Joins the members' inputs along the first axis, in which alone they may differ, into a new tensor. `received` gets
/// how many rows are from each member, and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_all_gatherv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    received: *mut i64,
    tensor: Option<&mut *mut tl_tensor>,
) -> tl_status {
    run("tl_all_gatherv", group, Some(tensor), |call| {
        call.moving(Kind::AllGatherV, 0)?.gathering(input, received)
    })
}

/// As tl_all_gatherv, but only `root` gets the result. The others get NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_gatherv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    root: c_int,
    received: *mut i64,
    tensor: Option<&mut *mut tl_tensor>,
) -> tl_status {
    run("tl_gatherv", group, Some(tensor), |call| {
        call.moving(Kind::GatherV, root)?.gathering(input, received)
    })
}

/// As tl_scatter, but member i gets `counts[i]` rows. The others' `input` and `counts` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_scatterv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    counts: *const i64,
    output: Option<&tl_array>,
    root: c_int,
) -> tl_status {
    run("tl_scatterv", group, None, |call| {
        call.moving(Kind::ScatterV, root)?.dealing(counts)?.between(input, output)
    })
}

/// As tl_reduce_scatter, but member i gets `counts[i]` rows. All give the same counts.
#[unsafe(no_mangle)]
pub extern "C" fn tl_reduce_scatterv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    counts: *const i64,
    output: Option<&tl_array>,
    op: tl_op,
) -> tl_status {
    run("tl_reduce_scatterv", group, None, |call| {
        call.reducing(Kind::ReduceScatterV, op, 0)?.dealing(counts)?.between(input, output)
    })
}

/// Sends the next `counts[i]` rows to each member i in turn. The new tensor has the rows that the members sent this
/// one, in their order. `received` gets how many are from each, and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_all_to_allv(
    group: *mut tl_group,
    input: Option<&tl_array>,
    counts: *const i64,
    received: *mut i64,
    tensor: Option<&mut *mut tl_tensor>,
) -> tl_status {
    run("tl_all_to_allv", group, Some(tensor), |call| {
        call.moving(Kind::AllToAllV, 0)?.dealing(counts)?.gathering(input, received)
    })
}
