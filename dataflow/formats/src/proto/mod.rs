//! TensorFlow's protobuf messages, and their conversion to and from bytes and tensors.

mod binary;
mod generated;
mod limits;
mod schema;
mod tensor;
pub(crate) mod text;

pub(crate) use self::binary::decode_saved_model;
pub use self::binary::{
    decode, decode_event, decode_graph, decode_shared, decode_tensor, encode_graph,
};
pub use self::generated::*;
pub use self::limits::{MAX_DEPTH, MAX_PARTS};
pub use self::tensor::{dtype_from_proto, dtype_name, tensor_from_proto, tensor_to_proto};
pub(crate) use self::tensor::{shape_from_proto, shape_to_proto};
