//! The benchmarks of collectives. As with transfers, `--touch` gives every call its own data, and a
//! last call with fresh data is always checked.

use tensorlane::{Group, Reduce, Result, Tensor, World};
use tensorlane_base::ensure;
use tensorlane_tensor::{Heap, raw};

use super::case::{Case, Mode};
use super::payload::Payload::{Pattern, Stamp};
use super::transfers::heap;

fn everyone(world: &World) -> Result<Group> {
    world.group("bench", 0..world.size())
}

/// Calls `call` with a number that counts up and with whether to write and check the data.
fn time(case: Case, mut call: impl FnMut(usize, bool) -> Result<()>) -> Result<Vec<f64>> {
    let mut number = 0..;
    let mut next = |touch| call(number.next().unwrap_or(0), touch);
    next(true)?;
    let times = case.time(case.batch(), |_, clock| {
        clock();
        (0..case.batch()).try_for_each(|_| next(case.touch))
    })?;
    next(true).map(|()| times)
}

pub fn all_reduce(world: &World, case: Case) -> Result<Vec<f64>> {
    let group = everyone(world)?;
    let len = case.bytes / 4;
    let size = world.size();
    let is_foreign = case.mode == Mode::Foreign;
    let mut destination = heap(if is_foreign { case.bytes } else { 0 })?;
    let mut source = Tensor::scalar(0f32);
    // Small whole numbers, whose sums are exact.
    let element = |number: usize, index: usize| ((number + index) % 128) as f32;
    time(case, |number, touch| {
        if touch {
            let mut fresh = match std::mem::replace(&mut source, Tensor::scalar(0u8)).thaw() {
                Ok(released) if released.shape() == [len] => released,
                _ if is_foreign => raw::scratch(&Heap, &[len])?,
                _ => world.empty([len])?,
            };
            let odd = (world.rank() % 2) as f32;
            fresh
                .as_mut_slice()
                .iter_mut()
                .zip(0..)
                .for_each(|(it, at)| *it = element(number, at) + odd);
            source = fresh.freeze();
        }
        let sum = group.all_reduce(&source, Reduce::Sum)?;
        if is_foreign {
            destination.copy_from_slice(sum.as_bytes()?);
        }
        let expected = |at| element(number, at) * size as f32 + (size / 2) as f32;
        let is_right =
            !touch || sum.as_slice::<f32>()?.iter().zip(0..).all(|(&it, at)| it == expected(at));
        ensure!(is_right, Internal, "a sum of {} bytes is wrong", case.bytes);
        Ok(())
    })
}

/// The root changes each time, so that no call can start before the last has arrived.
pub fn broadcast(world: &World, case: Case) -> Result<Vec<f64>> {
    let group = everyone(world)?;
    let mut tensor = match case.mode {
        Mode::Foreign => raw::scratch(&Heap, &[case.bytes])?,
        _ => world.zeros([case.bytes])?,
    };
    time(case, |number, touch| {
        let root = number % world.size();
        let payload = if case.touch { Stamp(number as u64) } else { Pattern(number as u64) };
        if touch && root == world.rank() {
            payload.write(tensor.as_mut_slice());
        }
        group.broadcast(root, &mut tensor)?;
        if touch && root != world.rank() { payload.check(tensor.as_slice()) } else { Ok(()) }
    })
}
