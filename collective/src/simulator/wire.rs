//! A [`Wire`] in virtual time. It can also carry values, and then reads a member's memory as late as a real
//! reader might.

use std::cell::RefCell;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;

use tensorlane_base::Result;

use super::network::{Link, MEMORY, NETWORK, Network, Time};
use crate::algorithms::{OPENING, Plan, Strands, Wire};
use crate::inbox::{GREETING, in_greeting_order, others};
use crate::layout::Layout;

/// An element, or what has come of combining some.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    pub sum: u64,
    /// It depends on the order of the additions, as the bits of a float do.
    pub rounding: u64,
    /// How many members' elements have gone into it.
    pub members: usize,
}

/// One member's memory. With no input, the call is in place.
#[derive(Default)]
pub struct Memory {
    pub input: Option<Vec<Value>>,
    pub output: Vec<Value>,
}

#[derive(Clone)]
pub struct Piece {
    range: Range<usize>,
    source: Source,
    /// What releases it, if its sender wants to know.
    _claim: Option<Rc<Claim>>,
}

#[derive(Clone)]
enum Source {
    Callers {
        member: usize,
        is_output: bool,
        is_overwritten: bool,
    },
    Scratch(Rc<[Value]>),
    /// Only its length matters.
    Nothing,
}

struct Claim {
    release: Release,
    dropped: Rc<RefCell<Vec<Release>>>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.dropped.borrow_mut().push(self.release);
    }
}

#[derive(Clone, Copy)]
struct Release {
    sender: usize,
    strand: u8,
    /// The parity of the round in which it was sent.
    round: usize,
    bytes: usize,
}

enum Event {
    Start,
    Piece { from: usize, strand: u8, piece: Piece },
    Released(Release),
}

#[derive(Default)]
struct Member {
    clock: Time,
    is_started: bool,
    inbox: Vec<(usize, u8, Piece)>,
    /// By strand: the parity of its round, and by parity its sends that have not been released.
    rounds: Vec<(usize, [usize; 2])>,
    on_offer: usize,
    unheard: u32,
    ungreeted: u32,
}

struct State {
    members: Vec<Member>,
    /// Empty if no values are carried.
    memories: Vec<Memory>,
    network: Network<(usize, Event)>,
    most_on_offer: usize,
}

/// What came of a call.
pub struct Outcome {
    /// When the last member finished.
    pub time: Time,
    pub memories: Vec<Memory>,
    /// The most bytes that any member had sent and not had released, in a call that is paced.
    pub most_on_offer: usize,
}

struct Simulation<'a> {
    layout: &'a Layout,
    plans: &'a [Plan<'a>],
    state: RefCell<State>,
    dropped: Rc<RefCell<Vec<Release>>>,
}

/// Runs each member's plan from its time in `starts`, and panics if any never ends.
pub fn simulate<'a>(plans: &'a [Plan<'a>], starts: &[Time], memories: Vec<Memory>) -> Outcome {
    let layout = plans[0].layout;
    let member = |me| Member {
        rounds: vec![(0, [0; 2]); usize::from(OPENING) + 1],
        unheard: others(layout, me),
        ungreeted: others(layout, me),
        ..Member::default()
    };
    let members = (0..plans.len()).map(member).collect();
    let mut network = Network::new(layout.hosts.len());
    starts.iter().enumerate().for_each(|(me, &time)| network.deliver_at(time, (me, Event::Start)));
    let state = State { members, memories, network, most_on_offer: 0 }.into();
    let simulation = Simulation { layout, plans, state, dropped: Rc::default() };
    let wire = |me| Strand { simulation: &simulation, me, strand: 0 };
    let mut work = Vec::from_iter(plans.iter().map(|plan| Some(Strands::new(wire(plan.me), plan))));
    let mut time = 0;
    while let Some((me, woken)) = simulation.next() {
        if let Some(strands) = &mut work[me]
            && strands.advance(woken).unwrap()
        {
            work[me] = None;
            time = time.max(simulation.state.borrow().members[me].clock);
        }
        simulation.send_releases(me);
    }
    assert!(work.iter().all(Option::is_none), "a member waits for ever");
    drop(work);
    let State { members, memories, most_on_offer, .. } = simulation.state.into_inner();
    assert!(members.iter().all(|it| it.inbox.is_empty()), "a piece was never taken");
    Outcome { time, memories, most_on_offer }
}

