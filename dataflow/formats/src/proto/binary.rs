//! Messages in protobuf's binary format.

use std::sync::LazyLock;

use prost::Message;
use prost::bytes::Bytes;
use prost_reflect::MessageDescriptor;
use tensorlane_base::Result;
use tensorlane_tensor::{Allocator, Tensor};

use super::generated::{Event, GraphDef, SavedModel};
use super::limits;
use super::schema::{damaged, schema};
use super::tensor::tensor_from_proto;
use crate::read::reserve;

/// Decodes a binary GraphDef, within [`MAX_DEPTH`](super::MAX_DEPTH) and
/// [`MAX_PARTS`](super::MAX_PARTS).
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

/// Decodes any message that `schema` describes, within [`MAX_DEPTH`](super::MAX_DEPTH) and
/// [`MAX_PARTS`](super::MAX_PARTS).
pub fn decode<M: Message + Default>(bytes: Bytes, schema: &MessageDescriptor) -> Result<M> {
    limits::check(&bytes, schema)?;
    M::decode(bytes).map_err(|why| damaged(schema, why))
}

/// Encodes a GraphDef in binary.
pub fn encode_graph(graph: &GraphDef) -> Vec<u8> {
    graph.encode_to_vec()
}
