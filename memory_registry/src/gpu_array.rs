//! A caller's own GPU memory, contiguous or strided, with the stream on which the caller uses it.
#![allow(unsafe_code)]

use std::sync::Arc;

use tensorlane_base::{Result, Wait, ensure};
use tensorlane_gpu::{CudaEvent, GpuAllocator, GpuBuffer, GpuTensor, Stream, Strided};
use tensorlane_tensor::{DType, Shape};

use crate::DeviceArena;
use crate::gaps::{self, Gaps};
use crate::host_array::Layout;

/// `CU_STREAM_LEGACY`, the default stream.
const DEFAULT_STREAM: usize = 1;

/// An array in a GPU's memory, as of the call that it was given to. Clones keep it alive.
///
/// Calls named `enqueue_` must be made by the caller's thread, before that call returns. Whoever makes one
/// must keep the array and the other buffer until the event that it gives.
#[derive(Clone)]
pub struct GpuArray {
    dtype: DType,
    shape: Shape,
    byte_len: usize,
    /// The bytes among which its elements are.
    extent: GpuBuffer,
    first: u64,
    gaps: Option<Gaps>,
    is_writable: bool,
    /// With none, the caller may be using any stream.
    stream: Option<usize>,
    /// Behind the work that the caller had queued, unless that had finished.
    ready: Option<Arc<CudaEvent>>,
}

impl GpuArray {
    /// Another library's array on the GPU of `arena`. `stream` is the `CUstream` that the caller is using,
    /// if that is known.
    ///
    /// # Safety
    ///
    /// The elements must stay in that GPU's memory until `guard` drops, which it may do on any thread. The stream
    /// must be valid until the call that takes the array returns.
    pub unsafe fn of_layout(
        arena: &DeviceArena,
        layout: Layout<'_>,
        stream: Option<usize>,
        guard: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let Layout { first, dtype, dims, strides, unit, is_writable } = layout;
        let gpu = arena.gpu();
        let shape = Shape::from_fn(dims.len(), |axis| dims[axis] as usize)?;
        let byte_len = shape.bytes(dtype)?;
        let gaps = match strides {
            Some(strides) if byte_len > 0 => Gaps::of(dtype, dims, strides, unit)?,
            _ => None,
        };
        let first = first.addr();
        let extent =
            gaps.as_ref().map_or(first..first.wrapping_add(byte_len), |it| it.extent(first));
        ensure!(extent.start <= extent.end, InvalidArgument, "the array reaches past all memory");
        // SAFETY: the caller vouches for the range.
        let extent =
            unsafe { GpuBuffer::borrowed(gpu, extent.start as u64..extent.end as u64, guard) };
        let first = first as u64;
        let mut array =
            Self { dtype, shape, byte_len, extent, first, gaps, is_writable, stream, ready: None };
        array.stream().check_not_capturing()?;
        let ready = match stream {
            Some(_) => array.stream().record()?,
            None => gpu.record_all_streams()?,
        };
        array.ready = ready.map(Arc::new);
        Ok(array)
    }

    /// One of our own tensors, which the compute stream orders.
    pub fn of_tensor(tensor: &GpuTensor) -> Result<Self> {
        let buffer = tensor.buffer();
        Ok(Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().clone(),
            byte_len: buffer.len(),
            extent: buffer.clone(),
            first: buffer.address(),
            gaps: None,
            is_writable: true,
            stream: Some(buffer.gpu().stream()),
            ready: buffer.gpu().compute().record()?.map(Arc::new),
        })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The size of its elements together.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    /// The bytes among which its elements are.
    pub fn extent(&self) -> &GpuBuffer {
        &self.extent
    }

    /// The event behind the work that the caller had queued, unless that had finished.
    pub fn ready(&self) -> Option<&Arc<CudaEvent>> {
        self.ready.as_ref()
    }

    /// Whether that work has finished by now.
    pub fn is_ready(&self) -> Result<bool> {
        self.ready.as_ref().map_or(Ok(true), |event| event.is_complete())
    }

