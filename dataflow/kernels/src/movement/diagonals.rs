//! Bands and diagonals of matrices.

use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::Tensor;

use super::fill::repeat;
use crate::args::{self, PerDim};
use crate::kernel::{Built, bytes, per_element, produce, single, sized, width};

/// The leading dimensions of a batch of matrices, and their rows and columns.
pub fn matrices(dims: &[usize]) -> Result<(&[usize], usize, usize)> {
    match dims {
        [batch @ .., rows, columns] => Ok((batch, *rows, *columns)),
        _ => bail!(InvalidArgument, "a tensor of shape {dims:?} holds no matrices"),
    }
}

/// The element size of a node's output. Fails for strings.
fn element(node: &Node) -> Result<usize> {
    match width(node.output_dtype(0)?) {
        0 => bail!(InvalidArgument, "this op does not take string"),
        size => Ok(size),
    }
}

pub fn band_part(node: &Node) -> Built {
    let size = element(node)?;
    single(per_element(1), move |inputs, memory| {
        let input = &inputs[0];
        let (_, rows, columns) = matrices(inputs[0].shape())?;
        let reach = |count: &Tensor, most: usize| {
            args::rank(count, 0, "a number of diagonals")?;
            let count =
                usize::try_from(args::scalar(count, "a number of diagonals")?).unwrap_or(most);
            ensure!(count <= most, InvalidArgument, "{input:?} has no {count} diagonals on a side");
            Ok(count)
        };
        let below = reach(&inputs[1], rows)?;
        let above = reach(&inputs[2], columns)?;
        produce(memory, input.dtype(), input.shape(), |out| {
            out.copy_from_slice(bytes(input));
            for (out, row) in out.chunks_exact_mut(columns * size).zip((0..rows).cycle()) {
                out[..row.saturating_sub(below).min(columns) * size].fill(0);
                out[(row + above + 1).min(columns) * size..].fill(0);
            }
            Ok(())
        })
    })
}

/// The diagonals from `low` to `high`. Packed, each is a row, and the highest comes first.
#[derive(Clone, Copy)]
struct Band {
    low: i64,
    high: i64,
}

/// Whether short superdiagonals, and short subdiagonals, are right-aligned when packed.
#[derive(Clone, Copy)]
struct Align(bool, bool);

impl Align {
    fn of(node: &Node) -> Result<Self> {
        match node.attrs.get_or("align", "RIGHT_LEFT")? {
            "LEFT_LEFT" => Ok(Self(false, false)),
            "LEFT_RIGHT" => Ok(Self(false, true)),
            "RIGHT_LEFT" => Ok(Self(true, false)),
            "RIGHT_RIGHT" => Ok(Self(true, true)),
            other => bail!(InvalidArgument, "align is '{other}', not two of LEFT and RIGHT"),
        }
    }
}

impl Band {
    fn of(k: &Tensor) -> Result<Self> {
        match args::vector(k, "k")?[..] {
            [only] => Ok(Self { low: only, high: only }),
            [low, high] if low <= high => Ok(Self { low, high }),
            ref other => bail!(InvalidArgument, "k must be a diagonal or a range, not {other:?}"),
        }
    }

    fn count(self) -> usize {
        (self.high - self.low) as usize + 1
    }

    /// The length of the longest diagonal.
    fn longest(self, rows: usize, columns: usize) -> usize {
        let rows = rows.saturating_add_signed(self.high.min(0) as isize);
        rows.min(columns.saturating_sub(self.low.max(0) as usize))
    }

    /// The dimensions of this band of matrices of `dims`, once packed.
    fn packed(self, dims: &[usize]) -> Result<PerDim<usize>> {
        let (batch, rows, columns) = matrices(dims)?;
        let Self { low, high } = self;
        let inside =
            |k: i64| k == 0 || k.unsigned_abs() < if k < 0 { rows } else { columns } as u64;
        ensure!(
            inside(low) && inside(high),
            InvalidArgument,
            "{dims:?} has no diagonals {low} to {high}"
        );
        let count = &[self.count()][..usize::from(low < high)];
        Ok(args::chain([batch, count, &[self.longest(rows, columns)]]))
    }

    /// Calls `each` with every element's offset in matrices of `dims` and its offset when packed.
    fn visit(self, align: Align, dims: &[usize], mut each: impl FnMut(usize, usize)) -> Result<()> {
        let (batch, rows, columns) = matrices(dims)?;
        let longest = self.longest(rows, columns);
        let mut packed = 0;
        for matrix in 0..args::product(batch) {
            for k in (self.low..=self.high).rev() {
                let len = Self { low: k, high: k }.longest(rows, columns);
                let left = (k >= 0 && !align.0) || (k <= 0 && !align.1);
                let first = packed + if left { 0 } else { longest - len };
                let corner = (matrix * rows + (-k).max(0) as usize) * columns + k.max(0) as usize;
                (0..len).for_each(|i| each(corner + i * (columns + 1), first + i));
                packed += longest;
            }
        }
        Ok(())
    }
}

