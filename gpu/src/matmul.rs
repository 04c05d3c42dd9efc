//! Batched matrix products, by cuBLAS.

use std::ffi::c_int;
use std::ptr;

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_tensor::DType;

use crate::blas::check;
use crate::math::{Map, broadcast};
use crate::{GpuAllocator, GpuTensor};

const ANY_ALGORITHM: c_int = -1;

/// Multiplies two batches of matrices, broadcasting the batch dimensions. Either may be transposed.
pub fn matmul(
    memory: &dyn GpuAllocator,
    (a, turn_a): (&GpuTensor, bool),
    (b, turn_b): (&GpuTensor, bool),
) -> Result<GpuTensor> {
    let unfit = || error!(InvalidArgument, "cannot multiply the matrices of {a:?} and {b:?}");
    let ((batch_a, &sides_a), (batch_b, &sides_b)) =
        a.shape().split_last_chunk::<2>().zip(b.shape().split_last_chunk()).ok_or_else(unfit)?;
    let turned =
        |[rows, columns]: [usize; 2], turn| if turn { [columns, rows] } else { [rows, columns] };
    let [m, k] = turned(sides_a, turn_a);
    let [same, n] = turned(sides_b, turn_b);
    if k != same || a.dtype() != b.dtype() {
        return Err(unfit());
    }
    // cudaDataType, and cublasComputeType_t.
    let (dtype, compute) = match a.dtype() {
        DType::F16 => (2, 68),
        DType::BF16 => (14, 68),
        DType::F32 => (0, 68),
        DType::F64 => (1, 70),
        other => bail!(InvalidArgument, "a GPU does not multiply matrices of {other}"),
    };
    let batch = broadcast(&[batch_a, batch_b])?;
    let out = GpuTensor::scratch(memory, a.dtype(), &[&batch[..], &[m, n]].concat())?;
    if k == 0 || out.buffer().len() == 0 {
        return out.buffer().enqueue_zeros().map(|()| out);
    }
    let count = out.shape().elements() / (m * n);
    // cuBLAS takes one stride for a batch, so each input must be a single matrix or a full batch.
    let spread = |input: &GpuTensor, sides: [usize; 2]| -> Result<_> {
        let size = sides[0] * sides[1];
        let len = input.shape().elements();
        if len == size || len / size == count {
            return Ok((input.clone(), if len == size { 0 } else { size as i64 }));
        }
        let whole = GpuTensor::scratch(memory, input.dtype(), &[&batch[..], &sides].concat())?;
        Map::COPY.write(&[input], 0.0, &whole).map(|()| (whole, size as i64))
    };
    let (a, stride_a) = spread(a, sides_a)?;
    let (b, stride_b) = spread(b, sides_b)?;
    let fits = [m, n, k, count].iter().all(|&it| c_int::try_from(it).is_ok());
    ensure!(fits, Unimplemented, "cuBLAS takes sides and batches below 2^31, not {out:?}");
    let [row_a, row_b, m, n, k, count] =
        [sides_a[1], sides_b[1], m, n, k, count].map(|it| it as c_int);
    let single = [1f32, 0.0];
    let double = [1f64, 0.0];
    let [one, zero] = [0, 1].map(|at| match a.dtype() {
        DType::F64 => ptr::from_ref(&double[at]).cast(),
        _ => ptr::from_ref(&single[at]).cast(),
    });
    let gpu = out.buffer().gpu();
    a.buffer().check_home(gpu).and(b.buffer().check_home(gpu))?;
    let blas = gpu.blas()?;
    let _entered = gpu.enter()?;
    // cuBLAS is column-major and we are row-major, so it computes the transpose, B' A'.
    #[rustfmt::skip]
    // SAFETY: the sizes and strides are the three tensors' own, and the scalars are read during the
    // call.
    let status = unsafe {
        (blas.gemm)(
            blas.session.lock().0, turn_b.into(), turn_a.into(), n, m, k,
            one, b.buffer().address(), dtype, row_b, stride_b,
            a.buffer().address(), dtype, row_a, stride_a,
            zero, out.buffer().address(), dtype, n, i64::from(m) * i64::from(n),
            count, compute, ANY_ALGORITHM,
        )
    };
    check("cublasGemmStridedBatchedEx", status).map(|()| out.clone())
}
