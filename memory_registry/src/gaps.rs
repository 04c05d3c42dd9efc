//! The layout of a strided array, and copying between that and row-major order.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use smallvec::SmallVec;
use tensorlane_base::{Result, ensure};
use tensorlane_tensor::DType;

/// How an array that is not contiguous is laid out.
#[derive(Clone)]
pub struct Gaps {
    /// The length and the step in bytes of each dimension that has gaps, from the innermost.
    pub steps: SmallVec<[(usize, isize); 2]>,
    /// The contiguous bytes between two gaps.
    pub run: usize,
}

impl Gaps {
    /// Those of an array that has elements, if it has any. Its shape has been checked.
    #[inline]
    pub fn of(
        dtype: DType,
        dims: &[isize],
        strides: &[isize],
        unit: usize,
    ) -> Result<Option<Self>> {
        /// No process has more addresses than this.
        const MOST_BYTES: usize = 1 << 57;

        let mut run = dtype.size().unwrap_or(1);
        let mut steps = SmallVec::new();
        let mut reach = 0usize;
        for (&count, &stride) in dims.iter().zip(strides).rev().filter(|&(&count, _)| count > 1) {
            let count = count as usize;
            let step = stride.saturating_mul(unit as isize);
            reach = reach.saturating_add(step.unsigned_abs().saturating_mul(count - 1));
            match steps.is_empty() && step == run as isize {
                true => run *= count,
                false => steps.push((count, step)),
            }
        }
        ensure!(
            reach < MOST_BYTES,
            InvalidArgument,
            "the strides {strides:?} reach past all memory"
        );
        Ok((!steps.is_empty()).then_some(Self { steps, run }))
    }

    /// False if each axis steps past all of the axes with smaller steps, as in any slice or transpose.
    pub fn may_overlap(&self) -> bool {
        if let [(_, step)] = self.steps[..] {
            return step.unsigned_abs() < self.run;
        }
        let axes = self.steps.iter().map(|&(count, step)| (step.unsigned_abs(), count));
        let mut axes = SmallVec::<[_; 4]>::from_iter(axes);
        axes.sort_unstable();
        let mut extent = self.run;
        axes.into_iter().any(|(step, count)| {
            let overlaps = step < extent;
            extent = extent.saturating_add(step.saturating_mul(count.saturating_sub(1)));
            overlaps
        })
    }

    /// The addresses among which the elements are, if the first is at `first`.
    pub fn extent(&self, first: usize) -> Range<usize> {
        let mut extent = first..first + self.run;
        for &(count, step) in &self.steps {
            let reach = step.wrapping_mul(count as isize - 1);
            extent.start = extent.start.wrapping_add_signed(reach.min(0));
            extent.end = extent.end.wrapping_add_signed(reach.max(0));
        }
        extent
    }
}

/// Fails unless an array with these properties can be written.
#[inline]
pub fn check_destination(is_writable: bool, gaps: Option<&Gaps>) -> Result<()> {
    ensure!(is_writable, InvalidArgument, "the destination is read-only");
    ensure!(
        !gaps.is_some_and(Gaps::may_overlap),
        InvalidArgument,
        "the destination's strides let its elements share memory, as a broadcast's do"
    );
    Ok(())
}

/// Copies `len` bytes of an array's elements, from byte `start` in row-major order, to `packed` if `OUT` and
/// otherwise from there. The two may overlap.
///
/// # Safety
///
/// `array` must be the first element of an array that has these `gaps` and those bytes, `packed` must point
/// to as many, and whichever is written must allow that.
pub unsafe fn copy<const OUT: bool>(
    array: *mut u8,
    gaps: Option<&Gaps>,
    start: usize,
    mut packed: *mut u8,
    mut len: usize,
) {
    let steps = gaps.map_or(&[(1, 0)][..], |gaps| &gaps.steps);
    let run = gaps.map_or(start + len, |gaps| gaps.run).max(1);
    let (count, step) = steps[0];
    let mut index = start / run;
    let mut skipped = start % run;
    while len > 0 {
        let place = |(rest, at): (usize, *mut u8), &(count, step): &(usize, isize)| {
            (rest / count, at.wrapping_offset((rest % count) as isize * step))
        };
        let first = steps.iter().fold((index, array), place).1.wrapping_add(skipped);
        // Either a part of one run, or whole runs up to the end of their row.
        let (runs, bytes) = match skipped > 0 || len < run {
            true => (1, len.min(run - skipped)),
            false => ((len / run).min(count - index % count), run),
        };
        let mut each = |bytes: usize| {
            for number in 0..runs as isize {
                let at = first.wrapping_offset(number * step);
                // SAFETY: `at` is in a run of the array's, and `packed` moves through `len` bytes.
                unsafe {
                    if OUT { ptr::copy(at, packed, bytes) } else { ptr::copy(packed, at, bytes) }
                };
                packed = packed.wrapping_add(bytes);
            }
        };
        // With a constant, the copy of an element is one instruction.
        match bytes {
            1 => each(1),
            2 => each(2),
            4 => each(4),
            8 => each(8),
            _ => each(bytes),
        }
        len -= runs * bytes;
        index += runs;
        skipped = 0;
    }
}
