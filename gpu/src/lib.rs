//! An NVIDIA [`Gpu`], the [`GpuTensor`]s in its memory, and arithmetic on them in [`math`].
//!
//! All kernels are queued on one compute stream. Copies use other streams and block their caller,
//! who first waits for a [`CudaEvent`], an event on the compute stream; nothing here synchronises the
//! whole device. The driver, NVRTC and cuBLAS are each loaded when first needed. This crate knows
//! nothing of peers or graphs.
#![allow(unsafe_code)]

mod blas;
mod copy;
mod device;
mod driver;
mod launch;
pub mod math;
mod matmul;
mod memory;
mod nvrtc;
mod program;
mod tensor;

pub use copy::Pin;
pub use device::{CudaEvent, Gpu};
pub use driver::{has_driver, visible_gpus};
pub use memory::{Allocation, GpuAllocator, GpuBuffer, IpcHandle};
pub use nvrtc::Nvrtc;
pub use program::Program;
pub use tensor::GpuTensor;
