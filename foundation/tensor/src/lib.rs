//! Tensors as values: a [`DType`], a [`Shape`] and a [`Buffer`], immutable as a [`Tensor`] or
//! writable as a [`TensorMut`]; and TensorFlow's [`DeviceName`]s.
//!
//! Memory comes from an [`Allocator`]. This crate does not know how it is registered or sent.
//! The methods of `Tensor` and `TensorMut` are public API; what only the runtime needs is in [`raw`].
//! [`in_parallel`] shares a large copy or reduction among the rank's cores.

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("tensorlane needs a 64-bit little-endian machine");

mod adopted;
pub mod bits;
mod buffer;
mod copy;
mod device;
mod dtype;
mod heap;
mod parallel;
pub mod rules;
mod shape;
mod shared;
mod strings;
mod tensor;

pub use buffer::{Allocator, Buffer, BufferMut, Heap, Memory, OrHeap, Place};
pub use copy::copy_bytes;
pub use device::DeviceName;
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use parallel::{CopyPermit, copy_threads, in_parallel};
pub use shape::{Fields, Shape};
pub use shared::SharedBytes;
pub use tensor::{Tensor, TensorMut, raw};
