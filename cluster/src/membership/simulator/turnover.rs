//! Seeded jobs to which processes attach, and whose ranks are killed and replaced, while they all talk.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use tensorlane_base::Rank;

use super::job::{Job, SECOND};
use super::tcp::Path;
use crate::frame::Request;
use crate::keyring::TicketId;
use crate::membership::context::Event;

const HOSTS: [usize; 3] = [0, 1, 1];
const SIZE: usize = HOSTS.len();
const TIMEOUT: Duration = Duration::from_secs(10);

fn formed() -> Job {
    let mut job = Job::on(&HOSTS, TIMEOUT);
    job.pass(SECOND);
    job
}

/// A process's index is its incarnation less this.
const FIRST_INCARNATION: u64 = 100;

struct Run {
    job: Job,
    rng: Rng,
    ticket: TicketId,
    /// By rank, the last process that was started as it.
    members: [usize; SIZE],
    /// By sender and receiver, as processes.
    sent: BTreeMap<(usize, usize), u8>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut job = formed();
        let mut rng = Rng::with_seed(seed);
        let ticket = job.invite(rng.usize(..SIZE), Duration::MAX);
        Self { job, rng, ticket, members: [0, 1, 2], sent: BTreeMap::new() }
    }

    fn rank_of(&self, process: usize) -> Option<Rank> {
        self.job.processes[process].late_rank().or((process < SIZE).then_some(process))
    }

    fn living(&self) -> Vec<usize> {
        (0..self.job.processes.len()).filter(|&it| !self.job.processes[it].has_exited).collect()
    }

    /// By rank, the processes that `process` takes to be alive, from its roster and its events. It checks
    /// that each message was for this process, came from the one that it believes, and came in order.
    fn view(&self, process: usize) -> BTreeMap<Rank, usize> {
        let Some(Ok(roster)) = &self.job.processes[process].joined else { return BTreeMap::new() };
        let index = |incarnation: u64| (incarnation - FIRST_INCARNATION) as usize;
        let mut view =
            BTreeMap::from_iter(roster.members.iter().map(|it| index(it.incarnation)).enumerate());
        let mut received = BTreeMap::<usize, u8>::new();
        for event in &self.job.processes[process].events {
            match event {
                Event::Listed(it) => drop(view.insert(it.rank, index(it.incarnation))),
                Event::Down(rank, _) => drop(view.remove(rank)),
                Event::Announced(_) => {}
                Event::Message(rank, bytes) => {
                    let sender = *view.get(rank).expect("a message came from a rank that is down");
                    let count = received.entry(sender).or_default();
                    assert_eq!(*bytes, [sender as u8, process as u8, *count]);
                    *count += 1;
                }
            }
        }
        view
    }

    fn send(&mut self, from: usize, rank: Rank, to: usize) {
        if from != to {
            let count = self.sent.entry((from, to)).or_default();
            self.job.send(from, rank, vec![from as u8, to as u8, *count]);
            *count += 1;
        }
    }

    fn act(&mut self) {
        let living = self.living();
        let process = self.rng.choice(living).unwrap();
        let host = self.rng.usize(..4);
        match self.rng.u32(..12) {
            0 | 1 => drop(self.job.attach(self.ticket, SIZE, host)),
            2 if process != 0 => self.job.kill(process),
            3 if process != 0 => self.job.processes[process].membership.leave(None),
            4 | 5 => self.replace(host),
            6 => self.job.reset_sockets(process),
            _ => {
                if let Some((rank, to)) = self.rng.choice(self.view(process)) {
                    self.send(process, rank, to);
                }
            }
        }
    }

    fn replace(&mut self, host: usize) {
        for rank in 1..SIZE {
            if self.job.processes[self.members[rank]].has_exited {
                self.members[rank] = self.job.processes.len();
                self.job.spawn(rank, SIZE, host);
            }
        }
    }

    /// All that live must then know each other and nobody else, and be able to talk.
    fn check(&mut self) {
        self.job.pass(2 * TIMEOUT);
        self.replace(0);
        self.job.pass(2 * TIMEOUT);
        let living = self.living();
        let ranks = living.iter().map(|&it| (self.rank_of(it).expect("it has not joined"), it));
        let everyone = BTreeMap::from_iter(ranks);
        assert_eq!(everyone.len(), living.len(), "two processes have one rank");
        for &from in &living {
            let mut view = self.view(from);
            view.insert(self.rank_of(from).unwrap(), from);
            assert_eq!(view, everyone, "as process {from} sees it");
            everyone.iter().for_each(|(&rank, &to)| self.send(from, rank, to));
        }
        self.job.pass(3 * SECOND);
        for (&(from, to), &count) in &self.sent {
            let last = vec![from as u8, to as u8, count - 1];
            let is_last = |it: &Event| matches!(it, Event::Message(_, bytes) if *bytes == last);
            let has_come = self.job.processes[to].events.iter().any(is_last);
            assert!(has_come || !living.contains(&from) || !living.contains(&to), "{from} to {to}");
            self.view(to);
        }
    }
}

