//! Ops that keep state or change variables, against what `scripts/tensorflow/record_calls.py`
//! recorded.

mod large;

use tensorlane_base::Result;
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{self, AttrValue, NodeDef};
use tensorlane_graph::Graph;
use tensorlane_kernels::{Kernel, instantiate};
use tensorlane_tensor::{Allocator, DType, Heap, Tensor, raw};

use super::cases::{graph_of, tensors};
use super::{Dirty, agree, awkward, show};

struct Call {
    node: NodeDef,
    inputs: Vec<Tensor>,
    /// How many of the inputs are variables. They come first.
    variables: usize,
    /// How many of a call's results are recorded.
    results: usize,
    /// The results and then the variables, after each call that succeeds.
    outputs: Vec<Tensor>,
    /// The status code of the call that fails.
    error: Option<i64>,
}

fn calls() -> Vec<Call> {
    let call = |mut node: NodeDef| {
        let inputs = tensors(&mut node, "_inputs");
        let outputs = tensors(&mut node, "_outputs");
        let mut take = |name| node.attr.remove(name).and_then(|attr| attr.value);
        let number = |value| if let Some(Value::I(number)) = value { Some(number) } else { None };
        let variables = number(take("_variables")).unwrap();
        let error = number(take("_error"));
        let results = number(take("_results")).unwrap_or(0) as usize;
        Call { node, inputs, variables: variables as usize, results, outputs, error }
    };
    let recorded = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/calls/recorded.pb");
    let file = std::fs::read(std::env::var_os("OP_CALLS").unwrap_or(recorded.into())).unwrap();
    proto::decode_graph(&file).unwrap().node.into_iter().map(call).collect()
}

fn node<'a>(op: &str, attrs: impl IntoIterator<Item = (&'a str, Value)>) -> NodeDef {
    let attr = |(name, value): (&str, _)| (name.into(), AttrValue { value: Some(value) });
    NodeDef { op: op.into(), attr: attrs.into_iter().map(attr).collect(), ..NodeDef::default() }
}

fn dtype(dtype: DType) -> Value {
    Value::Type(dtype as i32)
}

fn build(def: &NodeDef, inputs: &[Tensor], variables: usize) -> Result<Box<dyn Kernel>> {
    let handles = ["Resource", "Variable", "Rng"].iter().any(|it| def.op.contains(it));
    let variable = if handles { "VarHandleOp" } else { "VariableV2" };
    let ops = (0..).map(|at| if at < variables { variable } else { "Placeholder" });
    let graph = Graph::from_def(graph_of(def, ops.zip(inputs.iter().map(Tensor::dtype))))?;
    instantiate(&graph.nodes()[inputs.len()], &Heap)
}

/// Gives the results and then the variables, which a failure must leave as they were.
fn call(
    kernel: &dyn Kernel,
    inputs: &[Tensor],
    variables: usize,
    memory: &dyn Allocator,
) -> Result<Vec<Tensor>> {
    let mut places = inputs.to_vec();
    let mut outputs = Vec::new();
    std::hint::black_box(kernel.cost(inputs));
    let result = kernel.run(&mut places, memory, &mut outputs);
    assert!(result.is_ok() || places[..variables] == inputs[..variables], "{result:?}");
    outputs.extend(places.drain(..variables));
    result.map(|()| outputs)
}

#[test]
fn two_calls_match_tensorflow() {
    let mut failures = Vec::new();
    for Call { node, inputs, variables, results, outputs, error } in calls() {
        let mut current = inputs.clone();
        let mut got = Vec::new();
        let result = build(&node, &inputs, variables).and_then(|kernel| {
            for _ in 0..2 {
                let mut all = call(&*kernel, &current, variables, &Dirty(1 << 20))?;
                all.drain(results..all.len() - variables);
                got.extend(all);
                current[..variables].clone_from_slice(&got[got.len() - variables..]);
            }
            Ok(())
        });
        let close = |(a, b): (&Tensor, &Tensor)| agree(&node.op, a, b);
        let same = got.len() == outputs.len() && got.iter().zip(&outputs).all(close);
        if !same || result.as_ref().err().map(|it| it.kind() as i64) != error {
            let [inputs, got, want] = [&inputs, &got, &outputs].map(|it| show(it));
            let NodeDef { op, attr, .. } = node;
            failures.push(format!(
                "{op} {attr:?}\n  of {inputs:?}\n  is {result:?} {got:?}\n  not {error:?} {want:?}"
            ));
        }
    }
    assert!(failures.is_empty(), "{} cases differ:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn no_input_panics_and_no_failure_changes_a_variable() {
    let mut tried = 0;
    let mut accepted = 0;
    for Call { node, inputs, variables, .. } in calls() {
        let Ok(kernel) = build(&node, &inputs, variables) else { continue };
        let mut attempt = |inputs: &[Tensor], memory| {
            accepted += usize::from(call(&*kernel, inputs, variables, &Dirty(memory)).is_ok());
            tried += 1;
        };
        attempt(&inputs, 0);
        for (at, input) in inputs.iter().enumerate() {
            for variant in awkward(input) {
                // Alone, and in place of every input that is shaped alike.
                let mut changed = inputs.clone();
                changed[at] = variant.clone();
                attempt(&changed, 1 << 16);
                let alike =
                    |it: &&mut Tensor| (it.dtype(), it.shape()) == (input.dtype(), input.shape());
                changed.iter_mut().filter(alike).for_each(|it| *it = variant.clone());
                attempt(&changed, 1 << 16);
            }
        }
    }
    assert!(accepted * 20 > tried, "only {accepted} of {tried} got past the checks");
}

#[test]
fn a_variable_changes_in_place_unless_it_is_held() {
    let filled = |value: f32| Tensor::from_slice([100], &[value; 100]).unwrap();
    let mut inputs =
        [filled(1.0), filled(0.0), Tensor::scalar(2f32), filled(1.0), Tensor::scalar(0f32)];
    let def = node("ResourceApplyMomentum", [("T", dtype(DType::F32))]);
    let kernel = build(&def, &inputs, 2).unwrap();
    let address = raw::buffer(&inputs[0]).as_ptr();
    kernel.run(&mut inputs, &Dirty(0), &mut Vec::new()).unwrap();
    assert_eq!((&inputs[0], raw::buffer(&inputs[0]).as_ptr()), (&filled(-1.0), address));

    let held = inputs[1].clone();
    inputs[3] = filled(3.0);
    assert!(kernel.run(&mut inputs, &Dirty(0), &mut Vec::new()).is_err());
    assert_eq!(inputs[..2], [filled(-1.0), filled(1.0)]);
    kernel.run(&mut inputs, &Heap, &mut Vec::new()).unwrap();
    assert_eq!([&inputs[0], &inputs[1], &held], [&filled(-7.0), &filled(3.0), &filled(1.0)]);
}

#[test]
fn unseeded_nodes_draw_different_numbers() {
    let def = node("RandomUniform", [("T", dtype(DType::I32)), ("dtype", dtype(DType::F64))]);
    let shape = [Tensor::from_slice([1], &[4]).unwrap()];
    let draw = || call(&*build(&def, &shape, 0).unwrap(), &shape, 0, &Heap).unwrap();
    assert_ne!(draw(), draw());
}
