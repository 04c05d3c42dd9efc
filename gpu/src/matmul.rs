//! Batched matrix products, by cuBLAS.

use std::ffi::c_int;
use std::ptr;

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_tensor::DType;

use crate::blas::check;
use crate::math::{Map, broadcast};
use crate::{GpuAllocator, GpuTensor};

const GEMM_DEFAULT: c_int = -1;

/// Multiplies two batches of matrices, broadcasting the batch dimensions. Either may be transposed.
pub fn matmul(
    memory: &dyn GpuAllocator,
    a: &GpuTensor,
    transpose_a: bool,
    b: &GpuTensor,
    transpose_b: bool,
) -> Result<GpuTensor> {
    let mismatch = || error!(InvalidArgument, "cannot multiply the matrices of {a:?} and {b:?}");
    let ((batch_a, &dims_a), (batch_b, &dims_b)) =
        a.shape().split_last_chunk::<2>().zip(b.shape().split_last_chunk()).ok_or_else(mismatch)?;
    let transposed = |[rows, columns]: [usize; 2], transpose| {
        if transpose { [columns, rows] } else { [rows, columns] }
    };
    let [m, k] = transposed(dims_a, transpose_a);
    let [rows_b, n] = transposed(dims_b, transpose_b);
    if k != rows_b || a.dtype() != b.dtype() {
        return Err(mismatch());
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
    let expand_batch = |input: &GpuTensor, dims: [usize; 2]| -> Result<_> {
        let size = dims[0] * dims[1];
        let len = input.shape().elements();
        if len == size || len / size == count {
            return Ok((input.clone(), if len == size { 0 } else { size as i64 }));
        }
        let whole = GpuTensor::scratch(memory, input.dtype(), &[&batch[..], &dims].concat())?;
        Map::COPY.write(&[input], 0.0, &whole).map(|()| (whole, size as i64))
    };
    let (a, stride_a) = expand_batch(a, dims_a)?;
    let (b, stride_b) = expand_batch(b, dims_b)?;
    let fits = [m, n, k, count].iter().all(|&it| c_int::try_from(it).is_ok());
    ensure!(fits, Unimplemented, "cuBLAS takes sides and batches below 2^31, not {out:?}");
    let lda = dims_a[1] as c_int;
    let ldb = dims_b[1] as c_int;
    let m = m as c_int;
    let n = n as c_int;
    let k = k as c_int;
    let count = count as c_int;
    let single = [1f32, 0.0];
    let double = [1f64, 0.0];
    let scalar = |at: usize| match a.dtype() {
        DType::F64 => ptr::from_ref(&double[at]).cast(),
        _ => ptr::from_ref(&single[at]).cast(),
    };
    let alpha = scalar(0);
    let beta = scalar(1);
    let gpu = out.buffer().gpu();
    a.buffer().check_device(gpu).and(b.buffer().check_device(gpu))?;
    let blas = gpu.blas()?;
    let _context = gpu.enter()?;
    // cuBLAS is column-major and we are row-major, so it computes the transpose, B' A'.
    #[rustfmt::skip]
    // SAFETY: the sizes and strides are the three tensors' own, and the scalars are read during the
    // call.
    let status = unsafe {
        (blas.gemm)(
            blas.handle.lock().0, transpose_b.into(), transpose_a.into(), n, m, k,
            alpha, b.buffer().address(), dtype, ldb, stride_b,
            a.buffer().address(), dtype, lda, stride_a,
            beta, out.buffer().address(), dtype, n, i64::from(m) * i64::from(n),
            count, compute, GEMM_DEFAULT,
        )
    };
    check("cublasGemmStridedBatchedEx", status).map(|()| out.clone())
}
