//! The geometry of a window that slides over a batch of padded images.

use std::ops::Range;

use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Shape, Tensor};

use super::channels_first;
use crate::args;

/// The limit on any one length, as in TensorFlow. It keeps offsets from overflowing.
const MAX_LEN: usize = i32::MAX as usize;

/// A node's padding and data format.
#[derive(Clone, Copy)]
pub struct WindowAttrs {
    /// The padding before and after the rows, then the columns. `None` means SAME.
    padding: Option<[[usize; 2]; 2]>,
    channels_first: bool,
}

impl WindowAttrs {
    pub fn of(node: &Node) -> Result<Self> {
        let mut window_attrs = Self { padding: None, channels_first: channels_first(node)? };
        let given: &[i64] = node.attrs.get_or("explicit_paddings", &[][..])?;
        window_attrs.padding = match (node.attrs.get("padding")?, given) {
            ("SAME", []) => None,
            ("VALID", []) => Some([[0; 2]; 2]),
            ("EXPLICIT", &[a, b, c, d, e, f, g, h]) => {
                let before = window_attrs.per_axis(&[a, c, e, g], 0, "the padding")?;
                let after = window_attrs.per_axis(&[b, d, f, h], 0, "the padding")?;
                let spatial = before[0] + before[3] + after[0] + after[3] == 0;
                ensure!(spatial, InvalidArgument, "{given:?} pads the batch or the channels");
                Some([1, 2].map(|axis| [before[axis], after[axis]]))
            }
            (kind, _) => bail!(
                InvalidArgument,
                "padding is SAME, VALID or, with 8 amounts, EXPLICIT; not {kind} with {given:?}"
            ),
        };
        Ok(window_attrs)
    }

    pub fn unpadded(self) -> Self {
        Self { padding: Some([[0; 2]; 2]), ..self }
    }

    /// Checks four values of at least `least` in the node's data format, and returns them in NHWC
    /// order.
    pub fn per_axis(self, values: &[i64], least: usize, what: &str) -> Result<[usize; 4]> {
        let mut values = four(values, least, what)?;
        if self.channels_first {
            values[1..].rotate_left(1);
        }
        Ok(values)
    }

    /// The shape of an image, from an input that lists it.
    pub fn listed(self, sizes: &Tensor) -> Result<[usize; 4]> {
        self.per_axis(&args::vector(sizes, "the input's sizes")?, 0, "the input's sizes")
    }

    /// The geometry of a window over `image`. `size`, `strides` and `dilations` are each for rows,
    /// then columns.
    pub fn slide(
        self,
        image: [usize; 4],
        size: [usize; 2],
        strides: [usize; 2],
        dilations: [usize; 2],
    ) -> Result<Window> {
        Shape::new(&image)?;
        let span = |axis: usize| {
            let input = image[axis + 1];
            let size = size[axis];
            let stride = strides[axis];
            let dilation = dilations[axis];
            ensure!(
                input <= MAX_LEN && (1..=MAX_LEN).contains(&size),
                InvalidArgument,
                "cannot slide a window of {size} over {input}: lengths are from 1 to {MAX_LEN}"
            );
            let reach = (size - 1) * dilation + 1;
            let (before, output) = match self.padding.map(|padding| padding[axis]) {
                None => {
                    let output = input.div_ceil(stride);
                    ((output.saturating_sub(1) * stride + reach).saturating_sub(input) / 2, output)
                }
                Some([before, after]) => {
                    // As in TensorFlow, a window that is a little too long gives no output.
                    let room = before + input + after;
                    let fits = room + 2 * stride > reach;
                    ensure!(fits, InvalidArgument, "a window of {reach} does not fit in {room}");
                    (before, (room + stride).saturating_sub(reach) / stride)
                }
            };
            Ok(Span { input, size, stride, dilation, before, output })
        };
        Ok(Window { batch: image[0], rows: span(0)?, columns: span(1)? })
    }
}

