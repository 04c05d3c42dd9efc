//! The arithmetic of ops. [`instantiate`] reads a node's attributes once and gives a [`Kernel`],
//! which maps input tensors to output tensors as TensorFlow's CPU kernels do.
//!
//! A kernel runs on its caller's thread, and starts helper threads for large work. Its only state
//! is a random generator's counter. It does not know which node, step or device it serves, so the
//! caller adds those to its errors.

mod args;
mod arithmetic;
pub mod debug;
pub mod gpu;
mod kernel;
mod layers;
mod movement;
mod number;
mod random;
mod table;
pub mod tensors;
mod threads;
mod training;
mod walk;

pub use kernel::{Built, Kernel};
pub use table::instantiate;
