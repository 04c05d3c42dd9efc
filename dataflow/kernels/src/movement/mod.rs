//! Ops that only move their elements, and so need to know no more of a dtype than its width.

pub mod blocks;
pub mod concat;
pub mod diagonals;
pub mod fill;
pub mod gather;
pub mod pad;
pub mod partition;
pub mod scatter;
pub mod select;
pub mod sets;
pub mod shapes;
pub mod share;
pub mod strided;
pub mod strings;
pub mod view;

/// Calls a function whose const parameter is the bytes in an element, so that copying one is a
/// single instruction.
macro_rules! by_width {
    ($width:expr, $function:ident($($argument:expr),*)) => {
        match $width {
            1 => $function::<1>($($argument),*),
            2 => $function::<2>($($argument),*),
            4 => $function::<4>($($argument),*),
            8 => $function::<8>($($argument),*),
            16 => $function::<16>($($argument),*),
            other => unreachable!("no dtype is {other} bytes wide"),
        }
    };
}

use by_width;
