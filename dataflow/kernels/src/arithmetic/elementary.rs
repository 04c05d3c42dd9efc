//! Roots, logarithms, trigonometry and the like.
//!
//! Each is written once, for doubles, and all share one loop for each dtype. The commonest have a
//! vectorised loop for float32 too.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::{Result, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Complex, DType};

use super::binary::{self, row};
use super::transcendental::{Transcendental, logarithm};
use super::unary::{self, Map, map};
use crate::kernel::{Built, consuming, per_element};
use crate::movement::share;
use crate::number::{Number, by_dtype, is_integer};
use crate::walk::broadcast_cost;

type C = Complex<f64>;
/// A function of real numbers, and its form for complex ones if it has one.
type Forms<R, Z> = (R, Option<Z>);
type OfOne = Forms<fn(f64) -> f64, fn(C) -> C>;
type OfTwo = Forms<fn(f64, f64) -> f64, fn(C, C) -> C>;

const ZERO: C = C::new(0.0, 0.0);

pub fn of_one(op: &str) -> Option<OfOne> {
    Some(match op {
        "Acos" => (f64::acos, Some(C::acos)),
        "Acosh" => (libm::acosh, Some(C::acosh)),
        "Asin" => (f64::asin, Some(C::asin)),
        "Asinh" => (libm::asinh, Some(C::asinh)),
        "Atan" => (f64::atan, Some(C::atan)),
        "Atanh" => (libm::atanh, Some(C::atanh)),
        "Ceil" => (f64::ceil, None),
        "Cos" => (f64::cos, Some(C::cos)),
        "Cosh" => (f64::cosh, Some(C::cosh)),
        "Erf" => (libm::erf, None),
        "Erfc" => (libm::erfc, None),
        "Exp" => (f64::exp, Some(C::exp)),
        // The half angle keeps the digits that subtracting 1 would cancel.
        "Expm1" => (f64::exp_m1, Some(|z| 2.0 * (z / 2.0).exp() * (z / 2.0).sinh())),
        "Floor" => (f64::floor, None),
        "Lgamma" => (libm::lgamma, None),
        "Log" => (f64::ln, Some(C::ln)),
        "Log1p" => (f64::ln_1p, Some(|z| (1.0 + z).ln())),
        "Rint" | "Round" => (f64::round_ties_even, None),
        "Rsqrt" => (Transcendental::rsqrt, Some(Transcendental::rsqrt)),
        "Sigmoid" => (Transcendental::sigmoid, Some(Transcendental::sigmoid)),
        "Sign" => (f64::signum, Some(|z| if z == ZERO { z } else { z / z.norm() })),
        "Sin" => (f64::sin, Some(C::sin)),
        "Sinh" => (f64::sinh, Some(C::sinh)),
        "Sqrt" => (f64::sqrt, Some(C::sqrt)),
        "Tan" => (f64::tan, Some(|z| -C::I * Transcendental::tanh(C::I * z))),
        "Tanh" => (f64::tanh, Some(Transcendental::tanh)),
        _ => return None,
    })
}

/// An op's float32 loop, dispatched to the widest SIMD instructions that the processor has.
fn vectorised(op: &str) -> Option<Map> {
    macro_rules! wide {
        ($function:expr) => {
            |input, output| {
                pulp::Arch::new().dispatch(
                    #[inline(always)]
                    || {
                        // A plain loop, since code that is not inlined here is compiled without
                        // those instructions.
                        let pairs = cast_slice_mut::<u8, f32>(output).iter_mut();
                        for (to, &from) in pairs.zip(cast_slice::<u8, f32>(input)) {
                            *to = $function(from);
                        }
                    },
                )
            }
        };
    }
    Some(match op {
        "Ceil" => wide!(f32::ceil),
        "Exp" => wide!(Transcendental::exp),
        "Floor" => wide!(f32::floor),
        "Log" => wide!(logarithm),
        "Rint" | "Round" => wide!(f32::round_ties_even),
        "Rsqrt" => wide!(Transcendental::rsqrt),
        "Sigmoid" => wide!(Transcendental::sigmoid),
        "Sqrt" => wide!(f32::sqrt),
        "Tanh" => wide!(Transcendental::tanh),
        _ => return None,
    })
}

