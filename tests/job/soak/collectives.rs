//! Collectives on a group of a phase's members, until one fails.

use tensorlane::{Group, Reduce};

use super::phase::{Fault, Shift, spread};
use crate::harness::*;

const CALLS: u32 = 30;

pub fn run(shift: &Shift<'_>) {
    let Shift { phase, world, cancel, .. } = shift;
    let calls = || {
        // A group that the victim had not made could not be poisoned by it.
        let name = phase.seed.to_string();
        let members = || phase.members.iter().copied();
        world.group(&name, members())?;
        let group = world.with_cancel(cancel).group(&name, members())?;
        (0..CALLS).try_for_each(|number| call(shift, &group, number))
    };
    match calls() {
        Err(error) if phase.fault == Fault::Cancel => {
            let words = [&format!("rank {}", phase.victim), "cancelled"];
            let is_told = words.iter().all(|it| error.to_string().contains(it));
            let is_due = error.kind() == ErrorKind::Cancelled;
            assert!(is_due && is_told, "{error:?}");
            shift.count("calls given up");
        }
        outcome => outcome.unwrap_or_else(|error| shift.excuse(&error)),
    }
}

fn call(shift: &Shift<'_>, group: &Group, number: u32) -> Result<()> {
    let mut rng = shift.phase.rng(("call", number));
    let size = group.ranks().len();
    let me = group.index();
    let part = spread(&mut rng, 16);
    let root = rng.usize(..size);
    let salt = rng.u32(..);
    let len = part * size;
    let value =
        |member: usize, index: usize| (index as u32 ^ salt).wrapping_mul(2 * member as u32 + 1);
    let sum = |index| (0..size).map(|member| value(member, index)).fold(0, u32::wrapping_add);
    let mut ours = shift.world.empty([len])?;
    ours.as_mut_slice().iter_mut().enumerate().for_each(|(index, it)| *it = value(me, index));

    let check = |got: Tensor, len: usize, want: &dyn Fn(usize) -> u32| {
        let is_right = got.as_slice::<u32>().unwrap().iter().copied().eq((0..len).map(want));
        assert!(is_right, "wrong bytes from collective {number}");
    };
    match rng.u8(..7) {
        0 => group.barrier()?,
        1 => check(group.all_reduce(&ours.freeze(), Reduce::Sum)?, len, &sum),
        2 => {
            group.all_reduce_in_place(&mut ours, Reduce::Sum)?;
            check(ours.freeze(), len, &sum);
        }
        3 => {
            check(group.reduce_scatter(&ours.freeze(), Reduce::Sum)?, part, &|i| sum(me * part + i))
        }
        4 => check(group.all_gather(&ours.freeze())?, len * size, &|i| value(i / len, i % len)),
        5 => check(group.all_to_all(&ours.freeze())?, len, &|i| {
            value(i / part, me * part + i % part)
        }),
        _ => {
            group.broadcast(root, &mut ours)?;
            check(ours.freeze(), len, &|i| value(root, i));
        }
    }
    shift.count("collectives");
    Ok(())
}
