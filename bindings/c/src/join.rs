//! Joining and leaving.

use std::ffi::{c_int, c_void};

use tensorlane::{Result, World};

use crate::arguments::{Text, natural, place_for, required};
use crate::status::{call, tl_status};
use crate::world::{WORLDS, tl_world};

/// The program's all-gather. It puts the `size` bytes at each rank's `ours` into `all`, in the order of the
/// ranks, and returns 0 if it succeeds.
pub type tl_all_gather_fn = Option<
    unsafe extern "C" fn(
        ours: *const c_void,
        all: *mut c_void,
        size: usize,
        context: *mut c_void,
    ) -> c_int,
>;

/// The program's broadcast. It overwrites the `size` bytes at `bytes` with rank 0's, and returns 0 if it
/// succeeds.
pub type tl_broadcast_fn =
    Option<unsafe extern "C" fn(bytes: *mut c_void, size: usize, context: *mut c_void) -> c_int>;

fn joined(
    function: &str,
    world: Option<&mut *mut tl_world>,
    join: impl FnOnce() -> Result<World>,
) -> tl_status {
    call(function, || {
        let world = place_for("world", world)?;
        WORLDS.insert(join()?).map(|handle| *world = handle)
    })
}

fn returned(status: c_int) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("it returned {status}")) }
}

/// Joins the job that this process was started in, and waits until every rank has. Outside any launcher, this is
/// rank 0 of a world of one. The process is bound to its share of the host, as TENSORLANE_BIND says.
#[unsafe(no_mangle)]
pub extern "C" fn tl_join(world: Option<&mut *mut tl_world>) -> tl_status {
    joined("tl_join", world, World::join)
}

/// Joins as `rank` of `size` processes that `all_gather` reaches. Each of them must call this. `all_gather` is
/// called a few times, on this thread and with `context`, which may be NULL. The CPU mask is left alone.
/// tensorlane_mpi.h does this for an MPI communicator.
#[unsafe(no_mangle)]
pub extern "C" fn tl_join_with_all_gather(
    rank: c_int,
    size: c_int,
    all_gather: tl_all_gather_fn,
    context: *mut c_void,
    world: Option<&mut *mut tl_world>,
) -> tl_status {
    joined("tl_join_with_all_gather", world, || {
        let all_gather = required("all_gather", all_gather)?;
        let gather = |ours: &[u8], all: &mut [u8]| {
            // SAFETY: it is C's function for this, and `all` has room for every rank's bytes.
            returned(unsafe {
                all_gather(ours.as_ptr().cast(), all.as_mut_ptr().cast(), ours.len(), context)
            })
        };
        World::join_with_all_gather(natural("rank", rank)?, natural("size", size)?, gather)
    })
}

/// The same with a broadcast, which is called once. If a rank other than 0 cannot join, the rest wait for
/// TENSORLANE_JOIN_TIMEOUT.
#[unsafe(no_mangle)]
pub extern "C" fn tl_join_with_broadcast(
    rank: c_int,
    size: c_int,
    broadcast: tl_broadcast_fn,
    context: *mut c_void,
    world: Option<&mut *mut tl_world>,
) -> tl_status {
    joined("tl_join_with_broadcast", world, || {
        let broadcast = required("broadcast", broadcast)?;
        let share = |bytes: &mut [u8]| {
            // SAFETY: it is C's function for this, and is given the length of the bytes.
            returned(unsafe { broadcast(bytes.as_mut_ptr().cast(), bytes.len(), context) })
        };
        World::join_with_broadcast(natural("rank", rank)?, natural("size", size)?, share)
    })
}

/// Attaches to the running job whose tl_invite gave `ticket`. The job's ranks make no call for that. This
/// process gets a rank that no other has had, at or past the job's size.
#[unsafe(no_mangle)]
pub extern "C" fn tl_attach(ticket: Text, world: Option<&mut *mut tl_world>) -> tl_status {
    joined("tl_attach", world, || World::attach(ticket.lossy("ticket")?))
}

/// Makes another world of the same ranks, which shares nothing with this one. Every rank must call it.
#[unsafe(no_mangle)]
pub extern "C" fn tl_duplicate(
    world: *mut tl_world,
    duplicate: Option<&mut *mut tl_world>,
) -> tl_status {
    call("tl_duplicate", || {
        let duplicate = place_for("duplicate", duplicate)?;
        WORLDS.insert(WORLDS.get("world", world)?.duplicate()?).map(|handle| *duplicate = handle)
    })
}

/// Leaves the job, for every handle on this world, and frees this handle even if it fails. What this rank has
/// sent is served until it is received, for as long as its receiver is alive or until the handle's timeout.
/// Calls that are waiting on other threads fail.
#[unsafe(no_mangle)]
pub extern "C" fn tl_close(world: *mut tl_world) -> tl_status {
    call("tl_close", || {
        let ours = WORLDS.get("world", world)?.clone();
        // In a forked child, a thread that is not there may hold the handle.
        ours.endpoint().check_origin()?;
        ours.close().and(WORLDS.free("world", world))
    })
}

/// Frees one handle on a world. If no other handle or group is left, the world closes in the background. An
/// exit with status 0 waits for that, and for any world that is still open.
#[unsafe(no_mangle)]
pub extern "C" fn tl_world_free(world: *mut tl_world) -> tl_status {
    call("tl_world_free", || WORLDS.free("world", world))
}
