//! Activation functions and their gradients.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::ensure;
use tensorlane_graph::Node;
use tensorlane_tensor::rules::compute_dtype;

use super::float::{Float, Inexact};
use super::layer;
use crate::kernel::{Built, bytes, per_element, produce};
use crate::number::{Number, by_dtype};

/// Computes elements from the attribute `alpha` and the first and last inputs. For a gradient op,
/// those are the incoming gradient and the activation's input or output.
type Loop = fn(f32, &[u8], &[u8], &mut [u8]);

const SELU_SCALE: f64 = 1.050_700_987_355_480_5;
const SELU_DEPTH: f64 = SELU_SCALE * 1.673_263_242_354_377_2;

#[inline(always)]
fn each<T: Number>(first: &[u8], last: &[u8], out: &mut [u8], function: impl Fn(T, T) -> T) {
    let pairs = cast_slice(first).iter().zip(cast_slice(last));
    cast_slice_mut(out).iter_mut().zip(pairs).for_each(|(out, (&a, &b))| *out = function(a, b));
}

fn kernel(node: &Node, nanos: u64, each: Loop) -> Built {
    let alpha = node.attrs.get_or("alpha", 0.2)?;
    layer(node, per_element(nanos), move |inputs, memory| {
        let first = &inputs[0];
        let last = &inputs[inputs.len() - 1];
        let same = first.shape() == last.shape();
        ensure!(same, InvalidArgument, "the gradient {first:?} must have the shape of {last:?}");
        Ok([produce(memory, first.dtype(), first.shape(), |out| {
            each(alpha, bytes(first), bytes(last), out);
            Ok(())
        })?])
    })
}

macro_rules! activations {
    ($T:ident; $(
        $name:ident, $nanos:literal ns, $($family:ident)|+,
        |$alpha:tt, $gradient:tt, $x:ident| $value:expr;
    )+) => {$(
        pub fn $name(node: &Node) -> Built {
            let each = by_dtype!(compute_dtype(node.input_dtype(0)?), $($family)|+, $T => {
                (|$alpha, first, last, out| {
                    each::<$T>(first, last, out, |$gradient, $x| $value)
                }) as Loop
            });
            kernel(node, $nanos, each?)
        }
    )+};
}

activations! {
    T;
    relu_grad, 1 ns, int | float, |_, g, x| g.mul(T::from(x > T::default()));
    relu6, 1 ns, int | float, |_, _, x| x.clamp(T::default(), 6u8.cast());
    relu6_grad, 1 ns, int | float, |_, g, x| g.mul(T::from((x > T::default()) & (x < 6u8.cast())));
    leaky_relu, 1 ns, float, |alpha, _, x| if x > 0.0 { x } else { x * T::from(alpha) };
    leaky_relu_grad, 1 ns, float, |alpha, g, x| if x > 0.0 { g } else { g * T::from(alpha) };
    elu, 8 ns, float, |_, _, x| if x < 0.0 { Float::exp_m1(x) } else { x };
    elu_grad, 1 ns, float, |_, g, y| if y < 0.0 { g * (y + 1.0) } else { g };
    selu, 8 ns, float, |_, _, x| {
        if x < 0.0 { T::of(SELU_DEPTH) * Float::exp_m1(x) } else { T::of(SELU_SCALE) * x }
    };
    selu_grad, 1 ns, float, |_, g, y| {
        g * if y < 0.0 { y + T::of(SELU_DEPTH) } else { T::of(SELU_SCALE) }
    };
    softplus, 15 ns, float, |_, _, x| x.max(0.0) + Float::ln_1p(Float::exp(-Float::abs(x)));
    softplus_grad, 2 ns, float, |_, g, x| g / (1.0 + Float::exp(-x));
    softsign, 1 ns, float, |_, _, x| x / (1.0 + x.abs());
    softsign_grad, 1 ns, float, |_, g, x| g / (1.0 + x.abs()).powi(2);
}
