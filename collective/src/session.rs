//! One call on one member: the [`Wire`] on which its schedule really runs.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use tensorlane_base::{Error, Result, Wait, ensure};
use tensorlane_rendezvous_rdma::{
    CallKey, Contents, Label, Memory, Outbound, Schedule, Sent, Tenure, Unread,
};
use tensorlane_tensor::{Buffer, BufferMut};

use crate::algorithms::{Plan, Strands, Wire};
use crate::call::Signature;
use crate::inbox::{GREETING, Inbox, in_greeting_order, others};
use crate::memory::LENT_FROM;
use crate::piece::{Held, Piece};
use crate::transfers::{Kind, Transfers};
use crate::workspace::Workspace;

/// The most that one call has its readers keep for it, before they have asked for any.
const MOST_PUSHED: usize = 1 << 20;
/// A call that never has to wait still looks at its deadline once in this many turns.
const TURNS_PER_CLOCK: u32 = 64;

/// How a call is run.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub schedule: &'a Schedule,
    pub call: CallKey,
    /// `None` in the background, where it must not block.
    pub wait: Option<Wait<'a>>,
    /// Its one piece for each member has been sent already.
    pub has_sent: bool,
}

pub struct Session<'a> {
    runner: Runner<'a>,
    plan: &'a Plan<'a>,
    signature: Signature,
    workspace: Workspace<'a>,
    inbox: RefCell<Inbox<'a>>,
    transfers: RefCell<Transfers>,
    /// In a clique, a bit for each member that has been sent nothing.
    ungreeted: Cell<u32>,
    pushed: Cell<usize>,
}

/// Returns once the thread that drives has run the schedule again.
pub async fn next_turn() {
    let mut has_waited = false;
    poll_fn(
        |_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending },
    )
    .await;
}

impl<'a> Session<'a> {
    #[inline]
    pub fn new(
        runner: Runner<'a>,
        plan: &'a Plan<'a>,
        signature: Signature,
        workspace: Workspace<'a>,
    ) -> Self {
        Self {
            runner,
            plan,
            signature,
            workspace,
            inbox: Inbox::new(plan.layout, plan.me, signature).into(),
            transfers: RefCell::default(),
            ungreeted: others(plan.layout, plan.me).into(),
            pushed: Cell::new(0),
        }
    }

    /// Runs the plan. Any error goes through `poison`, so that the others let go of our memory. Whatever
    /// comes of it, nothing uses borrowed memory once this has returned.
    #[inline]
    pub async fn run(&self, poison: impl FnOnce(Error) -> Error) -> Result<()> {
        let outcome = self.run_strands().await.map_err(poison);
        let Runner { schedule, call, wait, .. } = self.runner;
        while !self.let_go(wait.is_some()) {
            next_turn().await;
        }
        schedule.end_call(call, std::mem::take(&mut self.inbox.borrow_mut().news.pieces));
        outcome
    }

    #[inline]
    async fn run_strands(&self) -> Result<()> {
        let Runner { schedule, call, wait, .. } = self.runner;
        let mut strands = Strands::new(Strand { session: self, strand: 0 }, self.plan);
        let mut woken = u64::MAX;
        let mut turns = 0;
        let mut last_poll = None;
        while !strands.advance(woken)? || self.transfers.borrow().is_any_mutable() {
            let has_news = {
                let inbox = &mut *self.inbox.borrow_mut();
                let (awaited, late) = inbox.awaited();
                schedule.look(call, (&awaited, late), wait, &mut inbox.news)?
            };
            if !has_news {
                next_turn().await;
            }
            woken = self.take_ended() | self.inbox.borrow_mut().sort()?;
            turns += 1;
            if let Some(wait) = wait.filter(|_| turns % TURNS_PER_CLOCK == 0) {
                if last_poll.get_or_insert_with(Instant::now).elapsed() >= Wait::POLL_EVERY {
                    wait.poll();
                    last_poll = None;
                }
                wait.check()?;
            }
        }
        Ok(())
    }

    /// Says whether no transfer is left that uses borrowed memory. If it `may_block`, it waits for that.
    #[inline]
    fn let_go(&self, may_block: bool) -> bool {
        let schedule = self.runner.schedule;
        loop {
            self.transfers.borrow_mut().abandon(schedule);
            if self.transfers.borrow().is_empty() {
                return true;
            }
            if !schedule.look_at_requests(may_block, &mut self.inbox.borrow_mut().news)
                && !may_block
            {
                return false;
            }
            self.take_ended();
        }
    }

    #[inline]
    fn take_ended(&self) -> u64 {
        let ended = &mut self.inbox.borrow_mut().news.ended;
        let transfers = &mut self.transfers.borrow_mut();
        ended.drain(..).fold(0, |woken, (id, ended)| woken | transfers.end(id, ended))
    }