fn put(out: &mut [u8], to: usize, from: &Tensor, at: usize, size: usize) {
    out[to * size..][..size].copy_from_slice(&bytes(from)[at * size..][..size]);
}

pub fn diag_part(node: &Node) -> Built {
    let size = element(node)?;
    let align = Align::of(node)?;
    let dims = |inputs: &[Tensor]| {
        args::rank(&inputs[2], 0, "the padding")?;
        Band::of(&inputs[1])?.packed(inputs[0].shape())
    };
    sized(dims, move |inputs, dims, memory| {
        let input = &inputs[0];
        let band = Band::of(&inputs[1])?;
        produce(memory, input.dtype(), dims, |out| {
            repeat(bytes(&inputs[2]), out);
            band.visit(align, input.shape(), |at, packed| put(out, packed, input, at, size))
        })
    })
}

fn check_packed(band: Band, dims: &[usize], diagonals: &Tensor) -> Result<()> {
    let packed = band.packed(dims)?;
    let fits = *packed == *diagonals.shape();
    ensure!(fits, InvalidArgument, "{dims:?} needs diagonals of {packed:?}, not {diagonals:?}");
    Ok(())
}

pub fn set_diag(node: &Node) -> Built {
    let size = element(node)?;
    let align = Align::of(node)?;
    single(per_element(1), move |inputs, memory| {
        let input = &inputs[0];
        let band = Band::of(&inputs[2])?;
        check_packed(band, input.shape(), &inputs[1])?;
        produce(memory, input.dtype(), input.shape(), |out| {
            out.copy_from_slice(bytes(input));
            band.visit(align, input.shape(), |at, packed| put(out, at, &inputs[1], packed, size))
        })
    })
}

pub fn diag(node: &Node) -> Built {
    let size = element(node)?;
    let align = Align::of(node)?;
    let dims = |inputs: &[Tensor]| {
        inputs[2..].iter().try_for_each(|it| args::rank(it, 0, "each size, like the padding,"))?;
        let band = Band::of(&inputs[1])?;
        let packed = inputs[0].shape();
        let Some(batch) = packed.len().checked_sub(band.count().min(2)) else {
            bail!(InvalidArgument, "{:?} does not hold {} diagonals", inputs[0], band.count());
        };
        let len = packed[packed.len() - 1];
        let least = [len + (-band.high).max(0) as usize, len + band.low.max(0) as usize];
        let given = [args::scalar(&inputs[2], "rows")?, args::scalar(&inputs[3], "columns")?];
        let sizes = match given {
            [-1, -1] => [least[0].max(least[1]); 2],
            _ => [0, 1].map(|i| if given[i] == -1 { least[i] } else { given[i] as usize }),
        };
        Ok(args::chain([&packed[..batch], &sizes]))
    };
    sized(dims, move |inputs, dims, memory| {
        let input = &inputs[0];
        let band = Band::of(&inputs[1])?;
        check_packed(band, dims, input)?;
        produce(memory, input.dtype(), dims, |out| {
            repeat(bytes(&inputs[4]), out);
            band.visit(align, dims, |at, packed| put(out, at, input, packed, size))
        })
    })
}

/// Diag, whose result has its input's dimensions twice.
pub fn spread(node: &Node) -> Built {
    let size = element(node)?;
    let dims = |inputs: &[Tensor]| {
        ensure!(!inputs[0].shape().is_empty(), InvalidArgument, "a scalar is no diagonal");
        Ok(args::chain([inputs[0].shape(); 2]))
    };
    sized(dims, move |inputs, dims, memory| {
        let input = &inputs[0];
        let len = inputs[0].len();
        produce(memory, input.dtype(), dims, |out| {
            out.fill(0);
            (0..len).for_each(|at| put(out, at * (len + 1), input, at, size));
            Ok(())
        })
    })
}

/// DiagPart, which undoes [`spread`].
pub fn collect(node: &Node) -> Built {
    let size = element(node)?;
    single(per_element(0), move |inputs, memory| {
        let input = &inputs[0];
        let (dims, again) = input.shape().split_at(input.shape().len() / 2);
        ensure!(dims == again, InvalidArgument, "{input:?} must have the same dimensions twice");
        produce(memory, input.dtype(), dims, |out| {
            let len = args::product(dims);
            (0..len).for_each(|at| put(out, at, input, at * (len + 1), size));
            Ok(())
        })
    })
}
