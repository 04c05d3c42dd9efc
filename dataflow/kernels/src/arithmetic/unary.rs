//! Functions of one element.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tensorlane_base::Result;
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Tensor};

use crate::kernel::{Built, Writable, bytes, consuming, per_element, produce, width};
use crate::number::{Number, Real, by_dtype, unsigned};

/// The bytes that an op rewrites at a time when it works in place.
pub const BLOCK: usize = 2048;

/// Computes the elements of its second argument from those of its first.
pub type Map = fn(&[u8], &mut [u8]);

#[inline(always)]
pub fn map<A: Pod, B: Pod>(input: &[u8], output: &mut [u8], function: impl Fn(A) -> B) {
    for (to, &from) in cast_slice_mut(output).iter_mut().zip(cast_slice(input)) {
        *to = function(from);
    }
}

#[inline]
pub fn apply(
    map: impl Fn(&[u8], &mut [u8]),
    input: &Tensor,
    dtype: DType,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    produce(memory, dtype, input.shape(), |output| {
        map(bytes(input), output);
        Ok(())
    })
}

/// As [`apply`], but reuses the buffer of `input` if it can be forwarded.
#[inline]
pub fn apply_in_place(
    map: impl Fn(&[u8], &mut [u8]),
    input: &mut Tensor,
    to: DType,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    if width(input.dtype()) == width(to)
        && let Some(mut forwarded) = Writable::forward(input)
    {
        in_blocks(&mut forwarded, |_, old, new| map(old, new));
        return forwarded.finish(to);
    }
    apply(map, input, to, memory)
}

/// Calls `rewrite` with the offset of each block of `bytes`, a copy of it, and the block itself.
///
/// The copy stays in the L1 cache, and saves every op from needing an in-place loop for each dtype.
#[inline]
pub fn in_blocks(bytes: &mut [u8], mut rewrite: impl FnMut(usize, &[u8], &mut [u8])) {
    let mut copy = [0u64; BLOCK / 8];
    for (at, block) in bytes.chunks_mut(BLOCK).enumerate() {
        let old = &mut cast_slice_mut(&mut copy)[..block.len()];
        old.copy_from_slice(block);
        rewrite(at * BLOCK, old, block);
    }
}

/// The kernel that applies `map`, which keeps the dtype and takes `nanos` for an element.
pub fn kernel(map: Map, nanos: u64) -> Built {
    consuming(per_element(nanos), move |x, memory| {
        let dtype = x[0].dtype();
        apply_in_place(map, &mut x[0], dtype, memory)
    })
}

macro_rules! unary_ops {
    ($($name:ident, $nanos:literal ns, $($family:ident)|+, $T:ident => $function:expr;)+) => {$(
        pub fn $name(node: &Node) -> Built {
            let each = by_dtype!(node.input_dtype(0)?, $($family)|+, $T => {
                (|input, output| map::<$T, $T>(input, output, $function)) as Map
            });
            kernel(each?, $nanos)
        }
    )+};
}

unary_ops! {
    neg, 1 ns, signed | half | float | complex, T => Number::neg;
    square, 1 ns, int | half | float | complex, T => |x| x.mul(x);
    relu, 1 ns, int | half | float, T => |x| x.greater(T::default());
    reciprocal, 1 ns, half | float | complex, T => |x| 1u8.cast::<T>().div(x);
    // Adding zero turns -0.0 into 0.0.
    abs, 1 ns, signed | half | float, T => |x| {
        if x < T::default() { x.neg() } else { x.add(T::default()) }
    };
    real_sign, 1 ns, signed | half | float, T => |x| match x.partial_cmp(&T::default()) {
        Some(order) => (order as i8).cast(),
        None => x,
    };
}

pub fn invert(node: &Node) -> Built {
    by_dtype!(unsigned(node.input_dtype(0)?), unsigned, _T => ())?;
    kernel(|input, output| map(input, output, |byte: u8| !byte), 1)
}

pub fn logical_not(_: &Node) -> Built {
    kernel(|input, output| map(input, output, |flag: u8| flag ^ 1), 1)
}

/// The kernel that applies `map`, whose results have the dtype of the node's output.
pub fn converting(map: Map, node: &Node) -> Built {
    let dtype = node.output_dtype(0)?;
    consuming(per_element(1), move |x, memory| apply_in_place(map, &mut x[0], dtype, memory))
}

macro_rules! byte_ops {
    ($($name:ident, $($family:ident)|+, $function:expr;)+) => {$(
        pub fn $name(node: &Node) -> Built {
            let each = by_dtype!(unsigned(node.input_dtype(0)?), $($family)|+, T => {
                (|input, output| map::<T, u8>(input, output, $function)) as Map
            });
            converting(each?, node)
        }
    )+};
}

byte_ops! {
    is_nan, half | float, |x| x.is_nan().into();
    is_inf, half | float, |x| x.is_infinite().into();
    is_finite, half | float, |x| x.is_finite().into();
    population_count, unsigned, |x| x.count_ones() as u8;
}