#[test]
fn processes_come_and_go_and_none_is_ever_taken_for_another() {
    let seeds = std::env::var("SIMULATOR_SEEDS").map_or(100, |it| it.parse().unwrap());
    let test = |seed| {
        let mut run = Run::new(seed);
        for _ in 0..60 {
            run.act();
            let pause = run.rng.choice([0, 0, 10, 20, 50, 100, 400]).unwrap();
            run.job.pass(Duration::from_millis(pause));
        }
        run.check();
        let attached = run.job.processes.iter().filter_map(|it| it.late_rank());
        let attached = Vec::from_iter(attached.filter(|&it| it >= SIZE));
        assert_eq!(
            BTreeSet::from_iter(&attached).len(),
            attached.len(),
            "a number was given twice"
        );
    };
    for seed in 0..seeds {
        assert!(std::panic::catch_unwind(|| test(seed)).is_ok(), "seed {seed} failed");
    }
}

fn refusal(job: &mut Job, ticket: TicketId) -> String {
    let process = job.attach(ticket, SIZE, 2);
    job.pass(SECOND / 2);
    job.processes[process].joined.clone().unwrap().unwrap_err().to_string()
}

#[test]
fn a_ticket_that_has_expired_or_is_revoked_lets_nobody_in() {
    let mut job = formed();
    let brief = job.invite(1, 5 * SECOND);
    let revoked = job.invite(0, Duration::MAX);
    let early = job.attach(brief, SIZE, 2);
    job.request(2, Request::Revoke(revoked));
    job.pass(5 * SECOND);
    assert_eq!(job.processes[early].late_rank(), Some(SIZE));
    assert!(refusal(&mut job, brief).contains("expired"));
    assert!(refusal(&mut job, revoked).contains("revoked"));
    assert!(!job.processes[early].has_exited);
}

#[test]
fn a_stopped_rank_holds_up_a_newcomer_only_for_a_moment() {
    let mut job = formed();
    let ticket = job.invite(0, Duration::MAX);
    job.processes[1].is_stopped = true;
    let guest = job.attach(ticket, SIZE, 2);
    job.pass(SECOND);
    job.send(guest, 1, vec![7]);
    job.processes[1].is_stopped = false;
    job.pass(2 * SECOND);
    assert_eq!(job.processes[1].events.last(), Some(&Event::Message(SIZE, vec![7])));
}

#[test]
fn a_rank_whose_host_has_vanished_is_replaced_once_it_has_timed_out() {
    let mut job = Job::on(&[0, 1], TIMEOUT);
    job.pass(SECOND);
    job.cut(0, 1, Path::Drop);
    job.cut(1, 0, Path::Drop);
    job.spawn(1, 2, 2);
    job.pass(TIMEOUT / 2);
    assert!(job.processes[2].joined.is_none());
    job.pass(TIMEOUT);
    assert_eq!(job.processes[2].late_rank(), Some(1));
}
