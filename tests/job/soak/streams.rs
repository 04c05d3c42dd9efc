//! Tensors and published sets between each pair of ranks, taken in every way that there is.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use ErrorKind::*;
use fastrand::Rng;
use tensorlane::Version;

use super::phase::{Fault, RANKS, Shift, spread, timeout};
use crate::harness::*;

const ROUNDS: usize = 80;
const VIEWS_KEPT: usize = 8;

/// The seed and the length of a pattern.
type Content = (u64, usize);

/// A view that is checked again later, when its sender may have gone on or died.
pub struct View(Tensor, Content);

impl View {
    pub fn check(self) {
        assert_pattern(&self.0, self.1.0, self.1.1);
    }
}

/// What one rank has yet to get from another.
#[derive(Default)]
struct Stream {
    due: VecDeque<Content>,
    /// How many of those may have gone to a receive that failed with its sender.
    doubtful: usize,
}

struct Streams<'a> {
    shift: &'a Shift<'a>,
    name: String,
    rng: Rng,
    from: [Stream; RANKS],
    views: &'a mut Vec<View>,
}

pub fn run(shift: &Shift<'_>, views: &mut Vec<View>) {
    let Shift { phase, world, .. } = shift;
    let me = world.rank();
    let members = &phase.members;
    let name = phase.seed.to_string();
    let rng = phase.rng(("streams", me));
    let mut it = Streams { shift, name, rng, from: Default::default(), views };
    let place = members.iter().position(|&it| it == me).unwrap();
    let cue = phase.rng("cue").usize(..ROUNDS / 2);
    for round in 0..ROUNDS {
        if (me, round) == (phase.victim, cue) {
            say("now");
            if phase.fault == Fault::Cancel {
                let cancel = shift.cancel.clone();
                let delay = spread(&mut it.rng, 13) as u64;
                thread::spawn(move || {
                    thread::sleep(Duration::from_micros(delay));
                    cancel.cancel();
                });
            }
        }
        let step = phase.rng(round).usize(..members.len());
        let [to, from] =
            [step, members.len() - step].map(|it| members[(place + it) % members.len()]);
        if round % 8 == 0 {
            it.publish(round as u64);
        }
        let mut outcomes = vec![it.send(to, round), it.receive(from, round)];
        // What a lost rank had sent inline still comes, after a larger tensor that could not be read.
        it.from[from].doubtful += usize::from(outcomes[1].is_err());
        outcomes.extend((round % 4 == 0).then(|| it.fetch(from)));
        outcomes.into_iter().filter_map(Result::err).for_each(|error| shift.excuse(&error));
    }
    let mut outcomes = Vec::from_iter(members.iter().map(|&to| world.send(to, &it.name, end())));
    outcomes.extend(members.iter().map(|&from| it.drain(from)));
    outcomes.into_iter().filter_map(Result::err).for_each(|error| shift.excuse(&error));
    assert!(world.withdraw(&it.name).unwrap());
}

fn end() -> Tensor {
    Tensor::scalar(true)
}

impl Streams<'_> {
    fn content(&self, purpose: impl std::hash::Hash) -> Content {
        let mut rng = self.shift.phase.rng(purpose);
        (rng.u64(..1 << 24), spread(&mut rng, 22))
    }

    /// A handle whose calls may be given up, and its timeout.
    fn impatient(&mut self) -> (World, Duration) {
        let Shift { world, cancel, .. } = self.shift;
        let timeout = timeout(&mut self.rng);
        (world.with_cancel(cancel).with_timeout(timeout), timeout)
    }

    fn send(&mut self, to: usize, round: usize) -> Result<()> {
        let world = self.shift.world;
        let (seed, len) = self.content((world.rank(), to, round));
        let mut tensor = pattern(world, seed, len);
        if self.rng.u8(..4) == 0 {
            tensor = Tensor::from_slice([len], tensor.as_slice::<u8>()?)?;
        }
        let (impatient, timeout) = self.impatient();
        match impatient.send(to, &self.name, &tensor) {
            Err(error) if self.shift.is_given_up(&error, timeout) => {
                world.send(to, &self.name, tensor)
            }
            outcome => outcome,
        }
    }

    fn receive(&mut self, from: usize, round: usize) -> Result<()> {
        let content = self.content((from, self.shift.world.rank(), round));
        let (world, timeout) = self.impatient();
        let stream = &mut self.from[from];
        let name = &self.name;
        stream.due.push_back(content);
        let got = match self.rng.u8(..20) {
            0 => {
                let dropped = world.start_recv(from, name)?;
                thread::sleep(Duration::from_micros(spread(&mut self.rng, 12) as u64));
                drop(dropped);
                world.recv(from, name)
            }
            1..5 => world.recv(from, name),
            5..10 => world.recv_view(from, name),
            10..13 => world.start_recv(from, name)?.wait(),
            _ => {
                let mut into = world.empty::<u8>([stream.due[0].1])?;
                world.recv_into(from, name, &mut into).map(|()| into.freeze())
            }
        };
        let tensor = match got {
            Err(error)
                if self.shift.is_given_up(&error, timeout)
                    || (error.kind() == InvalidArgument && stream.doubtful > 0) =>
            {
                self.shift.world.recv(from, name)?
            }
            got => got?,
        };
        self.accept(from, tensor);
        Ok(())
    }

    fn accept(&mut self, from: usize, tensor: Tensor) {
        let stream = &mut self.from[from];
        let place = stream.due.iter().position(|&(seed, len)| is_pattern(&tensor, seed, len));
        let skipped = place.expect("wrong bytes");
        stream.doubtful = stream.doubtful.checked_sub(skipped).expect("a tensor was lost");
        self.views.push(View(tensor, stream.due.drain(..=skipped).next_back().unwrap()));
        if self.views.len() > VIEWS_KEPT {
            self.views.swap_remove(self.rng.usize(..VIEWS_KEPT)).check();
        }
        self.shift.count("tensors");
    }

    fn drain(&mut self, from: usize) -> Result<()> {
        loop {
            let tensor = self.shift.world.recv(from, &self.name)?;
            if tensor == end() {
                let Stream { due, doubtful } = &self.from[from];
                assert!(due.len() <= *doubtful, "a tensor was lost");
                return Ok(());
            }
            self.accept(from, tensor);
        }
    }

    fn publish(&self, version: u64) {
        let world = self.shift.world;
        let tensors = ["a", "b", "c"].map(|name| {
            let (seed, len) = self.content((world.rank(), version, name));
            (name, pattern(world, seed, len))
        });
        world.publish_set(&self.name, version, tensors).unwrap();
    }

    fn fetch(&mut self, from: usize) -> Result<()> {
        let (world, timeout) = self.impatient();
        let fetch = || {
            let set = world.open_set(from, &self.name, Version::AtLeast(0))?;
            for ((name, ..), tensor) in set.list().zip(set.read_all()?) {
                let (seed, len) = self.content((from, set.version(), name));
                assert_pattern(&tensor, seed, len);
            }
            self.shift.count("sets");
            Ok(())
        };
        fetch().or_else(
            |error| if self.shift.is_given_up(&error, timeout) { Ok(()) } else { Err(error) },
        )
    }
}