    /// Sends a piece from where it is, and says whether that could be done.
    #[inline]
    fn send_as_it_is(&self, strand: u8, to: usize, piece: &Piece<'_>) -> Result<bool> {
        let Some(bytes) = self.workspace.as_ptr(piece) else { return Ok(false) };
        let len = bytes.len();
        let (memory, tenure, is_mutable) = match piece {
            Piece::Callers { is_output, is_overwritten, .. } => {
                let side = self.workspace.sides.side(*is_output);
                let is_brief = *is_overwritten || (side.is_mutable && len < LENT_FROM);
                (side.memory, if is_brief { Tenure::Send } else { side.tenure }, side.is_mutable)
            }
            Piece::Held(held) if held.bytes.place().is_some() => {
                (Memory::Arena, Tenure::Counted, false)
            }
            Piece::Held(_) => (Memory::Unregistered, Tenure::Send, false),
        };
        let share = || match piece {
            // SAFETY: `run` takes back all that is not counted before it returns.
            Piece::Callers { is_output, bytes, .. } => unsafe {
                self.workspace.sides.side(*is_output).lend(bytes.clone())
            },
            Piece::Held(held) => held.bytes.clone(),
        };
        let outbound = Outbound {
            // SAFETY: the piece's bytes do not change while it is in hand.
            bytes: unsafe { bytes.as_ref() },
            memory,
            tenure,
            share: &share,
            may_push: self.pushed.get() + len <= MOST_PUSHED,
            is_tracked: is_mutable || self.plan.is_paced,
        };
        let label = Label { call: self.runner.call, strand, signature: self.signature.0 };
        match self.runner.schedule.send(self.plan.layout.ranks[to], &label, &outbound)? {
            Sent::NeedsCopy => return Ok(false),
            Sent::Done => {}
            Sent::Pushed => self.pushed.set(self.pushed.get() + len),
            Sent::Tracked(id, loan) => {
                let loan = loan.map(|loan| (loan, share()));
                let send = Kind::Send { is_old: false, is_mutable, loan };
                self.transfers.borrow_mut().add(id, strand, send, tenure);
            }
        }
        Ok(true)
    }
}

impl Drop for Session<'_> {
    /// Only a panic leaves anything to do here.
    #[inline]
    fn drop(&mut self) {
        self.let_go(true);
    }
}

#[derive(Clone, Copy)]
struct Strand<'s, 'a> {
    session: &'s Session<'a>,
    strand: u8,
}

