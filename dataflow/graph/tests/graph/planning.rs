use std::fmt::Write;

use tensorlane_base::ErrorKind;
use tensorlane_graph::{Graph, Plan, ops};

use crate::{refused, try_plan};

/// Plans, and checks what an executor relies on.
fn plan(lines: &str, request: &str) -> Plan {
    let plan = try_plan(lines, request).unwrap();
    let mut ends = vec![Vec::new(); plan.edges.len()];
    for part in &plan.partitions {
        assert!(Graph::from_def(part.graph.to_def()).unwrap() == part.graph);
        for (id, node) in part.graph.nodes().iter().enumerate() {
            let needs = node.inputs.iter().map(|input| input.node).chain(node.controls.clone());
            assert!(needs.max().is_none_or(|last| last < id));
            let number = |name| node.attrs.get::<usize>(name).unwrap();
            match &*node.op {
                ops::SEND => ends[number("edge")].insert(0, (part.device, number("peer"))),
                ops::RECV => ends[number("edge")].push((number("peer"), part.device)),
                ops::ARG | ops::RETVAL => assert_eq!(part.device, 0),
                op => assert_ne!(op, ops::PLACEHOLDER),
            }
        }
    }
    assert!(plan.edges.iter().zip(ends).all(|(edge, ends)| ends == [(edge.from, edge.to); 2]));
    plan
}

/// The user's nodes on each device that has a partition.
fn homes(plan: &Plan) -> String {
    let parts = plan.partitions.iter().map(|part| {
        let own = part.graph.nodes().iter().filter(|node| !node.op.starts_with('_'));
        own.fold(format!("{}:", part.device), |text, node| text + " " + &node.name)
    });
    parts.collect::<Vec<_>>().join("; ")
}

fn edges(plan: &Plan) -> Vec<String> {
    plan.edges.iter().map(|edge| format!("{} {}>{}", edge.name, edge.from, edge.to)).collect()
}

const SPLIT: &str = "x Placeholder; a Neg x /task:0; axis Const dtype=type:DT_INT32
    s Split axis a num_split=i:2 /task:1; out AddN s s:1 s:0 N=i:3 /task:0; far Mul s s /task:2";

#[test]
fn a_tensor_crosses_once_to_each_device() {
    let plan = plan(SPLIT, "x -> out a x out far s:1");
    assert_eq!(homes(&plan), "0: a out; 1: axis s; 2: far");
    assert_eq!(edges(&plan), ["a:0 0>1", "s:0 1>0", "s:1 1>0", "s:0 1>2", "far:0 2>0"]);
    let retvals = plan.partitions[0].graph.nodes().iter().filter(|node| node.op == ops::RETVAL);
    assert!(retvals.map(|node| node.attrs.get::<usize>("index").unwrap()).eq(0..6));
}

#[test]
fn a_feed_cuts_off_what_is_above_it() {
    let cut = plan(SPLIT, "a s:1 -> out s:0");
    assert_eq!(homes(&cut), "0: out; 1: axis s");
    assert_eq!(edges(&cut), ["a:0 0>1", "s:0 1>0"]);
    let idle = plan(SPLIT, "s:0 s:1 x -> out");
    assert_eq!((homes(&idle), idle.edges.len(), idle.feeds.len()), ("0: out".into(), 0, 3));
    assert_eq!(homes(&plan(SPLIT, "->")), "0:");
}

#[test]
fn control_edges_cross_once_too() {
    let lines = "x Placeholder; c Const /task:1; a NoOp ^c ^c ^x /task:2; b Neg c ^c /task:2";
    let plan = plan(lines, "x -> ^a ^b ^x");
    assert_eq!(homes(&plan), "0:; 1: c; 2: a b");
    assert_eq!(edges(&plan), ["^c 1>2", "c:0 1>2"]);
    let send = &plan.partitions[1].graph.nodes()[1];
    let waiter = &plan.partitions[2].graph.nodes()[1];
    assert_eq!((&*send.op, send.inputs.len(), &send.controls[..]), (ops::SEND, 0, &[0][..]));
    assert_eq!((&*waiter.name, &waiter.controls[..]), ("a", &[0][..]));
}

