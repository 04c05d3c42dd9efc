//! Seeded jobs that talk through outages, flaps and resets, and then lose a rank.

use std::time::Duration;

use fastrand::Rng;

use super::job::{Job, SECOND, STEP};
use super::tcp::Path;
use crate::membership::context::Event;

const HOSTS: [usize; 4] = [0, 1, 1, 2];
const SIZE: usize = HOSTS.len();
/// How long before the peer timeout an outage must end.
const MARGIN: Duration = Duration::from_secs(2);

struct Run {
    job: Job,
    rng: Rng,
    timeout: Duration,
    /// How many messages each rank has sent to each.
    sent: [[u32; SIZE]; SIZE],
    is_talking: [bool; SIZE],
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let timeout = rng.choice([3, 3, 4, 6, 10, 12, 30]).unwrap() * SECOND;
        let job = Job::on(&HOSTS, timeout);
        Self { job, rng, timeout, sent: Default::default(), is_talking: [true; SIZE] }
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.rng.f64())
    }

    fn send(&mut self, from: usize, to: usize) {
        if from != to && self.is_talking[from] && self.job.processes[from].joined.is_some() {
            self.job.send(from, to, self.sent[from][to].to_le_bytes().into());
            self.sent[from][to] += 1;
        }
    }

    /// Pairs first meet at random times, since messages are few.
    fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / STEP.as_millis() {
            if self.rng.u32(..40) == 0 {
                let from = self.rng.usize(..SIZE);
                let to = self.rng.usize(..SIZE);
                self.send(from, to);
            }
            self.job.step();
        }
    }

    /// Starts an outage of one host, in one direction or both.
    fn cut(&mut self) {
        let host = self.rng.usize(..3);
        let kinds = [Path::Clear, Path::Drop, Path::Unreachable, Path::Reset];
        let [inward, outward] = [(); 2].map(|()| self.rng.choice(kinds).unwrap());
        for other in (0..3).filter(|&it| it != host) {
            self.job.cut(other, host, inward);
            self.job.cut(host, other, outward);
        }
    }

    /// Ends the outage after `length`. Packets may then be lost for a second more, as they are
    /// until ARP asks again.
    fn restore_after(&mut self, length: Duration) {
        let first_part = self.up_to(length);
        self.pass(first_part);
        if self.rng.bool() {
            self.job.reset_sockets(self.rng.usize(..SIZE));
        }
        self.pass(length - first_part);
        if self.rng.bool() {
            self.pass(SECOND);
        }
        self.job.restore();
    }

    fn longest_or_less(&mut self) -> Duration {
        let longest = self.timeout - MARGIN;
        if self.rng.bool() { longest } else { self.up_to(longest) }
    }

    /// One outage, or a burst of flaps that is no longer, and then just enough time to recover.
    fn fault(&mut self) {
        let mut left = self.longest_or_less();
        while self.rng.u32(..3) == 0 {
            for is_out in [true, false] {
                let length = self.up_to(left.min(SECOND / 2));
                if is_out {
                    self.cut()
                } else {
                    self.job.restore()
                }
                self.pass(length);
                left -= length;
            }
        }
        self.cut();
        self.restore_after(left);
        self.pass(MARGIN);
    }

    /// Checks what `to` has got from `from`, and returns the error if it has lost that rank.
    fn check(&self, from: usize, to: usize) -> Option<String> {
        let mut received = 0u32;
        let mut loss = None;
        for event in &self.job.processes[to].events {
            match event {
                Event::Message(rank, bytes) if *rank == from => {
                    assert!(*bytes == received.to_le_bytes() && loss.is_none(), "{from} to {to}");
                    received += 1;
                }
                Event::Down(rank, error) if *rank == from => loss = Some(error.to_string()),
                _ => {}
            }
        }
        assert_eq!(received, self.sent[from][to], "from {from} to {to}: {loss:?}");
        loss
    }

    fn settle(&mut self) {
        self.job.pass(3 * SECOND);
        self.job.probe();
        self.job.pass(3 * SECOND);
    }
}

fn for_each_seed(test: impl Fn(Run) + std::panic::RefUnwindSafe) {
    let seeds = std::env::var("SIMULATOR_SEEDS").map_or(300, |it| it.parse().unwrap());
    for seed in 0..seeds {
        assert!(std::panic::catch_unwind(|| test(Run::new(seed))).is_ok(), "seed {seed} failed");
    }
}

