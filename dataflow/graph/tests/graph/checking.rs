use tensorlane_formats::parse_graph;
use tensorlane_graph::Graph;
use tensorlane_tensor::{DType, Heap, Tensor};

use crate::{refused, try_graph, try_plan};

#[test]
fn a_malformed_node_is_named() {
    for (lines, hint) in [
        ("a Const; a Const", "two nodes are named 'a'"),
        ("a:0 Const", "'a:0' is not a valid name"),
        ("b Neg a", "node 'b' (Neg): its input 'a' is not in the graph"),
        ("b NoOp ^a", "its input '^a' is not"),
        ("a Const; b Neg a:1", "node 'b' (Neg): node 'a' (Const) has no output 1"),
        ("a NoOp; b Neg a", "node 'a' (NoOp) has no outputs"),
        ("a Const; b Mul a", "node 'b' (Mul): it has 1 inputs, not 2"),
        ("a Const; b AddN a a N=i:3", "it has 2 inputs, not 3"),
        ("b AddN N=i:0", "'N' must be at least 1"),
        ("a Const; b AddN a N=i:-1", "node 'b' (AddN): attribute 'N' must be a whole number"),
        ("a Const; b Cast a", "node 'b' (Cast): attribute 'SrcT' is missing"),
        ("a Const; b Sum a a", "node 'b' (Sum): input 1 must be int32, but 'a:0' is float32"),
        ("a Const /tusk:1", "node 'a' (Const): '/tusk:1' is not a device name"),
        ("a Split num_split=i:99999999999", "node 'a' (Split) takes the graph past 16777216"),
    ] {
        refused(try_graph(lines), hint);
    }
}

#[test]
fn a_misspelt_attribute_fails_the_steps_that_need_its_node() {
    let lines = "a Const; wrong MatMul a a transpos_b=b:true; newer MatMul a a precision=i:1";
    let hint =
        "node 'wrong' (MatMul): it has no attribute 'transpos_b'; did you mean 'transpose_b'?";
    refused(try_plan(lines, "-> wrong"), hint);
    assert!(try_plan(lines, "-> newer").is_ok());
}

#[test]
fn attributes_are_typed_and_may_be_absent() {
    let graph = try_graph("a Const value=tensor{dtype:3,int_val:7} n=i:-2 new=func{}").unwrap();
    let attrs = &graph.nodes()[0].attrs;
    assert_eq!(attrs.tensor("value", &Heap), Ok(Tensor::scalar(7)));
    assert_eq!((attrs.get("n"), attrs.get_or("flag", true)), (Ok(-2i64), Ok(true)));
    refused(attrs.get_or("n", true), "attribute 'n' must be true or false");
    assert_eq!(Graph::from_def(graph.to_def()).as_ref(), Ok(&graph));
}

#[test]
fn the_interface_is_listed_even_with_unknown_ops_and_dtypes() {
    let graph = try_graph(
        "x Placeholder /task:1 shape=shape{dim{size:-1}dim{size:64}}
         q Const dtype=type:DT_QINT8 value=tensor{dtype:DT_QINT8}
         rate PlaceholderWithDefault odd:7
         odd Mystery x q; last Mystery rate; y Neg x ^gate; gate NoOp",
    )
    .unwrap();
    let inputs = graph.inputs();
    let shown: Vec<_> = inputs.iter().map(|it| (it.to_string(), it.optional)).collect();
    assert_eq!(
        shown,
        [("'x' (float32[?, 64])".into(), false), ("'rate' (float32[...])".into(), true)]
    );
    assert_eq!(inputs[0].device.task, Some(1));
    let outputs: Vec<_> = graph.outputs().into_iter().map(|it| (it.name, it.dtype)).collect();
    assert_eq!(outputs, [("last".into(), None), ("y".into(), Some(DType::F32))]);
}

#[test]
fn in_an_old_graph_an_empty_shape_is_any_shape() {
    for (producer, shape) in [(21, "[...]"), (22, "[]")] {
        let text = format!(
            "versions {{ producer: {producer} }} node {{ name: 'x' op: 'Placeholder'
             attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }}
             attr {{ key: 'shape' value {{ shape {{}} }} }} }}"
        );
        let graph = Graph::from_def(parse_graph(&text).unwrap()).unwrap();
        assert_eq!(graph.inputs()[0].shape.to_string(), shape);
        assert_eq!(Graph::from_def(graph.to_def()), Ok(graph));
    }
}
