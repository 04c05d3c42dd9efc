//! Bringing a run to rest, and checking that nothing was lost, repeated or left behind.

use std::sync::Arc;

use tensorlane_cluster::coordination::Rpc;

use super::flow::{Flow, NAMES};
use super::world::{Call, Fate, Node, RANKS, World};
use crate::key::StepId;

impl World {
    /// Gives every call its other half, ends every step, and lets go of everything.
    pub fn wind_down(&mut self) {
        for rank in 0..RANKS {
            self.on(rank, |world, node| {
                let is_wildcard = |it: &(_, Call)| matches!(it.1, Call::ReceiveAny(_));
                while let Some(index) = node.calls.iter().position(is_wildcard) {
                    world.abandon(node, index);
                }
                true
            });
        }
        self.settle();
        let flows = self.sent.keys().chain(self.fates.keys()).filter(|flow| flow.2 == 0).copied();
        for flow in flows.collect::<Vec<_>>() {
            for _ in 0..100 {
                match self.receives(&flow).cmp(self.sent.entry(flow).or_default()) {
                    std::cmp::Ordering::Equal => break,
                    std::cmp::Ordering::Less => self.on(flow.1, |world, node| {
                        world.receive(node, flow, false);
                        true
                    }),
                    std::cmp::Ordering::Greater => self.on(flow.0, |world, node| {
                        world.send(node, flow);
                        true
                    }),
                };
            }
        }
        self.settle();
        for rank in 0..RANKS {
            self.on(rank, |world, node| {
                while let Some(&flow) = node.pipelines.keys().next() {
                    world.write_fragments(node, flow);
                }
                while let Some(&flow) = node.streams.keys().next() {
                    world.advance_stream(node, flow, false);
                }
                node.machine.receiver().retire_steps(StepId(world.step + 2), &[]);
                (0..node.views.len()).for_each(|_| Self::drop_view(node));
                node.leases
                    .drain(..)
                    .for_each(|(_, lease)| node.machine.transfers.end_lease(&lease));
                let (publisher, mut receiver) = node.machine.publisher();
                NAMES
                    .iter()
                    .for_each(|(name, _)| drop(publisher.publish(&mut receiver, name, None)));
                NAMES.iter().for_each(|(name, _)| world.set_value(node, name));
                let last = world.barriers_entered.into_iter().max().unwrap();
                let next = node.machine.coordinator().next_barrier();
                if matches!(next, Rpc::Barrier { number, .. } if number < last) {
                    world.enter_barrier(node);
                }
                node.canaries.clear();
                true
            });
        }
        self.settle();
    }

    /// After a fault, failed receives can balance the sends while a tensor still waits in the table.
    pub fn take_what_was_given_back(&mut self) {
        let next = |node: &Node, rank| {
            let key = node.machine.queues.given_back().next()?;
            Some((key.peer, rank, 0, NAMES.iter().position(|it| it.0 == key.name)?))
        };
        for rank in 0..RANKS {
            while self.faulty
                && let Some(flow) = self.nodes[rank].as_ref().and_then(|it| next(it, rank))
            {
                self.on(rank, |world, node| {
                    world.receive(node, flow, false);
                    true
                });
                self.wind_down();
            }
        }
    }

    /// Lets go of the views that the last receives gave.
    pub fn drop_views(&mut self) {
        for node in self.nodes.iter_mut().flatten() {
            (0..node.views.len()).for_each(|_| Self::drop_view(node));
        }
        self.settle();
    }

    /// How many of a flow's receives have taken a tensor, or still may.
    fn receives(&self, flow: &Flow) -> u32 {
        self.fates
            .get(flow)
            .into_iter()
            .flatten()
            .filter(|&&fate| fate != Fate::TookNothing)
            .count() as u32
    }

    /// Whether any receive still lacks its send, or any send its receive.
    pub fn is_unbalanced(&self) -> bool {
        let mut flows = self.sent.keys().chain(self.fates.keys());
        flows.any(|flow| {
            flow.2 == 0 && self.receives(flow) != self.sent.get(flow).copied().unwrap_or(0)
        })
    }

    /// Each pair that has connected has one wire, in the best network that reaches.
    fn check_wires(&self) {
        let connections =
            self.nodes.iter().flatten().flat_map(|it| it.machine.transfers.peers.iter());
        let providers =
            Vec::from_iter(connections.filter(|it| it.is_healthy()).map(|it| it.provider()));
        let best = usize::from(!self.networks[0].1.reachable);
        for (index, (network, _)) in self.networks.iter().enumerate() {
            let in_use = providers.iter().filter(|&&it| it == index).count();
            assert!(self.faulty || network.open_ends() == in_use, "a wire is left open");
            assert!(self.faulty || index == best || in_use == 0, "a pair stays on a slow wire");
        }
    }

    pub fn check(&self) {
        assert!(self.faulty || !self.is_unbalanced());
        assert!(
            self.faulty || Arc::strong_count(&self.gpu_tensors) == 1,
            "a GPU's memory is held for nobody"
        );
        for node in self.nodes.iter().flatten() {
            let transfers = &node.machine.transfers;
            assert!(!transfers.context.is_closing, "a close never ended");
            assert!(
                node.calls.is_empty() && transfers.requests.iter().next().is_none(),
                "a call hangs"
            );
            assert!(node.rpcs.is_empty(), "an RPC hangs: {:?}", node.rpcs);
            assert_eq!(node.arena.usage().in_use, 0, "memory is held for nobody");
        }
        self.check_wires();
        for (flow, fates) in &self.fates {
            let taking = fates.iter().filter(|&&fate| fate != Fate::TookNothing);
            let whole = taking.take_while(|&&fate| fate != Fate::Failed);
            let count = |fate: &Fate| if let Fate::Got(count) = *fate { Some(count) } else { None };
            let mut got = Vec::from_iter(whole.map_while(count));
            if self.reordered.contains(flow) {
                got.sort_unstable();
                if self.faulty {
                    assert!(got.is_sorted_by(|a, b| a < b), "{flow:?} came twice: {fates:?}");
                    continue;
                }
            }
            let is_whole = got.iter().copied().eq(0..got.len() as u32);
            assert!(is_whole, "{flow:?} is out of order, or has lost one: {fates:?}");
        }
    }
}
