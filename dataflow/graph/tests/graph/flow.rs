//! Loops, functions and state.

use tensorlane_formats::parse_graph;
use tensorlane_graph::{Graph, Plan, Policy, Signature, Target};
use tensorlane_tensor::DeviceName;

use crate::{plan_on, refused, try_graph, try_plan};

/// Squares `x` on task 1 until it is large. `w` is the same in every iteration.
const LOOP: &str = "x Placeholder; w Const /task:0
    in Enter x frame_name=s:'f'; limit Enter w frame_name=s:'f' is_constant=b:true
    head Merge in next N=i:2 /task:0; go GreaterEqual limit head /task:0; test LoopCond go
    fork Switch head test; out Exit fork; body Mul fork:1 limit /task:1; next NextIteration body";

fn device_of(plan: &Plan, node: &str) -> usize {
    plan.partitions.iter().find(|part| part.graph.find(node).is_some()).unwrap().device
}

#[test]
fn a_loops_constant_crosses_once_and_its_condition_in_every_iteration() {
    let plan = try_plan(LOOP, "x -> out").unwrap();
    let mut edges: Vec<_> =
        plan.edges.iter().map(|it| format!("{} {}>{}", it.name, it.from, it.to)).collect();
    edges.sort();
    assert_eq!(edges, ["^_Loop_1/Merge 1>0", "body:0 1>0", "fork:1 0>1", "test:0 0>1", "w:0 0>1"]);
    assert!(
        plan.partitions
            .iter()
            .all(|part| Graph::from_def(part.graph.to_def()).as_ref() == Ok(&part.graph))
    );
}

#[test]
fn a_malformed_loop_is_refused() {
    for (more, request, hint) in [
        ("", "x -> body", "cannot fetch 'body:0', which is in the loop 'f'"),
        ("", "x limit -> out", "node 'go' (GreaterEqual): it has an input outside any loop and"),
        ("y Mul out body", "x -> y", "node 'y' (Mul): it has an input"),
        ("y Exit x", "x -> y", "node 'y' (Exit): it is in no loop"),
        ("y Neg in; z Exit y", "x -> z out", "reads node 'in' (Enter), which only a Merge may"),
        ("y Mul head next", "x -> ^y", "reads node 'next' (NextIteration), which only"),
        ("y LoopCond go", "x -> ^y out", "the loop 'f' has another"),
    ] {
        refused(try_plan(&format!("{LOOP}; {more}"), request), hint);
    }
    let nested: String =
        (0..40).map(|n| format!("; n{} Enter n{n} frame_name=s:'f'", n + 1)).collect();
    refused(try_plan(&format!("n0 Const {nested}"), "-> ^n40"), "nested more than 32 deep");
}

#[test]
fn whatever_uses_a_variable_goes_to_it_and_it_stays_where_it_was() {
    let lines = "v VarHandleOp /task:1; h Identity v T=type:DT_RESOURCE; r ReadVariableOp h /task:2
        free VariableV2; c Const /task:2; set Assign free c /task:2
        u VarHandleOp /task:2; both ResourceApplyMomentum v u c c c";
    let plan = try_plan(lines, "-> r set").unwrap();
    assert_eq!(["r", "set"].map(|node| device_of(&plan, node)), [1, 0]);
    assert_eq!(plan.pinned, [("v".into(), 1), ("free".into(), 0)]);
    let devices = [0, 1, 2].map(|task| DeviceName::cpu("worker", task));
    let pinned = [("free".into(), 1)].into_iter().collect();
    let target = Target { devices: &devices, pinned: Some(&pinned), ..Target::default() };
    assert_eq!(device_of(&plan_on(lines, "-> set", &target).unwrap(), "set"), 1);
    refused(try_plan(lines, "-> ^both"), "which are on different devices");
}

#[test]
fn soft_placement_gives_up_only_the_kind_of_device() {
    let devices = [0, 1].map(|task| DeviceName::cpu("worker", task));
    let target =
        Target { devices: &devices, soft: true, policy: Policy::Client, ..Target::default() };
    let plan = plan_on("a Const /task:1/gpu:0; b Neg a", "-> b", &target).unwrap();
    assert_eq!(["a", "b"].map(|node| device_of(&plan, node)), [1, 0]);
    refused(plan_on("a Const /task:2/gpu:0", "-> a", &target), "asks for the device /task:2");
}

/// A function from `x` to `y`, with nodes as `name op input`.
fn function(name: &str, nodes: &[&str], result: &str) -> String {
    let node = |line: &&str| {
        let [name, op, input] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        format!(
            "node_def {{ name: '{name}' op: '{op}' input: '{input}' attr {{ key: 'T' value {{ type: DT_FLOAT }} }} }}"
        )
    };
    let args = "input_arg { name: 'x' type: DT_FLOAT } output_arg { name: 'y' type: DT_FLOAT }";
    let nodes: String = nodes.iter().map(node).collect();
    format!(
        "function {{ signature {{ name: '{name}' {args} }} {nodes} ret {{ key: 'y' value: '{result}' }} }}"
    )
}

fn call_first(functions: &str) -> tensorlane_base::Result<Plan> {
    let mut graph = try_graph("x Const; y f0 x /task:1")?;
    graph.extend(parse_graph(&format!("library {{ {functions} }}"))?)?;
    let devices = [0, 1].map(|task| DeviceName::cpu("worker", task));
    let signature = Signature { fetches: vec!["y".into()], ..Signature::default() };
    tensorlane_graph::plan(&graph, &signature, &Target { devices: &devices, ..Target::default() })
}

#[test]
fn a_functions_nodes_take_its_callers_name_and_device() {
    let plan = call_first(
        &(function("f0", &["a f1 x"], "a:y:0") + &function("f1", &["b Neg x"], "b:y:0")),
    );
    assert_eq!(device_of(&plan.unwrap(), "y/a/b"), 1);
}

#[test]
fn a_malformed_or_vast_function_is_refused() {
    for (nodes, result, hint) in [
        (&["a Neg x"][..], "b:y:0", "node 'y' (f0): function 'f0': it has no node 'b'"),
        (&["a Neg x"], "a:y:1", "has no output 1"),
        (&["a Neg x", "a Neg x"], "x", "two nodes are named 'a'"),
        (&["a Neg a:y:0"], "a:y:0", "cycle"),
        (&["a Mul x"], "a:z:0", "it has 1 inputs, not 2"),
        (&["a Mystery x"], "a:z:0", "unknown ops: Mystery (node 'y/a')"),
        (&["a _Retval x"], "x", "unknown op"),
    ] {
        refused(call_first(&function("f0", nodes, result)), hint);
    }
    let chain = |count: usize, calls: &[&str]| -> String {
        let link = |n: usize| {
            let nodes: Vec<_> = calls.iter().map(|name| format!("{name} f{} x", n + 1)).collect();
            function(&format!("f{n}"), &Vec::from_iter(nodes.iter().map(String::as_str)), "a:y:0")
        };
        (0..count).map(link).collect()
    };
    refused(call_first(&chain(200, &["a"])), "nested more than 100 deep");
    refused(call_first(&chain(60, &["a", "b"])), "come to more than");
}

#[test]
fn a_graph_that_cannot_grow_stays_as_it_was() {
    let mut graph = try_graph("a Const").unwrap();
    let before = graph.clone();
    refused(
        graph.extend(parse_graph("node { name: 'b' op: 'NoOp' input: '^c' }").unwrap()),
        "'^c'",
    );
    assert_eq!(graph, before);
}
