//! Merges the ranks' timings into one trace, correcting for the offsets between their clocks.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use tensorlane_base::settings::parse_transport;
use tensorlane_base::{Rank, Result, Wait};
use tensorlane_debugger::{NodeTiming, OutputInfo, Trace, TransferTiming};
use tensorlane_graph::{Node, ops};
use tensorlane_rendezvous_rdma::Take;
use tensorlane_tensor::DType;
use tensorlane_worker::protocol::{self, MASTER, ProbeReport, Request, Timing, clock, done_key};

use crate::Prepared;

/// How many round trips estimate a worker's clock offset. The first are slow if it was asleep.
const CLOCK_ROUND_TRIPS: usize = 16;

/// How far a rank's clock is ahead of the master's, and the most by which that can be wrong.
///
/// The worker reads its clock between our two readings, which bounds the difference from both sides.
fn offset(prepared: &Prepared, rank: Rank, wait: Wait<'_>) -> Result<(i128, u64)> {
    let env = &prepared.lifetime.env;
    let mut least = i128::MIN;
    let mut most = i128::MAX;
    let open = prepared.open()?;
    for _ in 0..CLOCK_ROUND_TRIPS {
        let before = i128::from(clock());
        env.send_request(rank, &Request::Clock(open.new_step.clone()))?;
        let answer = env.endpoint().recv(done_key(rank, open.new_step.step), Take::Copy, wait)?;
        let after = i128::from(clock());
        let theirs = i128::from(protocol::parse::<u64>(rank, &answer)?);
        least = least.max(theirs - after);
        most = most.min(theirs - before);
    }
    // On the same host, an offset that may be zero means the same monotonic clock.
    let is_ours = least <= 0 && 0 <= most && prepared.shares_host(rank);
    Ok(if is_ours { (0, 0) } else { (least.midpoint(most), (least.abs_diff(most) / 2) as u64) })
}

/// Merges the timings of all ranks. The step began at `wall_start`, when [`clock`] read `clock_start`.
pub fn assemble(
    prepared: &Prepared,
    wall_start: SystemTime,
    clock_start: u64,
    reports: Vec<(Rank, ProbeReport)>,
    wait: Wait<'_>,
) -> Result<Trace> {
    let mut trace = Trace::new(wall_start);
    let mut runs = Vec::new();
    let mut transports = HashMap::default();
    for (rank, ProbeReport { arrivals, timings, untimed }) in reports {
        let (offset, error) = if rank == MASTER { (0, 0) } else { offset(prepared, rank, wait)? };
        trace.clock_error = trace.clock_error.max(Duration::from_nanos(error));
        trace.omitted_nodes = trace.omitted_nodes.saturating_add(untimed);
        transports.extend(arrivals.into_iter().map(|it| (it.edge, it.transport)));
        let since = |time: u64| {
            let nanos = i128::from(time) - offset - i128::from(clock_start);
            Duration::from_nanos(nanos.clamp(0, i64::MAX.into()) as u64)
        };
        let part = prepared.plan.partitions.iter().find(|part| part.device == rank);
        let nodes = part.map_or(&[][..], |part| part.graph.nodes());
        let mut blanks = HashMap::default();
        for Timing { node: id, path, thread, ready, start, end, outputs } in timings {
            let Some(node) = nodes.get(id) else { continue };
            let mut run = blanks.entry(id).or_insert_with(|| blank(node, rank)).clone();
            run.thread = thread;
            run.ready = since(ready);
            run.start = since(start);
            run.end = since(end);
            let output = |(slot, code, shape, bytes)| {
                Some(OutputInfo::new(slot, DType::from_code(code)?, shape, bytes))
            };
            run.outputs = outputs.into_iter().filter_map(output).collect();
            let crosses = [ops::SEND, ops::RECV].contains(&&*node.op);
            runs.push((
                run,
                crosses
                    .then(|| node.attrs.get::<usize>("edge").map(|edge| (edge, path)))
                    .transpose()?,
            ));
        }
    }
    runs.sort_by_key(|it| it.0.start);
    let crossings: Vec<_>;
    (trace.nodes, crossings) = runs.into_iter().unzip();

    let ends = |op| {
        let all =
            crossings.iter().zip(&trace.nodes).enumerate().filter(move |it| &*it.1.1.op == op);
        all.filter_map(|(index, (crossing, _))| Some((crossing.as_ref()?, index)))
    };
    let sends = HashMap::from_iter(ends(ops::SEND));
    let mut transfers = Vec::new();
    for (crossing, receive) in ends(ops::RECV) {
        let Some(&send) = sends.get(crossing) else { continue };
        let node = &trace.nodes[receive];
        let mut it = TransferTiming::default();
        it.name.clone_from(&prepared.plan.edges[crossing.0].name);
        it.transport = transports.get(&crossing.0).and_then(|name| parse_transport(name).ok()?);
        it.bytes = node.outputs.first().map_or(0, |output| output.bytes);
        it.send = send;
        it.receive = receive;
        it.waited = node.end.saturating_sub(node.start);
        transfers.push(it);
    }
    transfers.sort_by_key(|it| trace.nodes[it.receive].end);
    trace.transfers = transfers;
    Ok(trace)
}

fn blank(node: &Node, rank: Rank) -> NodeTiming {
    let mut run = NodeTiming::default();
    run.name = Arc::from(&*node.name);
    run.op = Arc::from(&*node.op);
    run.device = node.device.to_string().into();
    run.rank = rank;
    run
}
