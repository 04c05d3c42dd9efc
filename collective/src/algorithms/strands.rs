//! Running a plan: its strands, and the opening beside them.
//!
//! The opening proves that all members have made the same call. Its pattern depends only on the layout, so
//! members that differ still meet in it, and every message carries its sender's description of the call. It
//! runs beside the work and not before it, and a call ends only when both have.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;
use tensorlane_base::Result;

use super::blocks::{Blocks, Shares, cut};
use super::plan::{Algorithm, OPENING_RADIX, Pattern, Plan};
use super::scan::Scan;
use super::team::Team;
use super::wire::Wire;
use super::{binomial, doubling, exchange, halving, pairwise, ring, tree};

/// The strand of the opening. The others count from 0, and each has a bit in a word.
pub const OPENING: u8 = 63;

type Work<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

/// What is left of one member's work.
pub struct Strands<'a>(SmallVec<[(u8, Work<'a>); 5]>);

impl<'a> Strands<'a> {
    #[inline]
    pub fn new<W: Wire + 'a>(wire: W, plan: &'a Plan<'a>) -> Self {
        let mut all = SmallVec::<[(u8, Work<'a>); 5]>::new();
        for strand in 0..plan.strands as u8 {
            let wire = wire.on_strand(strand);
            let work: Work<'a> = match plan.algorithm {
                Algorithm::Exchange => Box::pin(each_unit(wire, plan, strand, exchange::exchange)),
                Algorithm::Pairwise => {
                    Box::pin(pairwise::exchange_blocks(wire, plan, strand.into()))
                }
                _ => Box::pin(each_unit(wire, plan, strand, run_unit)),
            };
            all.push((strand, work));
        }
        // It comes last, so that the first pieces have gone and can serve as greetings.
        let wire = wire.on_strand(OPENING);
        let opening: Work<'a> = match plan.layout.is_clique() {
            true => Box::pin(wire.greet()),
            false => {
                let team = Team { layout: plan.layout, me: plan.me, turn: 0, fixed: None };
                let len = if plan.algorithm == Algorithm::Opening { plan.piece } else { 0 };
                Box::pin(doubling::all_reduce(wire, team, 0..len, OPENING_RADIX))
            }
        };
        all.push((OPENING, opening));
        Self(all)
    }

    /// Runs the strands whose bits are set in `woken` until each has to wait. Says whether all have ended.
    #[inline]
    pub fn advance(&mut self, woken: u64) -> Result<bool> {
        let context = &mut Context::from_waker(Waker::noop());
        let mut index = 0;
        while let Some((strand, work)) = self.0.get_mut(index) {
            match (woken >> *strand & 1 == 1).then(|| work.as_mut().poll(context)) {
                Some(Poll::Ready(result)) => result.map(|()| drop(self.0.remove(index)))?,
                _ => index += 1,
            }
        }
        Ok(self.0.is_empty())
    }
}

async fn each_unit<'a, W: Wire>(
    wire: W,
    plan: &'a Plan<'a>,
    strand: u8,
    run: impl AsyncFn(W, &'a Plan<'a>, usize) -> Result<()>,
) -> Result<()> {
    for unit in (usize::from(strand)..plan.units).step_by(plan.strands) {
        run(wire, plan, unit).await?;
        if unit + plan.strands < plan.units {
            wire.settle().await?;
        }
    }
    Ok(())
}

async fn run_unit<W: Wire>(wire: W, plan: &Plan<'_>, unit: usize) -> Result<()> {
    let Plan { layout, me, algorithm, piece, ref traffic, .. } = *plan;
    let team = Team { layout, me, turn: unit, fixed: None };
    let range = cut(0..traffic.len, piece, unit);
    match traffic.pattern {
        Pattern::AllReduce if algorithm == Algorithm::Doubling => {
            doubling::all_reduce(wire, team, range, 2).await
        }
        Pattern::AllReduce => {
            let parts = Blocks::Even(range.len(), team.hosts());
            let shares = Shares::Even { start: range.start, parts };
            let own = shares.of(team.host());
            reduce_scatter(wire, plan, team, shares, own.start).await?;
            all_gather(wire, plan, team, shares, wire.output(own)).await
        }
        Pattern::ReduceScatter | Pattern::AllGather => {
            let lane = unit % layout.widest;
            let row = unit / layout.widest;
            let blocks = traffic.blocks;
            let shares = Shares::Rows { hosts: &layout.hosts, blocks, lane, row, len: piece };
            let team = Team { turn: lane, ..team };
            let len = if team.other_owner().is_none() { shares.of(team.host()).len() } else { 0 };
            let own = if len == 0 { 0..0 } else { row * piece..row * piece + len };
            match traffic.pattern {
                Pattern::AllGather => all_gather(wire, plan, team, shares, wire.input(own)).await,
                _ => reduce_scatter(wire, plan, team, shares, own.start).await,
            }
        }
        Pattern::Broadcast => {
            let team = Team { fixed: Some(traffic.root), ..team };
            tree::broadcast(wire, team, traffic.root, range).await
        }
        Pattern::Reduce => {
            // The root has every result to copy, so its neighbours do the sums if that is worth a hop.
            let neighbours = Team { me: traffic.root, ..team }.neighbours();
            let count = neighbours.clone().count();
            let helper =
                (count > 1 && plan.units > 1).then(|| neighbours.clone().nth(unit % count));
            let fixed = helper.flatten().or(Some(traffic.root));
            tree::reduce(wire, Team { fixed, ..team }, traffic.root, range).await
        }
        Pattern::Scan | Pattern::ExclusiveScan => {
            let is_exclusive = traffic.pattern == Pattern::ExclusiveScan;
            let scan = Scan { me, size: layout.size(), range, is_exclusive };
            match algorithm {
                Algorithm::Chain => scan.by_chain(wire).await,
                _ => scan.by_doubling(wire).await,
            }
        }
        Pattern::Gather => binomial::gather(wire, plan, unit).await,
        Pattern::Scatter => binomial::scatter(wire, plan, unit).await,
        Pattern::AllToAll => pairwise::bruck(wire, plan).await,
    }
}

async fn reduce_scatter<W: Wire>(
    wire: W,
    plan: &Plan<'_>,
    team: Team<'_>,
    shares: Shares<'_>,
    at: usize,
) -> Result<()> {
    match plan.algorithm {
        Algorithm::Ring => ring::reduce_scatter(wire, team, shares, at).await,
        _ => halving::reduce_scatter(wire, team, shares, at).await,
    }
}

/// `own` is this host's share, if this member is its owner.
async fn all_gather<W: Wire>(
    wire: W,
    plan: &Plan<'_>,
    team: Team<'_>,
    shares: Shares<'_>,
    own: W::Piece,
) -> Result<()> {
    if plan.algorithm == Algorithm::Ring {
        return ring::all_gather(wire, team, shares, &own).await;
    }
    if team.other_owner().is_none() {
        wire.store(shares.of(team.host()).start, &own)?;
    }
    halving::all_gather(wire, team, shares).await
}
