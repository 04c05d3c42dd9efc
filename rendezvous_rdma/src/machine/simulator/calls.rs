//! The calls that a rank's program makes, and what becomes of them.

use tensorlane_base::{ErrorKind, Rank, Result};
use tensorlane_tensor::{Allocator, BufferMut, SharedBytes, Tensor, raw};

use super::flow::{Flow, NAMES, count_in, header, key, mark};
use super::{Call, Fate, Node, RANKS, World};
use crate::key::Key;
use crate::machine::request::{self, NO_ARRIVAL, Outcome, Owner, RequestId, Want};
use crate::machine::{Polled, Publication};
use crate::parcel::{Destination, Header};
use crate::wire::{Message, Wanted};

const CANARY: u8 = 0xc3;

impl World {
    pub fn tensor(node: &Node, flow: Flow, count: u32) -> Tensor {
        let Header { dtype, shape } = header(NAMES[flow.3].1);
        let mut buffer = node.arena.allocate(shape.elements()).unwrap();
        buffer.as_chunks_mut().0.fill(mark(flow, count));
        raw::from_parts(dtype, shape, buffer.freeze()).unwrap()
    }

    pub fn send(&mut self, node: &mut Node, flow: Flow) {
        let key = key(flow.1, flow);
        let len = NAMES[flow.3].1;
        let count = *self.sent.entry(flow).or_default();
        if node.drafts.contains_key(&flow) {
            self.write_draft(node, flow);
        } else if node.machine.should_draft(key, len) && self.rng.bool() {
            let mut buffer = node.arena.allocate(len).unwrap();
            buffer.fill(CANARY);
            let draft = node.machine.begin_draft(key, header(len), buffer.place().unwrap(), len);
            node.drafts.insert(flow, (draft.unwrap(), buffer, 0));
        } else {
            let sent = node.machine.send(key, &Self::tensor(node, flow, count), self.rng.bool());
            self.note_sent(node, flow, sent);
        }
    }

    pub fn write_draft(&mut self, node: &mut Node, flow: Flow) {
        let (draft, mut buffer, start) = node.drafts.remove(&flow).unwrap();
        let end = buffer.len().min(start + self.rng.usize(1..6) * draft.piece());
        buffer[start..end].as_chunks_mut().0.fill(mark(flow, self.sent[&flow]));
        if end < buffer.len() {
            node.machine.show_draft(&draft, end);
            node.drafts.insert(flow, (draft, buffer, end));
        } else {
            let sent = node.machine.finish_draft(draft, buffer.freeze(), self.rng.bool());
            self.note_sent(node, flow, sent);
        }
    }

    fn note_sent(&mut self, node: &mut Node, flow: Flow, sent: Result<Option<RequestId>>) {
        match sent {
            Ok(request) => {
                *self.sent.entry(flow).or_default() += 1;
                node.calls.extend(request.map(|id| (id, Call::Send(flow))));
            }
            Err(error) => assert!(self.faulty || flow.2 != 0, "{error}"),
        }
    }

    pub fn receive(&mut self, node: &mut Node, flow: Flow, may_misfit: bool) {
        let mut taken = None;
        if self.rng.bool() && node.machine.may_take_directly(key(flow.0, flow)) {
            let mut take = |_: &Message<'_>, bytes: SharedBytes<'_>| {
                let mut copy = Vec::new();
                bytes.append_to(&mut copy);
                taken.replace(count_in(flow, &copy)).is_none()
            };
            let mut polls =
                (0..5).map(|_| node.machine.poll_for(key(flow.0, flow), 2000, &mut take));
            polls.find(|&polled| polled != Polled::Idle);
        }
        if let Some(count) = taken {
            return self.fates.entry(flow).or_default().push(Fate::Got(count));
        }
        let want = match self.rng.u8(..3) {
            0 => Want::Copy,
            1 => Want::View,
            _ => {
                let len = NAMES[flow.3].1 + usize::from(may_misfit && self.rng.u8(..8) == 0);
                let buffer = BufferMut::new(&node.arena, len).unwrap();
                Want::Into(Destination { header: header(len), buffer })
            }
        };
        if may_misfit && flow.2 == 0 && self.rng.u8(..8) == 0 {
            let id = node.machine.receive_any(&[0, 1, 2], NAMES[flow.3].0, want);
            return node.calls.push((id, Call::ReceiveAny(flow)));
        }
        let fates = self.fates.entry(flow).or_default();
        let id = node.machine.receive(key(flow.0, flow), want, Owner::Caller);
        node.calls.push((id, Call::Receive(flow, fates.len())));
        fates.push(Fate::Waiting);
    }

    pub fn abandon(&mut self, node: &mut Node, index: usize) {
        let (id, call) = node.calls.swap_remove(index);
        let request = &node.machine.requests.all[id];
        let has_matched = request.arrival != NO_ARRIVAL;
        self.given_back += usize::from(has_matched);
        let key = match call {
            Call::Receive(flow, index) => {
                let has_lost = flow.2 != 0 && !matches!(request.stage, request::Stage::Posted(_));
                self.fates.get_mut(&flow).unwrap()[index] =
                    if has_lost { Fate::Failed } else { Fate::TookNothing };
                if has_matched {
                    self.note_given_back(flow, index);
                }
                key(flow.0, flow)
            }
            Call::ReceiveAny(flow) => key(Key::ANY_PEER, flow),
            Call::Lookup(key, _) => key,
            Call::Send(flow) | Call::Fetch(flow) => key(0, flow),
        };
        if self.rng.bool()
            && node.machine.is_landing(id)
            && let Some(spare) = node.machine.spare_destination(id)
            && let Ok(mut own) = node.machine.redirect(id, spare)
        {
            own.buffer.fill(CANARY);
            node.canaries.push_back(own.buffer);
        }
        node.machine.abandon(key, id);
    }