/// Checks four values of at least `least`.
pub fn four(values: &[i64], least: usize, what: &str) -> Result<[usize; 4]> {
    match <[i64; 4]>::try_from(values).map(|values| values.map(|value| value as usize)) {
        Ok(values) if values.iter().all(|value| (least..=MAX_LEN).contains(value)) => Ok(values),
        _ => bail!(InvalidArgument, "{what} must be 4 of {least} to {MAX_LEN}, not {values:?}"),
    }
}

/// The dimensions of a tensor that must have four.
pub fn dims(tensor: &Tensor, what: &str) -> Result<[usize; 4]> {
    match tensor.shape().try_into() {
        Ok(dims) => Ok(dims),
        Err(_) => bail!(InvalidArgument, "{what} must be 4-dimensional, but is {tensor:?}"),
    }
}

/// A window's geometry along one axis. The window's elements are called taps.
#[derive(Clone, Copy)]
pub struct Span {
    pub input: usize,
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the input.
    pub before: usize,
    pub output: usize,
}

impl Span {
    /// The taps that are not on padding, for output `at`.
    #[inline]
    fn taps(&self, at: usize) -> Range<usize> {
        let reaching = |place: usize| match place.saturating_sub(at * self.stride) {
            distance if self.dilation == 1 => distance.min(self.size),
            distance => distance.div_ceil(self.dilation).min(self.size),
        };
        reaching(self.before)..reaching(self.before + self.input)
    }

    #[inline]
    fn place(&self, at: usize, tap: usize) -> usize {
        at * self.stride + tap * self.dilation - self.before
    }

    /// The length of the input with its padding.
    pub fn padded(&self) -> usize {
        let reach = (self.output - 1) * self.stride + (self.size - 1) * self.dilation + 1;
        reach.max(self.before + self.input)
    }
}

/// Pixels are numbered through the whole batch in row-major order, and taps through the window.
#[derive(Clone, Copy)]
pub struct Window {
    pub batch: usize,
    pub rows: Span,
    pub columns: Span,
}

impl Window {
    pub fn output_dims(&self, channels: usize) -> [usize; 4] {
        [self.batch, self.rows.output, self.columns.output, channels]
    }

    pub fn check_gradient(&self, gradient: &Tensor, channels: usize) -> Result<()> {
        let dims = self.output_dims(channels);
        let fits = gradient.shape() == dims;
        ensure!(fits, InvalidArgument, "the output has the shape {dims:?}, but got {gradient:?}");
        Ok(())
    }

    /// The image, row and column of each output pixel from `first` on. The output must not be
    /// empty.
    #[inline]
    pub fn pixels(&self, first: usize) -> impl Iterator<Item = [usize; 3]> + use<> {
        let rows = self.rows.output;
        let columns = self.columns.output;
        let first = [first / columns / rows, first / columns % rows, first % columns];
        std::iter::successors(Some(first), move |&[image, row, column]| {
            Some(match (row + 1 < rows, column + 1 < columns) {
                (_, true) => [image, row, column + 1],
                (true, false) => [image, row + 1, 0],
                (false, false) => [image + 1, 0, 0],
            })
        })
    }

    /// Calls `visit` with the first tap, the first input pixel and the length of each run of taps
    /// that an output pixel reads. Runs have length 1 unless `merge`.
    #[inline(always)]
    pub fn runs(&self, pixel: [usize; 3], merge: bool, mut visit: impl FnMut(usize, usize, usize)) {
        let [image, row, column] = pixel;
        let Self { rows, columns, .. } = self;
        let across = columns.taps(column);
        if across.is_empty() {
            return;
        }
        let len = if merge && columns.dilation == 1 { across.len() } else { 1 };
        for down in rows.taps(row) {
            let line = (image * rows.input + rows.place(row, down)) * columns.input;
            let mut tap = across.start;
            while tap < across.end {
                visit(down * columns.size + tap, line + columns.place(column, tap), len);
                tap += len;
            }
        }
    }

    /// How many input pixels an output pixel reads.
    pub fn covered(&self, [_, row, column]: [usize; 3]) -> usize {
        self.rows.taps(row).len() * self.columns.taps(column).len()
    }
}
