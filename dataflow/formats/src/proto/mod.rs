//! TensorFlow's protobuf messages, and their conversion to and from bytes and tensors.

mod limits;
mod tensor;
pub(crate) mod text;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/tensorflow.rs"));
}

use std::sync::LazyLock;

use prost::Message;
use prost::bytes::Bytes;
use prost_reflect::{DescriptorPool, MessageDescriptor};
use tensorlane_base::{Error, Result, error};
use tensorlane_tensor::{Allocator, Tensor};

pub use self::generated::*;
pub use self::limits::{MAX_DEPTH, MAX_PARTS};
pub use self::tensor::{dtype_from_proto, dtype_name, tensor_from_proto, tensor_to_proto};
pub(crate) use self::tensor::{shape_from_proto, shape_to_proto};
use crate::read::reserve;

static SCHEMAS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let schema = include_bytes!(concat!(env!("OUT_DIR"), "/schema.bin"));
    DescriptorPool::decode(schema.as_slice()).expect("build.rs wrote a valid schema")
});

fn schema(name: &str) -> MessageDescriptor {
    SCHEMAS.get_message_by_name(&format!("tensorflow.{name}")).expect("proto/ defines it")
}

/// Decodes a binary GraphDef, within [`MAX_DEPTH`] and [`MAX_PARTS`].
pub fn decode_graph(bytes: &[u8]) -> Result<GraphDef> {
    let mut copy = reserve(bytes.len())?;
    copy.extend_from_slice(bytes);
    decode_shared(copy.into())
}

/// As [`decode_graph`], but the graph's tensors keep slices of `bytes` in place of copies.
pub fn decode_shared(bytes: Bytes) -> Result<GraphDef> {
    decode(bytes, &schema("GraphDef"))
}

pub(crate) fn decode_saved_model(bytes: Bytes) -> Result<SavedModel> {
    decode(bytes, &schema("SavedModel"))
}

/// Decodes one of the debugger's events, within the same limits.
pub fn decode_event(bytes: Vec<u8>) -> Result<Event> {
    decode(bytes.into(), &schema("Event"))
}

/// Decodes a binary TensorProto, within the same limits.
pub fn decode_tensor(bytes: Bytes, memory: &dyn Allocator) -> Result<Tensor> {
    static SCHEMA: LazyLock<MessageDescriptor> = LazyLock::new(|| schema("TensorProto"));
    tensor_from_proto(&decode(bytes, &SCHEMA)?, memory)
}

/// Decodes any message that `schema` describes, within [`MAX_DEPTH`] and [`MAX_PARTS`].
pub fn decode<M: Message + Default>(bytes: Bytes, schema: &MessageDescriptor) -> Result<M> {
    limits::check(&bytes, schema)?;
    M::decode(bytes).map_err(|why| damaged(schema, why))
}

/// Encodes a GraphDef in binary.
pub fn encode_graph(graph: &GraphDef) -> Vec<u8> {
    graph.encode_to_vec()
}

fn damaged(schema: &MessageDescriptor, why: impl std::fmt::Display) -> Error {
    let name = schema.name();
    let article = if schema.name().starts_with('E') { "an" } else { "a" };
    error!(InvalidArgument, "not {article} {name}, or one that is cut short or damaged ({why})")
}
