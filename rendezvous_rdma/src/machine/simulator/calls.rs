//! The calls that a rank's program makes, and what becomes of them.

use std::sync::Arc;

use tensorlane_base::{ErrorKind, Rank, Result};
use tensorlane_tensor::{Allocator, BufferMut, Heap, SharedBytes, Tensor, raw};

use super::flow::{Flow, NAMES, count_in, header, key, mark};
use super::world::{Call, Fate, Node, RANKS, World};
use crate::held::Publication;
use crate::key::Key;
use crate::machine::{Polled, may_take_directly, poll_directly};
use crate::parcel::{Destination, Header};
use crate::protocol::pipelined::Pipeline;
use crate::protocol::read;
use crate::protocol::select::{Memory, Protocol, Target, select};
use crate::request::{self, NO_ARRIVAL, Outcome, Owner, RequestId, Want};
use crate::sources::Sources;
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
        if node.pipelines.contains_key(&flow) {
            return self.write_fragments(node, flow);
        }
        if node.streams.contains_key(&flow) {
            return self.advance_stream(node, flow, true);
        }
        let is_local = flow.0 == flow.1;
        let may_stream = !is_local && flow.2 == 0 && len > 1024 && self.rng.u8(..3) == 0;
        if may_stream && Self::begin_stream(node, flow) {
            return self.advance_stream(node, flow, true);
        }
        let capabilities =
            node.machine.transfers.peers.of_rank(key.peer).and_then(|it| it.capabilities());
        let sent = match select(Memory::Unregistered, Target::Unknown, len, capabilities) {
            _ if !is_local && self.rng.u8(..6) == 0 => self.send_from_gpu(node, flow, count),
            Protocol::Eager if !is_local => {
                let Header { dtype, shape } = header(len);
                node.machine
                    .send_eager(key, dtype, &shape, &mark(flow, count).repeat(len / 8))
                    .map(|()| None)
            }
            Protocol::Pipelined if flow.2 == 0 && self.rng.u8(..4) != 0 => {
                let mut bounce = node.arena.allocate(len).unwrap();
                bounce.fill(CANARY);
                match Pipeline::begin(&mut node.machine.transfers, key, header(len), &bounce) {
                    Ok(pipeline) => {
                        return drop(node.pipelines.insert(flow, (pipeline, bounce, 0)));
                    }
                    Err(error) => Err(error),
                }
            }
            _ => node.machine.send_tensor(key, &Self::tensor(node, flow, count), self.rng.bool()),
        };
        self.note_sent(node, flow, sent);
    }

    pub fn write_fragments(&mut self, node: &mut Node, flow: Flow) {
        let (pipeline, mut bounce, start) = node.pipelines.remove(&flow).unwrap();
        let end = bounce.len().min(start + self.rng.usize(1..6) * pipeline.fragment_len());
        bounce[start..end].as_chunks_mut().0.fill(mark(flow, self.sent[&flow]));
        if end < bounce.len() {
            pipeline.announce(&mut node.machine.transfers, end);
            node.pipelines.insert(flow, (pipeline, bounce, end));
        } else {
            let sent =
                pipeline.finish(&mut node.machine.transfers, bounce.freeze(), self.rng.bool());
            self.note_sent(node, flow, sent);
        }
    }

    /// Has some requests heard of only by way of a callback.
    fn track(&mut self, node: &mut Node, id: RequestId, call: Call) {
        node.calls.push((id, call));
        if self.rng.u8(..8) == 0 {
            let token = node.callbacks.entry(id).or_default().clone();
            node.machine.transfers.on_completion(Some(id), Box::new(|| drop(token)));
        }
    }

    pub fn note_sent(&mut self, node: &mut Node, flow: Flow, sent: Result<Option<RequestId>>) {
        match sent {
            Ok(request) => {
                *self.sent.entry(flow).or_default() += 1;
                request.into_iter().for_each(|id| self.track(node, id, Call::Send(flow)));
            }
            Err(error) => assert!(self.faulty || flow.2 != 0, "{error}"),
        }
    }

    pub fn receive(&mut self, node: &mut Node, flow: Flow, may_misfit: bool) {
        let mut taken = None;
        if self.rng.bool() && may_take_directly(&node.machine, key(flow.0, flow)) {
            let mut take = |_: &Message<'_>, bytes: SharedBytes<'_>| {
                let mut copy = Vec::new();
                bytes.append_to(&mut copy);
                taken.replace(count_in(flow, &copy)).is_none()
            };
            let mut polls = (0..5)
                .map(|_| poll_directly(&mut node.machine, key(flow.0, flow), 2000, &mut take));
            polls.find(|&polled| polled != Polled::Idle);
        }
        if let Some(count) = taken {
            return self.fates.entry(flow).or_default().push(Fate::Got(count));
        }
        let want = match self.rng.u8(..8) {
            0 | 1 => Want::Copy,
            2 | 3 => Want::View,
            7 if flow.2 == 0 => {
                let len = NAMES[flow.3].1 + self.rng.usize(..100);
                let buffer = BufferMut::new(&node.arena, len).unwrap();
                Want::IntoStart(Destination { header: header(len), buffer, is_borrowed: false })
            }
            kind => {
                let len = NAMES[flow.3].1 + usize::from(may_misfit && self.rng.u8(..8) == 0);
                let memory: &dyn Allocator = if kind == 4 { &Heap } else { &node.arena };
                let buffer = BufferMut::new(memory, len).unwrap();
                Want::Into(Destination {
                    header: header(len),
                    buffer,
                    is_borrowed: self.rng.bool(),
                })
            }
        };
        if may_misfit && flow.2 == 0 && self.rng.u8(..8) == 0 {
            let sources = if self.rng.bool() { Sources::ANY } else { Sources::among(&[0, 1, 2]) };
            let name = NAMES[flow.3].0;
            if self.rng.u8(..3) == 0 {
                let probe = node.machine.receiver().post_from(sources, name, Want::Probe);
                node.calls.push((probe, Call::ReceiveAny(flow)));
            }
            let id = match self.rng.bool() {
                true => node.machine.receiver().post_from(sources, name, want),
                false => node.machine.receiver().start_from(sources, name, want),
            };
            return node.calls.push((id, Call::ReceiveAny(flow)));
        }
        let fates = self.fates.entry(flow).or_default();
        let call = Call::Receive(flow, fates.len());
        fates.push(Fate::Waiting);
        let id = node.machine.receiver().post(key(flow.0, flow), want, Owner::Caller);
        self.track(node, id, call);
    }

    pub fn abandon(&mut self, node: &mut Node, index: usize) {
        if node.callbacks.contains_key(&node.calls[index].0) {
            return;
        }
        let (id, call) = node.calls.swap_remove(index);
        let request = &node.machine.transfers.requests[id];
        let has_matched = request.arrival != NO_ARRIVAL;
        self.coverage.given_back += usize::from(has_matched);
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
            && read::is_landing(&node.machine.transfers, id)
            && let Some(spare) = read::spare_destination(&mut node.machine.transfers, id)
            && let Ok(mut own) = read::redirect(&mut node.machine.transfers, id, spare)
        {
            own.buffer.fill(CANARY);
            node.canaries.push_back(own.buffer);
        }
        node.machine.receiver().abandon(key, id);
    }

    fn note_given_back(&mut self, flow: Flow, index: usize) {
        if self.fates[&flow][index + 1..].iter().any(|&fate| fate != Fate::TookNothing) {
            self.reordered.insert(flow);
        }
    }

    pub fn collect(&mut self, node: &mut Node) {
        let requests = &node.machine.transfers.requests;
        // Its rank may die before a wildcard that has matched is collected.
        for (id, call) in &node.calls {
            if let &Call::ReceiveAny((_, to, step, name)) = call {
                self.reordered.insert((requests[*id].peer, to, step, name));
            }
        }
        let is_pipelined = requests.iter().any(|(_, it)| it.prefix.is_some_and(|it| it.len > 0));
        self.coverage.pipelined |= usize::from(is_pipelined);
        let has_ended = |(id, _): &mut (RequestId, Call)| match node.callbacks.get(id) {
            Some(token) => Arc::strong_count(token) == 1,
            None => requests.is_done(*id),
        };
        for (id, call) in Vec::from_iter(node.calls.extract_if(.., has_ended)) {
            self.coverage.callbacks += usize::from(node.callbacks.remove(&id).is_some());
            let (Call::Receive(mut flow, _)
            | Call::ReceiveAny(mut flow)
            | Call::Send(mut flow)
            | Call::Lookup(_, mut flow)
            | Call::Fetch(mut flow)) = call;
            let has_claim = node.machine.transfers.requests[id].claim.is_some();
            let (outcome, receipt) = node.machine.receiver().collect(key(flow.0, flow), id);
            if let Call::ReceiveAny(_) = call {
                flow.0 = receipt.source;
            }
            // As a caller does who is interrupted, or has no room on its GPU.
            if let (Call::Receive(_, index), 0) = (&call, flow.2)
                && !matches!(outcome, Outcome::Failed(..))
                && self.rng.u8(..16) == 0
            {
                node.machine.receiver().give_back(key(flow.0, flow), receipt, outcome);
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
                Outcome::Leased(_, lease) => {
                    node.leases.push((flow, lease));
                    continue;
                }
                Outcome::Probed(found) => {
                    assert!(found == header(NAMES[flow.3].1), "a probe found {found}");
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
            self.coverage.tensors += usize::from(matches!(fate, Fate::Got(_)));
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
            node.machine.transfers.release(offer);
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
                let publication =
                    self.rng.bool().then(|| Publication { parcel: tensor.into(), set: None });
                let (publisher, mut receiver) = node.machine.publisher();
                let _ = publisher.publish(&mut receiver, NAMES[name].0, publication);
            }
            (1, _) if other != rank => {
                let (publisher, mut receiver) = node.machine.publisher();
                let (key, id) =
                    publisher.look_up(&mut receiver, other, NAMES[name].0, Wanted::Tensor);
                node.calls.push((id, Call::Lookup(key, published(other))));
            }
            (2, Some(&(_, lease))) => {
                node.leases.pop();
                node.machine.transfers.end_lease(&lease);
            }
            (_, Some(&(flow, lease))) => {
                let transfers = &mut node.machine.transfers;
                let id = transfers.requests.insert(
                    flow.0,
                    Owner::Caller,
                    request::Stage::Posted(Want::Copy),
                );
                if let Err(error) =
                    read::start_leased(transfers, id, &header(lease.offer.span.len), lease)
                {
                    transfers.fail(id, error);
                }
                node.calls.push((id, Call::Fetch(flow)));
            }
            _ => {}
        }
    }
}
