//! All-reduce by recursive doubling, for small tensors on many hosts. In each round, `radix` hosts swap
//! all that they have, and each adds those in the same order. With no elements, it opens a large group's call.

use std::ops::Range;

use tensorlane_base::Result;

use super::team::{Operands, Team};
use super::wire::Wire;

/// How many hosts take part in the rounds. Each of the rest leaves its part to one of those.
pub fn core(hosts: usize, radix: usize) -> usize {
    let span = radix.pow(hosts.ilog(radix));
    hosts / span * span
}

pub async fn all_reduce<W: Wire>(
    wire: W,
    team: Team<'_>,
    range: Range<usize>,
    radix: usize,
) -> Result<()> {
    let len = range.len();
    if let Some(owner) = team.other_owner() {
        wire.send([owner], &wire.input(range.clone()))?;
        return wire.recv_into(owner, range).await;
    }
    let host = team.host();
    let core = core(team.hosts(), radix);
    let mut operands = Operands::<W>::new();
    team.collect(wire, wire.overwritten_input(range.clone()), len, &mut operands).await?;
    if host >= core {
        let partner = team.owner_on(host - core);
        wire.send([partner], &wire.fold(&operands, None)?)?;
        drop(operands);
        wire.recv_into(partner, range.clone()).await?;
        return wire.send(team.neighbours(), &wire.output(range));
    }
    let extra = (host + core < team.hosts()).then(|| team.owner_on(host + core));
    if let Some(extra) = extra {
        operands.push(wire.recv(extra, len).await?);
    }
    let mut stride = 1;
    while stride < core {
        let count = radix.min(core / stride);
        let first = host - host / stride % count * stride;
        let partners = (0..count).map(|digit| team.owner_on(first + digit * stride));
        let sum = wire.fold(&std::mem::take(&mut operands), None)?;
        wire.send(partners.clone().filter(|&it| it != team.me), &sum)?;
        for partner in partners {
            let part =
                if partner == team.me { sum.clone() } else { wire.recv(partner, len).await? };
            operands.push(part);
        }
        stride *= count;
    }
    wire.fold_into(range.start, &operands, team.layout.size())?;
    wire.send(extra.into_iter().chain(team.neighbours()), &wire.output(range))
}
