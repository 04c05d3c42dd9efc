//! The benchmark of a graph step: a tensor is negated on each of two workers in turn.

use tensorlane::Tensor;
use tensorlane_base::{Rank, Result, Wait, ensure};
use tensorlane_formats::parse_graph;
use tensorlane_formats::proto::GraphDef;
use tensorlane_graph::Signature;
use tensorlane_master::Master;
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::raw;
use tensorlane_worker::Files;

use super::case::{Case, Measure, Pace};

pub const HOPS: usize = 100;

/// `h0` is fed on task 0, and each later node reads the one before it from the other task.
fn chain(peer: Rank) -> Result<GraphDef> {
    let float = "value { type: DT_FLOAT }";
    let feed = format!("node {{ name: 'h0' op: 'Placeholder' attr {{ key: 'dtype' {float} }} }}");
    let hop = |n: usize| {
        let place = format!("input: 'h{}' device: '/task:{}'", n - 1, n % 2 * peer);
        format!("node {{ name: 'h{n}' op: 'Neg' {place} attr {{ key: 'T' {float} }} }}")
    };
    parse_graph(&(feed + &(1..=HOPS).map(hop).collect::<String>()))
}

/// Has rank 0 `sweep` the step between itself and `peer`. The other ranks serve it meanwhile.
pub fn run(
    endpoint: &Endpoint,
    peer: Rank,
    sweep: impl FnOnce(Measure<'_>) -> Result<()>,
) -> Result<()> {
    if endpoint.rank() != 0 {
        return tensorlane_worker::serve(endpoint, Files::Nowhere);
    }
    let master = Master::new(endpoint.clone(), &Default::default(), Files::Nowhere)?;
    let session = master.session(chain(peer)?, Default::default())?;
    let signature =
        Signature { feeds: vec!["h0".into()], fetches: vec![format!("h{HOPS}")], targets: vec![] };
    let prepared = session.prepare(&signature, &[], Wait::FOREVER)?;
    sweep(&|case: Case<'_>| {
        let dims = if case.bytes == 4 { &[][..] } else { &[case.bytes / 4] };
        let timing = case.time(Pace { transfers: HOPS, ..Pace::of(1) }, |number, _| {
            let mut x = raw::scratch(endpoint, dims)?;
            x.as_mut_slice().iter_mut().zip(number..).for_each(|(it, value)| *it = value as f32);
            let x: [Tensor; 1] = [x.freeze()];
            let step = session.run(&prepared, x.to_vec(), None, Wait::FOREVER)?;
            ensure!(step.fetches == x, Internal, "a step gave the wrong result");
            Ok(())
        });
        timing.map(Some)
    })?;
    master.stop()
}
