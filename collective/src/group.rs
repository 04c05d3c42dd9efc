//! A group, and the order of its calls.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tensorlane_base::{
    Error, ErrorKind, Rank, Result, Wait, bail, catching, ensure, error, list_ranks,
};
use tensorlane_memory_registry::{Descriptor, DescriptorMut, HostArrayMut};
use tensorlane_rendezvous_rdma::{CallKey, Endpoint, Request, StepId};
use tensorlane_tensor::{BufferMut, DType, Shape, Tensor, raw};

use crate::algorithms::{Pattern, Traffic, suits_exchange};
use crate::background::{Admission, Background};
use crate::call::{Kind, Operation, Reduce, Signature};
use crate::layout::{Layout, digest};
use crate::member::Member;
use crate::queue::{Queue, Started};
use crate::shapes::{check_destination, pattern_of, result_of, width_of};
use crate::short_cut::{Input, SmallCall};
use crate::turn::{Arguments, PHASES, Results, Turn, arithmetic_of};

/// Ranks that make the same calls in the same order.
pub struct Group {
    pub(crate) member: Arc<Member>,
    /// What tells its calls from any others on its channel.
    name: String,
    queue: Queue,
    admission: Arc<Mutex<Admission>>,
    /// The number of its next call. It is held during one that a caller waits for.
    turn: Mutex<u64>,
}

/// What came of the short cut for a small call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ShortCut {
    NotTaken,
    Sent,
    Done,
}

impl Group {
    /// Resolves the members. It does not wait for them to make the group too.
    pub fn new(endpoint: &Endpoint, name: &str, ranks: &[Rank], wait: Wait<'_>) -> Result<Self> {
        let rank = endpoint.rank();
        let limit = endpoint.rank_limit()?;
        let is_sound =
            ranks.iter().filter(|&&it| it < limit).collect::<BTreeSet<_>>().len() == ranks.len();
        ensure!(is_sound, InvalidArgument, "its ranks must all differ, and be below {limit}");
        let me = ranks.iter().position(|&it| it == rank);
        let me =
            me.ok_or_else(|| error!(InvalidArgument, "rank {rank} is not one of its members"))?;
        let shares_memory = endpoint.may_map_peers()?;
        let title = format!("group '{name:.80}'");
        let channel = endpoint.group_channel(name, ranks, Some(&title))?;
        let devices = endpoint.devices_of(ranks, wait).inspect_err(|error| {
            // Members that had not heard of the loss when they made the group would wait for this one.
            if error.kind() == ErrorKind::Unavailable {
                endpoint.abort_step(channel, error.clone(), ranks);
            }
        })?;
        let layout = Layout::of_devices(&devices, shares_memory).into();
        let member = Member { endpoint: endpoint.clone(), layout, me, title, channel, terms: 0 };
        Ok(Self::of(member, name.into()))
    }

    /// The same members, for calls that match only those with the same channel and name. They
    /// fail if their `terms` differ, and a failure aborts the channel.
    pub fn instance(&self, title: &str, terms: &str, channel: StepId, name: String) -> Self {
        let member = Member {
            endpoint: self.member.endpoint.clone(),
            layout: self.member.layout.clone(),
            me: self.member.me,
            title: format!("{title} ({terms})"),
            channel,
            terms: digest(terms.as_bytes()) as u32,
        };
        Self::of(member, name)
    }

    fn of(member: Member, name: String) -> Self {
        let turn = digest(name.as_bytes()).into();
        Self {
            member: member.into(),
            name,
            queue: Queue::default(),
            admission: Arc::default(),
            turn,
        }
    }

    /// The members' ranks.
    pub fn ranks(&self) -> &[Rank] {
        &self.member.layout.ranks
    }

    /// Whether its name is free for a new group, since a member has been replaced or has detached.
    pub fn is_outdated(&self) -> Result<bool> {
        let Member { endpoint, channel, .. } = &*self.member;
        for &rank in self.ranks() {
            if endpoint.has_detached(rank)? {
                return Ok(true);
            }
        }
        Ok(endpoint.group_channel(&self.name, self.ranks(), None)? != *channel)
    }

