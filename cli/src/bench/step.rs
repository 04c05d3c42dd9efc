//! The benchmark of a graph step: a tensor is negated on each of two workers in turn.

use tensorlane::Tensor;
use tensorlane_base::{Result, Wait, ensure};
use tensorlane_formats::parse_graph;
use tensorlane_formats::proto::GraphDef;
use tensorlane_graph::Signature;
use tensorlane_master::Master;
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::raw;
use tensorlane_worker::Files;

use super::case::Case;

pub const HOPS: usize = 100;

/// `h0` is fed on task 0, and each later node reads the one before it from the other task.
fn chain() -> Result<GraphDef> {
    let float = "value { type: DT_FLOAT }";
    let feed = format!("node {{ name: 'h0' op: 'Placeholder' attr {{ key: 'dtype' {float} }} }}");
    let hop = |n: usize| {
        let place = format!("input: 'h{}' device: '/task:{}'", n - 1, n % 2);
        format!("node {{ name: 'h{n}' op: 'Neg' {place} attr {{ key: 'T' {float} }} }}")
    };
    parse_graph(&(feed + &(1..=HOPS).map(hop).collect::<String>()))
}

pub fn run(endpoint: &Endpoint, cases: &[Case]) -> Result<Vec<Vec<f64>>> {
    if endpoint.rank() != 0 {
        return tensorlane_worker::serve(endpoint, Files::Nowhere).map(|()| Vec::new());
    }
    let master = Master::new(endpoint.clone(), &Default::default(), Files::Nowhere)?;
    let session = master.session(chain()?, Default::default())?;
    let signature =
        Signature { feeds: vec!["h0".into()], fetches: vec![format!("h{HOPS}")], targets: vec![] };
    let prepared = session.prepare(&signature, &[], Wait::FOREVER)?;
    let mut time = |case: &Case| {
        let dims = if case.bytes == 4 { &[][..] } else { &[case.bytes / 4] };
        let times = case.time(HOPS, |number, clock| {
            let mut x = raw::scratch(endpoint, dims)?;
            x.as_mut_slice().iter_mut().zip(number..).for_each(|(it, value)| *it = value as f32);
            let x: [Tensor; 1] = [x.freeze()];
            clock();
            let step = session.run(&prepared, x.to_vec(), None, Wait::FOREVER)?;
            ensure!(step.fetches == x, Internal, "a step gave the wrong result");
            Ok(())
        })?;
        Ok(times.into_iter().map(|hop| hop * HOPS as f64).collect())
    };
    let times = cases.iter().map(&mut time).collect::<Result<_>>()?;
    master.stop().map(|()| times)
}
