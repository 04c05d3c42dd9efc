//! Making complex numbers and taking them apart.

use tensorlane_base::{Result, bail};
use tensorlane_graph::Node;
use tensorlane_tensor::{Complex, DType};

use super::binary::{self, rows};
use super::unary::{self, Map, map};
use crate::kernel::Built;
use crate::number::by_dtype;

/// Returns `part` if it is the dtype of the real and imaginary parts of `whole`.
fn parts(whole: DType, part: DType) -> Result<DType> {
    match (whole, part) {
        (DType::Complex64, DType::F32) | (DType::Complex128, DType::F64) => Ok(part),
        _ => bail!(InvalidArgument, "{whole} is not made of two {part}"),
    }
}

pub fn complex(node: &Node) -> Built {
    let dtype = parts(node.output_dtype(0)?, node.input_dtype(0)?)?;
    binary::kernel(rows!(dtype, float, T => Complex::new), node)
}

/// Real, Imag, Angle and ComplexAbs.
pub fn part(node: &Node) -> Built {
    let dtype = parts(node.input_dtype(0)?, node.output_dtype(0)?)?;
    let each = by_dtype!(dtype, float, T => {
        let each: Map = match node.op.as_str() {
            "Real" => |from, to| map(from, to, |z: Complex<T>| z.re),
            "Imag" => |from, to| map(from, to, |z: Complex<T>| z.im),
            "Angle" => |from, to| map(from, to, Complex::<T>::arg),
            _ => |from, to| map(from, to, Complex::<T>::norm),
        };
        each
    })?;
    unary::converting(each, node)
}

pub fn conjugator(dtype: DType) -> Result<Map> {
    by_dtype!(dtype, complex, T => (|from, to| map(from, to, |z: T| z.conj())) as Map)
}

pub fn conj(node: &Node) -> Built {
    unary::kernel(conjugator(node.input_dtype(0)?)?, 1)
}
