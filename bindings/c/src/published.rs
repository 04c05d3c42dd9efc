//! Publishing sets of arrays, and reading them.

use std::ffi::{CString, c_char, c_int};

use tensorlane::binding::{HostArray, PartRead, Sharing, WaitOptions};
use tensorlane::{DType, Part, PublishedSet, Result, Version};
use tensorlane_base::{Context, error};

use crate::arguments::{Text, give, list, natural, naturals, place_for, rank_in, required};
use crate::array::{elements, tl_array};
use crate::envelope::tl_envelope;
use crate::handles::{Kind, Table};
use crate::status::{call, tl_status};
use crate::tensor::{export, tl_tensor};
use crate::world::{WORLDS, tl_world};

/// A hold on one version of a published set. Its publisher keeps that version until this is freed.
pub struct tl_set;

/// Some indexes along one axis of an array, with the whole of every other axis.
#[repr(C)]
pub struct tl_part {
    axis: c_int,
    /// The indexes from `start` up to `stop`, if `indexes` is NULL.
    start: i64,
    stop: i64,
    /// Otherwise these `count`, in this order.
    indexes: *const i64,
    count: usize,
}

struct Set {
    set: PublishedSet,
    source: usize,
    wait_options: WaitOptions,
    entries: Vec<(CString, DType, Vec<usize>)>,
}

static SETS: Table<tl_set, Set> = Table::new(Kind::Set);

fn part_of(part: Option<&tl_part>) -> Result<Part> {
    let Some(&tl_part { axis, start, stop, indexes, count }) = part else { return Ok(Part::all()) };
    let axis = natural("part->axis", axis)?;
    if indexes.is_null() && count == 0 {
        return Ok(Part::slice(axis, natural("part->start", start)?..natural("part->stop", stop)?));
    }
    // SAFETY: C's contract.
    let indexes = unsafe { list("part->indexes", indexes, count) }?;
    Ok(Part::blocks(axis, naturals("part->indexes", indexes)?))
}

/// The names and the arrays of two lists of C's.
fn named<'a>(
    count: usize,
    names: *const *const c_char,
    arrays: *const tl_array,
) -> Result<impl Iterator<Item = Result<(&'a str, HostArray<'static>)>>> {
    // SAFETY: C's contract. A `Text` is such a pointer.
    let names = unsafe { list("names", names.cast::<Text>(), count) }?;
    // SAFETY: C's contract.
    let arrays = unsafe { list("arrays", arrays, count) }?;
    Ok(names.iter().zip(arrays).enumerate().map(|(index, (name, array))| {
        let entry = || Ok((name.get("its name")?, elements("its array", Some(array))?));
        Result::<_>::context(entry(), || format!("entry {index}"))
    }))
}

fn publish(
    world: *mut tl_world,
    (name, version): (Text, u64),
    (count, names, arrays): (usize, *const *const c_char, *const tl_array),
    sharing: Sharing,
) -> Result<()> {
    let world = WORLDS.get("world", world)?;
    let name = name.get("name")?;
    let mut tensors = Vec::new();
    for entry in named(count, names, arrays)? {
        let (name, array) = entry?;
        tensors.push((name, world.tensor_of(&array, sharing)?));
    }
    world.publish_set(name, version, tensors)
}

fn open(
    world: *mut tl_world,
    (source, name): (c_int, Text),
    version: Version,
    place: Option<&mut *mut tl_set>,
) -> Result<()> {
    let place = place_for("set", place)?;
    let world = WORLDS.get("world", world)?;
    let source = rank_in(&world, "source", source)?;
    let set = world.open_set(source, name.get("name")?, version)?;
    let entries = Vec::from_iter(set.list().map(|(name, dtype, shape)| {
        (CString::new(name.replace('\0', "\\0")).unwrap_or_default(), dtype, shape.into())
    }));
    let wait_options = world.wait_options().clone();
    SETS.insert(Set { set, source, wait_options, entries }).map(|handle| *place = handle)
}

/// Lets any rank read copies of `count` named arrays as one set, with no call on this rank's part. It replaces any
/// lower version of `name`, which ranks that have it open keep.
#[unsafe(no_mangle)]
pub extern "C" fn tl_publish(
    world: *mut tl_world,
    name: Text,
    version: u64,
    count: usize,
    names: *const *const c_char,
    arrays: *const tl_array,
) -> tl_status {
    call("tl_publish", || publish(world, (name, version), (count, names, arrays), Sharing::Copy))
}

/// As tl_publish, but contiguous arrays in registered memory are read where they are, and must never be written again.
#[unsafe(no_mangle)]
pub extern "C" fn tl_publish_in_place(
    world: *mut tl_world,
    name: Text,
    version: u64,
    count: usize,
    names: *const *const c_char,
    arrays: *const tl_array,
) -> tl_status {
    call("tl_publish_in_place", || {
        publish(world, (name, version), (count, names, arrays), Sharing::InPlace)
    })
}

