//! All-to-all, gather and scatter, in which each block goes straight to its member; and Bruck's
//! all-to-all, which sends fewer messages and more bytes.

use tensorlane_base::Result;

use super::blocks::cut;
use super::plan::Plan;
use super::wire::Wire;

/// One strand's part. In step `distance`, each member sends to the one that is so far ahead.
pub async fn exchange_blocks<W: Wire>(wire: W, plan: &Plan<'_>, strand: usize) -> Result<()> {
    let me = plan.me;
    let size = plan.layout.size();
    // The copy of a member's own block comes last, while the others read.
    for distance in 1..=size {
        let to = (me + distance) % size;
        let from = (me + size - distance) % size;
        let sent = plan.traffic.sent(me, to);
        let received = plan.traffic.received(from, me);
        let rows = sent.len().max(received.len()).div_ceil(plan.piece);
        let first = (strand + plan.strands - distance % plan.strands) % plan.strands;
        for row in (first..rows).step_by(plan.strands) {
            let sent = cut(sent.clone(), plan.piece, row);
            let received = cut(received.clone(), plan.piece, row);
            if to == me {
                wire.store(received.start, &wire.input(sent))?;
                continue;
            }
            wire.settle().await?;
            if !sent.is_empty() {
                wire.send([to], &wire.input(sent))?;
            }
            if !received.is_empty() {
                wire.recv_into(from, received).await?;
            }
        }
    }
    Ok(())
}

/// The blocks are equal. In each round, those whose distance has one bit set move by that much.
pub async fn bruck<W: Wire>(wire: W, plan: &Plan<'_>) -> Result<()> {
    let me = plan.me;
    let size = plan.layout.size();
    let blocks = plan.traffic.blocks;
    let len = blocks.longest();
    let mut held =
        Vec::from_iter((0..size).map(|ahead| wire.input(blocks.of((me + ahead) % size))));
    for bit in (0..size.next_power_of_two().ilog2()).map(|level| 1 << level) {
        let moving = (0..size).filter(|distance| distance & bit != 0);
        let parts = Vec::from_iter(moving.clone().map(|distance| held[distance].clone()));
        wire.send([(me + bit) % size], &wire.concat(&parts)?)?;
        let count = parts.len();
        drop(parts);
        let theirs = wire.recv((me + size - bit) % size, count * len).await?;
        for (index, distance) in moving.enumerate() {
            held[distance] = wire.slice(&theirs, index * len..(index + 1) * len);
        }
    }
    let start_of = |distance| blocks.of((me + size - distance) % size).start;
    held.iter().enumerate().try_for_each(|(distance, piece)| wire.store(start_of(distance), piece))
}