impl Simulation<'_> {
    fn link(&self, a: usize, b: usize) -> Link {
        if self.layout.host_of[a] == self.layout.host_of[b] { MEMORY } else { NETWORK }
    }

    /// Takes in the next event, and gives its member and the strands that it wakes.
    fn next(&self) -> Option<(usize, u64)> {
        let state = &mut *self.state.borrow_mut();
        let (time, (me, event)) = state.network.next()?;
        let member = &mut state.members[me];
        member.clock = member.clock.max(time);
        let woken = match event {
            Event::Start => {
                member.is_started = true;
                u64::MAX
            }
            Event::Released(Release { strand, round, bytes, .. }) => {
                member.rounds[usize::from(strand)].1[round] -= 1;
                member.on_offer -= bytes;
                1 << strand
            }
            Event::Piece { from, strand, piece } => {
                member.clock += self.link(from, me).overhead;
                let had_heard_all = member.unheard == 0;
                member.unheard &= !1u32.checked_shl(from as u32).unwrap_or(0);
                member.inbox.extend((strand != GREETING).then_some((from, strand, piece)));
                let opening = u64::from(!had_heard_all && member.unheard == 0) << OPENING;
                1u64.checked_shl(strand.into()).unwrap_or(0) | opening
            }
        };
        Some((me, if member.is_started { woken } else { 0 }))
    }

    fn send_releases(&self, me: usize) {
        let state = &mut *self.state.borrow_mut();
        for release in self.dropped.borrow_mut().drain(..) {
            let time = state.members[me].clock + self.link(me, release.sender).latency;
            state.network.deliver_at(time, (release.sender, Event::Released(release)));
        }
    }
}

#[derive(Clone, Copy)]
struct Strand<'s, 'a> {
    simulation: &'s Simulation<'a>,
    me: usize,
    strand: u8,
}

impl Strand<'_, '_> {
    fn has_values(self) -> bool {
        !self.simulation.state.borrow().memories.is_empty()
    }

    fn callers(self, range: Range<usize>, is_output: bool, is_overwritten: bool) -> Piece {
        let source = Source::Callers { member: self.me, is_output, is_overwritten };
        Piece { range, source, _claim: None }
    }

    fn values(self, piece: &Piece) -> Vec<Value> {
        let state = self.simulation.state.borrow();
        let all = match &piece.source {
            Source::Scratch(values) => &values[..],
            &Source::Callers { member, is_output, .. } => {
                let Memory { input, output } = &state.memories[member];
                input.as_ref().filter(|_| !is_output).unwrap_or(output)
            }
            Source::Nothing => unreachable!("no values are carried"),
        };
        all[piece.range.clone()].to_vec()
    }

    fn scratch(self, len: usize, values: impl FnOnce() -> Vec<Value>) -> Piece {
        let source =
            if self.has_values() { Source::Scratch(values().into()) } else { Source::Nothing };
        Piece { range: 0..len, source, _claim: None }
    }

    fn write(self, at: usize, values: impl FnOnce() -> Vec<Value>) -> Result<()> {
        if self.has_values() {
            let values = values();
            let output = &mut self.simulation.state.borrow_mut().memories[self.me].output;
            output[at..][..values.len()].copy_from_slice(&values);
        }
        Ok(())
    }

    fn combined(self, operands: &[Piece], members: Option<usize>) -> Vec<Value> {
        let add = |a: Value, b: Value| Value {
            sum: a.sum.wrapping_add(b.sum),
            rounding: (a.rounding.rotate_left(17) ^ b.rounding).wrapping_mul(0x9e37_79b9_7f4a_7c15),
            members: a.members + b.members,
        };
        let mut sums = self.values(&operands[0]);
        for operand in &operands[1..] {
            assert_eq!(operand.range.len(), sums.len());
            sums.iter_mut().zip(self.values(operand)).for_each(|(a, b)| *a = add(*a, b));
        }
        assert!(sums.iter().all(|it| members.is_none_or(|members| members == it.members)));
        sums
    }