    fn note_given_back(&mut self, flow: Flow, index: usize) {
        if self.fates[&flow][index + 1..].iter().any(|&fate| fate != Fate::TookNothing) {
            self.reordered.insert(flow);
        }
    }

    pub fn collect(&mut self, node: &mut Node) {
        let requests = &node.machine.requests;
        // Its rank may die before a wildcard that has matched is collected.
        for (id, call) in &node.calls {
            if let &Call::ReceiveAny((_, to, step, name)) = call {
                self.reordered.insert((requests.all[*id].peer, to, step, name));
            }
        }
        self.has_drafted |= requests.all.iter().any(|it| it.1.drafted.is_some_and(|it| it.len > 0));
        for (id, call) in node.calls.extract_if(.., |it| requests.is_done(it.0)).collect::<Vec<_>>()
        {
            let (Call::Receive(mut flow, _)
            | Call::ReceiveAny(mut flow)
            | Call::Send(mut flow)
            | Call::Lookup(_, mut flow)
            | Call::Fetch(mut flow)) = call;
            let has_claim = node.machine.requests.all[id].claim.is_some();
            let (outcome, receipt) = node.machine.collect(key(flow.0, flow), id);
            if let Call::ReceiveAny(_) = call {
                flow.0 = receipt.source;
            }
            // As a caller does who is interrupted, or has no room on its GPU.
            if let (Call::Receive(_, index), 0) = (&call, flow.2)
                && !matches!(outcome, Outcome::Failed(..))
                && self.rng.u8(..16) == 0
            {
                node.machine.give_back(key(flow.0, flow), receipt, outcome);
                self.fates.get_mut(&flow).unwrap()[*index] = Fate::TookNothing;
                self.note_given_back(flow, *index);
                continue;
            }
            let fate = match outcome {
                Outcome::Received(parcel) => Fate::Got(count_in(flow, &parcel.buffer)),
                Outcome::Filled(into) => Fate::Got(count_in(flow, &into.buffer)),
                Outcome::Viewed(view, offer) => {
                    let count = count_in(flow, &view.buffer);
                    node.views.push((flow, count, view, offer));
                    Fate::Got(count)
                }
                Outcome::Leased(_, offer, span) => {
                    node.leases.push((flow, offer, span));
                    continue;
                }
                Outcome::Released => continue,
                Outcome::Failed(error, _) => match error.kind() {
                    ErrorKind::InvalidArgument | ErrorKind::NotFound => Fate::TookNothing,
                    ErrorKind::ResourceExhausted if flow.2 == 0 => Fate::TookNothing,
                    _ if self.faulty || flow.2 != 0 => Fate::Failed,
                    _ => panic!("{flow:?} failed for no reason: {error}"),
                },
            };
            self.tensors_checked += usize::from(matches!(fate, Fate::Got(_)));
            match (call, fate) {
                (Call::Receive(_, index), _) => {
                    self.fates.get_mut(&flow).unwrap()[index] = fate;
                    if has_claim {
                        self.note_given_back(flow, index);
                    }
                }
                (Call::ReceiveAny(_), Fate::Got(_) | Fate::Failed) if flow.0 < RANKS => {
                    self.fates.entry(flow).or_default().push(fate);
                }
                _ => {}
            }
        }
    }

    pub fn drop_view(node: &mut Node) {
        if let Some((flow, count, view, offer)) = node.views.pop() {
            assert_eq!(count_in(flow, &view.buffer), count, "a view changed under its holder");
            drop(view);
            node.machine.release(flow.0, offer, NAMES[flow.3].1);
        }
    }

    pub fn plant_canary(&mut self, node: &mut Node) {
        let mut canary = node.arena.allocate(NAMES[self.rng.usize(2..4)].1).unwrap();
        canary.fill(CANARY);
        node.canaries.push_back(canary);
        if node.canaries.len() > 3 {
            let oldest = node.canaries.pop_front().unwrap();
            assert!(
                oldest.iter().all(|&byte| byte == CANARY),
                "a late read landed in reused memory"
            );
        }
    }

    pub fn use_publishing(&mut self, node: &mut Node, rank: Rank, other: Rank, name: usize) {
        let published = |owner| (owner, owner, 0, name);
        match (self.rng.u8(..5), node.leases.last()) {
            (0, _) => {
                let tensor = Self::tensor(node, published(rank), self.rng.u32(..));
                let _ = node.machine.publish(
                    NAMES[name].0,
                    self.rng.bool().then(|| Publication { parcel: tensor.into(), set: None }),
                );
            }
            (1, _) if other != rank => {
                let (key, id) = node.machine.look_up(other, NAMES[name].0, Wanted::Tensor);
                node.calls.push((id, Call::Lookup(key, published(other))));
            }
            (2, Some(&(flow, offer, _))) => {
                node.leases.pop();
                node.machine.end_lease(flow.0, offer);
            }
            (_, Some(&(flow, offer, span))) => {
                let id =
                    node.machine.read_lease((flow.0, offer), &header(span.len), span, Want::Copy);
                node.calls.push((id, Call::Fetch(flow)));
            }
            _ => {}
        }
    }
}
