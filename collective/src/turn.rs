//! One member's turn on its group: checking a call's arguments, finding its memory, and running its one or
//! two schedules.
#![allow(unsafe_code)]

use std::cell::Cell;

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::{Error, Result, Wait, bail, ensure, error};
use tensorlane_gpu::GpuTensor;
use tensorlane_memory_registry::{Descriptor, DescriptorMut, HostArray, HostArrayMut};
use tensorlane_rendezvous_rdma::{CallKey, Schedule};
use tensorlane_tensor::{BufferMut, DType, Fields, Shape, Tensor, raw};

use crate::algorithms::{Blocks, Pattern, Plan, Traffic};
use crate::arithmetic::{Arithmetic, Located};
use crate::call::{Kind, Operation, Signature};
use crate::layout::digest;
use crate::member::Member;
use crate::memory::{LENT_FROM, OwnedOutput, Side, Sides};
use crate::session::{Runner, Session};
use crate::shapes::{Rows, check_destination, check_has_rows, pattern_of, result_of, width_of};
use crate::workspace::Workspace;

/// The most schedules in one turn, each of which has a number.
pub const PHASES: u64 = 2;

/// About the most memory that a call takes, besides its result.
const SCRATCH: usize = 16 << 20;

/// Any call.
pub struct Arguments<'a, 'b> {
    /// What it does.
    pub operation: Operation,
    /// With none, the call is in place on `output`. In a scatter only the root needs one.
    pub input: Option<Descriptor<'a>>,
    /// With none, the result is a new tensor.
    pub output: Option<DescriptorMut<'b>>,
    /// How many of the input's rows are for each member, in the kinds that deal them unevenly.
    pub counts: Option<&'a [usize]>,
    /// In an all-reduce with locations, an int64 for each element. With none, they are this member's index.
    pub locations: Option<Descriptor<'a>>,
}

impl<'a, 'b> Arguments<'a, 'b> {
    /// Those of a call that takes no counts or locations.
    #[inline]
    pub fn new(
        operation: Operation,
        input: Option<Descriptor<'a>>,
        output: Option<DescriptorMut<'b>>,
    ) -> Self {
        Self { operation, input, output, counts: None, locations: None }
    }
}

/// What a call gives besides filling its output.
#[derive(Default)]
pub struct Results {
    /// The result, if this member gets one and gave no output.
    pub tensor: Option<Tensor>,
    /// How many of the result's rows are from each member, in the kinds that gather them unevenly.
    pub counts: Vec<usize>,
    /// Where each of the least or the greatest elements was.
    pub locations: Option<Tensor>,
    /// In place of those two tensors, in a call on GPU memory.
    pub on_gpu: Option<Box<GpuResults>>,
}

/// The new tensors of a call on GPU memory, in place of those in [`Results`].
#[allow(missing_docs)]
pub struct GpuResults {
    pub tensor: GpuTensor,
    pub locations: Option<GpuTensor>,
}

pub struct Turn<'a> {
    pub member: &'a Member,
    pub schedule: &'a Schedule,
    /// That of its next schedule.
    pub number: Cell<u64>,
    /// `None` in the background.
    pub wait: Option<Wait<'a>>,
    /// Whether the short cut has sent its pieces.
    pub has_sent: bool,
}

/// One schedule, without its memory.
#[derive(Clone, Copy)]
pub struct Phase<'a> {
    pub signature: Signature,
    pub traffic: Traffic<'a>,
    arithmetic: Option<Arithmetic>,
}

