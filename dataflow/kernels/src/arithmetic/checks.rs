//! Assert and CheckNumerics.

use std::fmt::Write;

use tensorlane_base::{Result, bail};
use tensorlane_graph::Node;
use tensorlane_tensor::{DType, Tensor};

use crate::args;
use crate::kernel::{Built, bytes, consuming, multiple, per_element, take};
use crate::number::by_dtype;

pub fn assert(node: &Node) -> Built {
    // The limit on the message's length, whatever `summarize` asks for.
    const MOST_BYTES: usize = 4000;
    let shown = usize::try_from(node.attrs.get_or("summarize", 3i64)?).unwrap_or(usize::MAX);
    multiple(
        node,
        |_| 0,
        move |inputs, _, _| {
            args::rank(&inputs[0], 0, "the condition")?;
            if bytes(&inputs[0])[0] == 1 {
                return Ok(());
            }
            let mut message = String::from("assertion failed:");
            for tensor in &inputs[1..] {
                message += " [";
                for at in 0..tensor.len().min(shown) {
                    if message.len() > MOST_BYTES {
                        bail!(InvalidArgument, "{message}...");
                    }
                    message += if at == 0 { "" } else { " " };
                    show(tensor, at, MOST_BYTES, &mut message)?;
                }
                message += if tensor.len() > shown { "...]" } else { "]" };
            }
            bail!(InvalidArgument, "{message}")
        },
    )
}

fn show(tensor: &Tensor, at: usize, most: usize, text: &mut String) -> Result<()> {
    let element: &dyn std::fmt::Display = match tensor.dtype() {
        DType::String => {
            let string = tensor.strings()?.nth(at).unwrap_or_default();
            &String::from_utf8_lossy(&string[..string.len().min(most)])
        }
        DType::Bool => &bytes(tensor)[at],
        dtype => by_dtype!(dtype, int | half | float | complex, T => {
            &tensor.as_slice::<T>()?[at] as &dyn std::fmt::Display
        })?,
    };
    let _ = write!(text, "{element}");
    Ok(())
}

pub fn check_numerics(node: &Node) -> Built {
    let message = String::from_utf8_lossy(node.attrs.get("message")?).into_owned();
    let scan = by_dtype!(node.input_dtype(0)?, half | float, T => (|bytes| {
        let values = bytemuck::cast_slice::<u8, T>(bytes).iter();
        values.fold((false, false), |(inf, nan), x| (inf | x.is_infinite(), nan | x.is_nan()))
    }) as fn(&[u8]) -> (bool, bool))?;
    consuming(per_element(1), move |inputs, _| {
        let found = match scan(bytes(&inputs[0])) {
            (false, false) => return Ok(take(&mut inputs[0])),
            (true, false) => "Inf",
            (false, true) => "NaN",
            (true, true) => "Inf and NaN",
        };
        bail!(InvalidArgument, "{message} : Tensor had {found} values")
    })
}
