//! Conversion between dtypes.

use bytemuck::Pod;
use tensorlane_base::{Result, error};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::compute_dtype;
use tensorlane_tensor::{Allocator, DType, Tensor};

use super::unary::{Map, apply, apply_in_place, map};
use crate::kernel::{Built, Writable, consuming, per_element};
use crate::movement::share;
use crate::number::{Number, by_dtype, numeric};

pub fn cast(node: &Node) -> Built {
    let from = node.input_dtype(0)?;
    let to = node.output_dtype(0)?;
    if from == to {
        return share::identity(node);
    }
    let each =
        converter(from, to).map_err(|_| error!(Unimplemented, "cannot cast {from} to {to}"))?;
    let dropped = fraction_bits(from).zip(fraction_bits(to)).map(|(a, b)| a.saturating_sub(b));
    let dropped = if node.attrs.get_or("Truncate", false)? { dropped.unwrap_or(0) } else { 0 };
    consuming(per_element(1), move |x, memory| {
        if dropped > 0 {
            truncate(&mut x[0], dropped, memory)?;
        }
        apply_in_place(each, &mut x[0], to, memory)
    })
}

/// Runs `compute` on float32 copies of half-precision inputs, and rounds its result once.
pub fn in_single_precision<const N: usize>(
    inputs: [&Tensor; N],
    memory: &dyn Allocator,
    compute: impl FnOnce([&Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let dtype = inputs[0].dtype();
    if compute_dtype(dtype) == dtype {
        return compute(inputs);
    }
    let convert = |x: &Tensor, to| apply(converter(x.dtype(), to)?, x, to, memory);
    let wide = inputs.iter().map(|x| convert(x, DType::F32)).collect::<Result<Vec<_>>>()?;
    convert(&compute(std::array::from_fn(|i| &wide[i]))?, dtype)
}

pub fn converter(from: DType, to: DType) -> Result<Map> {
    fn converter_from<A: Number>(to: DType) -> Result<Map> {
        if to == DType::Bool {
            // Like every cast to a real type, this one sees only the real part.
            return Ok(|input, out| map(input, out, |x: A| u8::from(x.cast::<f64>() != 0.0)));
        }
        by_dtype!(to, int | half | float | complex, B => {
            (|input, out| map(input, out, A::cast::<B>)) as Map
        })
    }
    by_dtype!(numeric(from), int | half | float | complex, A => converter_from::<A>(to))?
}

fn fraction_bits(dtype: DType) -> Option<u32> {
    match dtype {
        DType::BF16 => Some(7),
        DType::F16 => Some(10),
        DType::F32 | DType::Complex64 => Some(23),
        DType::F64 | DType::Complex128 => Some(52),
        _ => None,
    }
}

/// Clears the `dropped` low bits of each float, so that narrowing it rounds towards zero.
fn truncate(input: &mut Tensor, dropped: u32, memory: &dyn Allocator) -> Result<()> {
    fn clear<F: Number, B: Pod + std::ops::BitAnd<Output = B>>(bytes: &mut [u8], mask: B) {
        #[allow(clippy::eq_op, reason = "a NaN is kept whole, or it might become an infinity")]
        for x in bytemuck::cast_slice_mut::<u8, F>(bytes).iter_mut().filter(|x| **x == **x) {
            *x = bytemuck::cast(mask & bytemuck::cast(*x));
        }
    }
    let dtype = input.dtype();
    let mut bytes = Writable::new(input, memory)?;
    match dtype {
        DType::F16 => clear::<tensorlane_tensor::f16, u16>(&mut bytes, !0 << dropped),
        DType::F32 | DType::Complex64 => clear::<f32, u32>(&mut bytes, !0 << dropped),
        _ => clear::<f64, u64>(&mut bytes, !0 << dropped),
    }
    Ok(())
}
