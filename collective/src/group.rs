//! The operations, and the choice of an algorithm for each.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{
    Context, Error, Rank, Result, Transport, Wait, bail, ensure, error, list_ranks,
};
use tensorlane_rendezvous_rdma::{Device, Endpoint, StepId};
use tensorlane_tensor::{Buffer, BufferMut, DType, Element, Shape, Tensor, TensorMut, raw};

use crate::arithmetic::Arithmetic;
use crate::call::{Call, Kind, Reduce};
use crate::layout::{Layout, digest};
use crate::opening::{Table, relay};
use crate::queue::{Queue, Started};
use crate::session::{Session, Wire};

const MAX_GROUPS: usize = 1 << 16;

/// A rank's groups, by name.
#[derive(Default)]
pub struct Groups(Mutex<HashMap<String, Arc<Group>>>);

impl Groups {
    /// Finds the group, or resolves its members. It does not wait for them to make it too.
    pub fn get(
        &self,
        endpoint: &Endpoint,
        name: &str,
        ranks: &[Rank],
        wait: Wait<'_>,
    ) -> Result<Arc<Group>> {
        let context = || format!("group '{name:.80}'");
        let known = self.0.lock().get(name).cloned();
        let group = match known {
            Some(group) => group,
            None => {
                let group = Arc::new(Group::new(endpoint, name, ranks, wait).context(context)?);
                let mut all = self.0.lock();
                ensure!(
                    all.len() < MAX_GROUPS,
                    ResourceExhausted,
                    "a rank has at most {MAX_GROUPS} groups"
                );
                all.entry(name.into()).or_insert(group).clone()
            }
        };
        ensure!(
            group.ranks() == ranks,
            InvalidArgument,
            "{} has other members; use a new name",
            context()
        );
        Ok(group)
    }
}

/// Ranks that make the same calls in the same order.
pub struct Group {
    endpoint: Endpoint,
    /// How errors name it.
    title: String,
    channel: StepId,
    /// The name of its messages.
    subject: String,
    /// A hash of what its members must agree on besides their calls.
    terms: u32,
    layout: Arc<Layout>,
    queue: Queue,
    /// Held during a call.
    turn: Mutex<Table>,
}

fn call_on(kind: Kind, reduce: Option<Reduce>, root: usize, input: &Tensor) -> Call {
    Call { kind, reduce, dtype: input.dtype(), len: input.len(), root }
}

impl Group {
    /// Resolves the members. It does not wait for them to make the group too.
    pub fn new(endpoint: &Endpoint, name: &str, ranks: &[Rank], wait: Wait<'_>) -> Result<Self> {
        let rank = endpoint.rank();
        let size = endpoint.size();
        let is_sound =
            ranks.iter().filter(|&&it| it < size).collect::<BTreeSet<_>>().len() == ranks.len();
        ensure!(is_sound, InvalidArgument, "its ranks must all differ, and be below {size}");
        let me = ranks.iter().position(|&it| it == rank);
        let me =
            me.ok_or_else(|| error!(InvalidArgument, "rank {rank} is not one of its members"))?;
        let names: Vec<_> = ranks.iter().map(|&rank| Device::name_of(rank)).collect();
        let shares_memory = matches!(endpoint.settings().transport, None | Some(Transport::Shm));
        let channel = StepId::of_group(digest(name.as_bytes()));
        let title = format!("group '{name:.80}'");
        endpoint.name_group(channel, title.clone())?;
        Ok(Self {
            layout: Layout::new(&endpoint.resolve(&names, wait)?, me, shares_memory).into(),
            channel,
            endpoint: endpoint.clone(),
            title,
            subject: "c".into(),
            terms: 0,
            queue: Queue::default(),
            turn: Mutex::default(),
        })
    }

    /// The same members, for calls that match only those with the same channel and subject. They
    /// fail if their `terms` differ, and a failure aborts the channel.
    pub fn instance(&self, title: &str, terms: &str, channel: StepId, subject: String) -> Self {
        let endpoint = self.endpoint.clone();
        let layout = self.layout.clone();
        Self {
            endpoint,
            title: format!("{title} ({terms})"),
            channel,
            subject,
            terms: digest(terms.as_bytes()) as u32,
            layout,
            queue: Queue::default(),
            turn: Mutex::default(),
        }
    }

    /// The members' ranks.
    pub fn ranks(&self) -> &[Rank] {
        &self.layout.ranks
    }

    /// This rank's place among them.
    pub fn index(&self) -> usize {
        self.layout.me
    }

    /// Has `work` run on another thread, after all that was started before and before any later call.
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Started<T>> {
        self.endpoint.check_origin()?;
        self.queue.start(work)
    }

    /// Waits until every member has called it.
    pub fn barrier(&self, wait: Wait<'_>) -> Result<()> {
        let call = Call { kind: Kind::Barrier, reduce: None, dtype: DType::U8, len: 0, root: 0 };
        self.in_turn(wait, |table| self.run(table, call, None, &mut [], wait))
    }

