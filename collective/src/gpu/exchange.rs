//! Moving a call's elements between the members' GPUs, once the members have compared their calls.
//!
//! Each member offers every other its part. A reduction is one kernel, which reads the parts of
//! neighbours where they are. All work has finished when a step returns, so no stream is shared.

use std::ops::Range;

use tensorlane_base::{Result, Wait};
use tensorlane_gpu::{Combine, GpuAllocator, GpuBuffer, GpuTensor};
use tensorlane_memory_registry::DescriptorMut;
use tensorlane_rendezvous_rdma::{Channel, GpuView, Key};
use tensorlane_tensor::{DType, Shape};

use crate::algorithms::{Pattern, Traffic};
use crate::member::Member;

/// One member's part in one call.
pub struct Exchange<'a> {
    pub member: &'a Member,
    pub traffic: Traffic<'a>,
    /// In a reduction, its kernel and what the total is divided by.
    pub reduction: Option<(Combine, f64)>,
    pub wait: Wait<'a>,
}

impl Exchange<'_> {
    /// No kernel may be using either buffer. They may overlap, and are empty on a member that has none.
    pub fn run(&self, input: &GpuBuffer, output: &GpuBuffer) -> Result<()> {
        let Traffic { pattern, root, width, len, .. } = self.traffic;
        let size = self.member.layout.size();
        if pattern == Pattern::Broadcast {
            return self.broadcast(input, output);
        }
        // The others may still be reading after this member has returned.
        let is_callers = input.is_borrowed() || input.address() == output.address();
        let input = &if is_callers { self.copy_of(input)? } else { input.clone() };
        let Some(reduction) = self.reduction else {
            return self.deal(self.traffic, input, output);
        };
        // Two members would move as many bytes in two rounds as they do in one.
        let gathering = match pattern {
            Pattern::AllReduce if size > 2 => Pattern::AllGather,
            Pattern::Reduce if size > 2 => Pattern::Gather,
            _ => return self.reduce(self.traffic, reduction, input, output),
        };
        let scattering = Traffic::even(Pattern::ReduceScatter, 0, width, len, size);
        let own = self.allocate(scattering.blocks.of(self.member.me).len() * width)?;
        self.reduce(scattering, reduction, input, &own)?;
        self.deal(Traffic::even(gathering, root, width, len, size), &own, output)
    }

    /// Members read from different neighbours at each moment, so that no link has a queue.
    fn deal(&self, traffic: Traffic<'_>, input: &GpuBuffer, output: &GpuBuffer) -> Result<()> {
        let me = self.member.me;
        self.offer_parts(traffic, input)?;
        let own = self.part(input, traffic.sent(me, me))?;
        self.part(output, traffic.received(me, me))?.copy_from(&own)?;
        self.others()
            .try_for_each(|from| self.receive(from, self.part(output, traffic.received(from, me))?))
    }

    /// The order of the operands is that of the members, so the result is the same from run to run.
    fn reduce(
        &self,
        traffic: Traffic<'_>,
        (combine, divisor): (Combine, f64),
        input: &GpuBuffer,
        output: &GpuBuffer,
    ) -> Result<()> {
        let Member { me, ref endpoint, ref layout, .. } = *self.member;
        let takes_part = |from| !traffic.received(from, me).is_empty();
        self.offer_parts(traffic, input)?;
        let mut views = Vec::from_iter((0..layout.size()).map(|_| None));
        for from in self.others().filter(|&from| takes_part(from)) {
            views[from] = Some(endpoint.view_on_gpu(self.key(from), self.wait)?);
        }
        let own = self.part(input, traffic.sent(me, me))?;
        let operands = views.iter().enumerate().filter(|&(from, _)| takes_part(from));
        let operands = operands.map(|(_, view)| view.as_ref().map_or(&own, GpuView::bytes).clone());
        let operands = Vec::from_iter(operands);
        combine.write(&endpoint.gpu()?.memory(self.wait), &operands, divisor, output)?;
        drop(operands);
        views.into_iter().flatten().try_for_each(GpuView::finish)
    }

    /// It goes down a binomial tree.
    fn broadcast(&self, input: &GpuBuffer, output: &GpuBuffer) -> Result<()> {
        let size = self.member.layout.size();
        let root = self.traffic.root;
        let place = (self.member.me + size - root) % size;
        let member_at = |place: usize| (place + root) % size;
        if place > 0 {
            self.receive(member_at(place & (place - 1)), output.clone())?;
        }
        let levels = place.trailing_zeros().min(size.next_power_of_two().ilog2());
        let children = (0..levels).rev().map(|it| place + (1 << it)).filter(|&it| it < size);
        let children = Vec::from_iter(children);
        let bytes = match if place > 0 { output } else { input } {
            bytes if bytes.is_borrowed() && !children.is_empty() => self.copy_of(bytes)?,
            bytes => bytes.clone(),
        };
        children.into_iter().try_for_each(|child| self.send(member_at(child), bytes.clone()))
    }

    fn offer_parts(&self, traffic: Traffic<'_>, input: &GpuBuffer) -> Result<()> {
        let me = self.member.me;
        self.others().try_for_each(|to| self.send(to, self.part(input, traffic.sent(me, to))?))
    }

    /// The other members, from the next one round.
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.member.me;
        let size = self.member.layout.size();
        (1..size).map(move |ahead| (me + ahead) % size)
    }

    fn part(&self, buffer: &GpuBuffer, elements: Range<usize>) -> Result<GpuBuffer> {
        let width = self.traffic.width;
        buffer.slice(elements.start * width..elements.end * width)
    }

    fn allocate(&self, len: usize) -> Result<GpuBuffer> {
        self.member.endpoint.gpu()?.memory(self.wait).allocate_idle(len)
    }

    fn copy_of(&self, bytes: &GpuBuffer) -> Result<GpuBuffer> {
        let copy = self.allocate(bytes.len())?;
        copy.copy_from(bytes).map(|()| copy)
    }

    fn key(&self, member: usize) -> Key<'_> {
        let channel = Channel::Step(self.member.channel);
        Key { peer: self.member.layout.ranks[member], channel, name: "tensor" }
    }

    /// Both ends know when a part is empty, and then nothing is sent.
    fn send(&self, to: usize, bytes: GpuBuffer) -> Result<()> {
        let Some(tensor) = vector_of(bytes)? else { return Ok(()) };
        self.member.endpoint.send(self.key(to), &tensor, self.wait)
    }

    fn receive(&self, from: usize, into: GpuBuffer) -> Result<()> {
        let Some(tensor) = vector_of(into)? else { return Ok(()) };
        let into = DescriptorMut::Gpu(&tensor);
        self.member.endpoint.recv_into(self.key(from), into, self.wait).map(drop)
    }
}

fn vector_of(bytes: GpuBuffer) -> Result<Option<GpuTensor>> {
    let shape = Shape::new(&[bytes.len()])?;
    (bytes.len() > 0).then(|| GpuTensor::of_parts(DType::U8, shape, bytes)).transpose()
}
