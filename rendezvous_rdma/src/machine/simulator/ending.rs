//! Bringing a run to rest, and checking that nothing was lost, repeated or left behind.

use super::flow::NAMES;
use super::{Call, Fate, Node, RANKS, World};
use crate::key::StepId;
use crate::parcel::Item;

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
                let fates = self.fates.entry(flow).or_default().iter();
                let receives = fates.filter(|&&fate| fate != Fate::TookNothing).count() as u32;
                match receives.cmp(self.sent.entry(flow).or_default()) {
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
                while let Some(&flow) = node.drafts.keys().next() {
                    world.write_draft(node, flow);
                }
                node.machine.retire_steps(StepId(world.step + 2), &[]);
                (0..node.views.len()).for_each(|_| Self::drop_view(node));
                node.leases
                    .drain(..)
                    .for_each(|(flow, offer, _)| node.machine.end_lease(flow.0, offer));
                node.machine.published.clear();
                node.canaries.clear();
                true
            });
        }
        self.settle();
    }

    /// After a fault, failed receives can balance the sends while a tensor still waits in the table.
    pub fn take_what_was_given_back(&mut self) {
        let next = |node: &Node, rank| {
            let (key, _) =
                node.machine.table.items().find(|it| matches!(it.1, Item::GivenBack(_)))?;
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

    /// Whether any receive still lacks its send, or any send its receive.
    pub fn is_unbalanced(&self) -> bool {
        self.sent.keys().chain(self.fates.keys()).any(|flow| {
            let fates = self.fates.get(flow).into_iter().flatten();
            let receives = fates.filter(|&&fate| fate != Fate::TookNothing).count() as u32;
            flow.2 == 0 && receives != self.sent.get(flow).copied().unwrap_or(0)
        })
    }

    pub fn check(&self) {
        assert!(self.faulty || !self.is_unbalanced());
        for node in self.nodes.iter().flatten() {
            assert!(!node.machine.closing, "a close never ended");
            assert!(node.calls.is_empty() && node.machine.requests.all.is_empty(), "a call hangs");
            assert_eq!(node.arena.usage().in_use, 0, "memory is held for nobody");
        }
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
