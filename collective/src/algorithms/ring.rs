//! The ring of hosts, for large tensors. Each host sends only to the next, and holds only a piece or two at
//! a time. On one host it is a direct reduce-scatter and all-gather.

use tensorlane_base::Result;

use super::blocks::Shares;
use super::team::{Operands, Team};
use super::wire::Wire;

/// Leaves the result for this host's share at `at` in its owner's output.
pub async fn reduce_scatter<W: Wire>(
    wire: W,
    team: Team<'_>,
    shares: Shares<'_>,
    at: usize,
) -> Result<()> {
    let hosts = team.hosts();
    let host = team.host();
    for hop in 0..hosts {
        if hop > 0 {
            wire.settle().await?;
        }
        let share = shares.of((host + hosts - hop - 1) % hosts);
        let len = share.len();
        if len == 0 {
            continue;
        }
        if let Some(owner) = team.other_owner() {
            wire.send([owner], &wire.input(share))?;
            continue;
        }
        let mut operands = Operands::<W>::new();
        if hop > 0 {
            operands.push(wire.recv(team.owner_on(host + hosts - 1), len).await?);
        }
        team.collect(wire, wire.input(share), len, &mut operands).await?;
        match hop + 1 < hosts {
            true => wire.send([team.owner_on(host + 1)], &wire.fold(&operands, None)?)?,
            false => wire.fold_into(at, &operands, team.layout.size())?,
        }
    }
    Ok(())
}

/// Brings every share to every member's output. On an owner, `own` is its host's, which it stores itself.
pub async fn all_gather<W: Wire>(
    wire: W,
    team: Team<'_>,
    shares: Shares<'_>,
    own: &W::Piece,
) -> Result<()> {
    let hosts = team.hosts();
    let host = team.host();
    for hop in 0..hosts {
        if hop > 0 {
            wire.settle().await?;
        }
        let share = shares.of((host + hosts - hop) % hosts);
        if share.is_empty() {
            continue;
        }
        if let Some(owner) = team.other_owner() {
            wire.recv_into(owner, share).await?;
            continue;
        }
        let next = (hop + 1 < hosts).then(|| team.owner_on(host + 1));
        let readers = next.into_iter().chain(team.neighbours());
        if hop == 0 {
            wire.send(readers, own)?;
            wire.store(share.start, own)?;
        } else {
            wire.recv_into(team.owner_on(host + hosts - 1), share.clone()).await?;
            wire.send(readers, &wire.output(share))?;
        }
    }
    Ok(())
}