    /// This rank's place among them.
    pub fn index(&self) -> usize {
        self.member.me
    }

    /// Has `work` run on another thread, after all that was started so before, and before any later call.
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Started<T>> {
        self.member.endpoint.check_origin()?;
        self.queue.start(work)
    }

    /// The same, with a request. It is for calls that block, as those on GPU memory do.
    pub fn start_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Request<T>> {
        let Member { endpoint, channel, .. } = &*self.member;
        endpoint.check_open()?;
        let member = self.member.clone();
        let give_up = Box::new(move |error| drop(member.poison(error)));
        let (request, end) = endpoint.start_delegated(*channel, give_up)?;
        let started = self.queue.start(move || {
            end(catching("the call", work));
            Ok(())
        });
        started.map(|_| request).map_err(|error| self.give_up(error))
    }

    /// Whether a call would first wait for work that was [started](Self::start).
    pub fn has_started_work(&self) -> bool {
        self.queue.is_busy() && !self.is_started_work()
    }

    /// Waits for all that was [started](Self::start), unless the caller is part of that.
    pub fn drain(&self, wait: Wait<'_>) -> Result<()> {
        self.member.endpoint.check_origin()?;
        self.queue.drain(wait)
    }

    /// From inside work that was [started](Self::start), runs the next that is waiting, if any is.
    pub fn run_next(&self) -> bool {
        self.is_started_work() && self.queue.run_next()
    }

    /// Whether the caller is work that was [started](Self::start).
    pub fn is_started_work(&self) -> bool {
        !self.member.endpoint.is_inherited() && self.queue.is_worker()
    }

