//! Arithmetic on pairs of elements.

use tensorlane_base::{Result, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Complex, DType, Tensor};

use super::binary::{Row, adder, apply_in_place, kernel, rows};
use super::elementary;
use crate::kernel::{Built, bytes, consuming, per_element, single, take, width};
use crate::movement::strings;
use crate::number::{Number, Real, Scalar, by_dtype, is_integer, unsigned};
use crate::walk::broadcast_cost;

pub fn add(node: &Node) -> Built {
    match node.input_dtype(0)? {
        DType::String => single(|x| broadcast_cost(x).saturating_mul(30), strings::join),
        dtype => kernel(adder(dtype), node),
    }
}

#[inline(always)]
fn conj<T: Number>(x: T) -> T {
    match x.to_scalar() {
        Scalar::Complex(re, im) => Complex::new(re, -im).cast(),
        _ => x,
    }
}

/// `result`, or zero if `guard` is.
#[inline(always)]
fn unless_zero<T: Number>(guard: T, result: T) -> T {
    if guard == T::default() { guard } else { result }
}

macro_rules! binary_ops {
    ($($name:ident($dtype:expr), $($family:ident)|+, $T:ident => $function:expr;)+) => {$(
        pub fn $name(node: &Node) -> Built {
            kernel(rows!($dtype(node.input_dtype(0)?), $($family)|+, $T => $function), node)
        }
    )+};
}

fn same(dtype: DType) -> DType {
    dtype
}

binary_ops! {
    sub(unsigned), unsigned | half | float | complex, T => Number::sub;
    mul(unsigned), unsigned | half | float | complex, T => Number::mul;
    real_div(same), half | float | complex, T => Number::div;
    squared_difference(unsigned), unsigned | half | float | complex, T => |x, y| {
        conj(x.sub(y)).mul(x.sub(y))
    };
    div_no_nan(same), half | float | complex, T => |x, y| unless_zero(y, x.div(y));
    mul_no_nan(same), half | float | complex, T => |x, y| unless_zero(y, x.mul(y));
    x_div_y(same), half | float | complex, T => |x, y| unless_zero(x, x.div(y));

    bitwise_and(unsigned), unsigned, T => |x, y| x & y;
    bitwise_or(unsigned), unsigned, T => |x, y| x | y;
    bitwise_xor(unsigned), unsigned, T => |x, y| x ^ y;
    left_shift(same), int, T => |x, y| x << y.clamp(0, T::BITS as T - 1);
    right_shift(same), int, T => |x, y| x >> y.clamp(0, T::BITS as T - 1);

    // Gradient ops. Each takes the function's result, and the gradient with respect to that.
    reciprocal_grad(same), half | float | complex, T => |y, dy| dy.neg().mul(conj(y.mul(y)));
    rsqrt_grad(same), half | float | complex, T => |y, dy| {
        dy.mul(conj(y)).mul((-0.5f32).cast()).mul(conj(y.mul(y)))
    };
    sqrt_grad(same), half | float | complex, T => |y, dy| dy.mul(0.5f32.cast()).div(conj(y));
    // For these two the graph has conjugated the result already.
    sigmoid_grad(same), half | float | complex, T => |y, dy| dy.mul(y).mul(1u8.cast::<T>().sub(y));
    tanh_grad(same), half | float | complex, T => |y, dy| dy.mul(1u8.cast::<T>().sub(y.mul(y)));
}

fn greater(dtype: DType) -> Result<Row> {
    rows!(dtype, int | half | float, T => Real::greater)
}

fn lesser(dtype: DType) -> Result<Row> {
    rows!(dtype, int | half | float, T => Real::lesser)
}

pub fn maximum(node: &Node) -> Built {
    kernel(greater(node.input_dtype(0)?), node)
}

pub fn minimum(node: &Node) -> Built {
    kernel(lesser(node.input_dtype(0)?), node)
}

pub fn logical_and(node: &Node) -> Built {
    kernel(lesser(DType::U8), node)
}

pub fn logical_or(node: &Node) -> Built {
    kernel(greater(DType::U8), node)
}

