//! Receives and probes.

use std::ffi::c_int;

use tensorlane::binding::Fit;
use tensorlane::{Result, Sources, World};
use tensorlane_base::ensure;

use crate::arguments::{Text, give, list, place_for, rank_in, required};
use crate::array::{elements, elements_in, tl_array};
use crate::envelope::tl_envelope;
use crate::pending::{Transfer, start, tl_pending};
use crate::status::{call, tl_status};
use crate::tensor::{export, tl_tensor};
use crate::world::{WORLDS, tl_world};

/// The ranks that a call from any rank accepts. A NULL pointer to this, like one of zeros, means all of them.
#[repr(C)]
pub struct tl_sources {
    /// `count` ranks, or NULL for all.
    ranks: *const c_int,
    count: usize,
    /// Whether the call fails, when nothing is waiting, if any one of them has died, gone silent or left.
    /// Otherwise it fails only when no sender is left.
    fail_on_loss: bool,
}

/// Whom a call is from, as C has said that.
#[derive(Clone, Copy)]
enum Senders<'a> {
    One(c_int),
    Any(Option<&'a tl_sources>),
}

/// Makes a call on `world`, with its sources and its name checked.
#[inline(always)]
fn receiving(
    world: *mut tl_world,
    senders: Senders<'_>,
    name: Text,
    receive: impl FnOnce(&World, Sources<'_>, &str) -> Result<()>,
) -> Result<()> {
    let world = WORLDS.get("world", world)?;
    let listed: Vec<_>;
    let sources = match senders {
        Senders::One(source) => world.check_source(source.into(), "tl_recv_any")?.into(),
        Senders::Any(None) => Sources::ANY,
        Senders::Any(Some(&tl_sources { ranks, count, fail_on_loss })) => {
            // SAFETY: C's contract.
            let given = unsafe { list("sources->ranks", ranks, count) }?;
            ensure!(ranks.is_null() || count > 0, InvalidArgument, "the list of sources is empty");
            let checked = given.iter().map(|&rank| rank_in(&world, "each of sources->ranks", rank));
            listed = checked.collect::<Result<_>>()?;
            let sources = if ranks.is_null() { Sources::ANY } else { Sources::among(&listed) };
            if fail_on_loss { sources.fail_on_loss() } else { sources }
        }
    };
    receive(&world, sources, name.get("name")?)
}

#[inline(always)]
fn recv(
    world: *mut tl_world,
    senders: Senders<'_>,
    name: Text,
    into: Option<&tl_array>,
    source: Option<&mut c_int>,
) -> Result<()> {
    receiving(
        world,
        senders,
        name,
        #[inline(always)]
        |world, sources, name| {
            let mut place = None;
            let into = elements_in(&mut place, "into", into)?.as_mut()?;
            let receipt = world.recv_array(sources, name, into)?;
            give(source, || receipt.source as c_int);
            Ok(())
        },
    )
}

fn recv_prefix(
    world: *mut tl_world,
    senders: Senders<'_>,
    name: Text,
    into: Option<&tl_array>,
    envelope: Option<&mut tl_envelope>,
) -> Result<()> {
    receiving(world, senders, name, |world, sources, name| {
        let (found, _) =
            world.recv_array_prefix(sources, name, elements("into", into)?.as_mut()?)?;
        give(envelope, || (&found).into());
        Ok(())
    })
}

fn recv_tensor(
    world: *mut tl_world,
    senders: Senders<'_>,
    name: Text,
    tensor: Option<&mut *mut tl_tensor>,
    source: Option<&mut c_int>,
) -> Result<()> {
    let place = place_for("tensor", tensor)?;
    receiving(world, senders, name, |world, sources, name| {
        let (sender, tensor) = world.recv_from(sources, name)?;
        give(source, || sender as c_int);
        export(tensor).map(|handle| *place = handle)
    })
}

/// With no destination, it makes a tensor.
fn start_recv(
    world: *mut tl_world,
    senders: Senders<'_>,
    name: Text,
    into: Option<(Option<&tl_array>, Fit)>,
    pending: Option<&mut *mut tl_pending>,
) -> Result<()> {
    let pending = place_for("pending", pending)?;
    receiving(world, senders, name, |world, sources, name| {
        world.endpoint().check_open()?;
        let transfer = match into {
            Some((into, fit)) => Transfer::Fill(world.start_recv_array(
                sources,
                name,
                elements("into", into)?,
                fit,
            )?),
            None => Transfer::Receive(world.start_recv_from(sources, name)?.into_request()),
        };
        start(transfer, world.wait_options(), pending)
    })
}

fn probe(
    world: *mut tl_world,
    senders: Senders<'_>,
    name: Text,
    is_found: Option<&mut bool>,
    envelope: Option<&mut tl_envelope>,
) -> Result<()> {
    let is_found = required("found", is_found)?;
    *is_found = false;
    receiving(world, senders, name, |world, sources, name| {
        let found = world.probe(sources, name)?;
        *is_found = found.is_some();
        give(envelope, || found.as_ref().map_or_else(tl_envelope::empty, Into::into));
        Ok(())
    })
}

fn wait_probe(
    world: *mut tl_world,
    senders: Senders<'_>,
    name: Text,
    envelope: Option<&mut tl_envelope>,
) -> Result<()> {
    receiving(world, senders, name, |world, sources, name| {
        world.wait_probe(sources, name).map(|found| give(envelope, || (&found).into()))
    })
}

/// Waits for the next array that `source` sends under `name`, and puts it in `into`. If the dtype or the shape
/// differs, the call fails and the array waits for the next receive. A receive that fails has consumed nothing,
/// but may have written to `into`.
#[unsafe(no_mangle)]
pub extern "C" fn tl_recv(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    into: Option<&tl_array>,
) -> tl_status {
    call("tl_recv", || recv(world, Senders::One(source), name, into, None))
}

/// As tl_recv, for an array of any shape that has no more elements than `into`. It fills the start of that, and
/// leaves the rest. `envelope` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_recv_prefix(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    into: Option<&tl_array>,
    envelope: Option<&mut tl_envelope>,
) -> tl_status {
    call("tl_recv_prefix", || recv_prefix(world, Senders::One(source), name, into, envelope))
}

