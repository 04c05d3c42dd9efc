//! Exponential functions. Those for `f32` have no branches or calls, so that loops over them
//! vectorise, which loops over the C library's do not.

use tensorlane_tensor::{Complex, bf16, f16};

use crate::number::Number;

/// A float or a complex number.
pub trait Transcendental: Number {
    fn exp(self) -> Self;
    fn tanh(self) -> Self;
    fn sigmoid(self) -> Self;
    fn rsqrt(self) -> Self;
}

/// Evaluates a polynomial whose highest coefficient comes first.
#[inline(always)]
fn horner<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients[1..].iter().fold(coefficients[0], |sum, &next| sum * x + next)
}

impl Transcendental for f32 {
    /// Writes x as n ln 2 + r with r small, so that the result is 2^n times a short series in r.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding this rounds to a whole number, and leaves that in the low bits.
        const ROUND: f32 = (3 << 22) as f32;
        // ln 2 in two parts, the first so short that its product with n is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        const SERIES: [f32; 8] =
            [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

        let x = self.clamp(-87.3, 89.0);
        let shifted = x * std::f32::consts::LOG2_E + ROUND;
        let whole = shifted - ROUND;
        let r = x - whole * LN_2_HIGH - whole * LN_2_LOW;
        // 2^n goes in as two factors, because n may be 128.
        let n = shifted.to_bits().wrapping_sub(ROUND.to_bits()) as i32;
        let power = |n: i32| f32::from_bits((n.wrapping_add(127) << 23) as u32);
        let result = horner(r, SERIES) * power(n >> 1) * power(n.wrapping_sub(n >> 1));
        // Subnormals are slow to compute with, so like TensorFlow we give zero.
        if self < -87.3 { 0.0 } else { result }
    }

    #[inline(always)]
    fn tanh(self) -> Self {
        const SERIES: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
        let far = 1.0 - 2.0 / (Transcendental::exp(2.0 * self.abs()) + 1.0);
        // Near zero that subtraction loses precision, so a series is used.
        if self.abs() < 0.3 { self * horner(self * self, SERIES) } else { far.copysign(self) }
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        1.0 / (1.0 + Transcendental::exp(-self))
    }

    #[inline(always)]
    fn rsqrt(self) -> Self {
        self.sqrt().recip()
    }
}

/// Writes x as 2^n m with m near 1, whose logarithm is a short series in (m - 1) / (m + 1).
#[inline(always)]
pub fn logarithm(x: f32) -> f32 {
    const SERIES: [f32; 5] = [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    const LEAST: u32 = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    let (normal, bias) = if x < f32::MIN_POSITIVE { (x * (1 << 23) as f32, 23) } else { (x, 0) };
    let n = normal.to_bits().wrapping_sub(LEAST) as i32 >> 23;
    let m = f32::from_bits(normal.to_bits().wrapping_sub((n << 23) as u32));
    let s = (m - 1.0) / (m + 1.0);
    let result = n.wrapping_sub(bias) as f32 * std::f32::consts::LN_2 + s * horner(s * s, SERIES);
    let result = if x < f32::INFINITY { result } else { x };
    let result = if x == 0.0 { f32::NEG_INFINITY } else { result };
    if x < 0.0 { f32::NAN } else { result }
}

impl Transcendental for f64 {
    fn exp(self) -> Self {
        self.exp()
    }

    fn tanh(self) -> Self {
        self.tanh()
    }

    fn sigmoid(self) -> Self {
        1.0 / (1.0 + (-self).exp())
    }

    #[inline(always)]
    fn rsqrt(self) -> Self {
        self.sqrt().recip()
    }
}

impl Transcendental for Complex<f64> {
    fn exp(self) -> Self {
        self.exp()
    }

    fn tanh(self) -> Self {
        // For a large real part, the textbook formula divides infinity by infinity.
        if self.re.abs() > 20.0 { Self::new(self.re.signum(), 0.0) } else { self.tanh() }
    }

    fn sigmoid(self) -> Self {
        if self.re < 0.0 { self.exp() / (1.0 + self.exp()) } else { (1.0 + (-self).exp()).inv() }
    }

    fn rsqrt(self) -> Self {
        self.sqrt().finv()
    }
}

macro_rules! through {
    ($wide:ty: $($type:ty),+) => {$(
        impl Transcendental for $type {
            through!(@methods $wide: exp tanh sigmoid rsqrt);
        }
    )+};
    (@methods $wide:ty: $($name:ident)+) => {$(
        fn $name(self) -> Self {
            Transcendental::$name(self.cast::<$wide>()).cast()
        }
    )+};
}

through!(f32: f16, bf16);
through!(Complex<f64>: Complex<f32>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn single_precision_is_within_a_millionth_everywhere() {
        fn check(name: &str, ours: fn(f32) -> f32, exact: fn(f64) -> f64) {
            let special = [0.0, -0.0, 88.72, 88.73, f32::INFINITY, f32::NEG_INFINITY];
            for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(special) {
                let got = ours(x);
                let want = exact(x.into()) as f32;
                let close = (got - want).abs() <= 1e-6 * want.abs() + 2.0 * f32::MIN_POSITIVE;
                let same = got == want || (got.is_nan() && want.is_nan());
                assert!(same || (close && want.is_finite()), "{name}({x}) is {want}, not {got}");
            }
        }
        check("exp", Transcendental::exp, Transcendental::exp);
        check("log", logarithm, f64::ln);
        check("tanh", Transcendental::tanh, Transcendental::tanh);
        check("sigmoid", Transcendental::sigmoid, Transcendental::sigmoid);
    }
}