    /// Combines the members' tensors, for all of them.
    pub fn all_reduce(&self, input: &Tensor, reduce: Reduce, wait: Wait<'_>) -> Result<Tensor> {
        let call = call_on(Kind::AllReduce, Some(reduce), 0, input);
        self.in_turn(wait, |table| self.produce(table, call, input, input.shape(), wait))
    }

    /// As [`all_reduce`](Self::all_reduce), into the tensor itself.
    pub fn all_reduce_in_place<T: Element>(
        &self,
        tensor: &mut TensorMut<T>,
        reduce: Reduce,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.in_turn(wait, |table| {
            self.overwrite(table, Kind::AllReduce, Some(reduce), 0, tensor, wait)
        })
    }

    /// Combines the members' tensors, for the member `root`.
    pub fn reduce(
        &self,
        root: usize,
        input: &Tensor,
        reduce: Reduce,
        wait: Wait<'_>,
    ) -> Result<Option<Tensor>> {
        let call = call_on(Kind::Reduce, Some(reduce), root, input);
        let is_root = root == self.index();
        let shape = if is_root { input.shape() } else { &[0] };
        self.in_turn(wait, |table| self.produce(table, call, input, shape, wait))
            .map(|it| is_root.then_some(it))
    }

    /// Combines the members' tensors, and gives each its part of the first axis.
    pub fn reduce_scatter(&self, input: &Tensor, reduce: Reduce, wait: Wait<'_>) -> Result<Tensor> {
        let call = call_on(Kind::ReduceScatter, Some(reduce), 0, input);
        self.in_turn(wait, |table| {
            let shape = match input.shape() {
                [_] => vec![call.part(self.index(), self.layout.size()).len() / call.width()],
                shape => [&[self.rows_each(input)?], &shape[1..]].concat(),
            };
            self.produce(table, call, input, &shape, wait)
        })
    }

    /// Stacks the members' tensors along a new first axis.
    pub fn all_gather(&self, input: &Tensor, wait: Wait<'_>) -> Result<Tensor> {
        let shape = [&[self.layout.size()], input.shape()].concat();
        self.in_turn(wait, |table| {
            self.produce(table, call_on(Kind::AllGather, None, 0, input), input, &shape, wait)
        })
    }

    /// Copies the member `root`'s tensor into every other's.
    pub fn broadcast<T: Element>(
        &self,
        root: usize,
        tensor: &mut TensorMut<T>,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.in_turn(wait, |table| self.overwrite(table, Kind::Broadcast, None, root, tensor, wait))
    }

    /// Cuts the first axis into a part for each member. Part `i` of the result is from member `i`.
    pub fn all_to_all(&self, input: &Tensor, wait: Wait<'_>) -> Result<Tensor> {
        self.in_turn(wait, |table| {
            self.rows_each(input)?;
            self.produce(table, call_on(Kind::AllToAll, None, 0, input), input, input.shape(), wait)
        })
    }

    /// Any call on the host, on bytes that are only borrowed. They are aligned, and have the sizes
    /// that the call implies; a member that gets nothing needs no `output`. With no `input`, that is
    /// what `output` holds at the start.
    pub fn call_on_bytes(
        &self,
        call: Call,
        input: Option<&[u8]>,
        output: &mut [u8],
        wait: Wait<'_>,
    ) -> Result<()> {
        self.in_turn(wait, |table| self.run_on(table, call, (input, None), output, wait))
    }

    /// Poisons the group with an error that kept this member from making a call, and gives the first cause.
    pub fn give_up(&self, error: Error) -> Error {
        self.poison(error)
    }

    /// Gives every member the tensor of the one member that has one.
    pub fn broadcast_from_any(
        &self,
        given: Option<&Tensor>,
        dtype: DType,
        dims: &[usize],
        wait: Wait<'_>,
    ) -> Result<Tensor> {
        self.in_turn(wait, |table| {
            ensure!(dtype != DType::String, InvalidArgument, "collectives do not take strings");
            let shape = Shape::new(dims)?;
            let call = Call {
                kind: Kind::FindSource,
                reduce: None,
                dtype,
                len: shape.elements(),
                root: 0,
            };
            let claim = BufferMut::copy_of(&self.endpoint, &[given.is_some().into()])?.freeze();
            let ours = call.sign(self.layout.hash, self.terms);
            let mut wire = self.wire(wait);
            let claims = relay(&mut wire, ours, claim, |_| 1)?;
            let sources: Vec<_> =
                (0..claims.len()).filter(|&member| claims[member][0] != 0).collect();
            let &[root] = &sources[..] else {
                let ranks: Vec<_> = sources.iter().map(|&member| self.ranks()[member]).collect();
                let senders =
                    if ranks.is_empty() { "no member".into() } else { list_ranks(&ranks) };
                bail!(InvalidArgument, "a broadcast needs one source, but is sent by {senders}");
            };
            let call = Call { kind: Kind::Broadcast, root, ..call };
            if let Some(tensor) = given {
                return self
                    .run(table, call, Some(raw::buffer(tensor)), &mut [], wait)
                    .map(|()| tensor.clone());
            }
            let mut output = BufferMut::new(&self.endpoint, shape.bytes(dtype)?)?;
            self.run(table, call, None, &mut output, wait)?;
            raw::from_parts(dtype, shape, output.freeze())
        })
    }

