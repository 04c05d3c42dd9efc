//! Placing for speed, and slack.

use std::fmt::Write;

use tensorlane_graph::{Plan, Policy, Site, Target, ops};
use tensorlane_tensor::DeviceName;

use crate::{plan_on, refused};

/// Workers of one core, each given as its host and NUMA node. `x` is fed a square matrix.
fn try_spread(
    lines: &str,
    side: usize,
    workers: &[(usize, usize)],
) -> tensorlane_base::Result<Plan> {
    let devices: Vec<_> =
        (0..workers.len() as u32).map(|it| DeviceName::cpu("worker", it)).collect();
    let sites: Vec<_> = workers.iter().map(|&(host, numa)| Site { host, numa, cores: 1 }).collect();
    let shapes = &[vec![side, side]];
    let target = Target {
        devices: &devices,
        sites: &sites,
        policy: Policy::Spread,
        shapes,
        ..Target::default()
    };
    plan_on(&format!("x Placeholder; {lines}"), "x -> out", &target)
}

fn spread(lines: &str, side: usize, workers: &[(usize, usize)]) -> Plan {
    try_spread(lines, side, workers).unwrap()
}

fn home(plan: &Plan, name: &str) -> usize {
    plan.partitions.iter().find(|part| part.graph.find(name).is_some()).unwrap().device
}

fn constant(name: &str, dtype: &str, dims: &[usize], values: &[i64]) -> String {
    let dims: String = dims.iter().map(|size| format!("dim{{size:{size}}}")).collect();
    let values: String = values.iter().map(|value| format!(",int_val:{value}")).collect();
    format!(
        "{name} Const dtype=type:{dtype} value=tensor{{dtype:{dtype},tensor_shape{{{dims}}}{values}}};"
    )
}

fn ints(name: &str, values: &[i64]) -> String {
    constant(name, "DT_INT32", &[values.len()], values)
}

/// `name0` to `name{depth}`, each the product of the last with a constant.
fn branch(name: &str, depth: usize, side: usize) -> String {
    let mut lines = constant(&format!("{name}w"), "DT_FLOAT", &[side, side], &[]);
    write!(lines, "{name}r Identity {name}w; {name}0 Neg x;").unwrap();
    (0..depth).for_each(|n| write!(lines, "{name}{} MatMul {name}{n} {name}r;", n + 1).unwrap());
    lines
}

const TWO: &[(usize, usize)] = &[(0, 0); 2];

#[test]
fn heavy_branches_part_with_their_constants_and_light_ones_stay() {
    let lines = |side| branch("a", 3, side) + &branch("b", 3, side) + "out Add a3 b3";
    let plan = spread(&lines(512), 512, TWO);
    let homes =
        |name: &str| ["w", "r", "1", "2", "3"].map(|it| home(&plan, &format!("{name}{it}")));
    let a = home(&plan, "a1");
    assert_eq!((homes("a"), homes("b"), plan.edges.len()), ([a; 5], [1 - a; 5], 2));
    assert!(spread(&lines(8), 8, TWO).edges.is_empty());
}

#[test]
fn a_worker_with_cores_to_spare_keeps_both_branches() {
    let devices = [0, 1].map(|task| DeviceName::cpu("worker", task));
    let sites = &[Site { cores: 2, ..Site::default() }; 2];
    let target = Target { devices: &devices, sites, policy: Policy::Spread, ..Target::default() };
    let lines = branch("a", 3, 512) + &branch("b", 3, 512) + "x Placeholder; out Add a3 b3";
    assert!(plan_on(&lines, "x -> out", &target).unwrap().edges.is_empty());
}

#[test]
fn long_chains_of_cheap_nodes_part_even_if_they_share_a_weight_and_cores_are_spare() {
    let devices = [0, 1].map(|task| DeviceName::cpu("worker", task));
    let sites = &[0, 1].map(|numa| Site { host: 0, numa, cores: 4 });
    let target = Target {
        devices: &devices,
        sites,
        policy: Policy::Spread,
        shapes: &[vec![2, 256]],
        ..Target::default()
    };
    let lines = (branch("a", 300, 256) + &branch("b", 300, 256)).replace(" br;", " ar;");
    let plan = plan_on(&(lines + "x Placeholder; out Add a300 b300"), "x -> out", &target).unwrap();
    assert_ne!(home(&plan, "a150"), home(&plan, "b150"));
}

#[test]
fn given_devices_and_colocation_come_first() {
    let lines = "a MatMul x x /task:1; b MatMul x x _class=list{s:'loc:@a'}; c MatMul x x; out AddN a b c N=i:3";
    let plan = spread(lines, 512, &[(0, 0); 3]);
    assert_eq!(["a", "b", "c"].map(|name| home(&plan, name)), [1, 1, 0]);
    refused(try_spread("a MatMul x x /task:7; out Neg a", 512, TWO), "task:1/device:CPU:0");
}

