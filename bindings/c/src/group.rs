//! Making groups.

use std::ffi::c_int;

use tensorlane::{Group, Result};
use tensorlane_base::{catching, error};

use crate::arguments::{Text, duration, list, place_for, rank_in};
use crate::handles::{Kind, Table};
use crate::status::{call, tl_refuse, tl_status, value};
use crate::world::{WORLDS, tl_world};

/// Ranks that make the same collective calls in the same order, from one thread at a time. After an error on any
/// member, even a wrong argument, every member's calls fail with that first cause.
pub struct tl_group;

pub static GROUPS: Table<tl_group, Group> = Table::new(Kind::Group);

/// The others would wait for a member whose arguments are wrong.
#[inline(always)]
pub fn or_poison<T>(group: &Group, argument: Result<T>) -> Result<T> {
    if let Err(error) = &argument {
        group.give_up(error.clone());
    }
    argument
}

/// As tl_refuse, in place of a collective call. It fails the group, so that no member waits for this one.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_refuse(group: *mut tl_group, message: Text) -> tl_status {
    let status = tl_refuse(message);
    let _ = catching("the call", || {
        let cause = error!(InvalidArgument, "{}", message.lossy("message")?);
        GROUPS.get("group", group).map(|group| group.give_up(cause))
    });
    status
}

/// Makes the group of these `count` ranks, in this order, or of all if `ranks` is NULL and `count` is 0. Each member
/// gives the same name and ranks, and need not wait for the others.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_new(
    world: *mut tl_world,
    name: Text,
    ranks: *const c_int,
    count: usize,
    group: Option<&mut *mut tl_group>,
) -> tl_status {
    call("tl_group_new", || {
        let place = place_for("group", group)?;
        let world = WORLDS.get("world", world)?;
        world.endpoint().check_open()?;
        // SAFETY: C's contract.
        let listed = unsafe { list("ranks", ranks, count) }?;
        let members: Result<Vec<_>> = match ranks.is_null() {
            true => Ok((0..world.size()).collect()),
            false => listed.iter().map(|&rank| rank_in(&world, "each of ranks", rank)).collect(),
        };
        GROUPS.insert(world.group(name.get("name")?, members?)?).map(|handle| *place = handle)
    })
}

/// Makes the group of the members that give the same `color`, in the order of their keys. Every member must call
/// it. One that gives a negative color gets NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_split(
    group: *mut tl_group,
    color: c_int,
    key: c_int,
    part: Option<&mut *mut tl_group>,
) -> tl_status {
    call("tl_group_split", || {
        let place = place_for("part", part);
        let group = GROUPS.get("group", group)?;
        let place = or_poison(&group, place)?;
        let Some(part) = group.split(color.try_into().ok(), key.into())? else { return Ok(()) };
        GROUPS.insert(part).map(|handle| *place = handle)
    })
}

/// Makes another handle on the same group, through which each call fails after `seconds` and names the ranks that
/// had not come.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_with_timeout(
    group: *mut tl_group,
    seconds: f64,
    handle: Option<&mut *mut tl_group>,
) -> tl_status {
    call("tl_group_with_timeout", || {
        let place = place_for("handle", handle)?;
        let bounded = GROUPS.get("group", group)?.with_timeout(duration(seconds)?);
        GROUPS.insert(bounded).map(|handle| *place = handle)
    })
}

/// This rank's place in the group, which is what a root is. It is -1 if the call fails.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_index(group: *const tl_group) -> c_int {
    value("tl_group_index", -1, || Ok(GROUPS.get("group", group)?.index() as c_int))
}

/// The number of members. It is -1 if the call fails.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_size(group: *const tl_group) -> c_int {
    value("tl_group_size", -1, || Ok(GROUPS.get("group", group)?.ranks().len() as c_int))
}

/// The rank in the world of the member at `index`. It is -1 if the call fails.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_rank(group: *const tl_group, index: c_int) -> c_int {
    value("tl_group_rank", -1, || {
        let group = GROUPS.get("group", group)?;
        Ok(group.ranks()[group.check_index("index", index.into())?] as c_int)
    })
}

/// Frees a handle on a group.
#[unsafe(no_mangle)]
pub extern "C" fn tl_group_free(group: *mut tl_group) -> tl_status {
    call("tl_group_free", || GROUPS.free("group", group))
}