    /// Starts a call that goes on in the background, with no thread of its own. `work` owns its memory.
    pub fn start_call<T: Send + 'static, Work>(
        &self,
        wait: Wait<'_>,
        work: impl FnOnce(Background) -> Work,
    ) -> Result<Request<T>>
    where
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        self.in_turn(wait, |number| {
            let Member { endpoint, channel, .. } = &*self.member;
            endpoint.check_open()?;
            let member = self.member.clone();
            let admission = self.admission.clone();
            let work =
                |schedule| work(Background::new(self.member.clone(), admission, schedule, number));
            endpoint.start_schedule(*channel, work, move |error| drop(member.poison(error)))
        })
    }

    /// Any call on host memory.
    pub fn call(&self, arguments: Arguments<'_, '_>, wait: Wait<'_>) -> Result<Results> {
        self.in_turn(wait, |number| self.perform_in_turn(number, arguments, wait))
    }

    /// Waits until every member has called it.
    pub fn barrier(&self, wait: Wait<'_>) -> Result<()> {
        self.meet(Kind::Barrier, wait)
    }

    /// Takes the turn of a call that could not be made. The group fails unless every member does so.
    pub fn refuse(&self, wait: Wait<'_>) -> Result<()> {
        self.meet(Kind::Refused, wait)
    }

    fn meet(&self, kind: Kind, wait: Wait<'_>) -> Result<()> {
        self.in_turn(wait, |number| {
            self.open(number, Operation::moving(kind, 0), DType::U8, 0, wait)
        })
    }

    /// Only compares the members' calls.
    fn open(
        &self,
        number: u64,
        operation: Operation,
        dtype: DType,
        len: usize,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.member.check(operation)?;
        let signature = self.member.sign(operation, dtype, len);
        let size = self.ranks().len();
        let is_small = size > 1 && self.member.layout.is_clique();
        let traffic = Traffic::even(Pattern::AllReduce, 0, 1, 0, size);
        if is_small
            && self.small_call(number, signature, traffic).run(None, &mut [], || Ok(None))?
        {
            return Ok(());
        }
        self.take_turn(number, is_small, wait, async |turn| turn.open(signature).await)
    }

    /// Combines the members' tensors, for all of them.
    pub fn all_reduce(&self, input: &Tensor, reduce: Reduce, wait: Wait<'_>) -> Result<Tensor> {
        self.to_new(Operation::reducing(Kind::AllReduce, reduce, 0), input.into(), wait)
    }

    /// Stacks the members' tensors along a new first axis.
    pub fn all_gather(&self, input: &Tensor, wait: Wait<'_>) -> Result<Tensor> {
        self.to_new(Operation::moving(Kind::AllGather, 0), input.into(), wait)
    }

    /// A call with equal blocks whose result is a new tensor. That is empty on a member that gets none.
    #[inline]
    pub fn to_new(
        &self,
        operation: Operation,
        input: Descriptor<'_>,
        wait: Wait<'_>,
    ) -> Result<Tensor> {
        self.in_turn(wait, |number| {
            let dtype = input.dtype();
            let mut short_cut = ShortCut::NotTaken;
            if let Some(small) = self.small_input(operation, input) {
                let shape =
                    result_of(operation, (self.index(), self.ranks().len()), dtype, input.shape())?;
                let memory = self.member.endpoint.with_backpressure(wait);
                let mut output = BufferMut::new(&memory, shape.bytes(dtype)?)?;
                short_cut = self.swap(number, operation, dtype, Some(small), &mut output)?;
                if short_cut == ShortCut::Done {
                    return raw::from_parts(dtype, shape, output.freeze());
                }
            }
            let arguments = Arguments::new(operation, Some(input), None);
            let nothing = || raw::from_parts(dtype, Shape::new(&[0])?, Default::default());
            self.perform(number, short_cut, arguments, wait)?.tensor.map_or_else(nothing, Ok)
        })
    }

    /// The same, with its result in an array that must have the result's dtype and shape.
    pub fn to_array(
        &self,
        operation: Operation,
        input: Descriptor<'_>,
        mut into: HostArrayMut<'_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.in_turn(wait, |number| {
            let dtype = input.dtype();
            let mut short_cut = ShortCut::NotTaken;
            let overlaps =
                matches!(input, Descriptor::Borrowed(array) if array.overlaps(&into.extent()));
            let is_plain = !overlaps && operation.has_result(self.index()) && into.is_contiguous();
            if is_plain && let Some(small) = self.small_input(operation, input) {
                let shape =
                    result_of(operation, (self.index(), self.ranks().len()), dtype, input.shape())?;
                check_destination(operation.kind, (dtype, &shape), (into.dtype(), into.shape()))?;
                let output = into.bytes_mut().unwrap_or_default();
                short_cut = self.swap(number, operation, dtype, Some(small), output)?;
            }
            self.finish(
                number,
                short_cut,
                Arguments::new(operation, Some(input), Some(into.into())),
                wait,
            )
        })
    }

    /// An all-reduce, a reduce, a scan or a broadcast, whose result replaces its input. After an error
    /// the elements are unspecified.
    #[inline(always)]
    pub fn in_place(
        &self,
        operation: Operation,
        mut memory: DescriptorMut<'_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.in_turn(
            wait,
            #[inline(always)]
            |number| {
                let dtype = memory.dtype();
                let len = memory.dims().iter().product::<usize>() * dtype.size().unwrap_or(1);
                let is_in_place =
                    matches!(operation.kind, Kind::AllReduce | Kind::Reduce | Kind::Broadcast);
                let swap = |bytes: &mut [u8]| self.swap(number, operation, dtype, None, bytes);
                let short_cut = match &mut memory {
                    _ if !is_in_place || !self.is_small(operation, dtype, len) => {
                        ShortCut::NotTaken
                    }
                    DescriptorMut::Borrowed(array) => {
                        array.bytes_mut().map_or(Ok(ShortCut::NotTaken), swap)?
                    }
                    DescriptorMut::Owned(tensor) => {
                        let (shape, mut buffer) = tensor.take();
                        let swapped = swap(&mut buffer);
                        tensor.restore(shape, buffer).and(swapped)?
                    }
                    DescriptorMut::Gpu(_) => ShortCut::NotTaken,
                };
                self.finish(number, short_cut, Arguments::new(operation, None, Some(memory)), wait)
            },
        )
    }

    /// Gives every member the tensor of the one member that has one.
    pub fn broadcast_from_any(
        &self,
        given: Option<&Tensor>,
        dtype: DType,
        dims: &[usize],
        wait: Wait<'_>,
    ) -> Result<Tensor> {
        self.in_turn(wait, |number| {
            let shape = Shape::new(dims)?;
            let len = shape.elements() * width_of(dtype)?;
            let finding = Operation::moving(Kind::FindSource, 0);
            let signature = self.member.sign(finding, dtype, shape.elements());
            let claims = self.gather_words(number, signature, &[given.is_some().into()], wait)?;
            let sources = Vec::from_iter((0..claims.len()).filter(|&member| claims[member] != 0));
            let &[root] = &sources[..] else {
                let ranks = Vec::from_iter(sources.iter().map(|&member| self.ranks()[member]));
                let senders =
                    if ranks.is_empty() { "no member".into() } else { list_ranks(&ranks) };
                bail!(InvalidArgument, "a broadcast needs one source, but is sent by {senders}");
            };
            let operation = Operation::moving(Kind::Broadcast, root);
            let signature = self.member.sign(operation, dtype, shape.elements());
            let number = number.wrapping_add(1);
            let Some(tensor) = given else {
                let buffer = self.take_turn(number, false, wait, async |turn| {
                    turn.receive_broadcast(signature, root, width_of(dtype)?, len).await
                })?;
                return raw::from_parts(dtype, shape, buffer.freeze());
            };
            let arguments = Arguments::new(operation, Some(tensor.into()), None);
            self.perform_in_turn(number, arguments, wait).map(|_| tensor.clone())
        })
    }

    /// The name and the ranks of the group of the members that give the same `color`, in the order of their
    /// keys and then of their places here. One that gives no color is in none.
    pub fn split(
        &self,
        color: Option<u64>,
        key: i64,
        wait: Wait<'_>,
    ) -> Result<Option<(String, Vec<Rank>)>> {
        self.in_turn(wait, |number| {
            let operation = Operation::moving(Kind::Split, 0);
            self.member.check(operation)?;
            let ours = [color.is_some().into(), color.unwrap_or(0), key as u64];
            let all =
                self.gather_words(number, self.member.sign(operation, DType::U8, 0), &ours, wait)?;
            let members = all.as_chunks::<3>().0.iter().zip(self.ranks());
            let mut members =
                Vec::from_iter(members.filter(|(theirs, _)| theirs[..2] == ours[..2]));
            members.sort_by_key(|(theirs, _)| theirs[2] as i64);
            let call = number.wrapping_sub(digest(self.name.as_bytes())) / PHASES;
            Ok(color.map(|color| {
                let name = format!("{}, split by call {call}, color {color}", self.name);
                (name, members.into_iter().map(|(_, &rank)| rank).collect())
            }))
        })
    }

    /// Poisons the group with an error that kept this member from making a call, and gives the first cause.
    pub fn give_up(&self, error: Error) -> Error {
        self.member.poison(error)
    }

    /// Any call, in the turn with this number.
    pub(crate) fn perform_in_turn(
        &self,
        number: u64,
        arguments: Arguments<'_, '_>,
        wait: Wait<'_>,
    ) -> Result<Results> {
        self.perform(number, ShortCut::NotTaken, arguments, wait)
    }

    /// Gives `call` the number of this member's next turn. Any error poisons the group.
    #[inline(always)]
    pub(crate) fn in_turn<T>(
        &self,
        wait: Wait<'_>,
        call: impl FnOnce(u64) -> Result<T>,
    ) -> Result<T> {
        self.member.endpoint.check_origin()?;
        let outcome = self.queue.drain(wait).and_then(|()| wait.check_cancel()).and_then(
            #[inline(always)]
            |()| {
                let turn = self.turn.try_lock();
                let mut next =
                    turn.ok_or_else(|| error!(FailedPrecondition, "two threads called at once"))?;
                let number = *next;
                *next = number.wrapping_add(PHASES);
                call(number)
            },
        );
        outcome.map_err(|error| self.member.poison(error))
    }

    /// Whether the short cut is for this call, on an input of `len` bytes.
    #[inline(always)]
    fn is_small(&self, operation: Operation, dtype: DType, len: usize) -> bool {
        let layout = &self.member.layout;
        let pattern = pattern_of(operation.kind);
        let block = match dtype.size().filter(|_| pattern.sends_blocks()) {
            Some(width) => (len / width).div_ceil(layout.size()) * width,
            None => len,
        };
        // The signature of records covers their fields, which the short cut does not look at.
        layout.size() > 1
            && dtype != DType::Record
            && SmallCall::takes(operation.kind)
            && suits_exchange(layout, pattern, block)
    }

    #[inline(always)]
    fn small_input<'a>(&self, operation: Operation, input: Descriptor<'a>) -> Option<Input<'a>> {
        let bytes = input.bytes().filter(|it| self.is_small(operation, input.dtype(), it.len()))?;
        let frozen = if let Descriptor::Owned(it) = input { Some(raw::buffer(it)) } else { None };
        Some(Input { bytes, frozen })
    }

    #[inline(always)]
    fn swap(
        &self,
        number: u64,
        operation: Operation,
        dtype: DType,
        input: Option<Input<'_>>,
        output: &mut [u8],
    ) -> Result<ShortCut> {
        self.member.check(operation)?;
        let width = width_of(dtype)?;
        let len = input.map_or(output.len(), |it| it.bytes.len()) >> width.trailing_zeros();
        let signature = self.member.sign(operation, dtype, len);
        let pattern = pattern_of(operation.kind);
        let size = self.ranks().len();
        let total =
            if matches!(pattern, Pattern::AllGather | Pattern::Gather) { size * len } else { len };
        let traffic = Traffic::even(pattern, operation.root, width, total, size);
        let call = self.small_call(number, signature, traffic);
        let is_done = call.run(input, output, || arithmetic_of(operation, dtype))?;
        Ok(if is_done { ShortCut::Done } else { ShortCut::Sent })
    }

    #[inline(always)]
    fn small_call<'a>(
        &'a self,
        number: u64,
        signature: Signature,
        traffic: Traffic<'a>,
    ) -> SmallCall<'a> {
        let Member { ref endpoint, ref layout, me, channel, .. } = *self.member;
        let call = CallKey { step: channel, number };
        SmallCall { endpoint, layout, me, call, signature, traffic }
    }

    #[inline(always)]
    fn finish(
        &self,
        number: u64,
        short_cut: ShortCut,
        arguments: Arguments<'_, '_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        match short_cut {
            ShortCut::Done => Ok(()),
            _ => self.perform(number, short_cut, arguments, wait).map(drop),
        }
    }

    #[inline(never)]
    fn perform(
        &self,
        number: u64,
        short_cut: ShortCut,
        arguments: Arguments<'_, '_>,
        wait: Wait<'_>,
    ) -> Result<Results> {
        let has_sent = short_cut == ShortCut::Sent;
        self.take_turn(number, has_sent, wait, async |turn| turn.perform(arguments).await)
    }

    fn gather_words(
        &self,
        number: u64,
        signature: Signature,
        ours: &[u64],
        wait: Wait<'_>,
    ) -> Result<Vec<u64>> {
        let len = ours.len() * self.ranks().len();
        self.take_turn(number, false, wait, async |turn| {
            turn.share_words(signature, (Pattern::AllGather, 0), ours, len).await
        })
    }

    /// Runs `work` on this thread.
    #[inline(always)]
    fn take_turn<T>(
        &self,
        number: u64,
        has_sent: bool,
        wait: Wait<'_>,
        work: impl AsyncFnOnce(&Turn<'_>) -> Result<T>,
    ) -> Result<T> {
        let member = &*self.member;
        let schedule = &member.endpoint.open_schedule(member.channel)?;
        let turn = Turn { member, schedule, number: number.into(), wait: Some(wait), has_sent };
        match pin!(work(&turn)).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => unreachable!("a turn that has a wait blocks instead"),
        }
    }
}