impl<'a> Strand<'_, 'a> {
    #[inline]
    fn bytes(self, range: Range<usize>) -> Range<usize> {
        let width = self.session.plan.traffic.width;
        range.start * width..range.end * width
    }

    #[inline]
    fn at(self, element: usize) -> usize {
        element * self.session.plan.traffic.width
    }

    /// Waits for the next piece from a member, which must have `len` bytes, or twice that if it
    /// `may_be_wide`.
    #[inline]
    async fn next(self, from: usize, len: usize, may_be_wide: bool) -> Result<Arrival<'a>> {
        let session = self.session;
        let schedule = session.runner.schedule;
        let take = || session.inbox.borrow_mut().take(self.strand, from).transpose();
        let piece = poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await?;
        let rank = piece.from;
        let sent = piece.contents.byte_len();
        let is_wide = may_be_wide && len > 0 && sent == 2 * len;
        let fits = sent == len || is_wide;
        let mut held = match piece.contents {
            Contents::Lost(error) => return Err(error),
            Contents::Unread(unread) if fits => return Ok(Arrival::Unread(unread, is_wide)),
            contents @ Contents::Unread(_) => {
                schedule.decline(contents);
                Held::own(Buffer::default(), false)
            }
            Contents::Here(bytes) => Held::own(bytes, false),
            Contents::Viewed(bytes, claim) => Held::viewed(bytes, schedule, claim),
        };
        ensure!(fits, Internal, "rank {rank} sent {sent} bytes in place of {len}");
        // Elements need an alignment of at most 8, and one that divides their total size.
        let alignment =
            1 << session.plan.traffic.width.trailing_zeros().min(3) << u8::from(is_wide);
        if !held.bytes.as_ptr().addr().is_multiple_of(alignment) {
            held = Held::own(
                BufferMut::copy_of(session.workspace.endpoint, &held.bytes)?.freeze(),
                false,
            );
        }
        held.is_wide = is_wide;
        Ok(Arrival::Held(held))
    }

    /// Reads a piece, and gives its bytes unless they have landed in `into`.
    async fn read(
        self,
        unread: Unread,
        into: Option<(BufferMut, Tenure)>,
    ) -> Result<Option<Buffer>> {
        let session = self.session;
        let schedule = session.runner.schedule;
        let (into, tenure) = into.unzip();
        let id = schedule.read(unread, into)?;
        let tenure = tenure.unwrap_or(Tenure::Counted);
        session.transfers.borrow_mut().add(id, self.strand, Kind::Read(None), tenure);
        let take = || session.transfers.borrow_mut().take_read(self.strand);
        poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

enum Arrival<'a> {
    Held(Held<'a>),
    /// With whether it is wide.
    Unread(Unread, bool),
}

impl<'a> Wire for Strand<'_, 'a> {
    type Piece = Piece<'a>;

    #[inline]
    fn on_strand(self, strand: u8) -> Self {
        Self { strand, ..self }
    }

    #[inline]
    fn input(self, range: Range<usize>) -> Piece<'a> {
        self.session.workspace.input(self.bytes(range), false)
    }

    #[inline]
    fn overwritten_input(self, range: Range<usize>) -> Piece<'a> {
        self.session.workspace.input(self.bytes(range), true)
    }

    #[inline]
    fn output(self, range: Range<usize>) -> Piece<'a> {
        Piece::Callers { is_output: true, bytes: self.bytes(range), is_overwritten: false }
    }

    #[inline]
    fn slice(self, piece: &Piece<'a>, range: Range<usize>) -> Piece<'a> {
        piece.slice(self.bytes(range))
    }

    fn concat(self, pieces: &[Piece<'a>]) -> Result<Piece<'a>> {
        self.session.workspace.concat(pieces)
    }

    fn fold(self, operands: &[Piece<'a>], members: Option<usize>) -> Result<Piece<'a>> {
        self.session.workspace.fold(operands, members)
    }

    fn fold_into(self, at: usize, operands: &[Piece<'a>], members: usize) -> Result<()> {
        self.session.workspace.fold_into(self.at(at), operands, members)
    }

    fn store(self, at: usize, piece: &Piece<'a>) -> Result<()> {
        self.session.workspace.store(self.at(at), piece)
    }

    fn clear(self, range: Range<usize>) -> Result<()> {
        self.session.workspace.clear(self.bytes(range));
        Ok(())
    }

    fn send(self, to: impl IntoIterator<Item = usize>, piece: &Piece<'a>) -> Result<()> {
        let session = self.session;
        let mut copy = None;
        for member in to {
            let bit = 1u32.checked_shl(member as u32).unwrap_or(0);
            session.ungreeted.set(session.ungreeted.get() & !bit);
            if session.runner.has_sent || session.send_as_it_is(self.strand, member, piece)? {
                continue;
            }
            let copy = match &copy {
                Some(copy) => copy,
                None => copy.insert(Piece::Held(Held::own(session.workspace.stage(piece)?, false))),
            };
            let is_sent = session.send_as_it_is(self.strand, member, copy)?;
            ensure!(is_sent, Internal, "a piece could not be sent from the arena");
        }
        Ok(())
    }

    async fn recv(self, from: usize, len: usize) -> Result<Piece<'a>> {
        let may_be_wide = self.session.workspace.arithmetic.is_some_and(|it| it.is_widening());
        Ok(Piece::Held(match self.next(from, self.at(len), may_be_wide).await? {
            Arrival::Held(held) => held,
            Arrival::Unread(unread, is_wide) => {
                Held::own(self.read(unread, None).await?.unwrap_or_default(), is_wide)
            }
        }))
    }

    async fn recv_into(self, from: usize, range: Range<usize>) -> Result<()> {
        let bytes = self.bytes(range);
        let output = &self.session.workspace.sides.output;
        match self.next(from, bytes.len(), false).await? {
            Arrival::Held(held) => output.write(bytes.start, &held.bytes),
            Arrival::Unread(unread, _) => {
                // SAFETY: the strand waits for the read, and `run` takes back any that it has left.
                let lend = |_| (unsafe { output.lend_mut(bytes.clone()) }, output.tenure);
                if let Some(copy) = self.read(unread, output.as_ptr().map(lend)).await? {
                    output.write(bytes.start, &copy);
                }
            }
        }
        Ok(())
    }

    async fn settle(self) -> Result<()> {
        let session = self.session;
        let is_settled =
            || !session.plan.is_paced || session.transfers.borrow_mut().try_next_round(self.strand);
        poll_fn(|_| if is_settled() { Poll::Ready(Ok(())) } else { Poll::Pending }).await
    }

    async fn greet(self) -> Result<()> {
        let session = self.session;
        let members =
            in_greeting_order(session.plan.layout, session.plan.me, session.ungreeted.get());
        self.on_strand(GREETING).send(members, &self.output(0..0))?;
        let has_heard = || session.inbox.borrow().has_heard_all();
        poll_fn(|_| if has_heard() { Poll::Ready(Ok(())) } else { Poll::Pending }).await
    }
}
