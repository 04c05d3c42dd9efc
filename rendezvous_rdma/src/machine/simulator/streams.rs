//! Sends that stream, whose senders lose patience at any moment.

use std::collections::VecDeque;

use tensorlane_tensor::{Allocator, raw};

use super::flow::{Flow, NAMES, header, key, mark};
use super::world::{Node, Stream, World};
use crate::protocol::stream::Outflow;
use crate::request::Outcome;

const CHUNK: usize = 120_000;

impl World {
    /// Says false if the tensor must go in another way.
    pub fn begin_stream(node: &mut Node, flow: Flow) -> bool {
        let header = header(NAMES[flow.3].1);
        let Ok(Some(outflow)) =
            Outflow::begin(&mut node.machine.transfers, key(flow.1, flow), header)
        else {
            return false;
        };
        node.streams.insert(flow, Stream { outflow, unanswered: VecDeque::new() });
        true
    }

    /// Takes the answers that have come, and then sends the chunks that are left or waits.
    pub fn advance_stream(&mut self, node: &mut Node, flow: Flow, is_patient: bool) {
        let Stream { mut outflow, mut unanswered } = node.streams.remove(&flow).unwrap();
        let count = self.sent[&flow];
        let len = NAMES[flow.3].1;
        let transfers = &mut node.machine.transfers;
        let mut is_refused = false;
        while let Some(id) = unanswered.pop_front_if(|id| transfers.requests.is_done(*id)) {
            is_refused |= !matches!(transfers.requests.take(id), Outcome::Released);
        }
        while is_patient && !is_refused && outflow.sent < len && self.rng.u8(..4) != 0 {
            let mut chunk = node.arena.allocate(CHUNK.min(len - outflow.sent)).unwrap();
            chunk.as_chunks_mut().0.fill(mark(flow, count));
            let sent = outflow.send(transfers, chunk.freeze());
            is_refused = sent.map(|id| unanswered.push_back(id)).is_err();
        }
        let has_sent_all = outflow.sent == len;
        if !is_refused && has_sent_all && unanswered.is_empty() {
            self.coverage.streams += 1;
            outflow.succeed(transfers);
            return self.note_sent(node, flow, Ok(None));
        }
        if is_patient && !is_refused {
            return drop(node.streams.insert(flow, Stream { outflow, unanswered }));
        }
        unanswered.into_iter().for_each(|id| transfers.disown(id));
        let copy = Self::tensor(node, flow, count);
        let sent = if has_sent_all && !is_refused {
            self.coverage.repeats += 1;
            outflow.repeat(&mut node.machine.transfers, raw::buffer(&copy).clone()).map(Some)
        } else {
            outflow.abandon(&mut node.machine.transfers);
            node.machine.send_tensor(key(flow.1, flow), &copy, false)
        };
        self.note_sent(node, flow, sent);
    }
}
