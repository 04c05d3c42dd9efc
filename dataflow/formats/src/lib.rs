//! File formats: TensorFlow's GraphDef ([`read_graph`], [`parse_graph`], [`proto`]),
//! [`saved_model`] and [`checkpoint`], NumPy's [`npy`], and [`safetensors`].
//!
//! It turns bytes into messages and tensors and back, and trusts none of them. It does not know
//! what a node means.

pub mod checkpoint;
mod graph_file;
pub mod npy;
pub mod proto;
mod read;
pub mod safetensors;
pub mod saved_model;
mod write;

pub use graph_file::{MAX_GRAPH_BYTES, read_graph};
pub use proto::text::parse_graph;
pub use read::{read_bytes, read_text};
pub use write::{TempFile, abandon_writes, os_error, replace as replace_file, track_writes};
