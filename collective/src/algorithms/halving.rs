//! Recursive halving and doubling, for tensors between the small exchange and the ring.
//!
//! A host counts the shares from its own. It holds the first `held` of them, and in each round halves or
//! doubles that by dealing with the hosts that are `held / 2`, rounded up, ahead and behind. So any number of
//! hosts takes log2 rounds, rounded up, and sends each share once.

use std::iter::{once, successors};

use smallvec::SmallVec;
use tensorlane_base::Result;

use super::blocks::{Shares, gather_input, recv_runs, send_runs, total};
use super::team::{Operands, Team};
use super::wire::Wire;

/// How many shares a host holds before each round of halving, and after it.
fn rounds(hosts: usize) -> SmallVec<[(usize, usize); 16]> {
    let held = successors(Some(hosts), |held| Some(held.div_ceil(2)));
    held.take_while(|&held| held > 1).map(|held| (held, held.div_ceil(2))).collect()
}

/// Leaves the result for this host's share at `at` in its owner's output. There are several hosts.
pub async fn reduce_scatter<W: Wire>(
    wire: W,
    team: Team<'_>,
    shares: Shares<'_>,
    at: usize,
) -> Result<()> {
    let hosts = team.hosts();
    let host = team.host();
    let len_of_first = |count| total(&shares.runs(hosts, host, count));
    let own = gather_input(wire, shares.runs(hosts, host, hosts))?;
    if let Some(owner) = team.other_owner() {
        return wire.send([owner], &own);
    }
    let mut len = len_of_first(hosts);
    let mut operands = Operands::<W>::new();
    team.collect(wire, own, len, &mut operands).await?;
    let mut sums = wire.fold(&operands, None)?;
    drop(operands);
    for (held, kept) in rounds(hosts) {
        let kept_len = len_of_first(kept);
        let added_len = len_of_first(held - kept);
        wire.send([team.owner_on(host + kept)], &wire.slice(&sums, kept_len..len))?;
        let theirs = wire.recv(team.owner_on(host + hosts - kept), added_len).await?;
        let operands = [theirs, wire.slice(&sums, 0..added_len)];
        if kept == 1 {
            return wire.fold_into(at, &operands, team.layout.size());
        }
        // Of an odd number of shares, the middle one waits for the next round.
        let added = wire.fold(&operands, None)?;
        sums = wire.concat(&[added, wire.slice(&sums, added_len..kept_len)])?;
        len = kept_len;
    }
    Ok(())
}

/// Brings every share to every member's output. An owner has its host's there already.
pub async fn all_gather<W: Wire>(wire: W, team: Team<'_>, shares: Shares<'_>) -> Result<()> {
    let hosts = team.hosts();
    let host = team.host();
    if let Some(owner) = team.other_owner() {
        return recv_runs(wire, owner, shares.runs(hosts, 0, hosts)).await;
    }
    for (held, had) in rounds(hosts).into_iter().rev() {
        let behind = team.owner_on(host + hosts - had);
        send_runs(wire, once(behind), shares.runs(hosts, host, held - had))?;
        let ahead = team.owner_on(host + had);
        recv_runs(wire, ahead, shares.runs(hosts, host + had, held - had)).await?;
    }
    match team.neighbours().next() {
        Some(_) => send_runs(wire, team.neighbours(), shares.runs(hosts, 0, hosts)),
        None => Ok(()),
    }
}