/// Stops publishing `name`. `was_published` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_withdraw(
    world: *mut tl_world,
    name: Text,
    was_published: Option<&mut bool>,
) -> tl_status {
    call("tl_withdraw", || {
        let answer = WORLDS.get("world", world)?.withdraw(name.get("name")?)?;
        give(was_published, || answer);
        Ok(())
    })
}

/// Takes hold of the version of `name` that `source` publishes now. It fails with TL_NOT_FOUND if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn tl_open(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    set: Option<&mut *mut tl_set>,
) -> tl_status {
    call("tl_open", || open(world, (source, name), Version::Current, set))
}

/// As tl_open, if that is this version.
#[unsafe(no_mangle)]
pub extern "C" fn tl_open_version(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    version: u64,
    set: Option<&mut *mut tl_set>,
) -> tl_status {
    call("tl_open_version", || open(world, (source, name), Version::Exactly(version), set))
}

/// As tl_open, but it waits for this version or a later one.
#[unsafe(no_mangle)]
pub extern "C" fn tl_open_at_least(
    world: *mut tl_world,
    source: c_int,
    name: Text,
    version: u64,
    set: Option<&mut *mut tl_set>,
) -> tl_status {
    call("tl_open_at_least", || open(world, (source, name), Version::AtLeast(version), set))
}

/// Gives a set's version and its number of arrays. Either pointer may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_set_info(
    set: *const tl_set,
    version: Option<&mut u64>,
    count: Option<&mut usize>,
) -> tl_status {
    call("tl_set_info", || {
        let set = SETS.get("set", set)?;
        give(version, || set.set.version());
        give(count, || set.entries.len());
        Ok(())
    })
}

/// Describes the array at `index`, in the order in which they were published. Its name lasts as the set does.
/// `name` and `envelope` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn tl_set_entry(
    set: *const tl_set,
    index: usize,
    name: Option<&mut *const c_char>,
    envelope: Option<&mut tl_envelope>,
) -> tl_status {
    call("tl_set_entry", || {
        let set = SETS.get("set", set)?;
        let count = set.entries.len();
        let past = || error!(InvalidArgument, "index is {index}, but the set has {count} arrays");
        let (text, dtype, shape) = set.entries.get(index).ok_or_else(past)?;
        give(name, || text.as_ptr());
        give(envelope, || tl_envelope::new(Some(set.source), *dtype, shape));
        Ok(())
    })
}

/// Reads one of a set's arrays into `into`, which has its dtype and shape. With a `part` that is not NULL, it reads
/// only that. The publisher is not told.
#[unsafe(no_mangle)]
pub extern "C" fn tl_fetch(
    set: *const tl_set,
    name: Text,
    part: Option<&tl_part>,
    into: Option<&tl_array>,
) -> tl_status {
    call("tl_fetch", || {
        let set = SETS.get("set", set)?;
        let mut array = elements("into", into)?;
        let into = Some(array.as_mut()?.into());
        let read = PartRead { name: name.get("name")?, part: part_of(part)?, into };
        set.set.read_parts(vec![read], &[], &set.wait_options).map(drop)
    })
}

/// As tl_fetch, into a new tensor.
#[unsafe(no_mangle)]
pub extern "C" fn tl_fetch_tensor(
    set: *const tl_set,
    name: Text,
    part: Option<&tl_part>,
    tensor: Option<&mut *mut tl_tensor>,
) -> tl_status {
    call("tl_fetch_tensor", || {
        let place = place_for("tensor", tensor)?;
        let read = SETS.get("set", set)?.set.read([(name.get("name")?, part_of(part)?)])?.pop();
        export(required("the result", read)?).map(|handle| *place = handle)
    })
}

/// As tl_fetch of `count` whole arrays, whose reads overlap.
#[unsafe(no_mangle)]
pub extern "C" fn tl_fetch_all(
    set: *const tl_set,
    count: usize,
    names: *const *const c_char,
    arrays: *const tl_array,
) -> tl_status {
    call("tl_fetch_all", || {
        let set = SETS.get("set", set)?;
        let mut entries = named(count, names, arrays)?.collect::<Result<Vec<_>>>()?;
        let reads = entries.iter_mut().map(|(name, array)| {
            Ok(PartRead { name, part: Part::all(), into: Some(array.as_mut()?.into()) })
        });
        set.set.read_parts(reads.collect::<Result<_>>()?, &[], &set.wait_options).map(drop)
    })
}

/// Lets the publisher free the version, once no other reader has it.
#[unsafe(no_mangle)]
pub extern "C" fn tl_set_free(set: *mut tl_set) -> tl_status {
    call("tl_set_free", || SETS.free("set", set))
}
