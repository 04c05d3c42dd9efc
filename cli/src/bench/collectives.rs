//! The benchmarks of collectives. As with transfers, `--touch` gives every call its own data, and a
//! last call with fresh data is always checked.

use tensorlane::{Group, Reduce, Result, Tensor, World};

use super::case::{Case, Mode};
use super::heap;
use super::payload::Payload::{Pattern, Stamp};
use super::payload::Ramp;

fn everyone(world: &World) -> Result<Group> {
    world.group("bench", 0..world.size())
}

/// Calls `call` with a number that counts up and with whether to write and check the data. A sample
/// is the mean of `batch` calls.
fn time(
    case: Case,
    batch: usize,
    mut call: impl FnMut(usize, bool) -> Result<()>,
) -> Result<Vec<f64>> {
    let mut number = 0..;
    let mut next = |touch| call(number.next().unwrap_or(0), touch);
    next(true)?;
    let times = case.time(batch, |_, clock| {
        clock();
        (0..batch).try_for_each(|_| next(case.touch))
    })?;
    next(true).map(|()| times)
}

/// Times a collective that gives a new tensor, from `len` elements in registered memory. `check`
/// gets the number of the call and its result.
fn time_tensors(
    world: &World,
    case: Case,
    len: usize,
    call: impl Fn(&Tensor) -> Result<Tensor>,
    check: impl Fn(usize, &[f32]) -> Result<()>,
) -> Result<Vec<f64>> {
    let mut source = Tensor::scalar(0f32);
    time(case, case.batch(), |number, touch| {
        if touch {
            let mut fresh = match std::mem::replace(&mut source, Tensor::scalar(0u8)).thaw() {
                Ok(released) if released.shape() == [len] => released,
                _ => world.empty([len])?,
            };
            Ramp::of_rank(number, world.rank()).write(fresh.as_mut_slice());
            source = fresh.freeze();
        }
        let result = call(&source)?;
        if touch { check(number, result.as_slice()?) } else { Ok(()) }
    })
}

/// As `time_tensors`, from one vector on the heap into another.
fn time_slices(
    world: &World,
    case: Case,
    len: usize,
    result_len: usize,
    call: impl Fn(&[f32], &mut [f32]) -> Result<()>,
    check: impl Fn(usize, &[f32]) -> Result<()>,
) -> Result<Vec<f64>> {
    let mut source = heap::zeros(case, len)?;
    let mut result = heap::zeros(case, result_len)?;
    time(case, case.batch(), |number, touch| {
        if touch {
            Ramp::of_rank(number, world.rank()).write(&mut source);
        }
        call(&source, &mut result)?;
        if touch { check(number, &result) } else { Ok(()) }
    })
}

pub fn all_reduce(world: &World, case: Case) -> Result<Vec<f64>> {
    if case.mode == Mode::Foreign {
        return all_reduce_in_place(world, case);
    }
    let group = everyone(world)?;
    let call = |source: &Tensor| group.all_reduce(source, Reduce::Sum);
    let check = |number, sum: &[f32]| Ramp::summed(number, world.size()).check(sum);
    time_tensors(world, case, case.bytes / 4, call, check)
}

/// Each call sums the last one's result, which multiplies it by the number of ranks. The values are
/// written anew before they can overflow, and checked when the timing is over.
fn all_reduce_in_place(world: &World, case: Case) -> Result<Vec<f64>> {
    let group = everyone(world)?;
    let size = world.size();
    let longest_run = 100 / size.next_power_of_two().ilog2();
    let mut values = heap::zeros(case, case.bytes / 4)?;
    let mut written_at = 0;
    let mut sums = 0;
    time(case, case.batch(), |number, touch| {
        if touch && sums > 1 {
            Ramp::summed(written_at, size).summed_again(size, sums - 1).check(&values)?;
        }
        if touch || sums == longest_run {
            Ramp::of_rank(number, world.rank()).write(&mut values);
            written_at = number;
            sums = 0;
        }
        group.all_reduce_slice(&mut values, Reduce::Sum)?;
        sums += 1;
        if touch { Ramp::summed(number, size).check(&values) } else { Ok(()) }
    })
}

/// The root changes each time, so that no call can start before the last has arrived. A call takes
/// the root and the others different times, so a sample has each rank as the root equally often.
pub fn broadcast(world: &World, case: Case) -> Result<Vec<f64>> {
    let group = everyone(world)?;
    let is_foreign = case.mode == Mode::Foreign;
    let mut values = heap::zeros(case, if is_foreign { case.bytes } else { 0 })?;
    let mut tensor = world.zeros([if is_foreign { 0 } else { case.bytes }])?;
    time(case, case.batch().next_multiple_of(world.size()), |number, touch| {
        let root = number % world.size();
        let payload = if case.touch { Stamp(number as u64) } else { Pattern(number as u64) };
        if touch && root == world.rank() {
            payload.write(if is_foreign { &mut values } else { tensor.as_mut_slice() });
        }
        if is_foreign {
            group.broadcast_slice(root, &mut values)?;
        } else {
            group.broadcast(root, &mut tensor)?;
        }
        if touch && root != world.rank() {
            payload.check(if is_foreign { &values } else { tensor.as_slice() })?;
        }
        Ok(())
    })
}

/// How many elements each rank's part has, when the case's bytes are divided among the ranks.
fn part_len(world: &World, case: Case) -> usize {
    (case.bytes / 4).div_ceil(world.size())
}

/// Checks that part `i` of `parts` is rank `i`'s ramp from `start`.
fn check_parts(world: &World, start: usize, parts: &[f32]) -> Result<()> {
    let len = parts.len() / world.size();
    (0..world.size())
        .try_for_each(|rank| Ramp::of_rank(start, rank).check(&parts[rank * len..][..len]))
}

pub fn all_gather(world: &World, case: Case) -> Result<Vec<f64>> {
    let group = everyone(world)?;
    let part = part_len(world, case);
    let check = |number, parts: &[f32]| check_parts(world, number, parts);
    if case.mode == Mode::Foreign {
        let call = |source: &[f32], result: &mut [f32]| group.all_gather_slice(source, result);
        return time_slices(world, case, part, part * world.size(), call, check);
    }
    time_tensors(world, case, part, |source| group.all_gather(source), check)
}

pub fn reduce_scatter(world: &World, case: Case) -> Result<Vec<f64>> {
    let group = everyone(world)?;
    let part = part_len(world, case);
    let len = part * world.size();
    let check =
        |number, sum: &[f32]| Ramp::summed(number + part * world.rank(), world.size()).check(sum);
    if case.mode == Mode::Foreign {
        let call = |source: &[f32], result: &mut [f32]| {
            group.reduce_scatter_slice(source, result, Reduce::Sum)
        };
        return time_slices(world, case, len, part, call, check);
    }
    time_tensors(world, case, len, |source| group.reduce_scatter(source, Reduce::Sum), check)
}

pub fn all_to_all(world: &World, case: Case) -> Result<Vec<f64>> {
    let group = everyone(world)?;
    let part = part_len(world, case);
    let len = part * world.size();
    let check = |number, parts: &[f32]| check_parts(world, number + part * world.rank(), parts);
    if case.mode == Mode::Foreign {
        let call = |source: &[f32], result: &mut [f32]| group.all_to_all_slice(source, result);
        return time_slices(world, case, len, len, call, check);
    }
    time_tensors(world, case, len, |source| group.all_to_all(source), check)
}
