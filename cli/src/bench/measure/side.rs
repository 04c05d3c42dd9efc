//! One rank's buffers, and the way in which each mode moves bytes through them.
//!
//! A source starts with the pattern of its rank.

use tensorlane::{Gpu, GpuTensor, Result, Tensor, TensorMut, World};
use tensorlane_base::Rank;
use tensorlane_rendezvous_rdma::INLINE_LIMIT;

use super::case::Case;
use super::heap;
use crate::bench::kinds::Mode;
use crate::payload::Payload::{self, Pattern};

pub const NAME: &str = "bench";

pub trait Side<'a>: Sized {
    fn new(case: Case<'a>, sends: bool, receives: bool) -> Result<Self>;

    /// Sends the source, after filling it if there is a `fresh` payload.
    fn send(&mut self, to: Rank, fresh: Option<Payload>) -> Result<()>;

    fn receive(&mut self, from: Rank, expected: Option<Payload>) -> Result<()>;

    /// Checks what the last receive left in the destination.
    fn check(&self, expected: Payload) -> Result<()>;
}

/// A tensor of `len` bytes in registered memory.
pub fn filled(world: &World, len: usize, payload: Payload) -> Result<Tensor> {
    let mut tensor = world.empty([len])?;
    payload.write(tensor.as_mut_slice());
    Ok(tensor.freeze())
}

/// The side of `foreign`.
pub struct Slices<'a> {
    world: &'a World,
    source: Vec<u8>,
    destination: Vec<u8>,
}

impl<'a> Side<'a> for Slices<'a> {
    fn new(case: Case<'a>, sends: bool, receives: bool) -> Result<Self> {
        let mut source = heap::zeros(case.plan, if sends { case.bytes } else { 0 })?;
        let destination = heap::zeros(case.plan, if receives { case.bytes } else { 0 })?;
        Pattern(case.world.rank() as u64).write(&mut source);
        Ok(Self { world: case.world, source, destination })
    }

    #[inline]
    fn send(&mut self, to: Rank, fresh: Option<Payload>) -> Result<()> {
        if let Some(payload) = fresh {
            payload.write(&mut self.source);
        }
        self.world.send_slice(to, NAME, [self.source.len()], &self.source)
    }

    #[inline]
    fn receive(&mut self, from: Rank, expected: Option<Payload>) -> Result<()> {
        self.world.recv_slice(from, NAME, [self.destination.len()], &mut self.destination)?;
        expected.map_or(Ok(()), |payload| self.check(payload))
    }

    fn check(&self, expected: Payload) -> Result<()> {
        expected.check(&self.destination)
    }
}

/// The side of `copy` and `view`.
pub struct Tensors<'a> {
    world: &'a World,
    len: usize,
    is_view: bool,
    source: Option<Tensor>,
    destination: TensorMut<u8>,
}

impl Tensors<'_> {
    /// Fills the source tensor. It is reused if the peer only got a copy. If the peer read it in
    /// place, a new one is allocated, because the arena can pick memory that is faster to write.
    #[inline]
    fn write(&mut self, payload: Payload) -> Result<()> {
        let copied = self.source.take().filter(|_| self.len <= INLINE_LIMIT);
        let mut source = match copied.map(Tensor::thaw) {
            Some(Ok(source)) => source,
            _ => self.world.empty([self.len])?,
        };
        payload.write(source.as_mut_slice());
        self.source = Some(source.freeze());
        Ok(())
    }
}

impl<'a> Side<'a> for Tensors<'a> {
    fn new(case: Case<'a>, sends: bool, receives: bool) -> Result<Self> {
        let Case { world, bytes: len, .. } = case;
        let is_view = case.plan.mode == Mode::View;
        let destination = world.zeros([if receives && !is_view { len } else { 0 }])?;
        let source = sends.then(|| filled(world, len, Pattern(world.rank() as u64))).transpose()?;
        Ok(Self { world, len, is_view, source, destination })
    }

    #[inline]
    fn send(&mut self, to: Rank, fresh: Option<Payload>) -> Result<()> {
        fresh.map_or(Ok(()), |payload| self.write(payload))?;
        self.world.send(to, NAME, self.source.as_ref().expect("a sender has a source"))
    }

    #[inline]
    fn receive(&mut self, from: Rank, expected: Option<Payload>) -> Result<()> {
        if self.is_view {
            let view = self.world.recv_view(from, NAME)?;
            return expected.map_or(Ok(()), |payload| payload.check(view.as_slice()?));
        }
        self.world.recv_into(from, NAME, &mut self.destination)?;
        expected.map_or(Ok(()), |payload| self.check(payload))
    }

    fn check(&self, expected: Payload) -> Result<()> {
        expected.check(self.destination.as_slice())
    }
}

/// The side of `--device gpu`.
pub struct OnGpu<'a> {
    world: &'a World,
    gpu: Gpu,
    len: usize,
    source: GpuTensor,
    destination: GpuTensor,
}

impl<'a> Side<'a> for OnGpu<'a> {
    fn new(case: Case<'a>, sends: bool, receives: bool) -> Result<Self> {
        let Case { world, bytes: len, .. } = case;
        let gpu = world.gpu()?;
        let pattern = filled(world, if sends { len } else { 0 }, Pattern(world.rank() as u64))?;
        let source = gpu.upload(&pattern)?;
        let destination = gpu.zeros::<u8>([if receives { len } else { 0 }])?;
        Ok(Self { world, gpu, len, source, destination })
    }

    fn send(&mut self, to: Rank, fresh: Option<Payload>) -> Result<()> {
        if let Some(payload) = fresh {
            self.source = self.gpu.upload(&filled(self.world, self.len, payload)?)?;
        }
        self.gpu.send(to, NAME, &self.source)
    }

    fn receive(&mut self, from: Rank, expected: Option<Payload>) -> Result<()> {
        self.gpu.recv_into(from, NAME, &mut self.destination)?;
        expected.map_or(Ok(()), |payload| self.check(payload))
    }

    fn check(&self, expected: Payload) -> Result<()> {
        expected.check(self.gpu.download(&self.destination)?.as_slice()?)
    }
}
