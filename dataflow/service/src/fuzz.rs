//! The fuzz target for gRPC requests.

use prost::Message;
use prost::bytes::Bytes;
use tensorlane_base::Result;
use tensorlane_formats::proto::{
    GraphDef, NodeDef, decode_shared, decode_tensor, encode_graph, tensor_to_proto,
};
use tensorlane_graph::DeviceFilters;
use tensorlane_tensor::{Allocator, BufferMut, Heap, Tensor};

use crate::wire::proto::*;
use crate::wire::{Inbound, PREFIX, Reply, decode, parse_timeout};

/// A few bytes can describe a huge feed. This stands in for the arena's limit, which refuses that
/// in a server.
struct SmallHeap;

impl Allocator for SmallHeap {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        tensorlane_base::ensure!(len <= 1 << 20, ResourceExhausted, "{len} bytes are too many");
        Heap.allocate(len)
    }
}

/// `bytes` are a method, a chunk size, and a gRPC-framed request that is delivered in chunks of
/// that size. Returns whether the request decoded, including its graph or tensors.
pub fn check(bytes: &[u8]) -> bool {
    parse_timeout(&String::from_utf8_lossy(bytes));
    let [method, piece, frame @ ..] = bytes else { return false };
    receive(frame, usize::from(*piece) + 1).and_then(|message| parse(*method, message)).is_ok()
}

fn receive(frame: &[u8], piece: usize) -> Result<Bytes> {
    let mut inbound = Inbound::Empty;
    frame.chunks(piece).try_for_each(|piece| inbound.add(Bytes::copy_from_slice(piece)))?;
    inbound.finish().inspect(|message| assert_eq!(*message, frame[PREFIX..]))
}

fn parse(method: u8, message: Bytes) -> Result<()> {
    let feed = |tensor| decode_tensor(tensor, &SmallHeap).map(drop);
    match method % 7 {
        0 => {
            let request: CreateSessionRequest = decode(message)?;
            DeviceFilters::parse(&request.config.unwrap_or_default().device_filters)?;
            decode_shared(request.graph_def).map(drop)
        }
        1 => decode_shared(decode::<ExtendSessionRequest>(message)?.graph_def).map(drop),
        2 => decode::<RunStepRequest>(message)?.feed.into_iter().try_for_each(|it| feed(it.tensor)),
        3 => decode::<PartialRunSetupRequest>(message).map(drop),
        4 => decode::<MakeCallableRequest>(message).map(drop),
        5 => decode::<RunCallableRequest>(message)?.feed.into_iter().try_for_each(feed),
        _ => DeviceFilters::parse(&decode::<ResetRequest>(message)?.device_filters).map(drop),
    }
}

fn seed(method: u8, request: &impl Message) -> Vec<u8> {
    let frame = Reply::of(request).finish().expect("the request is small").concat();
    [&[method, 10 * method], &frame[..]].concat()
}

/// A request for each method.
pub fn seeds() -> Vec<Vec<u8>> {
    let node = NodeDef { name: "x".into(), op: "NoOp".into(), ..NodeDef::default() };
    let graph = Bytes::from(encode_graph(&GraphDef { node: vec![node], ..GraphDef::default() }));
    let tensors = [Tensor::from_slice([2], &[1f32, 2.0]), Tensor::from_strings([1], &["word"])];
    let tensors = tensors.iter().flatten().map(|it| tensor_to_proto(it).encode_to_vec().into());
    let tensors = Vec::<Bytes>::from_iter(tensors);
    let named = |tensor: &Bytes| NamedTensorProto { name: "x:0".into(), tensor: tensor.clone() };
    let names = || vec!["x:0".to_owned()];
    let filters = || vec!["/job:ps".to_owned(), "/job:worker/task:1/device:CPU:*".to_owned()];
    let watch = DebugTensorWatch {
        node_name: "x".into(),
        debug_ops: vec!["DebugIdentity".into()],
        ..Default::default()
    };
    let debug_options = DebugOptions { debug_tensor_watch_opts: vec![watch], ..Default::default() };
    let options =
        RunOptions { timeout_in_ms: 500, debug_options: Some(debug_options), ..Default::default() };
    let config = ConfigProto { device_filters: filters(), ..Default::default() };
    let callable = CallableOptions { feed: names(), fetch: names(), ..Default::default() };
    let step = RunStepRequest {
        session_handle: "a handle".into(),
        feed: tensors.iter().map(named).collect(),
        fetch: names(),
        options: Some(options),
        request_id: -5,
        ..Default::default()
    };
    vec![
        seed(0, &CreateSessionRequest { graph_def: graph.clone(), config: Some(config) }),
        seed(1, &ExtendSessionRequest { graph_def: graph, ..Default::default() }),
        seed(2, &step),
        seed(3, &PartialRunSetupRequest { feed: names(), fetch: names(), ..Default::default() }),
        seed(4, &MakeCallableRequest { options: Some(callable), ..Default::default() }),
        seed(5, &RunCallableRequest { handle: 1, feed: tensors, ..Default::default() }),
        seed(6, &ResetRequest { container: vec!["ps".into()], device_filters: filters() }),
    ]
}
