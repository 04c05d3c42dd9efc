//! The small exchange: in one round, each member sends each other all that it needs.

use tensorlane_base::Result;

use super::blocks::cut;
use super::plan::{Pattern, Plan};
use super::team::Operands;
use super::wire::Wire;

/// Only a pair's all-reduce has more than one unit.
pub async fn exchange<W: Wire>(wire: W, plan: &Plan<'_>, unit: usize) -> Result<()> {
    let traffic = &plan.traffic;
    let me = plan.me;
    let size = plan.layout.size();
    let sent = |to| cut(traffic.sent(me, to), plan.piece, unit);
    let received = |from| cut(traffic.received(from, me), plan.piece, unit);
    let readers = (1..size).map(|ahead| (me + ahead) % size).filter(|&to| !sent(to).is_empty());
    if traffic.pattern.sends_blocks() {
        readers.into_iter().try_for_each(|to| wire.send([to], &wire.input(sent(to))))?;
    } else if let Some(first) = readers.clone().next() {
        wire.send(readers, &wire.overwritten_input(sent(first)))?;
    }

    let mut operands = Operands::<W>::new();
    let mut result = 0..0;
    for from in (0..size).filter(|&from| !received(from).is_empty()) {
        result = received(from);
        match (traffic.pattern.is_reducing(), from == me) {
            (true, true) => operands.push(wire.input(sent(me))),
            (true, false) => operands.push(wire.recv(from, result.len()).await?),
            (false, true) => wire.store(result.start, &wire.input(sent(me)))?,
            (false, false) => wire.recv_into(from, result.clone()).await?,
        }
    }
    match operands.len() {
        0 if traffic.pattern == Pattern::ExclusiveScan => wire.clear(0..traffic.len),
        0 => Ok(()),
        members => wire.fold_into(result.start, &operands, members),
    }
}
