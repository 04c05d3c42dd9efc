//! A world's own calls, and the handles that bound its waits.

use std::ffi::{CStr, c_char, c_int};

use tensorlane::{Cancel, Result, Transport, World};
use tensorlane_base::{ensure, error, list_names};

use crate::arguments::{Text, duration, list_mut, place_for, rank_in, required};
use crate::handles::{Kind, Table};
use crate::status::{call, tl_status, value};

/// This process's place in a job.
pub struct tl_world;
/// A switch that ends waits, from any thread.
pub struct tl_cancel;

pub static WORLDS: Table<tl_world, World> = Table::new(Kind::World);
pub static CANCELS: Table<tl_cancel, Cancel> = Table::new(Kind::Cancel);

/// This process's number, from 0. It is -1 if the call fails.
#[unsafe(no_mangle)]
pub extern "C" fn tl_rank(world: *const tl_world) -> c_int {
    value("tl_rank", -1, || Ok(WORLDS.get("world", world)?.rank() as c_int))
}

/// The number of ranks. It is -1 if the call fails.
#[unsafe(no_mangle)]
pub extern "C" fn tl_size(world: *const tl_world) -> c_int {
    value("tl_size", -1, || Ok(WORLDS.get("world", world)?.size() as c_int))
}

fn derive(
    function: &str,
    world: *mut tl_world,
    handle: Option<&mut *mut tl_world>,
    change: impl FnOnce(&World) -> Result<World>,
) -> tl_status {
    call(function, || {
        let handle = place_for("handle", handle)?;
        let changed = change(&*WORLDS.get("world", world)?)?;
        WORLDS.insert(changed).map(|it| *handle = it)
    })
}

/// Makes another handle on the same world, through which each wait fails with TL_DEADLINE_EXCEEDED after
/// `seconds`. Groups, sets and pending calls wait as the handle that made them does.
#[unsafe(no_mangle)]
pub extern "C" fn tl_with_timeout(
    world: *mut tl_world,
    seconds: f64,
    handle: Option<&mut *mut tl_world>,
) -> tl_status {
    derive("tl_with_timeout", world, handle, |world| Ok(world.with_timeout(duration(seconds)?)))
}

/// The same, for waits that fail with TL_CANCELLED once `cancel` has been triggered.
#[unsafe(no_mangle)]
pub extern "C" fn tl_with_cancel(
    world: *mut tl_world,
    cancel: *mut tl_cancel,
    handle: Option<&mut *mut tl_world>,
) -> tl_status {
    derive("tl_with_cancel", world, handle, |it| {
        Ok(it.with_cancel(&*CANCELS.get("cancel", cancel)?))
    })
}

/// Makes a switch.
#[unsafe(no_mangle)]
pub extern "C" fn tl_cancel_new(cancel: Option<&mut *mut tl_cancel>) -> tl_status {
    call("tl_cancel_new", || {
        let cancel = place_for("cancel", cancel)?;
        CANCELS.insert(Cancel::new()).map(|handle| *cancel = handle)
    })
}

/// Ends every present and future wait that uses the switch. Do not call it from a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn tl_cancel_trigger(cancel: *mut tl_cancel) -> tl_status {
    call("tl_cancel_trigger", || CANCELS.get("cancel", cancel).map(|it| it.cancel()))
}

/// Frees a switch. Handles that use it stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn tl_cancel_free(cancel: *mut tl_cancel) -> tl_status {
    call("tl_cancel_free", || CANCELS.free("cancel", cancel))
}

/// Waits until every rank has come here. It goes through rank 0; in an inner loop, use tl_group_barrier.
#[unsafe(no_mangle)]
pub extern "C" fn tl_barrier(world: *mut tl_world) -> tl_status {
    call("tl_barrier", || WORLDS.get("world", world)?.barrier())
}

/// Lists the ranks that have not left, died or gone silent, in order. `ranks` has room for `capacity`, and
/// `count` gets how many there are.
#[unsafe(no_mangle)]
pub extern "C" fn tl_alive(
    world: *mut tl_world,
    ranks: *mut c_int,
    capacity: usize,
    count: Option<&mut usize>,
) -> tl_status {
    list_ranks("tl_alive", world, (ranks, capacity, count), "alive", World::alive)
}

/// Gives what `find` does, in C's `ranks`, `capacity` and `count`. They are said to be `what`.
pub fn list_ranks(
    function: &str,
    world: *mut tl_world,
    (ranks, capacity, count): (*mut c_int, usize, Option<&mut usize>),
    what: &str,
    find: impl FnOnce(&World) -> Result<Vec<usize>>,
) -> tl_status {
    call(function, || {
        // SAFETY: C's contract.
        let ranks = unsafe { list_mut("ranks", ranks, capacity) }?;
        let count = required("count", count)?;
        let found = find(&*WORLDS.get("world", world)?)?;
        *count = found.len();
        ensure!(
            *count <= capacity,
            InvalidArgument,
            "capacity is {capacity}, but {count} are {what}"
        );
        ranks.iter_mut().zip(found).for_each(|(place, rank)| *place = rank as c_int);
        Ok(())
    })
}

/// Makes every call that depends on another rank fail with TL_ABORTED and `why`, on every rank. It kills nothing.
#[unsafe(no_mangle)]
pub extern "C" fn tl_abort(world: *mut tl_world, why: Text) -> tl_status {
    call("tl_abort", || {
        let world = WORLDS.get("world", world)?;
        why.lossy("why").map(|why| world.abort(why))
    })
}

/// Connects to another rank if need be, and gives the name of the transport, such as "shm". That is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn tl_transport(
    world: *mut tl_world,
    peer: c_int,
    name: Option<&mut *const c_char>,
) -> tl_status {
    const NAMES: [&CStr; 5] = [c"shm", c"tcp", c"verbs", c"soft-roce", c"ofi"];
    call("tl_transport", || {
        let world = WORLDS.get("world", world)?;
        let name = required("name", name)?;
        let transport: Transport = world.route(rank_in(&world, "peer", peer)?)?.transport;
        let found = NAMES.iter().find(|it| it.to_bytes() == transport.to_string().as_bytes());
        *name = found.ok_or_else(|| error!(Internal, "{transport} has no name in C"))?.as_ptr();
        Ok(())
    })
}

/// Gives one of this rank's running totals, such as "bytes_sent" or "arena.in_use".
#[unsafe(no_mangle)]
pub extern "C" fn tl_counter(
    world: *mut tl_world,
    name: Text,
    total: Option<&mut u64>,
) -> tl_status {
    call("tl_counter", || {
        let counters = WORLDS.get("world", world)?.counters();
        let name = name.get("name")?;
        let unknown = || {
            let known = list_names(counters.keys().map(String::as_str));
            error!(NotFound, "there is no counter '{name:.80}'; there are {known}")
        };
        *required("total", total)? = *counters.get(name).ok_or_else(unknown)?;
        Ok(())
    })
}
