//! Collectives of tensors in GPU memory. They open as any other, and then move GPU tensors.

use tensorlane_base::{Result, Wait, ensure};
use tensorlane_gpu::math::Map;
use tensorlane_gpu::{GpuAllocator, GpuTensor, Program};
use tensorlane_memory_registry::DescriptorMut;
use tensorlane_tensor::DType;
use tensorlane_tensor::rules::compute_dtype;

use crate::algorithms::Blocks;
use crate::arithmetic::Arithmetic;
use crate::call::{Kind, Operation};
use crate::{Group, Reduce};

const DIVIDE: Map = Map("a / k");

fn combining(reduce: Reduce) -> Map {
    Map(match reduce {
        Reduce::Sum | Reduce::Mean => "a + b",
        Reduce::Product => "a * b",
        Reduce::Min => "lesser(a, b)",
        Reduce::Max => "greater(a, b)",
        Reduce::BitAnd => "a & b",
        Reduce::BitOr => "a | b",
        Reduce::BitXor => "a ^ b",
    })
}

/// The dtype whose arithmetic does for `dtype`: a complex number's parts, and for sums and products,
/// which must wrap around, integers with no sign.
fn working(dtype: DType, reduce: Reduce) -> DType {
    match dtype {
        _ if matches!(reduce, Reduce::Min | Reduce::Max) => dtype,
        DType::Complex64 => DType::F32,
        DType::Complex128 => DType::F64,
        DType::I8 => DType::U8,
        DType::I16 => DType::U16,
        DType::I32 => DType::U32,
        DType::I64 => DType::U64,
        other => other,
    }
}

/// The kernels that an all-reduce may launch.
pub fn gpu_programs(dtype: DType, reduce: Reduce) -> Result<Vec<Program>> {
    Arithmetic::new(dtype, reduce)?;
    let is_complex = matches!(dtype, DType::Complex64 | DType::Complex128);
    let is_known = !is_complex || reduce != Reduce::Product;
    ensure!(is_known, Unimplemented, "a GPU does not multiply complex numbers");
    let dtype = working(dtype, reduce);
    let combine = combining(reduce);
    let wide = compute_dtype(dtype);
    let last = if reduce == Reduce::Mean { DIVIDE } else { Map::COPY };
    let combinations = [dtype, wide].map(|total| combine.program(&[total, dtype], wide));
    Ok([&combinations[..], &[last.program(&[wide], dtype)]].concat())
}

impl Group {
    /// Combines the members' tensors, for all of them. Each member reduces one part, in the order of
    /// the members, and then gives it to the others.
    pub fn all_reduce_gpu(
        &self,
        input: &GpuTensor,
        reduce: Reduce,
        wait: Wait<'_>,
    ) -> Result<GpuTensor> {
        self.in_turn(wait, |number| {
            let dtype = input.dtype();
            let len = input.shape().elements();
            gpu_programs(dtype, reduce)?;
            self.open(
                number,
                Operation::reducing(Kind::GpuAllReduce, reduce, 0),
                dtype,
                len,
                wait,
            )?;
            let endpoint = &self.member.endpoint;
            let me = self.index();
            let size = self.ranks().len();
            let memory = &*endpoint.gpu()?.arena;
            let output = GpuTensor::new(dtype, input.shape(), |len| memory.allocate_idle(len))?;
            let part = |tensor: &GpuTensor, member| {
                let block = Blocks::Even(len, size).of(member);
                let width = dtype.size().unwrap_or(1);
                let range = block.start * width..block.end * width;
                let dtype = working(dtype, reduce);
                let len = range.len() / dtype.size().unwrap_or(1);
                GpuTensor::new(dtype, &[len], |_| tensor.buffer().slice(range))
            };
            let others = || (1..size).map(|ahead| (me + ahead) % size);
            others().try_for_each(|to| endpoint.send(self.key(to), &part(input, to)?, wait))?;

            let own = part(input, me)?;
            let operand = |member| {
                if member == me {
                    return Ok(own.clone());
                }
                let theirs = endpoint.recv_gpu(self.key(member), wait)?;
                let fits = (theirs.dtype(), theirs.shape()) == (own.dtype(), own.shape());
                ensure!(fits, Internal, "member {member} sent {theirs:?} in place of {own:?}");
                Ok(theirs)
            };
            let mut total = operand(0)?;
            for member in 1..size {
                let operands = [&total, &operand(member)?];
                total = combining(reduce).apply(memory, &operands, compute_dtype(own.dtype()))?;
            }
            // The others read a copy, so that the result is its caller's alone.
            let result = GpuTensor::scratch(memory, own.dtype(), own.shape())?;
            let last = if reduce == Reduce::Mean { DIVIDE } else { Map::COPY };
            last.write(&[&total], size as f64, &result)?;
            others().try_for_each(|to| endpoint.send(self.key(to), &result, wait))?;
            part(&output, me)?.buffer().enqueue_copy_from(result.buffer())?;
            for from in others() {
                endpoint.recv_into(
                    self.key(from),
                    DescriptorMut::Gpu(&part(&output, from)?),
                    wait,
                )?;
            }
            Ok(output)
        })
    }

    /// Copies the member `root`'s tensor into every other's, down a binomial tree.
    pub fn broadcast_gpu(&self, root: usize, tensor: &mut GpuTensor, wait: Wait<'_>) -> Result<()> {
        self.in_turn(wait, |number| {
            let dtype = tensor.dtype();
            let len = tensor.shape().elements();
            self.open(number, Operation::moving(Kind::GpuBroadcast, root), dtype, len, wait)?;
            let endpoint = &self.member.endpoint;
            let size = self.ranks().len();
            let place = (self.index() + size - root) % size;
            let key = |place: usize| self.key((place + root) % size);
            if place > 0 && !tensor.buffer().is_unique() {
                *tensor = GpuTensor::scratch(&*endpoint.gpu()?.arena, dtype, tensor.shape())?;
            }
            if place > 0 {
                let parent = key(place & (place - 1));
                let memory = &*endpoint.gpu()?.arena;
                let received =
                    endpoint.recv_into(parent, DescriptorMut::Gpu(&tensor.reshape(&[len])?), wait);
                // After an error, a NIC may still be writing to the old memory.
                received.inspect_err(|_| _ = tensor.detach(memory))?;
            }
            let flat = tensor.reshape(&[len])?;
            let levels = place.trailing_zeros().min(size.next_power_of_two().ilog2());
            let mut children =
                (0..levels).rev().map(|it| place + (1 << it)).filter(|&it| it < size);
            children.try_for_each(|child| endpoint.send(key(child), &flat, wait))
        })
    }
}