    #[inline]
    pub(crate) fn wire<'a>(&'a self, wait: Wait<'a>) -> Wire<'a> {
        Wire::new(&self.endpoint, &self.layout, (self.channel, &self.subject, self.terms), wait)
    }

    fn rows_each(&self, input: &Tensor) -> Result<usize> {
        let size = self.layout.size();
        let rows = input.shape().first().filter(|rows| rows.is_multiple_of(size));
        let wrong = || {
            error!(
                InvalidArgument,
                "the first axis of {input:?} cannot be cut in {size} equal parts"
            )
        };
        Ok(rows.ok_or_else(wrong)? / size)
    }

    #[inline]
    pub(crate) fn in_turn<T>(
        &self,
        wait: Wait<'_>,
        call: impl FnOnce(&mut Table) -> Result<T>,
    ) -> Result<T> {
        self.endpoint.check_origin()?;
        let outcome = self.queue.drain(wait).and_then(|()| {
            let turn = self.turn.try_lock();
            let mut turn =
                turn.ok_or_else(|| error!(FailedPrecondition, "two threads called at once"))?;
            call(&mut turn)
        });
        outcome.map_err(|error| self.poison(error))
    }

    /// The others cannot go on without this member, nor it with them, whatever the error was.
    #[cold]
    fn poison(&self, error: Error) -> Error {
        if let Err(first) = self.endpoint.check_step(self.channel) {
            return first;
        }
        let rank = self.endpoint.rank();
        let error =
            error.context(format_args!("{} failed on rank {rank}", self.title)).caused_by(rank);
        self.endpoint.abort_step(self.channel, error.clone(), self.ranks());
        // Another member's may have come meanwhile.
        self.endpoint.check_step(self.channel).err().unwrap_or(error)
    }

    #[inline]
    fn produce(
        &self,
        table: &mut Table,
        call: Call,
        input: &Tensor,
        dims: &[usize],
        wait: Wait<'_>,
    ) -> Result<Tensor> {
        ensure!(call.dtype != DType::String, InvalidArgument, "collectives do not take strings");
        let shape = Shape::new(dims)?;
        let memory = self.endpoint.with_backpressure(wait);
        let mut output = BufferMut::new(&memory, shape.bytes(call.dtype)?)?;
        self.run(table, call, Some(raw::buffer(input)), &mut output, wait)?;
        raw::from_parts(call.dtype, shape, output.freeze())
    }

    #[inline]
    fn overwrite<T: Element>(
        &self,
        table: &mut Table,
        kind: Kind,
        reduce: Option<Reduce>,
        root: usize,
        tensor: &mut TensorMut<T>,
        wait: Wait<'_>,
    ) -> Result<()> {
        let call = Call { kind, reduce, dtype: T::DTYPE, len: tensor.as_slice().len(), root };
        let (shape, mut buffer) = raw::take(tensor);
        let outcome = self.run(table, call, None, &mut buffer, wait);
        outcome.and(raw::restore(tensor, shape, buffer))
    }

    #[inline]
    pub(crate) fn check(&self, call: Call) -> Result<()> {
        let size = self.layout.size();
        let root = call.root;
        ensure!(
            root < size,
            InvalidArgument,
            "its root must be below the group's size of {size}, but is {root}"
        );
        // With nobody to send to, nothing else would notice the poison, or that the world is closed.
        if size == 1 {
            self.endpoint.check_open()?;
            self.endpoint.check_step(self.channel)?;
        }
        Ok(())
    }

    #[inline]
    fn run(
        &self,
        table: &mut Table,
        call: Call,
        input: Option<&Buffer>,
        output: &mut [u8],
        wait: Wait<'_>,
    ) -> Result<()> {
        self.run_on(table, call, (input.map(|it| &**it), input), output, wait)
    }

    #[inline]
    fn run_on(
        &self,
        table: &mut Table,
        call: Call,
        (input, shared): (Option<&[u8]>, Option<&Buffer>),
        output: &mut [u8],
        wait: Wait<'_>,
    ) -> Result<()> {
        self.check(call)?;
        let arithmetic =
            call.reduce.map(|reduce| Arithmetic::new(call.dtype, reduce)).transpose()?;
        Session { wire: self.wire(wait), call, arithmetic, input, shared, output }.run(table)
    }
}
