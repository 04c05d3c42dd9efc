//! Planning: from a graph and a step's signature to a partition for each device.

mod call;
mod colocate;
pub mod eager;
mod estimate;
mod feed;
mod filters;
mod flow;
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
use self::estimate::Estimates;
pub use self::feed::Feed;
pub use self::filters::DeviceFilters;
pub use self::flow::Site;
use self::flow::{Flow, Links};
use self::partition::Ends;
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
    pub stand_ins: HashMap<String, (String, usize)>,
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
    let mut plan = distribute(&request, &needed.order, feeds, target, Ends::AtClient)?;
    for (from, to) in lowered.iter().flat_map(|it| &it.moved) {
        let [old, new] = [from, to].map(|it| request.graph.nodes()[it.node].name.clone());
        plan.stand_ins.insert(new, (old, from.slot));
    }
    Ok(plan)
}

/// Places the nodes in `order`, which are lowered and checked, and partitions them.
fn distribute(
    request: &Request<'_>,
    order: &[NodeId],
    feeds: Vec<Feed>,
    target: &Target<'_>,
    ends: Ends,
) -> Result<Plan> {
    let &Target { devices, client, .. } = target;
    let nodes = request.graph.nodes();
    let frames = Frames::new(request.graph, order, |it| request.feed_of(it).is_some())?;
    let estimates = Estimates::new(request, order, &feeds, target.shapes);
    let flow = Flow::new(request, order, &estimates);
    let sites: Vec<_> =
        (0..devices.len()).map(|it| target.sites.get(it).copied().unwrap_or_default()).collect();
    let (placement, on_gpu) = place::place(request, order, &flow, target, Links(&sites))?;
    let slack = flow.slack(&placement, Links(&sites));

    let mut cutter = partition::Cutter::new(request, &frames, devices, &on_gpu, client);
    cutter.add_feeds(&feeds, ends)?;
    order.iter().try_for_each(|&id| cutter.add_node(id, placement[id], slack[id]))?;
    cutter.add_fetches(&placement, &slack)?;
    let (mut partitions, edges) = cutter.finish()?;
    members::note(
        &mut partitions,
        (request.graph, order, &placement),
        &estimates,
        (devices, ends != Ends::AtClient),
    );
    let lasting = order.iter().filter(|&&id| nodes[id].is_lasting());
    let pinned = lasting.map(|&id| (nodes[id].name.clone(), placement[id])).collect();
    Ok(Plan { partitions, edges, feeds, pinned, stand_ins: HashMap::default() })
}

/// The feeds of `signature` that its fetches and targets depend on, by index.
pub fn needed_feeds(graph: &Graph, signature: &Signature) -> Result<Vec<usize>> {
    let request = Request::resolve(graph, signature)?;
    let order = prune::prune(&request).order;
    let read = order.iter().flat_map(|&id| &graph.nodes()[id].inputs).chain(&request.fetches);
    Ok(read.filter_map(|&tensor| request.feed_of(tensor)).collect())
}