#[test]
fn nodes_go_where_they_ask_or_beside_their_neighbours() {
    for (lines, request, expected) in [
        ("a Const /job:worker/task:2/cpu:0; b Neg a /device:CPU:*", "-> b", "0:; 2: a b"),
        ("a Const; b Neg a", "-> b", "0: a b"),
        ("w Const; read Identity w; y Neg read /task:1; z Neg read", "-> y z", "0:; 1: w read y z"),
        ("a Const /task:2; w Const; y Mul w a", "-> y", "0:; 2: w a y"),
        ("x Placeholder /task:1; y Neg x", "x -> y", "0:; 1: y"),
        ("a Const /task:1; b NoOp ^a", "-> ^b", "0:; 1: a b"),
        (
            "a Const /task:1; v Const /task:2; b Neg a _class=list{s:'loc:@v'}",
            "-> b",
            "0:; 1: a; 2: b",
        ),
        ("a Const _class=list{s:['loc:@b','loc:@gone']}; b Const /task:1", "-> a", "0:; 1: a"),
        ("a Const; unused Const /gpu:0", "-> a", "0: a"),
    ] {
        assert_eq!(homes(&plan(lines, request)), expected, "{lines}");
    }
}

#[test]
fn generated_names_avoid_the_users() {
    let lines =
        "_Arg_0 Placeholder; _Recv_0 Neg _Arg_0 /task:1; _Recv_0_ Neg _Recv_0; _Retval_0 Const";
    let plan = plan(lines, "_Arg_0 -> _Recv_0_ _Retval_0");
    assert_eq!(homes(&plan), "0: _Retval_0; 1: _Recv_0 _Recv_0_");
}

#[test]
fn a_request_that_cannot_run_says_why() {
    let two = "x Placeholder shape=shape{dim{size:3}}; y Placeholder; z Mul x y; n NoOp";
    for (lines, request, hint) in [
        (two, "-> z", "missing feed for 'x' (float32[3]), 'y' (float32[...])"),
        (two, "-> w", "cannot fetch 'w': no node has that name; the graph's outputs are z, n"),
        (two, "w ->", "cannot feed 'w': no node has that name; the graph's inputs are x, y"),
        (two, "-> ^w", "cannot run 'w'"),
        (two, "-> n", "cannot fetch 'n': node 'n' (NoOp) has no outputs"),
        (two, "-> z:1", "has no output 1; its last is 0"),
        (two, "x x:0 ->", "'x:0' is fed twice"),
        ("a Neg b; b Neg c; c Neg b", "-> a", "cycle: node 'b' (Neg)"),
        ("a NoOp ^a", "-> ^a", "cycle: node 'a'"),
        (
            "a Const /task:3",
            "-> a",
            "node 'a' (Const) asks for the device /task:3, but the devices",
        ),
        ("a Const /task:3", "-> a", "start more ranks"),
        ("a Const /gpu:0", "-> a", "are /job:worker/replica:0/task:0/device:CPU:0, /job:worker"),
        ("a Const /task:1; b Neg a /task:2 _class=list{s:'loc:@a'}", "-> b", "colocated"),
        ("a Const dtype=type:DT_QINT8", "-> a", "node 'a' (Const): the dtype"),
        ("v VarHandleOp", "-> v", "cannot fetch 'v:0', which is a handle"),
        ("a _Arg index=i:0", "-> a", "unknown ops: _Arg"),
    ] {
        refused(try_plan(lines, request), hint);
    }
}

#[test]
fn unknown_ops_matter_only_if_needed_and_are_then_all_listed() {
    let lines = "x Placeholder; a Zed x c; b Alpha a; c Zed b; d Unneeded; y Neg x; e Neg c";
    assert_eq!(homes(&plan(lines, "x -> y")), "0: y");
    let error = try_plan(lines, "-> e").unwrap_err();
    assert_eq!(error.to_string(), "unknown ops: Alpha (node 'b'), Zed (node 'a')");
    assert_eq!(error.kind(), ErrorKind::NotFound);
}

#[test]
fn a_chain_of_100_000_needs_no_stack_and_gives_short_errors() {
    let mut lines = String::from("layer_0 Placeholder");
    for i in 1..=100_000 {
        write!(lines, ";layer_{i} Mul layer_{0} layer_{0} /task:{1}", i - 1, i % 2).unwrap();
    }
    assert_eq!(plan(&lines, "layer_0 -> layer_100000").edges.len(), 100_000);
    let message = try_plan(&lines, "-> Layer-77").unwrap_err().to_string();
    assert!(message.contains("similar names are layer_77, ") && message.len() < 300, "{message}");
}
