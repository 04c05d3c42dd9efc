//! An NVIDIA [`Gpu`], the [`GpuTensor`]s in its memory, and arithmetic on them in [`math`].
//!
//! That arithmetic is queued on one compute [`Stream`]. Copies and collectives' kernels use other streams
//! and block their caller, who first waits for a [`CudaEvent`] behind the kernels that they depend on.
//! The driver, NVRTC and cuBLAS are each loaded when first needed. This crate knows
//! nothing of peers or graphs.
#![allow(unsafe_code)]

mod blas;
mod combine;
mod copy;
mod device;
mod driver;
mod event;
mod launch;
pub mod math;
mod matmul;
mod memory;
mod nvrtc;
mod program;
mod stream;
mod strided;
mod tensor;

pub use combine::Combine;
pub use copy::Pin;
pub use device::Gpu;
pub use driver::{current_gpu, has_driver, visible_gpus};
pub use event::{CudaEvent, pause};
pub use memory::{Allocation, GpuAllocator, GpuBuffer, IpcHandle};
pub use nvrtc::Nvrtc;
pub use program::Program;
pub use stream::Stream;
pub use strided::Strided;
pub use tensor::GpuTensor;
