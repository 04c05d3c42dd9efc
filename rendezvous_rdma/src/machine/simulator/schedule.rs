//! What happens next in a run.

use tensorlane_base::{Rank, error};

use super::world::{News, Node, RANKS, World};
use crate::job::Job;
use crate::key::StepId;
use crate::machine::Goal;

impl World {
    /// Polls once, hears one chunk of news and may run a job. Says whether anything happened or is due.
    fn advance(&mut self, node: &mut Node, rank: Rank, other: Rank) -> bool {
        node.machine.handle_control();
        let news = self.links.entry((other, rank)).or_default().pop_front();
        let is_busy = news.is_some() || !node.jobs.is_empty();
        match news {
            Some(News::Signal(signal)) => node.machine.handle_signal(other, signal),
            Some(News::Down) => node.machine.handle_down(other, error!(Unavailable, "it is down")),
            None => {}
        }
        if let Some(index) = self.rng.choice(0..node.jobs.len()).filter(|_| self.rng.bool()) {
            let job = node.jobs.swap_remove(index);
            self.run_job(node, job);
        }
        node.machine.poll() | self.advance_stagings(node) | is_busy
    }

    fn run_job(&mut self, node: &mut Node, job: Job) {
        match job {
            Job::Memory(job) => {
                self.coverage.memory_jobs += 1;
                node.machine.handle_memory_done(job.run());
            }
            Job::ReadGpu(read) => Self::start_staging(node, read),
            Job::ServeGpu(request) => Self::serve_gpu(node, request),
            Job::UnmapGpu(_) => unreachable!("no simulated rank maps a GPU"),
            Job::Callback(callback) => callback(),
            Job::Wake(waker) => waker.wake(),
            Job::Provider(task) => task(),
            Job::Unpin(pins) => drop(pins),
        }
    }

    /// Runs `action` on a live rank, then does what its endpoint would do.
    pub fn on(&mut self, rank: Rank, action: impl FnOnce(&mut Self, &mut Node) -> bool) -> bool {
        let Some(mut node) = self.nodes[rank].take() else { return false };
        let result = action(self, &mut node);
        self.collect_replies(&mut node);
        self.collect(&mut node);
        let context = &mut node.machine.transfers.context;
        for (to, signal) in context.signals.drain(..) {
            self.links.entry((rank, to)).or_default().push_back(News::Signal(signal));
        }
        node.jobs.extend(context.jobs.drain(..));
        if context.is_closing && Goal::Settled.is_met(&node.machine) {
            self.finish_close(&mut node);
            self.announce_down(rank);
        } else {
            self.nodes[rank] = Some(node);
        }
        result
    }

    fn finish_close(&mut self, node: &mut Node) {
        let _ = node.machine.finish_close(None);
        node.jobs.extend(node.machine.transfers.context.jobs.drain(..));
        std::mem::take(&mut node.jobs).into_iter().for_each(|job| self.run_job(node, job));
        self.collect(node);
        assert!(node.calls.is_empty() && node.rpcs.is_empty(), "a call outlived close");
        (0..node.views.len()).for_each(|_| Self::drop_view(node));
    }

    pub fn act(&mut self) {
        let rank = self.rng.usize(..RANKS);
        let other = self.rng.usize(..RANKS);
        let name = self.rng.usize(..4);
        let step = if self.rng.bool() { 0 } else { self.step + self.rng.u64(..2) };
        self.on(rank, |world, node| {
            match world.rng.u8(..114) {
                0..10 => world.send(node, (rank, other, step, name)),
                10..20 => world.receive(node, (other, rank, step, name), true),
                20..23 => {
                    let index = world.rng.choice(0..node.calls.len());
                    index.into_iter().for_each(|index| world.abandon(node, index));
                }
                23..25 => Self::drop_view(node),
                25..30 => world.plant_canary(node),
                30..36 => world.use_publishing(node, rank, other, name),
                36 if step != 0 => {
                    node.machine.abort_step(StepId(step), &error!(Aborted, "!"), &[0, 1, 2])
                }
                37 => {
                    world.step += u64::from(rank == 0);
                    node.machine.receiver().retire_steps(StepId(world.step), &[]);
                }
                38..42 => {
                    let flow = world.rng.choice(node.pipelines.keys()).copied();
                    flow.into_iter().for_each(|flow| world.write_fragments(node, flow));
                }
                42..46 => world.coordinate(node, other, name),
                46..50 => {
                    let flow = world.rng.choice(node.streams.keys()).copied();
                    let is_patient = world.rng.u8(..8) != 0;
                    flow.into_iter().for_each(|flow| world.advance_stream(node, flow, is_patient));
                }
                _ => _ = world.advance(node, rank, other),
            }
            true
        });
    }

    pub fn fault(&mut self) {
        self.faulty = true;
        let rank = self.rng.usize(..RANKS);
        match self.rng.u8(..7) {
            0..2 => {
                self.nodes[rank] = None;
                self.announce_down(rank);
            }
            2..4 => {
                self.on(rank, |_, node| {
                    node.machine.begin_close();
                    true
                });
            }
            // It does not wait between the rounds, as when some ranks are stopped.
            4 => {
                self.on(rank, |_, node| {
                    let calls = node.machine.coordinate(|it| it.warn_of_abort("!"));
                    node.machine.coordinate(|it| {
                        calls.into_iter().for_each(|call| drop(it.end_call(call)))
                    });
                    node.machine.coordinate(|it| it.abort());
                    true
                });
            }
            // The others give up on a rank that is in fact alive, and may go on reading.
            _ => {
                self.announce_down(rank);
                for other in (0..RANKS).filter(|&other| other != rank) {
                    self.links.entry((other, rank)).or_default().push_back(News::Down);
                }
            }
        }
    }

    /// Resets a wire, begins or ends an outage of one network, or lets time pass. None of that
    /// excuses an error.
    pub fn disturb(&mut self) {
        let network = self.networks[self.rng.usize(1..self.networks.len())].0.clone();
        let choice = self.rng.u8(..10);
        match choice {
            0..2 => network.reset(self.rng.usize(..RANKS), self.rng.usize(..RANKS)),
            2 => network.set_down(true),
            3..6 => network.set_down(false),
            _ => (0..self.rng.u8(..5)).for_each(|_| _ = self.tick()),
        }
        self.coverage.network_faults += usize::from(choice < 3);
    }

    /// Says whether any rank was waiting for that.
    fn tick(&mut self) -> bool {
        let tick = |_: &mut Self, node: &mut Node| {
            let was_needed = node.machine.needs_ticks();
            node.machine.handle_tick();
            was_needed
        };
        (0..RANKS).filter(|&rank| self.on(rank, tick)).count() > 0
    }

    /// Ends any outage, and runs until nothing is left to happen.
    pub fn settle(&mut self) {
        self.networks.iter().for_each(|(network, _)| network.set_down(false));
        self.run_until_quiet();
        for _ in 0..1000 {
            if !self.tick() {
                return;
            }
            self.run_until_quiet();
        }
        panic!("a pair never comes to rest");
    }

    pub fn run_until_quiet(&mut self) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 30 {
            quiet_rounds += 1;
            for (rank, other) in (0..RANKS * RANKS).map(|n| (n / RANKS, n % RANKS)) {
                if self.on(rank, |world, node| world.advance(node, rank, other)) {
                    quiet_rounds = 0;
                }
            }
        }
    }
}
