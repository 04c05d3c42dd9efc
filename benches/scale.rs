//! The two programs that `benches/scale.py` times. Each prints one JSON object.

use std::fmt::Write;
use std::time::{Duration, Instant};
use std::{env, fs};

use serde_json::json;
use tensorlane::{Result, Tensor, World};
use tensorlane_formats::parse_graph;
use tensorlane_graph::{Graph, Policy, Signature, Site, Target, plan};
use tensorlane_tensor::DeviceName;

fn main() -> Result<()> {
    match env::args().nth(1).and_then(|nodes| nodes.parse().ok()) {
        Some(nodes) => place(nodes),
        None => join(),
    }
}

/// A rank joins and passes a barrier, and then a tensor round the ring.
fn join() -> Result<()> {
    let world = World::join()?;
    world.barrier()?;
    let passed = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let status = fs::read_to_string("/proc/self/status")?;
    let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    let kib = memory.and_then(|it| it.split_whitespace().next()?.parse::<u64>().ok());

    let rank = world.rank();
    let size = world.size();
    let previous = (rank + size - 1) % size;
    world.send((rank + 1) % size, "ring", Tensor::scalar(rank as u64))?;
    assert_eq!(world.recv(previous, "ring")?, Tensor::scalar(previous as u64));
    world.barrier()?;
    // Each connection has two rings, one for each direction.
    let peers = fs::read_to_string("/proc/self/maps")?.matches("tensorlane-ring").count() / 2;
    println!("{}", json!({"rank": rank, "passed": passed, "kib": kib, "peers": peers}));
    world.barrier()?;
    world.close()
}

/// Plans layers of 16 products, each of two in the layer before, for 8 workers on two hosts.
fn place(nodes: usize) -> Result<()> {
    const WIDTH: usize = 16;
    let float = "value { type: DT_FLOAT }";
    let mut text =
        format!("node {{ name: 'x' op: 'Placeholder' attr {{ key: 'dtype' {float} }} }}");
    for id in 0..nodes {
        let above = |back| id.checked_sub(back).map_or("x".into(), |it| format!("n{it}"));
        let inputs = [above(WIDTH), above(WIDTH + 1 + id % 3)];
        let _ = write!(
            text,
            "node {{ name: 'n{id}' op: 'MatMul' input: {inputs:?} attr {{ key: 'T' {float} }} }}"
        );
    }
    let graph = Graph::from_def(parse_graph(&text)?)?;
    let fetches = (nodes.saturating_sub(WIDTH)..nodes).map(|id| format!("n{id}")).collect();
    let signature = Signature { feeds: vec!["x".into()], fetches, targets: Vec::new() };
    let devices = &Vec::from_iter((0..8).map(|task| DeviceName::cpu("worker", task)));
    let sites = &Vec::from_iter((0..8).map(|it| Site { host: it / 4, numa: it / 2, cores: 1 }));
    let target = Target {
        devices,
        sites,
        policy: Policy::Spread,
        shapes: &[vec![256, 256]],
        ..Target::default()
    };
    let mut least = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        let plan = plan(&graph, &signature, &target)?;
        least = least.min(start.elapsed());
        assert_eq!(plan.partitions.len(), devices.len());
    }
    println!("{}", json!({"seconds": least.as_secs_f64()}));
    Ok(())
}