/// As tl_recv, into a new tensor of whatever dtype and shape were sent.
#[unsafe(no_mangle)]
pub extern "C" fn tl_recv_tensor(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    tensor: Option<&mut *mut tl_tensor>,
) -> tl_status {
    call("tl_recv_tensor", || recv_tensor(world, Senders::One(source), name, tensor, None))
}

/// As tl_recv, from whichever rank sends under `name`. Each sender's arrays come in its order, and senders that
/// have some waiting take turns. `source` gets the sender, and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_recv_any(
    world: *mut tl_world,
    sources: Option<&tl_sources>,
    name: Text,
    into: Option<&tl_array>,
    source: Option<&mut c_int>,
) -> tl_status {
    call("tl_recv_any", || recv(world, Senders::Any(sources), name, into, source))
}

/// As tl_recv_prefix, from any rank.
#[unsafe(no_mangle)]
pub extern "C" fn tl_recv_any_prefix(
    world: *mut tl_world,
    sources: Option<&tl_sources>,
    name: Text,
    into: Option<&tl_array>,
    envelope: Option<&mut tl_envelope>,
) -> tl_status {
    call("tl_recv_any_prefix", || recv_prefix(world, Senders::Any(sources), name, into, envelope))
}

/// As tl_recv_tensor, from any rank. `source` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_recv_any_tensor(
    world: *mut tl_world,
    sources: Option<&tl_sources>,
    name: Text,
    tensor: Option<&mut *mut tl_tensor>,
    source: Option<&mut c_int>,
) -> tl_status {
    call("tl_recv_any_tensor", || recv_tensor(world, Senders::Any(sources), name, tensor, source))
}

/// Starts a tl_recv. Leave the elements of `into` alone until the pending call has been waited for or freed.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_recv(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    into: Option<&tl_array>,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    call("tl_start_recv", || {
        start_recv(world, Senders::One(source), name, Some((into, Fit::Exact)), pending)
    })
}

/// Starts a tl_recv_prefix.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_recv_prefix(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    into: Option<&tl_array>,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    call("tl_start_recv_prefix", || {
        start_recv(world, Senders::One(source), name, Some((into, Fit::Prefix)), pending)
    })
}

/// Starts a tl_recv_tensor. The tensor comes in the envelope of the wait.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_recv_tensor(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    call("tl_start_recv_tensor", || start_recv(world, Senders::One(source), name, None, pending))
}

/// Starts a tl_recv_any.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_recv_any(
    world: *mut tl_world,
    sources: Option<&tl_sources>,
    name: Text,
    into: Option<&tl_array>,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    call("tl_start_recv_any", || {
        start_recv(world, Senders::Any(sources), name, Some((into, Fit::Exact)), pending)
    })
}

/// Starts a tl_recv_any_prefix.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_recv_any_prefix(
    world: *mut tl_world,
    sources: Option<&tl_sources>,
    name: Text,
    into: Option<&tl_array>,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    call("tl_start_recv_any_prefix", || {
        start_recv(world, Senders::Any(sources), name, Some((into, Fit::Prefix)), pending)
    })
}

/// Starts a tl_recv_any_tensor.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_recv_any_tensor(
    world: *mut tl_world,
    sources: Option<&tl_sources>,
    name: Text,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    call("tl_start_recv_any_tensor", || {
        start_recv(world, Senders::Any(sources), name, None, pending)
    })
}

/// Says whether `source` has sent an array under `name` that no receive has taken, and describes the next. It does
/// not wait, and it fails if nothing is waiting and that rank has gone. `envelope` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_probe(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    found: Option<&mut bool>,
    envelope: Option<&mut tl_envelope>,
) -> tl_status {
    call("tl_probe", || probe(world, Senders::One(source), name, found, envelope))
}

/// As tl_probe, for the array that tl_recv_any would get.
#[unsafe(no_mangle)]
pub extern "C" fn tl_probe_any(
    world: *mut tl_world,
    sources: Option<&tl_sources>,
    name: Text,
    found: Option<&mut bool>,
    envelope: Option<&mut tl_envelope>,
) -> tl_status {
    call("tl_probe_any", || probe(world, Senders::Any(sources), name, found, envelope))
}

/// As tl_probe, but it sleeps until there is an array.
#[unsafe(no_mangle)]
pub extern "C" fn tl_wait_probe(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    envelope: Option<&mut tl_envelope>,
) -> tl_status {
    call("tl_wait_probe", || wait_probe(world, Senders::One(source), name, envelope))
}

/// As tl_probe_any, but it sleeps until there is an array.
#[unsafe(no_mangle)]
pub extern "C" fn tl_wait_probe_any(
    world: *mut tl_world,
    sources: Option<&tl_sources>,
    name: Text,
    envelope: Option<&mut tl_envelope>,
) -> tl_status {
    call("tl_wait_probe_any", || wait_probe(world, Senders::Any(sources), name, envelope))
}
