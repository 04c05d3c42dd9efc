//! Comparisons of pairs of elements.

use tensorlane_base::ensure;
use tensorlane_graph::Node;
use tensorlane_tensor::rules::common_dims;
use tensorlane_tensor::{DType, Tensor};

use super::binary::{apply, apply_in_place, row, rows};
use crate::kernel::{Built, Writable, consuming, per_element, single};
use crate::movement::strings::Table;
use crate::number::{Number, by_dtype, numeric, unsigned};
use crate::walk::broadcast_cost;

/// Less, LessEqual, Greater and GreaterEqual.
pub fn order(node: &Node) -> Built {
    let dtype = node.input_dtype(0)?;
    let swaps = node.op.starts_with("Greater");
    let row = if node.op.ends_with("Equal") {
        rows!(dtype, int | half | float, T => |x, y| u8::from(x <= y))?
    } else {
        rows!(dtype, int | half | float, T => |x, y| u8::from(x < y))?
    };
    single(broadcast_cost, move |x, memory| {
        let row = |a: &[u8], b: &[u8], out: &mut [u8]| {
            if swaps { row(b, a, out) } else { row(a, b, out) }
        };
        apply(row, x, DType::Bool, memory)
    })
}

/// Equal and NotEqual.
pub fn equality(node: &Node) -> Built {
    let dtype = node.input_dtype(0)?;
    let differs = node.op == "NotEqual";
    let strict = node.attrs.get_or("incompatible_shape_error", true)?;
    let is_text = dtype == DType::String;
    let dtype = if is_text { DType::U64 } else { unsigned(numeric(dtype)) };
    let equal = rows!(dtype, unsigned | half | float | complex, T => |x, y| u8::from(x == y))?;
    let cost = move |x: &[Tensor]| broadcast_cost(x).saturating_mul(if is_text { 50 } else { 1 });
    consuming(cost, move |x, memory| {
        if !strict && common_dims(x.iter().map(Tensor::shape)).is_none() {
            return Ok(Tensor::scalar(differs));
        }
        let mut same = if is_text {
            // Strings are interned, so each is read once however often it is broadcast.
            apply(equal, &Table::interned(x, memory)?, DType::Bool, memory)?
        } else {
            apply_in_place(&equal, x, DType::Bool, memory)?
        };
        if differs {
            Writable::new(&mut same, memory)?.iter_mut().for_each(|flag| *flag ^= 1);
        }
        Ok(same)
    })
}

pub fn approximate_equal(node: &Node) -> Built {
    fn near<T: Number>(a: &[u8], b: &[u8], out: &mut [u8], tolerance: f64) {
        row(a, b, out, |x: T, y| u8::from(x.sub(y).cast::<f64>().abs() < tolerance));
    }
    let tolerance = node.attrs.get_or("tolerance", 1e-5f32)?.into();
    let near =
        by_dtype!(node.input_dtype(0)?, float, T => near::<T> as fn(&[u8], &[u8], &mut [u8], f64))?;
    single(per_element(1), move |x, memory| {
        ensure!(x[0].shape() == x[1].shape(), InvalidArgument, "the shapes of {x:?} differ");
        apply(|a, b, out| near(a, b, out, tolerance), x, DType::Bool, memory)
    })
}