#[test]
fn work_goes_to_the_same_numa_node_before_the_same_host_before_another() {
    let workers = [(0, 0), (1, 0), (0, 1), (0, 0)];
    for (count, expected) in [(2, &[0, 3][..]), (3, &[0, 2, 3]), (4, &[0, 1, 2, 3])] {
        let names = || (0..count).map(|n| format!("p{n}"));
        let lines: String = names().map(|name| name + " MatMul x x;").collect();
        let sum = format!("out AddN {} N=i:{count}", Vec::from_iter(names()).join(" "));
        let plan = spread(&(lines + &sum), 1024, &workers);
        assert!(plan.partitions.iter().map(|part| &part.device).eq(expected));
    }
}

/// Four branches are joined in pairs by large tensors, and the pairs by small ones. Their lengths
/// have the scheduler take them in the worst order.
#[test]
fn the_heaviest_edges_stay_inside_a_host_however_ranks_are_dealt() {
    let mut lines = ints("axes", &[0, 1]);
    for (name, depth) in [("a", 13), ("c", 12), ("b", 11), ("d", 12)] {
        lines += &branch(name, depth, 256);
    }
    lines += "ab Add a13 b11; cd Add c12 d12; s Sum ab axes; t Sum cd axes; out Add s t";
    for hosts in [&[0, 0, 1, 1][..], &[0, 1, 0, 1], &[0, 1, 1, 0], &[0, 1]] {
        let plan = spread(&lines, 256, &Vec::from_iter(hosts.iter().map(|&host| (host, 0))));
        assert_eq!(plan.partitions.len(), hosts.len(), "{hosts:?}");
        let between = plan.edges.iter().filter(|edge| hosts[edge.from] != hosts[edge.to]);
        let is_light = |name: &str| ["x:0", "s:0", "t:0", "axes:0", "out:0"].contains(&name);
        assert!(between.clone().all(|edge| is_light(&edge.name)), "{:?}", Vec::from_iter(between));
    }
}

/// Slack is the only sign of an estimate: `big` is critical only if `small` is known to be small.
#[test]
fn shapes_are_followed_through_the_ops_that_change_them() {
    let lists = [
        ("zero", &[0][..]),
        ("both", &[0, 1]),
        ("four", &[4, 4]),
        ("ones", &[1, 1]),
        ("flat", &[1, -1]),
        ("turn", &[1, 0]),
    ];
    let given: String = lists.iter().map(|(name, values)| ints(name, values)).collect();
    for (shrink, is_small) in [
        ("small Sum x zero keep_dims=b:true", true),
        ("small StridedSlice x both four ones Index=type:DT_INT32", true),
        (
            "small GatherV2 x both zero Tparams=type:DT_FLOAT Tindices=type:DT_INT32 Taxis=type:DT_INT32",
            true,
        ),
        ("small Split zero x num_split=i:64", true),
        ("small Reshape x flat", true),
        ("row Reshape x flat; small Transpose row turn", false),
        ("small ConcatV2 x x zero N=i:2", false),
    ] {
        let lines = format!(
            "{given} {shrink}; it MatMul small small transpose_b=b:true; big MatMul x x; out Identity x ^it ^big"
        );
        let part = &spread(&lines, 512, &[(0, 0)]).partitions[0];
        let slack = |name| part.slack[part.graph.find(name).unwrap()];
        assert_eq!((slack("big") == 0, slack("it") == 0), (is_small, !is_small), "{shrink}");
    }
}

#[test]
fn the_critical_path_and_its_sends_have_no_slack() {
    let lines = "a Neg x /task:0; b Neg x /task:0; quick Neg a /task:1; slow MatMul b b /task:1; out Add quick slow /task:0";
    let plan = spread(lines, 512, TWO);
    let mut relaxed = Vec::new();
    for part in &plan.partitions {
        for (node, _) in part.graph.nodes().iter().zip(&part.slack).filter(|it| *it.1 > 0) {
            relaxed.push(match &*node.op {
                ops::SEND => {
                    format!("send {}", plan.edges[node.attrs.get::<usize>("edge").unwrap()].name)
                }
                ops::RECV => continue,
                _ => node.name.clone(),
            });
        }
    }
    assert_eq!(relaxed, ["a", "send a:0", "quick", "send quick:0"]);
}

#[test]
fn absurd_shapes_and_axes_are_only_bad_guesses() {
    let mut lines = constant("h0", "DT_FLOAT", &[i64::MAX as usize; 20], &[])
        + &ints("wild", &[i32::MIN.into(), 0, 99]);
    (0..50).for_each(|n| write!(lines, "h{} MatMul h{n} h{n};", n + 1).unwrap());
    lines += "a Reshape h50 wild; b Transpose a wild; c Sum b wild; d Split wild c num_split=i:2;
        e StridedSlice d wild wild wild Index=type:DT_INT32; out ConcatV2 e h50 wild N=i:2";
    assert!(!spread(&lines, usize::MAX, TWO).partitions.is_empty());
}
