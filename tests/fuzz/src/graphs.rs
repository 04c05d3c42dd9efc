//! A client's graph, from its bytes through planning to its kernels.

use std::sync::LazyLock;
use std::time::Duration;

use tensorlane::{Files, Graph, Server, ServerOptions, SessionOptions, World};
use tensorlane_base::{Settings, Wait};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{self, AttrValue, GraphDef, NodeDef, TensorProto};
use tensorlane_rendezvous_rdma::Endpoint;

use crate::files::contents;

static SERVER: LazyLock<Server> = LazyLock::new(|| {
    let settings = Settings { arena_limit: Some(4 << 20), ..Settings::default() };
    let world = World::of_endpoint(Endpoint::join(settings, Wait::FOREVER).unwrap());
    let mut options = ServerOptions::default();
    options.files = Files::Nowhere;
    Server::start(&world, &options).unwrap()
});

/// Runs the graph's last node.
pub fn step(bytes: &[u8]) -> bool {
    let Some(last) = proto::decode_graph(bytes).ok().and_then(|mut it| it.node.pop()) else {
        return false;
    };
    let mut options = SessionOptions::default();
    options.isolated = true;
    options.soft_placement = true;
    let session = Graph::decode(bytes).and_then(|graph| SERVER.session(graph, &options));
    let patience = Duration::from_millis(200);
    session.and_then(|it| it.with_timeout(patience).run(&[], &[], &[&last.name])).is_ok()
}

/// Each case that was recorded for an op, with constants for its inputs; and some whole graphs.
pub fn seeds() -> Vec<Vec<u8>> {
    let graphs = |folder| {
        contents(&[folder], &["pb"]).into_iter().filter_map(|it| proto::decode_graph(&it).ok())
    };
    let cases = graphs("dataflow/kernels/tests/cases").flat_map(|it| it.node).map(with_inputs);
    let whole = graphs("tests/data").chain(graphs("tests/fuzz/seeds"));
    cases.chain(whole).map(|it| proto::encode_graph(&it)).filter(|it| it.len() < 20_000).collect()
}

fn with_inputs(mut case: NodeDef) -> GraphDef {
    let Some(Value::List(inputs)) = case.attr.remove("_inputs").and_then(|it| it.value) else {
        return GraphDef { node: vec![case], ..GraphDef::default() };
    };
    let constant = |(index, tensor): (usize, TensorProto)| {
        let attrs = [("dtype", Value::Type(tensor.dtype)), ("value", Value::Tensor(tensor.into()))];
        let attr = attrs.map(|(name, it)| (name.into(), AttrValue { value: Some(it) })).into();
        NodeDef { name: format!("c{index}"), op: "Const".into(), attr, ..NodeDef::default() }
    };
    let mut node = Vec::from_iter(inputs.tensor.into_iter().enumerate().map(constant));
    case.attr.remove("_outputs");
    let input = node.iter().map(|it| it.name.clone()).collect();
    node.push(NodeDef { name: "case".into(), input, ..case });
    GraphDef { node, ..GraphDef::default() }
}
