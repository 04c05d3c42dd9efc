//! The runs.

use tensorlane_base::error;

use super::flow::{count_in, key};
use super::world::{Coverage, World};
use crate::request::{Outcome, Owner, Want};

struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

#[test]
fn random_calls_and_faults_give_the_right_bytes_or_an_error() {
    let count = std::env::var("SIMULATOR_SEEDS").map_or(300, |count| count.parse().unwrap());
    let mut runs = Vec::new();
    for seed in (0..count as u64).map(Seed) {
        let mut world = World::new(seed.0);
        for _ in 0..1650 {
            world.act();
            if seed.0 % 2 == 1 && world.rng.u16(..700) == 0 {
                world.fault();
            }
            if seed.0 % 3 != 0 && world.rng.u8(..20) == 0 {
                world.disturb();
            }
        }
        // A receive that takes nothing must be made again.
        for round in 0..20 {
            if round < 3 || (world.is_unbalanced() && (!world.faulty || round < 8)) {
                world.wind_down();
            }
        }
        world.take_what_was_given_back();
        world.drop_views();
        world.check();
        for node in world.nodes.iter().flatten() {
            let totals = node.machine.transfers.context.totals;
            world.coverage.reconnections += totals.reconnections as usize;
            world.coverage.fallbacks += totals.fallbacks as usize;
            world.coverage.upgrades += totals.upgrades as usize;
        }
        runs.push(world.coverage);
    }
    let check = |what: &str, least: usize, of: fn(&Coverage) -> usize| {
        let total: usize = runs.iter().map(of).sum();
        assert!(total > least, "the simulation had too few {what}: {total}");
    };
    check("tensors", 50 * count, |it| it.tensors);
    check("receives that were given up after matching", count, |it| it.given_back);
    check("runs in which fragments were of use", count / 20, |it| it.pipelined);
    check("streams", count / 2, |it| it.streams);
    check("streams that were repeated", count / 8, |it| it.repeats);
    check("staged reads", 3 * count, |it| it.staged_reads);
    check("memory jobs", count, |it| it.memory_jobs);
    check("callbacks", 5 * count, |it| it.callbacks);
    check("outages and resets", 10 * count, |it| it.network_faults);
    check("reconnections", count, |it| it.reconnections);
    check("moves to a slower network", count / 8, |it| it.fallbacks);
    check("moves back", count / 8, |it| it.upgrades);
    check("barriers", count, |it| it.barriers);
    check("values", 3 * count, |it| it.values);
}

#[test]
fn a_send_that_is_declined_after_a_warning_of_an_abort_fails_with_its_cause() {
    let mut world = World::new(0);
    let flow = (0, 1, 0, 3);
    let cause = error!(Aborted, "the disk is full");
    let sender = world.node(0);
    let send =
        sender.machine.send_tensor(key(1, flow), &World::tensor(sender, flow, 0), true).unwrap();
    sender.machine.transfers.context.abort_cause = Some(cause.clone());
    world.settle();
    world.node(1).machine.begin_close();
    // The decline comes first, as it may when the cluster's link is slow.
    let [Some(sender), Some(receiver), _] = &mut world.nodes[..] else { unreachable!() };
    (0..1000).for_each(|_| _ = receiver.machine.poll() | sender.machine.poll());
    let outcome = sender.machine.transfers.requests.take(send.unwrap());
    assert!(matches!(outcome, Outcome::Failed(error, _) if error == cause));
}

