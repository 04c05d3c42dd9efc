//! Copying between a strided array on a GPU and row-major order.

use tensorlane_base::{Result, ensure};
use tensorlane_tensor::DType;

use crate::program::Template;
use crate::{GpuBuffer, Program, Stream};

/// The most axes in the kernel, one of which is the contiguous run.
const MAX_AXES: usize = 16;
/// The words that it can copy, by the logarithm of their size.
const WORDS: [DType; 4] = [DType::U8, DType::U16, DType::U32, DType::U64];

/// Where a strided array's elements are.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    /// The address of the element whose indexes are all 0.
    pub first: u64,
    /// The contiguous bytes between two gaps.
    pub run: usize,
    /// The length and the step in bytes of each axis that has gaps, from the innermost.
    pub steps: &'a [(usize, isize)],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Axis {
    len: usize,
    stride: isize,
}

#[repr(C)]
#[derive(Default)]
struct Params {
    array: u64,
    packed: u64,
    len: usize,
    axes: usize,
    is_packing: u64,
    axis: [Axis; MAX_AXES],
}

impl Strided<'_> {
    /// The kernels that it may launch.
    pub fn programs() -> [Program; 4] {
        WORDS.map(|word| Program {
            formula: "a",
            template: Template::Strided,
            inputs: [word][..].into(),
            output: word,
        })
    }

    /// Queues a copy of its first elements to `packed` if it `is_packing`, and otherwise from there.
    ///
    /// # Safety
    ///
    /// It must describe memory of the stream's GPU, with at least as many bytes as `packed`.
    pub unsafe fn copy(
        self,
        stream: Stream<'_>,
        packed: &GpuBuffer,
        is_packing: bool,
    ) -> Result<()> {
        let Self { first, run, steps } = self;
        let most = MAX_AXES - 1;
        ensure!(
            steps.len() <= most,
            Unimplemented,
            "a GPU's array has at most {most} strided axes"
        );
        let sizes = [first, packed.address(), run as u64, packed.len() as u64];
        let all = sizes.into_iter().chain(steps.iter().map(|it| it.1 as u64));
        let shift = all.fold(8, |bits, it| bits | it).trailing_zeros();
        let mut params = Params {
            array: first,
            packed: packed.address(),
            len: packed.len() >> shift,
            axes: steps.len() + 1,
            is_packing: is_packing.into(),
            ..Params::default()
        };
        params.axis[0] = Axis { len: run >> shift, stride: 1 };
        for (axis, &(len, step)) in params.axis[1..].iter_mut().zip(steps) {
            *axis = Axis { len, stride: step >> shift };
        }
        // SAFETY: the parameters have the kernel's layout, and the caller vouches for the array.
        unsafe { stream.launch(&Self::programs()[shift as usize], params.len, params) }
    }
}
