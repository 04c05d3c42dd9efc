//! What a step does at each node if it is probed.

use std::mem::take;
use std::sync::Arc;

use tensorlane_base::Result;

use super::{Execution, Progress, Scratch};
use crate::action::Action;
use crate::iterations::Ticket;
use crate::pool::Lane;
use crate::probe::{Probing, check_numerics};

impl Execution {
    /// A function that is called as the step runs is not timed or watched, but for its results.
    #[cold]
    #[inline(never)]
    pub(super) fn attempt_probed(
        self: &Arc<Self>,
        probing: &Probing,
        ticket: Ticket,
        is_dead: bool,
        may_defer: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<Progress> {
        if self.depth == 0 {
            probing.note_start(ticket);
        }
        self.attempt_as::<true>(ticket, is_dead, may_defer, scratch)
    }

    /// Looks at the outputs in the scratch. Says whether it took them, to pass them on later.
    #[cold]
    pub(super) fn inspect(
        self: &Arc<Self>,
        probing: &Probing,
        ticket: Ticket,
        is_dead: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<bool> {
        if self.depth == 0 {
            let mut path = String::new();
            if let Action::Send(_) | Action::Receive(_) = self.action(ticket) {
                self.write_path(ticket, &mut path);
            }
            probing.note_end(ticket, path, (!is_dead).then_some(&scratch.outputs));
        }
        if is_dead {
            return Ok(false);
        }
        if self.depth > 0 || !probing.is_tapped(ticket.turn.node) {
            return self.check(probing, ticket, scratch).map(|()| false);
        }
        if probing.hold(ticket, take(&mut scratch.outputs)) {
            self.step.worker.blocking.spawn(self.task(|it, _| it.show_held()))?;
        }
        Ok(true)
    }

    fn action(&self, ticket: Ticket) -> &Action {
        &self.program.instructions[ticket.turn.node].action
    }

    fn check(&self, probing: &Probing, ticket: Ticket, scratch: &Scratch<'_>) -> Result<()> {
        use Action::*;
        let only_relays =
            matches!(self.action(ticket), Forward | Switch(_) | Merge | Receive(_) | Copy(_));
        if only_relays || !probing.asked.check_numerics {
            return Ok(());
        }
        check_numerics(&scratch.outputs).map_err(|error| self.blame(ticket, error))
    }

    /// Shows the master the outputs of one watched node after another. Their readers wait till then,
    /// so the master sees causes before effects, and a slow sink slows the step.
    fn show_held(self: &Arc<Self>) -> Result<()> {
        let Some(probing) = self.step.probing() else { return Ok(()) };
        let step = &self.step;
        while let Some((ticket, outputs)) = probing.next_held() {
            let shown = probing.show(
                &step.worker.endpoint,
                step.id,
                ticket.turn.node,
                &outputs,
                step.wait(),
            );
            shown.map_err(|error| self.blame(ticket, error))?;
            let task = self.task(move |it, scratch| {
                scratch.outputs = outputs;
                it.step.probing().map_or(Ok(()), |probing| it.check(probing, ticket, scratch))?;
                it.pass_on(ticket, false, scratch)
            });
            self.step.worker.pool.spawn(task, Lane::Ordinary, None)?;
        }
        Ok(())
    }
}