#[test]
fn an_outage_is_survived_until_the_patience_is_spent_and_is_then_an_error() {
    let flow = (0, 1, 0, 2);
    let mut tried = 0;
    for (seed, ticks) in (0..40).step_by(4).flat_map(|seed| [(Seed(seed), 300), (Seed(seed), 320)])
    {
        let mut world = World::new(seed.0);
        if world.networks[0].1.reachable {
            continue;
        }
        tried += 1;
        assert_eq!(world.node(0).machine.route(1), Ok(None));
        world.settle();
        world.networks.iter().for_each(|(network, _)| network.set_down(true));
        let sender = world.node(0);
        sender.machine.send_tensor(key(1, flow), &World::tensor(sender, flow, 3), false).unwrap();
        let id = world.node(1).machine.receiver().post(key(0, flow), Want::Copy, Owner::Caller);
        for _ in 0..ticks {
            world.run_until_quiet();
            (0..2).for_each(|rank| world.node(rank).machine.handle_tick());
        }
        world.settle();
        match (world.node(1).machine.transfers.requests.take(id), ticks) {
            (Outcome::Received(tensor), 300) => assert_eq!(count_in(flow, &tensor.buffer), 3),
            (Outcome::Failed(error, _), 320) => {
                assert!(error.to_string().contains("after 31s of trying"), "{error}")
            }
            _ => panic!("the outcome is wrong after {ticks} ticks"),
        }
        assert_eq!(world.node(0).arena.usage().in_use, 0);
    }
    assert!(tried > 0);
}

#[test]
fn nothing_of_a_ranks_earlier_peer_reaches_the_next() {
    let flow = (1, 0, 0, 2);
    let send = |world: &mut World, count| {
        let sender = world.node(1);
        let sent =
            sender.machine.send_tensor(key(0, flow), &World::tensor(sender, flow, count), true);
        world.settle();
        sent.unwrap().unwrap()
    };
    let receive = |world: &mut World, want| {
        let id = world.node(0).machine.receiver().post(key(1, flow), want, Owner::Caller);
        world.settle();
        world.node(0).machine.transfers.requests.take(id)
    };
    // With these seeds no read fails.
    for seed in (0..40).step_by(4).map(Seed) {
        let mut world = World::new(seed.0);
        send(&mut world, 0);
        send(&mut world, 1);
        let Outcome::Leased(_, stale) = receive(&mut world, Want::Lease) else { unreachable!() };
        world.restart_rank_1(1);

        // The new peer's first offer has the id of the stale one.
        let sent = send(&mut world, 7);
        assert!(matches!(receive(&mut world, Want::Copy), Outcome::Failed(..)));
        assert!(world.node(0).machine.accept(1));
        let transfers = &mut world.node(0).machine.transfers;
        transfers.release(stale.into());
        transfers.end_lease(&stale);
        assert!(transfers.check_staying(stale.owner).is_err());
        world.settle();
        assert!(!world.node(1).machine.transfers.requests.is_done(sent));
        let Outcome::Received(tensor) = receive(&mut world, Want::Copy) else { unreachable!() };
        assert_eq!(count_in(flow, &tensor.buffer), 7);
        assert!(matches!(world.node(1).machine.transfers.requests.take(sent), Outcome::Released));
    }
}

#[test]
fn other_transfers_go_on_while_a_large_one_waits_for_its_memory() {
    let large = (0, 1, 0, 3);
    let small = (0, 1, 0, 1);
    let mut held_up = 0;
    for seed in (0..80).step_by(4).map(Seed) {
        let mut world = World::new(seed.0);
        let sender = world.node(0);
        sender.machine.send_tensor(key(1, large), &World::tensor(sender, large, 5), false).unwrap();
        world.settle();
        let receiver = &mut world.node(1).machine;
        let id = receiver.receiver().post(key(0, large), Want::Copy, Owner::Caller);
        let jobs = Vec::from_iter(receiver.transfers.context.jobs.drain(..));
        let other = receiver.receiver().post(key(0, small), Want::Copy, Owner::Caller);
        let sender = world.node(0);
        sender.machine.send_tensor(key(1, small), &World::tensor(sender, small, 6), false).unwrap();
        world.settle();
        let receiver = world.node(1);
        assert!(receiver.machine.transfers.requests.is_done(other));
        held_up += usize::from(!receiver.machine.transfers.requests.is_done(id));
        receiver.jobs.extend(jobs);
        world.settle();
        let Outcome::Received(tensor) = world.node(1).machine.transfers.requests.take(id) else {
            unreachable!()
        };
        assert_eq!(count_in(large, &tensor.buffer), 5);
    }
    assert!(held_up > 2, "a job got the pages in only {held_up} runs");
}
