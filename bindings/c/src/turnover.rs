//! Processes that attach to the job, and replacements of its ranks.

use std::ffi::{c_char, c_int};

use tensorlane::{Invitation, Result, World};
use tensorlane_base::ensure;

use crate::arguments::{Text, duration, give, list_mut, rank_in, required};
use crate::status::{call, tl_status, value};
use crate::world::{WORLDS, list_ranks, tl_world};

/// Room for any ticket, with its NUL.
#[expect(dead_code, reason = "it is for the header")]
pub const TL_TICKET_SIZE: usize = 4097;
/// The most processes that can be attached at once.
#[expect(dead_code, reason = "it is for the header")]
pub const TL_MAX_ATTACHED: usize = 4096;

/// The terms of a ticket. With zeros it lasts as long as the job, and leads to where the job listens. For a job
/// on one host that is only loopback, and the ticket says so.
#[repr(C)]
pub struct tl_invitation {
    /// Nobody can attach with it after so many seconds, unless this is 0.
    pub expires_in: f64,
    /// NULL, or where rank 0 is to listen: an address or a name of its host, which may have a port.
    pub address: Text,
    /// NULL, or an interface of rank 0's host on which it is to listen, such as "ib0".
    pub interface_name: Text,
}

impl tl_invitation {
    fn get(&self) -> Result<Invitation> {
        let lifetime = Some(duration(self.expires_in)?).filter(|it| !it.is_zero());
        let terms = lifetime.into_iter().fold(Invitation::default(), Invitation::expires_in);
        let terms = self.address.optional("address")?.into_iter().fold(terms, Invitation::address);
        let interface = self.interface_name.optional("interface_name")?;
        Ok(interface.into_iter().fold(terms, Invitation::interface))
    }
}

/// Makes a ticket, as one line of text, with which any number of processes can tl_attach to this job. `terms`
/// may be NULL. `ticket` has room for `capacity` bytes, which should be TL_TICKET_SIZE.
#[unsafe(no_mangle)]
pub extern "C" fn tl_invite(
    world: *mut tl_world,
    terms: Option<&tl_invitation>,
    ticket: *mut c_char,
    capacity: usize,
) -> tl_status {
    call("tl_invite", || {
        // SAFETY: C's contract.
        let room = unsafe { list_mut("ticket", ticket.cast::<u8>(), capacity) }?;
        let terms = terms.map(tl_invitation::get).transpose()?.unwrap_or_default();
        let text = format!("{}\0", WORLDS.get("world", world)?.invite_with(&terms)?);
        let len = text.len();
        ensure!(
            len <= capacity,
            InvalidArgument,
            "capacity is {capacity}, but the ticket needs {len}"
        );
        room[..len].copy_from_slice(text.as_bytes());
        Ok(())
    })
}

/// Lets nobody else attach with `ticket`. Those that have stay, until they are detached.
#[unsafe(no_mangle)]
pub extern "C" fn tl_revoke(world: *mut tl_world, ticket: Text) -> tl_status {
    call("tl_revoke", || WORLDS.get("world", world)?.revoke(ticket.lossy("ticket")?))
}

/// Puts out an attached process, as if it had died.
#[unsafe(no_mangle)]
pub extern "C" fn tl_detach(world: *mut tl_world, rank: c_int) -> tl_status {
    call("tl_detach", || {
        let world = WORLDS.get("world", world)?;
        world.detach(rank_in(&world, "rank", rank)?)
    })
}

/// Lists the processes that are attached now, as tl_alive does the job's own ranks.
#[unsafe(no_mangle)]
pub extern "C" fn tl_attached(
    world: *mut tl_world,
    ranks: *mut c_int,
    capacity: usize,
    count: Option<&mut usize>,
) -> tl_status {
    list_ranks("tl_attached", world, (ranks, capacity, count), "attached", World::attached)
}

fn next_rank(
    function: &str,
    world: *mut tl_world,
    rank: Option<&mut c_int>,
    wait: impl FnOnce(&World) -> Result<usize>,
) -> tl_status {
    call(function, || {
        let rank = required("rank", rank)?;
        wait(&*WORLDS.get("world", world)?).map(|it| *rank = it as c_int)
    })
}

/// Waits for a process to attach, and gives its rank. Each is given once, even if it came before the call.
#[unsafe(no_mangle)]
pub extern "C" fn tl_next_arrival(world: *mut tl_world, rank: Option<&mut c_int>) -> tl_status {
    next_rank("tl_next_arrival", world, rank, World::next_arrival)
}

/// The same for an attached process that leaves, dies, goes silent or is detached.
#[unsafe(no_mangle)]
pub extern "C" fn tl_next_departure(world: *mut tl_world, rank: Option<&mut c_int>) -> tl_status {
    next_rank("tl_next_departure", world, rank, World::next_departure)
}

/// Waits until another process has joined in place of `rank`, and has sends, receives, new groups and barriers
/// mean that one from now on. If the rank is alive and needs no accepting, it returns at once with `accepted`
/// false. That may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_accept(
    world: *mut tl_world,
    rank: c_int,
    accepted: Option<&mut bool>,
) -> tl_status {
    call("tl_accept", || {
        let world = WORLDS.get("world", world)?;
        world.accept(rank_in(&world, "rank", rank)?).map(|it| give(accepted, || it))
    })
}

/// Lists the ranks whose replacements have joined and wait to be accepted, as tl_alive does.
#[unsafe(no_mangle)]
pub extern "C" fn tl_restarted(
    world: *mut tl_world,
    ranks: *mut c_int,
    capacity: usize,
    count: Option<&mut usize>,
) -> tl_status {
    list_ranks("tl_restarted", world, (ranks, capacity, count), "restarted", World::restarted)
}

/// How many processes had this rank before this one. It is -1 if the call fails.
#[unsafe(no_mangle)]
pub extern "C" fn tl_restarts(world: *const tl_world) -> c_int {
    value("tl_restarts", -1, || Ok(WORLDS.get("world", world)?.restarts() as c_int))
}
