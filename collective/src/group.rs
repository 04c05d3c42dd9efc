//! A group, and the shapes and the memory of its calls.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorlane_base::{Error, Rank, Result, Wait, bail, ensure, error, list_ranks};
use tensorlane_memory_registry::{Descriptor, DescriptorMut, HostArrayMut};
use tensorlane_rendezvous_rdma::{Device, Endpoint, StepId};
use tensorlane_tensor::{Buffer, BufferMut, DType, Shape, Tensor, raw};

use crate::arithmetic::Arithmetic;
use crate::call::{Call, Kind, Operation, Reduce};
use crate::layout::{Layout, digest};
use crate::opening::{Openings, bruck};
use crate::queue::{Queue, Started};
use crate::session::{Session, Wire};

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
    turn: Mutex<Openings>,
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
        let shares_memory = endpoint.may_map_peers()?;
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
        self.meet(Kind::Barrier, wait)
    }

    /// Takes the turn of a call that could not be made. The group fails unless every member does so.
    pub fn refuse(&self, wait: Wait<'_>) -> Result<()> {
        self.meet(Kind::Refused, wait)
    }

    fn meet(&self, kind: Kind, wait: Wait<'_>) -> Result<()> {
        let call = Call { kind, reduce: None, dtype: DType::U8, len: 0, root: 0 };
        self.in_turn(wait, |openings| self.run(openings, call, None, &mut [], wait))
    }

    /// Waits for all that was [started](Self::start), unless the caller is part of that.
    pub fn drain(&self, wait: Wait<'_>) -> Result<()> {
        self.endpoint.check_origin()?;
        self.queue.drain(wait)
    }

    /// Whether the caller is work that was [started](Self::start).
    pub fn is_started_work(&self) -> bool {
        !self.endpoint.is_inherited() && self.queue.is_worker()
    }

    /// Combines the members' tensors, for all of them.
    pub fn all_reduce(&self, input: &Tensor, reduce: Reduce, wait: Wait<'_>) -> Result<Tensor> {
        self.to_new(Operation::reducing(Kind::AllReduce, reduce, 0), input.into(), wait)
    }

    /// Combines the members' tensors, and gives each its part of the first axis.
    pub fn reduce_scatter(&self, input: &Tensor, reduce: Reduce, wait: Wait<'_>) -> Result<Tensor> {
        self.to_new(Operation::reducing(Kind::ReduceScatter, reduce, 0), input.into(), wait)
    }

    /// Stacks the members' tensors along a new first axis.
    pub fn all_gather(&self, input: &Tensor, wait: Wait<'_>) -> Result<Tensor> {
        self.to_new(Operation::moving(Kind::AllGather, 0), input.into(), wait)
    }

    /// Cuts the first axis into a part for each member. Part `i` of the result is from member `i`.
    pub fn all_to_all(&self, input: &Tensor, wait: Wait<'_>) -> Result<Tensor> {
        self.to_new(Operation::moving(Kind::AllToAll, 0), input.into(), wait)
    }

    /// Any call on host memory, with its result in a new tensor. That is empty on a member that gets none.
    #[inline]
    pub fn to_new(
        &self,
        operation: Operation,
        input: Descriptor<'_>,
        wait: Wait<'_>,
    ) -> Result<Tensor> {
        self.in_turn(wait, |openings| {
            let call = operation.on(input.dtype(), input.shape().elements());
            let shape = self.result_shape(operation, input)?;
            let memory = self.endpoint.with_backpressure(wait);
            let mut output = BufferMut::new(&memory, shape.bytes(call.dtype)?)?;
            self.run_from(openings, call, input, &mut output, wait)?;
            raw::from_parts(call.dtype, shape, output.freeze())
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
        self.in_turn(wait, |openings| {
            let call = operation.on(input.dtype(), input.shape().elements());
            let shape = self.result_shape(operation, input)?;
            ensure!(
                into.dtype() == call.dtype && *into.shape() == shape,
                InvalidArgument,
                "the result is {}{shape}, but the destination is {}",
                call.dtype,
                *into
            );
            let overlaps =
                matches!(input, Descriptor::Borrowed(array) if array.overlaps(&into.extent()));
            // An input that overlaps is copied before the output is borrowed.
            let copy = overlaps.then(|| self.pack(input, wait)).transpose()?;
            let input = copy.as_ref().map_or(input, Descriptor::Owned);
            self.with_bytes(&mut into, wait, |output| {
                self.run_from(openings, call, input, output, wait)
            })
        })
    }

    /// An all-reduce, a reduce or a broadcast, whose result replaces its input. After an error the
    /// elements are unspecified.
    #[inline(always)]
    pub fn in_place(
        &self,
        operation: Operation,
        memory: DescriptorMut<'_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.in_turn(
            wait,
            #[inline(always)]
            |openings| {
                let call = operation.on(memory.dtype(), memory.dims().iter().product());
                match memory {
                    DescriptorMut::Owned(tensor) => {
                        let (shape, mut buffer) = tensor.take();
                        let outcome = self.run(openings, call, None, &mut buffer, wait);
                        outcome.and(tensor.restore(shape, buffer))
                    }
                    DescriptorMut::Borrowed(mut array) => {
                        self.with_bytes(&mut array, wait, |bytes| {
                            self.run(openings, call, None, bytes, wait)
                        })
                    }
                    DescriptorMut::Gpu(_) => Err(not_on_host()),
                }
            },
        )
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
        self.in_turn(wait, |openings| {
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
            let claims = bruck(&mut wire, ours, claim, |_| 1)?;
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
                    .run(openings, call, Some(raw::buffer(tensor).into()), &mut [], wait)
                    .map(|()| tensor.clone());
            }
            let mut output = BufferMut::new(&self.endpoint, shape.bytes(dtype)?)?;
            self.run(openings, call, None, &mut output, wait)?;
            raw::from_parts(dtype, shape, output.freeze())
        })
    }

    #[inline]
    pub(crate) fn wire<'a>(&'a self, wait: Wait<'a>) -> Wire<'a> {
        Wire::new(&self.endpoint, &self.layout, self.channel, &self.subject, self.terms, wait)
    }

    /// The shape of what this member gets from a call on `input`.
    #[inline]
    fn result_shape(&self, operation: Operation, input: Descriptor<'_>) -> Result<Shape> {
        ensure!(input.dtype() != DType::String, InvalidArgument, "collectives do not take strings");
        let size = self.layout.size();
        let mut dims = SmallVec::<[usize; 8]>::from_slice(input.shape());
        match (operation.kind, &mut dims[..]) {
            _ if !operation.has_result(self.index()) => return Shape::new(&[0]),
            (Kind::AllGather, _) => dims.insert(0, size),
            (Kind::ReduceScatter, [len]) => {
                let call = operation.on(input.dtype(), *len);
                *len = call.part(self.index(), size).len() / call.width();
            }
            (Kind::ReduceScatter, [rows, ..]) if rows.is_multiple_of(size) => *rows /= size,
            (Kind::AllToAll, [rows, ..]) if rows.is_multiple_of(size) => {}
            (Kind::ReduceScatter | Kind::AllToAll, _) => {
                bail!(
                    InvalidArgument,
                    "the first axis of {input} cannot be cut in {size} equal parts"
                );
            }
            _ => {}
        }
        Shape::new(&dims)
    }

    #[inline]
    pub(crate) fn in_turn<T>(
        &self,
        wait: Wait<'_>,
        call: impl FnOnce(&mut Openings) -> Result<T>,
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

    /// Fails the group on every member. After any error, the members' calls are out of step.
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

    /// A contiguous copy of a caller's array.
    fn pack(&self, input: Descriptor<'_>, wait: Wait<'_>) -> Result<Tensor> {
        let Descriptor::Borrowed(array) = input else { return Err(not_on_host()) };
        array.to_tensor(&self.endpoint.with_backpressure(wait))
    }

    /// Has `write` change an array's elements as contiguous bytes.
    #[inline]
    fn with_bytes(
        &self,
        array: &mut HostArrayMut<'_>,
        wait: Wait<'_>,
        write: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if let Some(bytes) = array.bytes_mut() {
            return write(bytes);
        }
        let mut packed = array.pack(&self.endpoint.with_backpressure(wait))?;
        write(&mut packed).map(|()| array.unpack(&packed))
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
    fn run_from(
        &self,
        openings: &mut Openings,
        call: Call,
        input: Descriptor<'_>,
        output: &mut [u8],
        wait: Wait<'_>,
    ) -> Result<()> {
        let packed;
        let input = match (input, input.bytes()) {
            (Descriptor::Owned(tensor), _) => Input::from(raw::buffer(tensor)),
            (_, Some(bytes)) => Input { bytes, buffer: None },
            (_, None) => {
                packed = self.pack(input, wait)?;
                Input::from(raw::buffer(&packed))
            }
        };
        self.run(openings, call, Some(input), output, wait)
    }

    /// With no `input`, that is what `output` holds at the start.
    #[inline]
    fn run(
        &self,
        openings: &mut Openings,
        call: Call,
        input: Option<Input<'_>>,
        output: &mut [u8],
        wait: Wait<'_>,
    ) -> Result<()> {
        self.check(call)?;
        let arithmetic =
            call.reduce.map(|reduce| Arithmetic::new(call.dtype, reduce)).transpose()?;
        let shared = input.and_then(|it| it.buffer);
        let input = input.map(|it| it.bytes);
        Session { wire: self.wire(wait), call, arithmetic, input, shared, output }.run(openings)
    }
}

/// A member's contiguous input.
#[derive(Clone, Copy)]
struct Input<'a> {
    bytes: &'a [u8],
    /// The same bytes, if they may be kept past the call.
    buffer: Option<&'a Buffer>,
}

impl<'a> From<&'a Buffer> for Input<'a> {
    #[inline]
    fn from(buffer: &'a Buffer) -> Self {
        Self { bytes: buffer, buffer: Some(buffer) }
    }
}

#[cold]
fn not_on_host() -> Error {
    error!(Unimplemented, "this collective takes only host memory")
}
