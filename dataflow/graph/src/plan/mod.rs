//! Planning: from a graph and a step's signature to a partition for each device.

mod call;
mod colocate;
mod cost_graph;
pub mod eager;
mod estimate;
mod feed;
mod filters;
mod lower;
mod members;
mod partition;
mod place;
mod prune;
mod request;
mod schedule;
mod swap;
mod target;

use foldhash::HashMap;
use tensorlane_base::{Result, ensure};

pub use self::call::plan_call;
pub use self::cost_graph::Site;
use self::cost_graph::{CostGraph, TransferCosts};
use self::estimate::Estimates;
pub use self::feed::Feed;
pub use self::filters::DeviceFilters;
use self::partition::FeedFetchMode;
pub use self::partition::{Edge, Partition};
use self::request::Request;
pub use self::request::Signature;
pub use self::schedule::COSTLY_NANOS;
pub use self::target::{Policy, Target};
use crate::{Frames, Graph, NodeId};

/// How to run steps of one [`Signature`].
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// One for the client and one for each other device with work, in the order of the devices.
    pub partitions: Vec<Partition>,
    /// The edges between partitions, indexed by the `edge` attribute of their `_Send` and `_Recv`.
    pub edges: Vec<Edge>,
    /// One for each of the signature's feeds.
    pub feeds: Vec<Feed>,
    /// The variables and queues, with their devices.
    pub pinned: Vec<(String, usize)>,
    /// Maps each node that lowering added for an output of a call, loop or conditional to the
    /// original node's name and output slot.
    pub lowered_outputs: HashMap<String, (String, usize)>,
}

/// Prunes `graph` to what `signature` needs, places that on `target` and partitions it.
///
/// The same arguments give the same plan.
pub fn plan(graph: &Graph, signature: &Signature, target: &Target<'_>) -> Result<Plan> {
    let client = target.client;
    let count = target.devices.len();
    ensure!(client < count, InvalidArgument, "the client is device {client} of only {count}");
    let asked = Request::resolve(graph, signature)?;
    let needed = prune::prune(&asked);
    let lowered = lower::lower(&asked, &needed.order, target)?;
    let of_lowered = lowered.as_ref().map(|it| it.request(&asked));
    let needed = of_lowered.as_ref().map_or(needed, prune::prune);
    let request = of_lowered.unwrap_or(asked);
    needed.check(&request, graph.nodes().len())?;
    let feeds = feed::describe(graph, &request, &needed.order)?;
    let mut plan = distribute(&request, &needed.order, feeds, target, FeedFetchMode::AtClient)?;
    for (from, to) in lowered.iter().flat_map(|it| &it.moved) {
        let old = request.graph.nodes()[from.node].name.clone();
        let new = request.graph.nodes()[to.node].name.clone();
        plan.lowered_outputs.insert(new, (old, from.slot));
    }
    Ok(plan)
}

/// Places the nodes in `order`, which are lowered and checked, and partitions them.
fn distribute(
    request: &Request<'_>,
    order: &[NodeId],
    feeds: Vec<Feed>,
    target: &Target<'_>,
    mode: FeedFetchMode,
) -> Result<Plan> {
    let &Target { devices, client, .. } = target;
    let nodes = request.graph.nodes();
    let frames = Frames::new(request.graph, order, |it| request.feed_of(it).is_some())?;
    let estimates = Estimates::new(request, order, &feeds, target.shapes);
    let flow = CostGraph::new(request, order, &estimates);
    let sites: Vec<_> =
        (0..devices.len()).map(|it| target.sites.get(it).copied().unwrap_or_default()).collect();
    let (placement, on_gpu) = place::place(request, order, &flow, target, TransferCosts(&sites))?;
    let slack = flow.slack(&placement, TransferCosts(&sites));

    let mut partitioner = partition::Partitioner::new(request, &frames, devices, &on_gpu, client);
    partitioner.add_feeds(&feeds, mode)?;
    order.iter().try_for_each(|&id| partitioner.add_node(id, placement[id], slack[id]))?;
    partitioner.add_fetches(&placement, &slack)?;
    let (mut partitions, edges) = partitioner.finish()?;
    members::annotate(
        &mut partitions,
        request.graph,
        order,
        &placement,
        &estimates,
        devices,
        mode != FeedFetchMode::AtClient,
    );
    let persistent = order.iter().filter(|&&id| nodes[id].is_persistent());
    let pinned = persistent.map(|&id| (nodes[id].name.clone(), placement[id])).collect();
    Ok(Plan { partitions, edges, feeds, pinned, lowered_outputs: HashMap::default() })
}

/// The feeds of `signature` that its fetches and targets depend on, by index.
pub fn needed_feeds(graph: &Graph, signature: &Signature) -> Result<Vec<usize>> {
    let request = Request::resolve(graph, signature)?;
    let order = prune::prune(&request).order;
    let read = order.iter().flat_map(|&id| &graph.nodes()[id].inputs).chain(&request.fetches);
    Ok(read.filter_map(|&tensor| request.feed_of(tensor)).collect())
}
