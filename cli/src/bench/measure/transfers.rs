//! The benchmarks of sends and receives.
//!
//! Without `--touch` the source never changes, and is checked in the destination when the timing is
//! over. With it, every transfer has its own stamp. Both end with a transfer of a fresh pattern.

use tensorlane::{Result, Tensor, TensorMut, World};
use tensorlane_base::Rank;
use tensorlane_base::settings::MAX_RANKS;

use super::case::{Case, Pace, Timing};
use super::overlap::{self, Work};
use super::side::{NAME, OnGpu, Side, Slices, Tensors};
use crate::bench::kinds::{Bench, Mode};
use crate::job::Device;
use crate::payload::Payload::{self, Pattern, Stamp};

const ACK: &str = "ack";
/// No rank has this pattern.
pub const LAST: Payload = Pattern(MAX_RANKS as u64);

pub fn run(case: Case<'_>) -> Result<Timing> {
    match (case.plan.device, case.plan.mode) {
        _ if case.plan.overlap => overlap::run(case, started_stream),
        _ if case.plan.bench == Bench::Incast => started_stream(case, Work::NONE),
        (Device::Gpu, _) => run_on::<OnGpu<'_>>(case),
        (_, Mode::Foreign) => run_on::<Slices<'_>>(case),
        _ => run_on::<Tensors<'_>>(case),
    }
}

fn run_on<'a, S: Side<'a>>(case: Case<'a>) -> Result<Timing> {
    let rank = case.world.rank();
    let is_latency = case.plan.bench == Bench::Latency;
    let is_both_ways = is_latency || case.plan.bidirectional;
    let to = case.team.targets(rank, is_both_ways).pop();
    let from = case.team.sources(rank, is_both_ways).pop();
    let mut side = S::new(case, to.is_some(), from.is_some())?;
    let timing = match to.filter(|_| is_latency) {
        Some(peer) => round_trips(case, &mut side, peer)?,
        None => stream(case, &mut side, to, from)?,
    };
    to.map_or(Ok(()), |to| side.send(to, Some(LAST)))?;
    if let Some(from) = from {
        if !case.plan.touch {
            side.check(Pattern(from as u64))?;
        }
        side.receive(from, Some(LAST))?;
    }
    Ok(timing)
}

fn stamp(touch: bool, round: u64, operation: usize) -> Option<Payload> {
    touch.then_some(Stamp(round << 24 | operation as u64))
}

fn round_trips<'a>(case: Case<'a>, side: &mut impl Side<'a>, peer: Rank) -> Result<Timing> {
    let is_first = case.team.flows.contains(&[case.world.rank(), peer]);
    let touch = case.plan.touch;
    case.time(Pace { transfers: 2, divisor: 2, ..case.together(1) }, |number, trips| {
        (0..trips).try_for_each(|trip| {
            let stamp = stamp(touch, number, trip);
            if is_first {
                side.send(peer, stamp)?;
                side.receive(peer, stamp)
            } else {
                side.receive(peer, stamp)?;
                side.send(peer, stamp)
            }
        })
    })
}

/// How many tensors are sent for each acknowledgement.
fn window(case: Case<'_>) -> Pace {
    match case.plan.window {
        Some(window) => Pace::exactly(window),
        None => Pace::of(if case.bytes <= 1 << 20 && !case.plan.overlap { 64 } else { 1 }),
    }
}

fn acknowledge(world: &World, sources: &[Rank], to: Option<Rank>) -> Result<()> {
    sources.iter().try_for_each(|&from| world.send(from, ACK, Tensor::scalar(true)))?;
    to.map_or(Ok(()), |to| world.recv(to, ACK).map(drop))
}

fn stream<'a>(
    case: Case<'a>,
    side: &mut impl Side<'a>,
    to: Option<Rank>,
    from: Option<Rank>,
) -> Result<Timing> {
    let touch = case.plan.touch;
    case.time(window(case), |number, window| {
        if let Some(to) = to {
            (0..window).try_for_each(|it| side.send(to, stamp(touch, number, it)))?;
        }
        if let Some(from) = from {
            (0..window).try_for_each(|it| side.receive(from, stamp(touch, number, it)))?;
        }
        acknowledge(case.world, from.as_slice(), to)
    })
}

/// A stream whose receives are started first, so that those from all sources are under way at once,
/// and go on during the `work`.
fn started_stream(case: Case<'_>, work: Work) -> Result<Timing> {
    let world = case.world;
    let to = case.team.targets(world.rank(), case.plan.bidirectional).pop();
    let sources = case.team.sources(world.rank(), case.plan.bidirectional);
    let mut side = Tensors::new(case, to.is_some(), false)?;
    let zeros = |_| world.zeros([case.bytes]);
    let mut destinations: Vec<TensorMut<u8>> = sources.iter().map(zeros).collect::<Result<_>>()?;
    let mut receives = Vec::new();
    let mut exchange = |destinations: &mut Vec<_>, fresh: Option<Payload>| {
        for (&from, into) in sources.iter().zip(destinations.drain(..)) {
            receives.push(world.start_recv_into(from, NAME, into)?);
        }
        to.map_or(Ok(()), |to| side.send(to, fresh))?;
        work.run();
        for receive in receives.drain(..) {
            let arrived = receive.wait()?;
            fresh.map_or(Ok(()), |payload| payload.check(arrived.as_slice()))?;
            destinations.push(arrived);
        }
        Ok(())
    };
    let timing = case.time(window(case), |number, window| {
        let mut stamps = (0..window).map(|it| stamp(case.plan.touch, number, it));
        stamps.try_for_each(|stamp| exchange(&mut destinations, stamp))?;
        acknowledge(world, &sources, to)
    })?;
    for (&from, arrived) in sources.iter().zip(&destinations).filter(|_| !case.plan.touch) {
        Pattern(from as u64).check(arrived.as_slice())?;
    }
    exchange(&mut destinations, Some(LAST)).map(|()| timing)
}
