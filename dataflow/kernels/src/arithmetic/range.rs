//! Evenly spaced numbers.

use bytemuck::cast_slice_mut;
use tensorlane_base::{Result, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, Tensor};

use crate::args;
use crate::kernel::{Built, produce, single, sized};
use crate::number::{Number, Real, Scalar, by_dtype};

pub fn range(node: &Node) -> Built {
    type Count = fn(&[Tensor]) -> Result<usize>;
    type Fill = fn(&[Tensor], &dyn Allocator) -> Result<Tensor>;
    let dtype = node.output_dtype(0)?;
    let (count, fill) =
        by_dtype!(dtype, int | half | float, T => (count::<T> as Count, fill::<T> as Fill))?;
    single(move |inputs| count(inputs).unwrap_or(0) as u64, fill)
}

fn bounds<T: Real>(inputs: &[Tensor]) -> Result<[T; 3]> {
    let scalars = inputs.iter().all(|input| input.len() == 1 && input.shape().len() <= 1);
    ensure!(scalars, InvalidArgument, "start, limit and delta must be scalars, not {inputs:?}");
    Ok([inputs[0].as_slice()?[0], inputs[1].as_slice()?[0], inputs[2].as_slice()?[0]])
}

fn count<T: Real>(inputs: &[Tensor]) -> Result<usize> {
    let [start, limit, delta] = bounds::<T>(inputs)?;
    let zero = T::default();
    let arrives = (delta > zero && start <= limit) || (delta < zero && start >= limit);
    ensure!(arrives, InvalidArgument, "steps of {delta:?} do not lead from {start:?} to {limit:?}");
    let whole = |x: T| match x.to_scalar() {
        Scalar::Signed(x) => Some(i128::from(x)),
        Scalar::Unsigned(x) => Some(i128::from(x)),
        _ => None,
    };
    let count = match [start, limit, delta].map(whole) {
        [Some(start), Some(limit), Some(delta)] => {
            Some(limit.abs_diff(start).div_ceil(delta.unsigned_abs()))
        }
        _ => {
            let count = limit.sub(start).div(delta).cast::<f64>().abs().ceil();
            count.is_finite().then_some(count as u128)
        }
    };
    let count = count.and_then(|count| i64::try_from(count).ok());
    count.map(|count| count as usize).ok_or_else(|| {
        error!(InvalidArgument, "there are too many steps of {delta:?} from {start:?} to {limit:?}")
    })
}

fn fill<T: Real>(inputs: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    let [start, _, delta] = bounds::<T>(inputs)?;
    produce(memory, T::DTYPE, &[count::<T>(inputs)?], |out| {
        // Multiplying avoids the rounding error that repeated addition would accumulate.
        for (out, i) in cast_slice_mut::<u8, T>(out).iter_mut().zip(0i64..) {
            *out = if i == 0 { start } else { start.add(delta.mul(i.cast())) };
        }
        Ok(())
    })
}

pub fn lin_space(node: &Node) -> Built {
    type Fill = fn(&[Tensor], &mut [u8]) -> Result<()>;
    let dtype = node.output_dtype(0)?;
    let fill = by_dtype!(dtype, half | float, T => spread::<T> as Fill)?;
    let dims = |inputs: &[Tensor]| {
        inputs.iter().try_for_each(|input| args::rank(input, 0, "each of start, stop and num"))?;
        let count = args::scalar(&inputs[2], "num")?;
        ensure!(count > 0, InvalidArgument, "num must be at least 1, but is {count}");
        Ok(args::chain([&[count as usize]]))
    };
    sized(dims, move |x, dims, memory| produce(memory, dtype, dims, |out| fill(x, out)))
}

fn spread<T: Real>(inputs: &[Tensor], out: &mut [u8]) -> Result<()> {
    let start = inputs[0].as_slice::<T>()?[0];
    let stop = inputs[1].as_slice::<T>()?[0];
    let out = cast_slice_mut::<u8, T>(out);
    let last = out.len() - 1;
    let step = stop.sub(start).div((last as u64).cast());
    out.iter_mut().zip(0u64..).for_each(|(out, i)| *out = start.add(step.mul(i.cast())));
    out[last] = stop;
    out[0] = start;
    Ok(())
}