fn of_two(op: &str) -> Option<OfTwo> {
    Some(match op {
        "Atan2" => (f64::atan2, None),
        "FloorMod" => {
            let modulo = |x: f64, y: f64| match x % y {
                rest if rest != 0.0 && (rest < 0.0) != (y < 0.0) => rest + y,
                rest => rest,
            };
            (modulo, None)
        }
        "Mod" | "TruncateMod" => (|x, y| x % y, None),
        "Pow" => (f64::powf, Some(C::powc)),
        "Xlog1py" => (
            |x, y| if x == 0.0 { x } else { x * y.ln_1p() },
            Some(|x, y| if x == ZERO { x } else { x * (1.0 + y).ln() }),
        ),
        "Xlogy" => (
            |x, y| if x == 0.0 { x } else { x * y.ln() },
            Some(|x, y| if x == ZERO { x } else { x * y.ln() }),
        ),
        _ => return None,
    })
}

fn look_up<F>(node: &Node, table: fn(&str) -> Option<F>) -> Result<(F, DType)> {
    let forms = table(&node.op).ok_or_else(|| error!(NotFound, "{} has no kernel", node.op))?;
    Ok((forms, node.input_dtype(0)?))
}

pub fn unary(node: &Node) -> Built {
    type Each<W> = fn(&[u8], &mut [u8], fn(W) -> W);
    fn kernel<W: Number>(each: Each<W>, f: fn(W) -> W) -> Built {
        consuming(per_element(15), move |x, memory| {
            let dtype = x[0].dtype();
            unary::apply_in_place(|input, output| each(input, output, f), &mut x[0], dtype, memory)
        })
    }
    fn each<T: Number, W: Number>(input: &[u8], output: &mut [u8], f: fn(W) -> W) {
        map(input, output, |x: T| f(x.cast()).cast::<T>());
    }
    let ((real, complex), dtype) = look_up(node, of_one)?;
    match (dtype, vectorised(&node.op), complex) {
        (DType::F32, Some(map), _) => unary::kernel(map, 2),
        (DType::Complex64, _, Some(f)) => kernel(each::<Complex<f32>, C>, f),
        (DType::Complex128, _, Some(f)) => kernel(each::<C, C>, f),
        _ => by_dtype!(dtype, half | float, T => kernel(each::<T, f64>, real))?,
    }
}

pub fn sign(node: &Node) -> Built {
    unary::real_sign(node).or_else(|_| unary(node))
}

pub fn round(node: &Node) -> Built {
    if is_integer(node.input_dtype(0)?) { share::identity(node) } else { unary(node) }
}

pub fn binary(node: &Node) -> Built {
    type Each<W> = fn(&[u8], &[u8], &mut [u8], fn(W, W) -> W);
    fn kernel<W: Number>(each: Each<W>, f: fn(W, W) -> W) -> Built {
        consuming(
            |x| broadcast_cost(x).saturating_mul(20),
            move |x, memory| {
                let dtype = x[0].dtype();
                binary::apply_in_place(&|a, b, out| each(a, b, out, f), x, dtype, memory)
            },
        )
    }
    fn each<T: Number, W: Number>(a: &[u8], b: &[u8], out: &mut [u8], f: fn(W, W) -> W) {
        row(a, b, out, |a: T, b| f(a.cast(), b.cast()).cast::<T>());
    }
    let ((real, complex), dtype) = look_up(node, of_two)?;
    match (dtype, complex) {
        (DType::F32, _) if node.op == "Pow" => kernel(|a, b, out, _| power(a, b, out), real),
        (DType::Complex64, Some(f)) => kernel(each::<Complex<f32>, C>, f),
        (DType::Complex128, Some(f)) => kernel(each::<C, C>, f),
        _ => by_dtype!(dtype, half | float, T => kernel(each::<T, f64>, real))?,
    }
}

/// Most powers in models are squares and cubes, or their gradients.
fn power(bases: &[u8], exponents: &[u8], out: &mut [u8]) {
    match cast_slice::<u8, f32>(exponents) {
        [1.0] => out.copy_from_slice(bases),
        [2.0] => map(bases, out, |x: f32| x * x),
        [3.0] => map(bases, out, |x: f32| x * x * x),
        _ => row(bases, exponents, out, f32::powf),
    }
}
