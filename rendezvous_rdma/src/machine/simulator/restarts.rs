//! Runs in which one rank is replaced again and again, while another receives from it and gives up.

use std::collections::BTreeMap;

use tensorlane_base::error;
use tensorlane_cluster::Newcomer;

use super::flow::{Flow, NAMES, count_in, key};
use super::world::{Node, RANKS, World};
use crate::request::{Outcome, Owner, RequestId, Want};

/// A tensor's count is this many times its sender's restarts, and its place among that process's.
const PER_LIFE: u32 = 1 << 16;

impl World {
    pub fn node(&mut self, rank: usize) -> &mut Node {
        self.nodes[rank].as_mut().unwrap()
    }

    /// Kills rank 1, and has another process join in its place.
    pub fn restart_rank_1(&mut self, restarts: u32) {
        self.faulty = true;
        self.nodes[1] = None;
        self.announce_down(1);
        self.settle();
        let survivor = &mut self.node(0).machine;
        survivor.handle_listed(Newcomer {
            rank: 1,
            incarnation: restarts.into(),
            replaces: Some((restarts, error!(Unavailable, "it is down"))),
            proofs: [[0; 32]; 2],
        });
        survivor.seat_replacements();
        survivor.handle_announced(1);
        self.nodes[1] = Some(self.start_node(1));
        (0..RANKS).for_each(|other| drop(self.links.remove(&(other, 1))));
    }
}

/// A receive of rank 0's, with the restarts that it had accepted when that was posted.
struct Posted {
    id: RequestId,
    flow: Flow,
    life: u32,
}

#[test]
fn a_receive_gets_only_tensors_of_the_process_that_was_accepted_when_it_was_posted() {
    let seeds = std::env::var("SIMULATOR_SEEDS").map_or(300, |count| count.parse().unwrap());
    let mut from_replacements = 0;
    let mut given_up_late = 0;
    // With these seeds no read fails.
    for seed in (0..seeds).step_by(4) {
        let mut world = World::new(seed);
        let mut life = 0;
        let mut accepted = 0;
        let mut sent = BTreeMap::<Flow, u32>::new();
        let mut posted = Vec::<Posted>::new();
        for _ in 0..400 {
            let flow = (1, 0, 0, world.rng.usize(..NAMES.len()));
            let chosen = world.rng.choice(0..posted.len());
            match (world.rng.u8(..40), chosen) {
                (0, _) => {
                    life += 1;
                    sent.clear();
                    world.restart_rank_1(life);
                }
                (1..5, _) if world.node(0).machine.accept(1) => accepted = life,
                (5..15, _) => {
                    let count = sent.entry(flow).or_insert(life * PER_LIFE);
                    *count += 1;
                    let sender = world.node(1);
                    let tensor = World::tensor(sender, flow, *count);
                    sender.machine.send_tensor(key(0, flow), &tensor, false).unwrap();
                }
                (15..24, _) => {
                    let mut receiver = world.node(0).machine.receiver();
                    let id = receiver.post(key(1, flow), Want::Copy, Owner::Caller);
                    assert!(life == accepted || receiver.transfers.requests.is_done(id));
                    posted.push(Posted { id, flow, life: accepted });
                }
                (24..28, Some(index)) => {
                    let Posted { id, flow, life } = posted.swap_remove(index);
                    given_up_late += usize::from(life < accepted);
                    world.node(0).machine.receiver().abandon(key(1, flow), id);
                }
                (28..34, Some(index))
                    if world.node(0).machine.transfers.requests.is_done(posted[index].id) =>
                {
                    let Posted { id, flow, life } = posted.swap_remove(index);
                    let (outcome, _) = world.node(0).machine.receiver().collect(key(1, flow), id);
                    if let Outcome::Received(tensor) = outcome {
                        assert_eq!(count_in(flow, &tensor.buffer) / PER_LIFE, life, "seed {seed}");
                        from_replacements += usize::from(life > 0);
                    }
                }
                _ => world.settle(),
            }
        }
    }
    assert!(from_replacements as u64 > seeds && given_up_late as u64 > seeds / 2);
}
