//! The extra work at each node of a probed step: timing, numeric checks and watches.

use std::mem::take;
use std::sync::Arc;

use tensorlane_base::Result;

use super::{Execution, Progress, Scratch};
use crate::action::Action;
use crate::iterations::TaggedNode;
use crate::pool::Priority;
use crate::probe::{StepProbe, check_numerics};

impl Execution {
    /// Nodes inside a function that is called at run time are not timed or watched. Only the call's
    /// results are.
    #[cold]
    #[inline(never)]
    pub(super) fn attempt_probed(
        self: &Arc<Self>,
        probing: &StepProbe,
        tagged: TaggedNode,
        is_dead: bool,
        may_defer: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<Progress> {
        if self.depth == 0 {
            probing.note_start(tagged);
        }
        self.attempt_as::<true>(tagged, is_dead, may_defer, scratch)
    }

    /// Probes the outputs in the scratch. Returns true if it took them, and will propagate them
    /// later.
    #[cold]
    pub(super) fn inspect(
        self: &Arc<Self>,
        probing: &StepProbe,
        tagged: TaggedNode,
        is_dead: bool,
        scratch: &mut Scratch<'_>,
    ) -> Result<bool> {
        if self.depth == 0 {
            let mut path = String::new();
            if let Action::Send(_) | Action::Receive(_) = self.action(tagged) {
                self.write_path(tagged, &mut path);
            }
            probing.note_end(tagged, path, (!is_dead).then_some(&scratch.outputs));
        }
        if is_dead {
            return Ok(false);
        }
        if self.depth > 0 || !probing.is_tapped(tagged.key.node) {
            return self.check(probing, tagged, scratch).map(|()| false);
        }
        if probing.hold(tagged, take(&mut scratch.outputs)) {
            self.step.worker.blocking.spawn(self.task(|it, _| it.send_held()))?;
        }
        Ok(true)
    }

    fn action(&self, tagged: TaggedNode) -> &Action {
        &self.program.instructions[tagged.key.node].action
    }

    fn check(&self, probing: &StepProbe, tagged: TaggedNode, scratch: &Scratch<'_>) -> Result<()> {
        use Action::*;
        let only_relays =
            matches!(self.action(tagged), Forward | Switch(_) | Merge | Receive(_) | Copy(_));
        if only_relays || !probing.asked.check_numerics {
            return Ok(());
        }
        check_numerics(&scratch.outputs).map_err(|error| self.with_node_context(tagged, error))
    }

    /// Sends the master the held outputs, one watched node at a time. Their consumers wait until
    /// then, so the master sees tensors in dependency order, and a slow sink slows the step.
    fn send_held(self: &Arc<Self>) -> Result<()> {
        let Some(probing) = self.step.probing() else { return Ok(()) };
        let step = &self.step;
        while let Some((tagged, outputs)) = probing.next_held() {
            let sent = probing.send_samples(
                &step.worker.endpoint,
                step.id,
                tagged.key.node,
                &outputs,
                step.wait(),
            );
            sent.map_err(|error| self.with_node_context(tagged, error))?;
            let task = self.task(move |it, scratch| {
                scratch.outputs = outputs;
                it.step.probing().map_or(Ok(()), |probing| it.check(probing, tagged, scratch))?;
                it.propagate(tagged, false, scratch)
            });
            self.step.worker.pool.spawn(task, Priority::Ordinary, None)?;
        }
        Ok(())
    }
}