pub fn clip_by_value(node: &Node) -> Built {
    let dtype = node.input_dtype(0)?;
    let raise = greater(dtype)?;
    let lower = lesser(dtype)?;
    consuming(per_element(2), move |x, memory| {
        let fits = x[1..].iter().all(|it| it.shape().is_empty() || it.shape() == x[0].shape());
        ensure!(fits, InvalidArgument, "each bound must be a scalar or like the value: {x:?}");
        x[0] = apply_in_place(&lower, &mut [take(&mut x[0]), take(&mut x[2])], dtype, memory)?;
        apply_in_place(&raise, x, dtype, memory)
    })
}

/// An integer op that fails with `why` if `wrong` is true of the bytes of any element of its second
/// operand.
fn partial(row: Result<Row>, node: &Node, wrong: fn(&[u8]) -> bool, why: &'static str) -> Built {
    let row = row?;
    let dtype = node.output_dtype(0)?;
    let cost = |x: &[Tensor]| broadcast_cost(x).saturating_mul(8);
    consuming(cost, move |x, memory| {
        let fails = !x[0].is_empty() && bytes(&x[1]).chunks_exact(width(dtype)).any(wrong);
        ensure!(!fails, InvalidArgument, "{why}");
        apply_in_place(&row, x, dtype, memory)
    })
}

fn dividing(row: Result<Row>, node: &Node) -> Built {
    partial(row, node, |y| y.iter().all(|&byte| byte == 0), "Integer division by zero")
}

/// The quotient rounded down, and the remainder, which has the sign of the divisor.
#[inline(always)]
fn floor_divide<T: Real>(x: T, y: T) -> (T, T) {
    let zero = T::default();
    let quotient = x.div(y);
    match x.sub(quotient.mul(y)) {
        rest if rest != zero && (rest < zero) != (y < zero) => {
            (quotient.sub(1u8.cast()), rest.add(y))
        }
        rest => (quotient, rest),
    }
}

pub fn div(node: &Node) -> Built {
    match node.input_dtype(0)? {
        dtype if is_integer(dtype) => dividing(rows!(dtype, int, T => Number::div), node),
        _ => real_div(node),
    }
}

pub fn truncate_div(node: &Node) -> Built {
    match node.input_dtype(0)? {
        dtype if is_integer(dtype) => div(node),
        dtype => {
            let row =
                rows!(dtype, half | float, T => |x, y| x.div(y).cast::<f64>().trunc().cast::<T>());
            kernel(row, node)
        }
    }
}

pub fn floor_div(node: &Node) -> Built {
    match node.input_dtype(0)? {
        dtype if is_integer(dtype) => {
            dividing(rows!(dtype, int, T => |x, y| floor_divide(x, y).0), node)
        }
        dtype => {
            let row =
                rows!(dtype, half | float, T => |x, y| x.div(y).cast::<f64>().floor().cast::<T>());
            kernel(row, node)
        }
    }
}

pub fn floor_mod(node: &Node) -> Built {
    match node.input_dtype(0)? {
        dtype if is_integer(dtype) => {
            dividing(rows!(dtype, int, T => |x, y| floor_divide(x, y).1), node)
        }
        _ => elementary::binary(node),
    }
}

pub fn truncate_mod(node: &Node) -> Built {
    match node.input_dtype(0)? {
        dtype if is_integer(dtype) => {
            dividing(rows!(dtype, signed, T => |x, y| x.sub(x.div(y).mul(y))), node)
        }
        _ => elementary::binary(node),
    }
}

pub fn pow(node: &Node) -> Built {
    // Low bits of a product depend only on the factors' low bits, so one width serves all.
    fn power(mut base: i64, mut exponent: i64) -> i64 {
        let mut result = 1i64;
        while exponent > 0 {
            result = result.wrapping_mul(if exponent & 1 == 1 { base } else { 1 });
            base = base.wrapping_mul(base);
            exponent >>= 1;
        }
        result
    }
    let dtype = node.input_dtype(0)?;
    if !is_integer(dtype) {
        return elementary::binary(node);
    }
    let row = rows!(dtype, signed, T => |x, y| power(x.cast(), y.cast()).cast::<T>());
    partial(row, node, |y| y[y.len() - 1] >= 0x80, "an integer has no negative powers")
}
