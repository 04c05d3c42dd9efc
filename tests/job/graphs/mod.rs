//! A master and workers, through steps that fail, time out and lose a rank.

mod communicating;

use std::sync::Arc;
use std::time::Duration;

use ErrorKind::*;
use tensorlane_base::{Settings, Wait};
use tensorlane_formats::parse_graph;
use tensorlane_graph::Signature;
use tensorlane_master::{Master, Prepared, Session};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_worker::Files;

use crate::harness::*;

/// A node on a task. Attributes are `name=value`, with the value in protobuf's text format.
fn op(name: &str, op: &str, task: usize, inputs: &[&str], attrs: &str) -> String {
    let attr = |it: &str| {
        it.split_once('=')
            .map(|(key, value)| format!("attr {{ key: '{key}' value {{ {value} }} }}"))
    };
    let attrs: String = format!("T=type:DT_FLOAT dtype=type:DT_FLOAT {attrs}")
        .split(' ')
        .filter_map(attr)
        .collect();
    format!("node {{ name: '{name}' op: '{op}' input: {inputs:?} device: '/task:{task}' {attrs} }}")
}

/// A session, and its plan that feeds `x` and fetches `out`.
struct Model(Session, Arc<Prepared>);

impl Model {
    fn run(&self, x: [Tensor; 1], wait: Wait<'_>) -> Result<Tensor> {
        Ok(self.0.run(&self.1, x.into(), None, wait)?.fetches.remove(0))
    }
}

fn prepare_nodes(master: &Master, nodes: &[String]) -> Result<Model> {
    let signature =
        Signature { feeds: vec!["x".into()], fetches: vec!["out".into()], targets: vec![] };
    let session = master.session(parse_graph(&nodes.concat())?, Default::default())?;
    let prepared = session.prepare(&signature, &[], Wait::FOREVER)?;
    Ok(Model(session, prepared))
}

fn master_of(endpoint: &Endpoint) -> Result<Master> {
    Master::new(endpoint.clone(), &Default::default(), Files::Nowhere)
}

/// `out` is (x x) + (x x)(x x), worked out over three ranks. Large inputs go to the pool.
fn prepare(master: &Master) -> Result<Model> {
    let nodes = [
        op("x", "Placeholder", 0, &[], ""),
        op("square", "MatMul", 1, &["x", "x"], ""),
        op("twin", "MatMul", 1, &["x", "x"], ""),
        op("fourth", "MatMul", 2, &["square", "twin"], ""),
        op("out", "AddV2", 1, &["square", "fourth"], ""),
    ];
    prepare_nodes(master, &nodes)
}

fn ones(rows: usize, columns: usize) -> [Tensor; 1] {
    [Tensor::from_slice([rows, columns], &vec![1f32; rows * columns]).unwrap()]
}

fn check_step(model: &Model, n: usize) -> Result<()> {
    let out = model.run(ones(n, n), Wait::FOREVER)?;
    assert_eq!(out.as_slice::<f32>()?, vec![(n + n * n * n) as f32; n * n]);
    Ok(())
}

fn cluster(job: Job, lead: impl FnOnce(&Master, &Model) -> Result<()>) -> Job {
    let main = || {
        let endpoint = Endpoint::join(Settings::from_env()?.0, Wait::FOREVER)?;
        if endpoint.rank() == 0 {
            let master = master_of(&endpoint)?;
            let prepared = prepare(&master)?;
            lead(&master, &prepared)?;
            let _ = master.stop();
        } else if let Err(error) = tensorlane_worker::serve(&endpoint, Files::Nowhere) {
            say(error);
        }
        if std::env::var_os("CHECK_MEMORY").is_some() {
            eventually(|| endpoint.memory_usage().in_use == 0);
        }
        endpoint.close(Wait::FOREVER)
    };
    job.define(main).spawn_all()
}

#[test]
fn a_failed_step_names_its_node_leaks_nothing_and_spoils_no_other() {
    let job = cluster(Job::of(3).with("CHECK_MEMORY", 1), |_, model| {
        for n in [1, 20, 200].repeat(if is_emulated() { 5 } else { 30 }) {
            let failed = model.run(ones(n, n + 1), Wait::FOREVER).map(drop);
            let error = fails(failed, InvalidArgument, "(MatMul) on rank 1: cannot multiply");
            assert_eq!(error.rank(), Some(1));
            check_step(model, n)?;
        }
        Ok(())
    });
    job.finish();
}

#[test]
fn a_step_that_times_out_is_aborted_everywhere() {
    let mut job = cluster(Job::of(3).with("CHECK_MEMORY", 1), |_, model| {
        pause();
        for _ in 0..3 {
            let late = model.run(ones(64, 64), Wait::within(Duration::from_millis(50)));
            fails(late.map(drop), DeadlineExceeded, "timed out");
        }
        pause();
        check_step(model, 64)
    });
    for signal in [Signal::STOP, Signal::CONT] {
        job.expect(0, "paused");
        job.signal(2, signal);
        job.resume(0);
    }
    job.finish();
}

/// Runs steps until one fails, with `victim` killed among them.
fn kill_during_steps(victim: usize) -> Job {
    let mut job = cluster(Job::of(3), |_, model| {
        check_step(model, 200)?;
        say("running");
        let failed = std::iter::repeat(()).try_for_each(|()| check_step(model, 200));
        assert_eq!(fails(failed, Unavailable, "rank 2").rank(), Some(2));
        Ok(())
    });
    job.expect(0, "running");
    job.kill(victim);
    job
}

#[test]
fn a_step_names_a_worker_that_dies() {
    kill_during_steps(2).finish();
}

#[test]
fn workers_name_a_master_that_dies() {
    let job = kill_during_steps(0);
    (1..3).for_each(|rank| job.expect(rank, "rank 0"));
    job.finish();
}

#[test]
fn a_worker_that_only_computes_hears_that_its_step_is_aborted() {
    let job = cluster(Job::of(3), |master, model| {
        // Far more work than the test has patience for, and nothing to receive after `x`.
        let name = |n| if n == 20_000 { "out".into() } else { format!("n{n}") };
        let mut nodes = vec![op("x", "Placeholder", 0, &[], ""), op("n0", "Neg", 1, &["x"], "")];
        nodes.extend((1..=20_000).map(|n| op(&name(n), "MatMul", 1, &[&name(n - 1), "x"], "")));
        let endless = prepare_nodes(master, &nodes)?;
        let brief = Wait::within(Duration::from_millis(300));
        fails(endless.run(ones(2000, 2000), brief).map(drop), DeadlineExceeded, "timed out");
        check_step(model, 2)
    });
    job.finish();
}

/// Both nodes are ready at once and both fail, so the error tells which ran first.
#[test]
fn the_node_on_the_critical_path_runs_first() {
    let endpoint = Endpoint::join(Settings::default(), Wait::FOREVER).unwrap();
    let master = master_of(&endpoint).unwrap();
    for critical in ["a", "b"] {
        let nodes = [
            op("x", "Placeholder", 0, &[], ""),
            op("a", "MatMul", 0, &["x", "x"], ""),
            op("b", "MatMul", 0, &["x", "x"], ""),
            op("later", "Neg", 0, &[critical], ""),
            op("out", "Identity", 0, &["x", "^a", "^b", "^later"], ""),
        ];
        let model = prepare_nodes(&master, &nodes).unwrap();
        let step = model.run(ones(2, 3), Wait::FOREVER);
        fails(step.map(drop), InvalidArgument, &format!("node '{critical}'"));
    }
    endpoint.close(Wait::FOREVER).unwrap();
}