    async fn until<T>(self, mut ready: impl FnMut(&mut Member) -> Option<T>) -> T {
        let mut look = || ready(&mut self.simulation.state.borrow_mut().members[self.me]);
        poll_fn(|_| look().map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl Wire for Strand<'_, '_> {
    type Piece = Piece;

    fn on_strand(self, strand: u8) -> Self {
        Self { strand, ..self }
    }

    fn input(self, range: Range<usize>) -> Piece {
        self.callers(range, false, false)
    }

    fn overwritten_input(self, range: Range<usize>) -> Piece {
        self.callers(range, false, true)
    }

    fn output(self, range: Range<usize>) -> Piece {
        self.callers(range, true, false)
    }

    fn slice(self, piece: &Piece, range: Range<usize>) -> Piece {
        assert!(range.end <= piece.range.len());
        let start = piece.range.start;
        Piece { range: start + range.start..start + range.end, ..piece.clone() }
    }

    fn concat(self, pieces: &[Piece]) -> Result<Piece> {
        let mut filled = pieces.iter().filter(|piece| !piece.range.is_empty());
        if let (Some(only), None) = (filled.next(), filled.next()) {
            return Ok(only.clone());
        }
        let len = pieces.iter().map(|piece| piece.range.len()).sum();
        Ok(self.scratch(len, || pieces.iter().flat_map(|piece| self.values(piece)).collect()))
    }

    fn fold(self, operands: &[Piece], members: Option<usize>) -> Result<Piece> {
        Ok(match (operands, members) {
            ([only], None) => only.clone(),
            _ => self.scratch(operands[0].range.len(), || self.combined(operands, members)),
        })
    }

    fn fold_into(self, at: usize, operands: &[Piece], members: usize) -> Result<()> {
        self.write(at, || self.combined(operands, Some(members)))
    }

    fn store(self, at: usize, piece: &Piece) -> Result<()> {
        self.write(at, || self.values(piece))
    }

    fn clear(self, range: Range<usize>) -> Result<()> {
        self.write(range.start, || vec![Value::default(); range.len()])
    }

    fn send(self, to: impl IntoIterator<Item = usize>, piece: &Piece) -> Result<()> {
        let Self { simulation, me, strand } = self;
        let plan = &simulation.plans[me];
        let bytes = piece.range.len() * plan.traffic.width;
        let is_copied = match piece.source {
            Source::Callers { member, is_overwritten, .. } => is_overwritten || member != me,
            _ => false,
        };
        let piece = match is_copied {
            true => &self.scratch(piece.range.len(), || self.values(piece)),
            false => piece,
        };
        for to in to {
            assert_ne!(to, me);
            let state = &mut *simulation.state.borrow_mut();
            let member = &mut state.members[me];
            member.clock += simulation.link(me, to).overhead;
            member.ungreeted &= !1u32.checked_shl(to as u32).unwrap_or(0);
            let claim = (plan.is_paced && bytes > 0).then(|| {
                let (round, unreleased) = &mut member.rounds[usize::from(strand)];
                unreleased[*round] += 1;
                member.on_offer += bytes;
                let release = Release { sender: me, strand, round: *round, bytes };
                Rc::new(Claim { release, dropped: simulation.dropped.clone() })
            });
            state.most_on_offer = state.most_on_offer.max(member.on_offer);
            let piece =
                Piece { range: piece.range.clone(), source: piece.source.clone(), _claim: claim };
            let hosts = [me, to].map(|it| simulation.layout.host_of[it]);
            state.network.send(
                member.clock,
                hosts,
                bytes,
                (to, Event::Piece { from: me, strand, piece }),
            );
        }
        Ok(())
    }

    async fn recv(self, from: usize, len: usize) -> Result<Piece> {
        let Self { simulation, me, strand } = self;
        let is_neighbour = simulation.layout.host_of[from] == simulation.layout.host_of[me];
        let bytes = len * simulation.plans[me].traffic.width;
        let take = |member: &mut Member| {
            let index = member.inbox.iter().position(|it| it.0 == from && it.1 == strand)?;
            member.clock += Time::from(is_neighbour) * bytes as Time * MEMORY.per_byte;
            Some(member.inbox.remove(index).2)
        };
        let piece = self.until(take).await;
        assert_eq!(piece.range.len(), len);
        Ok(piece)
    }

    async fn recv_into(self, from: usize, range: Range<usize>) -> Result<()> {
        self.store(range.start, &self.recv(from, range.len()).await?)
    }

    async fn settle(self) -> Result<()> {
        let next_round = |member: &mut Member| {
            let (round, unreleased) = &mut member.rounds[usize::from(self.strand)];
            (unreleased[1 - *round] == 0).then(|| *round = 1 - *round)
        };
        self.until(next_round).await;
        Ok(())
    }

    async fn greet(self) -> Result<()> {
        let ungreeted = self.simulation.state.borrow().members[self.me].ungreeted;
        let members = in_greeting_order(self.simulation.layout, self.me, ungreeted);
        self.on_strand(GREETING).send(members, &self.output(0..0))?;
        self.until(|member| (member.unheard == 0).then_some(())).await;
        Ok(())
    }
}