    /// Waits for that work.
    pub fn wait_until_ready(&self, wait: Wait<'_>) -> Result<()> {
        self.ready.as_ref().map_or(Ok(()), |event| event.wait(wait))
    }

    /// Fails unless it can be written.
    pub fn check_destination(&self) -> Result<()> {
        gaps::check_destination(self.is_writable, self.gaps.as_ref())
    }

    /// Its bytes, if they are contiguous and aligned.
    pub fn contiguous(&self) -> Option<&GpuBuffer> {
        let alignment = self.dtype.size().unwrap_or(1).min(8) as u64;
        (self.gaps.is_none() && self.first.is_multiple_of(alignment)).then_some(&self.extent)
    }

    /// The same bytes as peers can read them, if they are contiguous and in `arena`.
    pub fn share(&self, arena: &DeviceArena) -> Option<GpuBuffer> {
        let bytes = self.contiguous()?;
        if bytes.is_borrowed() { arena.exports().find(bytes) } else { Some(bytes.clone()) }
    }

    /// A tensor of its dtype and shape in `buffer`.
    pub fn tensor_in(&self, buffer: GpuBuffer) -> Result<GpuTensor> {
        GpuTensor::of_parts(self.dtype, self.shape.clone(), buffer)
    }

    /// Once the caller's work has finished, a tensor of its elements: the same memory if that is contiguous,
    /// and otherwise a copy. After writing to it, call [`store`](Self::store).
    pub fn load(&self, memory: &dyn GpuAllocator, wait: Wait<'_>) -> Result<GpuTensor> {
        self.wait_until_ready(wait)?;
        if let Some(bytes) = self.contiguous() {
            return self.tensor_in(bytes.clone());
        }
        let packed = memory.allocate_idle(self.byte_len)?;
        self.extent.gpu().run_apart(|stream| self.copy(stream, &packed, true))?;
        self.tensor_in(packed)
    }

    /// Writes `packed` to its first elements, unless it is those. The array must be ready.
    pub fn store(&self, packed: &GpuBuffer) -> Result<()> {
        if packed.address() == self.first {
            return Ok(());
        }
        self.extent.gpu().run_apart(|stream| self.copy(stream, packed, false))
    }

    /// Copies its elements to `packed`, after the caller's earlier work and before its later work.
    pub fn enqueue_pack(&self, packed: &GpuBuffer) -> Result<Option<CudaEvent>> {
        self.enqueue(packed, true)
    }

    /// The same from `packed` to its first elements.
    pub fn enqueue_unpack(&self, packed: &GpuBuffer) -> Result<Option<CudaEvent>> {
        self.enqueue(packed, false)
    }

    fn enqueue(&self, packed: &GpuBuffer, is_packing: bool) -> Result<Option<CudaEvent>> {
        let stream = self.stream();
        let is_on_any = self.stream.is_none();
        if let Some(ready) = self.ready.as_ref().filter(|_| is_on_any) {
            stream.wait_for(ready)?;
        }
        self.copy(stream, packed, is_packing)?;
        let copied = stream.record()?;
        if let Some(copied) = copied.as_ref().filter(|_| is_on_any) {
            copied.precede_all_streams()?;
        }
        Ok(copied)
    }

    fn stream(&self) -> Stream<'_> {
        // SAFETY: the constructors' callers vouch for it while the `enqueue_` calls may be made.
        unsafe { Stream::of_raw(self.extent.gpu(), self.stream.unwrap_or(DEFAULT_STREAM)) }
    }

    fn copy(&self, stream: Stream<'_>, packed: &GpuBuffer, is_packing: bool) -> Result<()> {
        ensure!(packed.len() <= self.byte_len, Internal, "a copy is longer than its array");
        let Some(gaps) = &self.gaps else {
            let own = &self.extent.slice(0..packed.len())?;
            return if is_packing { stream.copy(packed, own) } else { stream.copy(own, packed) };
        };
        let strided = Strided { first: self.first, run: gaps.run, steps: &gaps.steps };
        // SAFETY: that is the array's own layout, and the length has been checked.
        unsafe { strided.copy(stream, packed, is_packing) }
    }
}