/// Faults begin while the job forms, in half of the runs. Afterwards every pair has met.
fn survive_faults(run: &mut Run) {
    let lead = if run.rng.bool() { run.up_to(15 * STEP) } else { run.up_to(2 * SECOND) };
    run.pass(lead);
    (0..4).for_each(|_| run.fault());
    let pairs = || (0..SIZE).flat_map(|from| (0..SIZE).map(move |to| (from, to)));
    pairs().for_each(|(from, to)| run.send(from, to));
    run.settle();
    for (rank, process) in run.job.processes.iter().enumerate() {
        assert!(matches!(process.joined, Some(Ok(_))), "rank {rank}: {:?}", process.joined);
    }
    pairs().for_each(|(from, to)| assert_eq!(run.check(from, to), None));
    for rank in 0..SIZE {
        let elsewhere = HOSTS.iter().filter(|&&host| host != HOSTS[rank]).count();
        assert_eq!(run.job.descriptors(rank), SIZE - 1 + elsewhere, "rank {rank}");
    }
}

#[test]
fn outages_cost_nothing_and_a_death_afterwards_is_seen_at_once() {
    for_each_seed(|mut run| {
        survive_faults(&mut run);
        let victim = run.rng.usize(..SIZE);
        run.job.processes[victim].is_stopped = true;
        let stop = run.up_to(2 * SECOND);
        run.job.pass(stop);
        run.job.kill(victim);
        run.job.pass(SECOND / 2);
        for rank in (0..SIZE).filter(|&it| it != victim) {
            let loss = run.check(victim, rank).unwrap();
            assert!(loss.contains("died or exited"), "{loss}");
        }
    });
}

#[test]
fn the_last_messages_of_a_rank_that_leaves_in_an_outage_arrive() {
    for_each_seed(|mut run| {
        let leaver = run.rng.usize(..SIZE);
        // Once rank 0 has left, a firewall's refusal of a first connection passes for a death.
        if leaver == 0 {
            survive_faults(&mut run);
        }
        run.pass(SECOND);
        run.cut();
        let length = run.longest_or_less();
        let before = run.up_to(length);
        run.pass(before);
        (0..SIZE).for_each(|to| run.send(leaver, to));
        run.is_talking[leaver] = false;
        run.job.processes[leaver].membership.leave(None);
        run.restore_after(length - before);
        run.job.pass(2 * run.timeout);
        assert!(run.job.processes[leaver].has_exited);
        for rank in (0..SIZE).filter(|&it| it != leaver) {
            assert_eq!(run.check(leaver, rank), Some(format!("rank {leaver} has left the job")));
        }
    });
}

#[test]
fn a_network_that_is_up_for_only_half_a_second_at_a_time_is_survived() {
    for_each_seed(|mut run| {
        let lead = SECOND + run.up_to(SECOND);
        run.pass(lead);
        let path = run.rng.choice([Path::Drop, Path::Unreachable, Path::Reset]).unwrap();
        let length = run.timeout - MARGIN;
        for _ in 0..6 {
            run.job.cut(0, 2, path);
            run.job.cut(2, 0, path);
            run.pass(length);
            run.job.restore();
            run.pass(SECOND / 2);
        }
        run.settle();
        assert_eq!([run.check(0, 3), run.check(3, 0)], [None, None]);
    });
}

#[test]
fn an_outage_that_lasts_is_reported_within_the_timeout() {
    for_each_seed(|mut run| {
        let lead = SECOND + run.up_to(SECOND);
        run.job.pass(lead);
        let path = run.rng.choice([Path::Drop, Path::Unreachable, Path::Reset]).unwrap();
        run.job.cut(0, 2, path);
        run.job.cut(2, 0, path);
        run.job.pass(run.timeout);
        for (from, to) in [(0, 3), (3, 0)] {
            assert!(run.check(from, to).unwrap().contains("was silent"));
        }
    });
}

/// To the rank that dials, this looks like a stopped peer, or like no fault at all.
#[test]
fn an_outage_that_lets_connections_open_but_drops_data_one_way_is_survived() {
    for_each_seed(|mut run| {
        let lead = SECOND + run.up_to(SECOND);
        run.pass(lead);
        let from = run.rng.choice([0, 2]).unwrap();
        run.job.cut(from, 2 - from, Path::DropData);
        let length = run.longest_or_less();
        run.pass(length);
        run.job.restore();
        run.job.pass(run.timeout);
        assert_eq!([run.check(0, 3), run.check(3, 0)], [None, None]);
    });
}
