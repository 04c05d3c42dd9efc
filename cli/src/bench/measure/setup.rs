//! The benchmarks of what comes before a transfer: joining, connecting and registering.

use std::time::Instant;

use tensorlane::{Result, Tensor};
use tensorlane_base::ensure;

use super::case::{Case, Pace, Timing};
use super::heap;
use super::side::NAME;

/// It gives about 30 samples by default, since each is slow.
const PACE: Pace = Pace { operations: 1, is_flexible: false, transfers: 4096, divisor: 1 };

pub fn join(case: Case<'_>) -> Result<Timing> {
    case.time_parts(PACE, |_, _| {
        case.world.barrier()?;
        let start = Instant::now();
        let world = case.world.duplicate()?;
        let time = start.elapsed();
        world.barrier()?;
        world.close().map(|()| Some(time))
    })
}

/// Each sample has a new world, in which the pair has never met. Only its first rank has a timing.
pub fn connect(case: Case<'_>) -> Result<Option<Timing>> {
    let rank = case.world.rank();
    let [first, second] = case.team.flows[0];
    let timing = case.time_parts(PACE, |number, _| {
        let world = case.world.duplicate()?;
        world.barrier()?;
        let start = Instant::now();
        if rank == first {
            world.send(second, NAME, Tensor::scalar(number))?;
            let is_right = world.recv(second, NAME)? == Tensor::scalar(number);
            ensure!(is_right, Internal, "the first tensor arrived with the wrong data");
        } else if rank == second {
            world.send(first, NAME, world.recv(first, NAME)?)?;
        }
        let time = start.elapsed();
        world.barrier()?;
        world.close().map(|()| Some(time))
    })?;
    Ok((rank == first).then_some(timing))
}

/// The first rank of a pair that is connected registers buffers whose pages it has touched.
pub fn register(case: Case<'_>) -> Result<Option<Timing>> {
    let time = || {
        case.time_parts(Pace { transfers: 16, ..PACE }, |_, _| {
            let mut buffer = heap::zeros::<u8>(case.plan, case.bytes)?;
            buffer.fill(1);
            let start = Instant::now();
            let registered = case.world.register([case.bytes], buffer)?;
            let time = start.elapsed();
            drop(registered);
            Ok(Some(time))
        })
    };
    (case.world.rank() == case.team.flows[0][0]).then(time).transpose()
}
