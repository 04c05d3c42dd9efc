//! TensorFlow's resources: variables, queues and TensorArrays, and the containers that name them.
//! They hold only tensors, and know nothing of the executor.

pub mod array;
pub mod elements;
pub mod queue;
mod scope;
pub mod variable;

pub use self::array::Array;
pub use self::queue::{End, Queue};
pub use self::scope::{Containers, Scope};
pub use self::variable::{DeviceTensor, Variable};
