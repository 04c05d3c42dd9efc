//! Running sums and products along an axis.

use tensorlane_graph::Node;

use super::combine::Combine;
use crate::args::{self, product};
use crate::kernel::{Built, bytes, per_element, produce, single, width};
use crate::movement::fill::repeat;

pub fn scan(node: &Node) -> Built {
    let dtype = node.input_dtype(0)?;
    let combine = Combine::named(&node.op);
    let update = combine.of(dtype)?;
    let start = combine.start(dtype)?;
    let exclusive = node.attrs.get_or("exclusive", false)?;
    let reverse = node.attrs.get_or("reverse", false)?;
    single(per_element(5), move |inputs, memory| {
        args::rank(&inputs[1], 0, "the axis")?;
        let input = &inputs[0];
        let dims = inputs[0].shape();
        let axis = args::axis(args::scalar(&inputs[1], "the axis")?, input)?;
        produce(memory, dtype, dims, |out| {
            let row = product(&dims[axis + 1..]) * width(dtype);
            let plane = dims[axis] * row;
            for (out, from) in out.chunks_exact_mut(plane).zip(bytes(input).chunks_exact(plane)) {
                // An exclusive scan is an inclusive scan of the rows shifted by one.
                match (exclusive, reverse) {
                    (false, _) => out.copy_from_slice(from),
                    (true, false) => {
                        out[row..].copy_from_slice(&from[..plane - row]);
                        repeat(&start, &mut out[..row]);
                    }
                    (true, true) => {
                        out[..plane - row].copy_from_slice(&from[row..]);
                        repeat(&start, &mut out[plane - row..]);
                    }
                }
                let carry = |before: &mut [u8], next: &mut [u8]| update(next, before);
                let rows = out.chunks_exact_mut(row);
                if reverse { pairs(rows.rev(), carry) } else { pairs(rows, carry) }
            }
            Ok(())
        })
    })
}

/// Calls `each` with every pair of adjacent rows, in order.
fn pairs<'a>(rows: impl Iterator<Item = &'a mut [u8]>, each: impl Fn(&mut [u8], &mut [u8])) {
    rows.reduce(|before, next| {
        each(before, next);
        next
    });
}