impl Turn<'_> {
    /// It must not be leaked before it has ended, since peers and devices may be using its memory.
    pub async fn perform(&self, arguments: Arguments<'_, '_>) -> Result<Results> {
        self.member.check(arguments.operation)?;
        match arguments.operation.kind {
            Kind::Barrier => {
                let signature = self.member.sign(arguments.operation, DType::U8, 0);
                Box::pin(self.open(signature)).await.map(|()| Results::default())
            }
            Kind::AllReduceLoc => Box::pin(self.with_locations(arguments)).await,
            kind if kind.has_counts() => Box::pin(self.with_counts(arguments)).await,
            _ => self.with_equal_blocks(arguments).await,
        }
    }

    /// Only compares the members' calls.
    pub async fn open(&self, signature: Signature) -> Result<()> {
        let traffic = Traffic::even(Pattern::AllReduce, 0, 1, 0, self.member.layout.size());
        self.run(Phase { signature, traffic, arithmetic: None }, &Sides::in_place(Side::empty()))
            .await
    }

    /// Moves words in a `pattern` that has `len` of them in all, and gives that many.
    pub async fn share_words(
        &self,
        signature: Signature,
        (pattern, root): (Pattern, usize),
        ours: &[u64],
        len: usize,
    ) -> Result<Vec<u64>> {
        let mut words = vec![0; len];
        let traffic = Traffic::even(pattern, root, 8, len, self.member.layout.size());
        let input = HostArray::of_slice(&[ours.len()], ours)?;
        let mut output = HostArray::of_mut_slice(&[len], &mut words)?;
        let sides = Sides::new(Side::of_array(&input), Side::of_array_mut(output.as_mut()?));
        self.run(Phase { signature, traffic, arithmetic: None }, &sides).await?;
        drop(sides);
        Ok(words)
    }

    /// The `len` bytes of a broadcast's result, in elements of `width`.
    pub async fn receive_broadcast(
        &self,
        signature: Signature,
        root: usize,
        width: usize,
        len: usize,
    ) -> Result<BufferMut> {
        let Member { ref layout, ref endpoint, .. } = *self.member;
        let traffic = Traffic::even(Pattern::Broadcast, root, width, len / width, layout.size());
        let mut output = OwnedOutput::new(self.allocate(len)?);
        let sides = Sides::in_place(output.side(endpoint.arena()));
        self.run(Phase { signature, traffic, arithmetic: None }, &sides).await?;
        drop(sides);
        output.finish(endpoint, true)
    }

    async fn with_equal_blocks(&self, arguments: Arguments<'_, '_>) -> Result<Results> {
        let Member { me, ref layout, .. } = *self.member;
        let Arguments { operation, input, output, .. } = arguments;
        let size = layout.size();
        let pattern = pattern_of(operation.kind);
        let (dtype, shape) = header_of(input, output.as_ref())?;
        let mut len = shape.elements();
        if input.is_some() && pattern.sends_blocks() {
            check_has_rows(dtype, &shape)?;
        }
        let result = match (input, pattern) {
            (Some(_), _) => result_of(operation, (me, size), dtype, &shape)?,
            (None, Pattern::Scatter) if me != operation.root => {
                len = len.saturating_mul(size);
                shape.clone()
            }
            (None, _) if pattern.sends_blocks() || pattern.receives_blocks() => {
                return Err(no_input());
            }
            (None, _) => shape.clone(),
        };
        let result = result.with_fields(shape.fields());
        let signature = self.member.sign_array(operation, (dtype, &shape), len);
        if matches!(pattern, Pattern::AllGather | Pattern::Gather) {
            len = Shape::new(&[size, len])?.elements();
        }
        let traffic = Traffic::even(pattern, operation.root, width_of(dtype)?, len, size);
        let phase = Phase { signature, traffic, arithmetic: arithmetic_of(operation, dtype)? };
        self.produce(operation, phase, input, (dtype, result), output).await
    }

    /// The members first learn the counts that they need, unless all have given them.
    async fn with_counts(&self, arguments: Arguments<'_, '_>) -> Result<Results> {
        let Member { me, ref layout, .. } = *self.member;
        let Arguments { operation, input, output, counts, .. } = arguments;
        let Operation { kind, root, .. } = operation;
        let size = layout.size();
        let pattern = pattern_of(kind);
        let (dtype, shape) = header_of(input, output.as_ref())?;
        let width = width_of(dtype)?;
        check_has_rows(dtype, &shape)?;
        let rows = Rows::of(&shape)?;
        let only_receives = kind == Kind::ScatterV && me != root;
        ensure!(input.is_some() || only_receives, InvalidArgument, "{}", no_input());
        let deals = pattern.sends_blocks() && !only_receives;
        let dealt = if deals { rows.check_counts(counts, size)? } else { &[] };
        let dealt_words = Vec::from_iter(dealt.iter().map(|&count| count as u64));

        let mut signature = self.member.sign_array(operation, (dtype, &shape), rows.len());
        let words = match kind {
            Kind::ReduceScatterV => {
                let terms = digest(cast_slice(&dealt_words)) as u32;
                signature = operation.sign(dtype, shape.elements(), layout.hash, terms);
                dealt_words
            }
            Kind::ScatterV => {
                let words =
                    self.share_words(signature, (Pattern::Broadcast, root), &dealt_words, size);
                let words = words.await?;
                if deals { dealt_words } else { words }
            }
            Kind::AllToAllV => {
                self.share_words(signature, (Pattern::AllToAll, 0), &dealt_words, size).await?
            }
            _ => {
                self.share_words(signature, (Pattern::AllGather, 0), &[rows.count as u64], size)
                    .await?
            }
        };
        let learnt = Vec::from_iter(words.into_iter().map(|count| count as usize));
        ensure!(
            !only_receives || counts.is_none_or(|counts| counts == learnt),
            InvalidArgument,
            "its counts differ from the root's"
        );

        let (total, offsets) = rows.offsets(&learnt)?;
        rows.shape(total)?.bytes(dtype)?;
        let (_, dealt_offsets) = rows.offsets(dealt)?;
        let is_all_to_all = kind == Kind::AllToAllV;
        let blocks = if is_all_to_all { &dealt_offsets } else { &offsets };
        let traffic = Traffic {
            pattern,
            root,
            width,
            len: blocks[size],
            blocks: Blocks::Offsets(blocks),
            uneven: is_all_to_all.then_some(Blocks::Offsets(&offsets)),
        };
        let result = rows.shape(if pattern.receives_blocks() { total } else { learnt[me] })?;
        let result = result.with_fields(shape.fields());
        let phase = Phase { signature, traffic, arithmetic: arithmetic_of(operation, dtype)? };
        let results = self.produce(operation, phase, input, (dtype, result), output).await?;
        Ok(Results { counts: learnt, ..results })
    }

    /// Each element travels beside its location, so the scratch memory here is twice the locations'.
    async fn with_locations(&self, arguments: Arguments<'_, '_>) -> Result<Results> {
        let Member { me, ref layout, ref endpoint, .. } = *self.member;
        let Arguments { operation, input, locations, .. } = arguments;
        let mut values = self.copy_of(input.ok_or_else(no_input)?)?;
        let (dtype, shape) = header_of(input, None)?;
        let width = width_of(dtype)?;
        let reduce = operation.reduce.ok_or_else(|| error!(InvalidArgument, "it needs an op"))?;
        let arithmetic = Some(Arithmetic::of_located(dtype, reduce)?);
        let mut places = match locations {
            Some(given) if given.dtype() == DType::I64 && *given.shape() == shape => {
                self.copy_of(given)?
            }
            Some(given) => {
                bail!(InvalidArgument, "the locations must be int64{shape}, not {given}")
            }
            None => {
                let mut places = self.allocate(shape.bytes(DType::I64)?)?;
                cast_slice_mut(&mut places).fill(me as i64);
                places
            }
        };

        let len = shape.elements();
        let mut pairs = self.allocate(len * size_of::<Located>())?;
        let elements = values.chunks(width).zip(places.chunks(8));
        for (pair, (value, place)) in pairs.chunks_mut(size_of::<Located>()).zip(elements) {
            pair[..width].copy_from_slice(value);
            pair[width..8].fill(0);
            pair[8..].copy_from_slice(place);
        }
        let signature = self.member.sign(operation, dtype, len);
        let traffic =
            Traffic::even(Pattern::AllReduce, 0, size_of::<Located>(), len, layout.size());
        let mut pairs = OwnedOutput::new(pairs);
        let sides = Sides::in_place(pairs.side(endpoint.arena()));
        self.run(Phase { signature, traffic, arithmetic }, &sides).await?;
        drop(sides);

        let pairs = pairs.finish(endpoint, true)?;
        let elements = values.chunks_mut(width).zip(places.chunks_mut(8));
        for (pair, (value, place)) in pairs.chunks(size_of::<Located>()).zip(elements) {
            value.copy_from_slice(&pair[..width]);
            place.copy_from_slice(&pair[8..]);
        }
        Ok(Results {
            tensor: Some(raw::from_parts(dtype, shape.clone(), values.freeze())?),
            locations: Some(raw::from_parts(DType::I64, shape, places.freeze())?),
            ..Results::default()
        })
    }

    /// Runs a phase whose result has this dtype and shape. It gives that, if there is no `output` for it.
    async fn produce(
        &self,
        operation: Operation,
        phase: Phase<'_>,
        input: Option<Descriptor<'_>>,
        (dtype, shape): (DType, Shape),
        output: Option<DescriptorMut<'_>>,
    ) -> Result<Results> {
        let has_result = operation.has_result(self.member.me);
        // A member that gets nothing may have given an output all the same.
        let output = output.filter(|_| has_result || input.is_none());
        if let Some(output) =
            output.as_ref().filter(|_| input.is_some() || phase.traffic.pattern.sends_blocks())
        {
            check_destination(operation.kind, (dtype, &shape), (output.dtype(), output.dims()))?;
            Fields::check_fit(shape.fields(), output.fields())?;
        }
        let result = (dtype, shape);
        let (input, output) = match (input, output) {
            (Some(Descriptor::Gpu(input)), None) => (Some(input), None),
            (Some(Descriptor::Gpu(input)), Some(DescriptorMut::Gpu(into))) => {
                (Some(input), Some(into))
            }
            (None, Some(DescriptorMut::Gpu(into))) => (None, Some(into)),
            (input, output) => {
                let tensor = self.produce_on_host(operation, phase, input, result, output).await?;
                return Ok(Results { tensor, ..Results::default() });
            }
        };
        Box::pin(self.produce_on_gpu(operation, phase, input, result, output)).await
    }

    /// The same on host memory, with a destination that has been checked.
    pub async fn produce_on_host(
        &self,
        operation: Operation,
        phase: Phase<'_>,
        input: Option<Descriptor<'_>>,
        (dtype, shape): (DType, Shape),
        output: Option<DescriptorMut<'_>>,
    ) -> Result<Option<Tensor>> {
        let Member { me, ref endpoint, .. } = *self.member;
        let arena = endpoint.arena();
        let has_result = operation.has_result(me);
        let (owner, buffer) = match output {
            Some(DescriptorMut::Gpu(_)) => return Err(not_on_host()),
            Some(DescriptorMut::Borrowed(array)) => {
                return Box::pin(self.fill_array(phase, input, array)).await.map(|()| None);
            }
            Some(DescriptorMut::Owned(tensor)) => {
                let (shape, buffer) = tensor.take();
                (Some((tensor, shape)), buffer)
            }
            None => (None, self.allocate(if has_result { shape.bytes(dtype)? } else { 0 })?),
        };
        let mut owned = OwnedOutput::new(buffer);
        let outcome = match self.sides(input, owned.side(arena)) {
            Ok(sides) => self.run(phase, &sides).await,
            Err(error) => Err(error),
        };
        let Some((tensor, own_shape)) = owner else {
            let buffer = outcome.and_then(|()| owned.finish(endpoint, true))?;
            return has_result.then(|| raw::from_parts(dtype, shape, buffer.freeze())).transpose();
        };
        let buffer = owned.finish(endpoint, outcome.is_ok());
        outcome.and(buffer.and_then(|it| tensor.restore(own_shape, it))).map(|()| None)
    }

    async fn fill_array(
        &self,
        phase: Phase<'_>,
        input: Option<Descriptor<'_>>,
        mut array: HostArrayMut<'_>,
    ) -> Result<()> {
        let arena = self.member.endpoint.arena();
        let copy = match input {
            Some(Descriptor::Borrowed(input))
                if self.would_overwrite(&phase.traffic, input, &array) =>
            {
                Some(raw::from_parts(
                    input.dtype(),
                    input.shape().clone(),
                    self.copy_of(input.into())?.freeze(),
                )?)
            }
            _ => None,
        };
        let input = copy.as_ref().map(Descriptor::Owned).or(input);
        let registered = self.may_lend(&array).then(|| array.lend_registered(arena)).flatten();
        let mut output = Side::of_array_mut(array);
        if let Some((holder, loan)) = registered {
            // SAFETY: `run` does not return while a read may land in the array.
            unsafe { loan.dismiss() };
            output = output.with_holder(arena, holder.freeze(), false);
        }
        self.run(phase, &self.sides(input, output)?).await
    }

    /// Whether the call might write to some of its input that it has yet to read.
    fn would_overwrite(
        &self,
        traffic: &Traffic<'_>,
        input: &HostArray<'_>,
        output: &HostArray<'_>,
    ) -> bool {
        let me = self.member.me;
        let Some((from, to)) = input.as_ptr().zip(output.as_ptr()) else {
            return input.overlaps(&output.extent());
        };
        // It is in place if this member's own part starts where it ends.
        let start = from.addr().get() + traffic.sent(me, me).start * traffic.width;
        let end = to.addr().get() + traffic.received(me, me).start * traffic.width;
        let is_in_place = start == end && traffic.pattern != Pattern::AllToAll;
        let has_own_part = !traffic.sent(me, me).is_empty();
        input.overlaps(&output.extent()) && !(is_in_place && has_own_part)
    }

    /// Whether it is worth asking if an array is registered. Only a NIC could read it in place.
    fn may_lend(&self, array: &HostArray<'_>) -> bool {
        self.member.layout.has_network && array.byte_len() >= LENT_FROM
    }

    #[inline]
    fn sides<'s>(&self, input: Option<Descriptor<'s>>, output: Side<'s>) -> Result<Sides<'s>> {
        let arena = self.member.endpoint.arena();
        let input = match input {
            None => return Ok(Sides::in_place(output)),
            Some(Descriptor::Gpu(_)) => return Err(not_on_host()),
            Some(Descriptor::Owned(tensor)) => Side::frozen(arena, raw::buffer(tensor)),
            Some(Descriptor::Borrowed(array)) => {
                let side = Side::of_array(array);
                match self.may_lend(array).then(|| array.share(arena)).flatten().transpose()? {
                    Some(shared) => side.with_holder(arena, raw::into_parts(shared).2, false),
                    None => side,
                }
            }
        };
        Ok(Sides::new(input, output))
    }

    #[inline]
    async fn run(&self, phase: Phase<'_>, sides: &Sides<'_>) -> Result<()> {
        let Member { me, ref layout, ref endpoint, channel, .. } = *self.member;
        let Phase { signature, traffic, arithmetic } = phase;
        let bytes = traffic.len * traffic.width;
        if let Some(wait) = self.wait.filter(|_| bytes > 0) {
            endpoint.make_room(bytes.saturating_mul(3).min(SCRATCH), wait);
        }
        let number = self.number.replace(self.number.get().wrapping_add(1));
        let call = CallKey { step: channel, number };
        let runner =
            Runner { schedule: self.schedule, call, wait: self.wait, has_sent: self.has_sent };
        let plan = Plan::new(layout, me, traffic);
        let session =
            Session::new(runner, &plan, signature, Workspace { endpoint, sides, arithmetic });
        session.run(|error| self.member.poison(error)).await
    }

    /// Registered memory, for which only a caller who waits can wait.
    #[inline]
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        let endpoint = &self.member.endpoint;
        match self.wait {
            Some(wait) => BufferMut::new(&endpoint.with_backpressure(wait), len),
            None => BufferMut::new(endpoint, len),
        }
    }

    fn copy_of(&self, source: Descriptor<'_>) -> Result<BufferMut> {
        let mut copy = self.allocate(source.byte_len())?;
        match source {
            Descriptor::Owned(tensor) => copy.copy_from_slice(raw::buffer(tensor)),
            Descriptor::Borrowed(array) => array.pack_part(0, &mut copy),
            Descriptor::Gpu(tensor) => tensor.buffer().read(&mut copy)?,
        }
        Ok(copy)
    }
}

/// The dtype and shape of the input, or else of the output.
#[inline]
fn header_of(
    input: Option<Descriptor<'_>>,
    output: Option<&DescriptorMut<'_>>,
) -> Result<(DType, Shape)> {
    match (input, output) {
        (Some(input), _) => Ok((input.dtype(), input.shape().clone())),
        (None, Some(output)) => {
            Ok((output.dtype(), Shape::new(output.dims())?.with_fields(output.fields())))
        }
        (None, None) => Err(error!(InvalidArgument, "it needs an array, or a destination")),
    }
}

#[inline(always)]
pub fn arithmetic_of(operation: Operation, dtype: DType) -> Result<Option<Arithmetic>> {
    operation.reduce.map(|reduce| Arithmetic::new(dtype, reduce)).transpose()
}

#[cold]
fn no_input() -> Error {
    error!(InvalidArgument, "this member must give an input")
}

#[cold]
fn not_on_host() -> Error {
    error!(InvalidArgument, "its arrays must all be on the GPU, or all on the host")
}
