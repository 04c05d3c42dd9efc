//! From a graph and what is wanted of it to the work of each device.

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

use foldhash::HashMap;
use tensorlane_base::{Result, ensure};
use tensorlane_tensor::DeviceName;

pub use self::call::plan_call;
use self::estimate::Estimates;
pub use self::feed::Feed;
pub use self::filters::DeviceFilters;
pub use self::flow::Site;
use self::flow::{Flow, Links};
use self::partition::Ends;
use self::request::Request;
use crate::{Frames, Graph, NodeId};

/// A node estimated to take this long is worth the wake-ups that handing it to another thread costs.
pub const COSTLY_NANOS: u64 = 100_000;

/// What a step is given and asked for. A tensor is named `node` or `node:slot`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Signature {
    /// The tensors that the client supplies, so that what is above them need not run.
    pub feeds: Vec<String>,
    /// The tensors that the client gets back.
    pub fetches: Vec<String>,
    /// Nodes to run although nothing is fetched from them.
    pub targets: Vec<String>,
}

/// Where nodes go whose device is left open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Beside their inputs, or else their readers.
    #[default]
    Follow,
    /// On the client's device, as in TensorFlow. Those that compute nothing still follow.
    Client,
    /// Wherever the step is estimated to be quickest.
    Spread,
}

/// What a graph is to run on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target<'a> {
    /// The devices' whole names.
    pub devices: &'a [DeviceName],
    /// Whether each has a GPU beside it, whose nodes are in its partition. Any that are left out have none.
    pub gpus: &'a [bool],
    /// Where each is. Any that are left out count as sharing a NUMA node.
    pub sites: &'a [Site],
    /// The index of the device at which feeds enter and fetches leave.
    pub client: usize,
    /// Which devices may have nodes. The client's also takes those that suit none of them.
    pub filters: Option<&'a DeviceFilters>,
    /// Where nodes go whose device is left open.
    pub policy: Policy,
    /// Whether a node may ask for a kind of device that is not there, or for another device than a
    /// node that it is colocated with.
    pub soft: bool,
    /// The devices that earlier plans gave in [`Plan::pinned`].
    pub pinned: Option<&'a HashMap<String, usize>>,
    /// The usual shapes of the feeds, if known. They only sharpen the estimates.
    pub shapes: &'a [Vec<usize>],
}

/// How to run steps of one [`Signature`].
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// One for the client and one for each other device with work, in the order of the devices.
    pub partitions: Vec<Partition>,
    /// The crossings between partitions, by the attribute `edge` of their two nodes.
    pub edges: Vec<Edge>,
    /// One for each of the signature's feeds.
    pub feeds: Vec<Feed>,
    /// The nodes of state that outlives a step, and their devices.
    pub pinned: Vec<(String, usize)>,
    /// By the name of a node that gives an output of a call, a loop or a branch: that one's name, and
    /// which of its outputs.
    pub stand_ins: HashMap<String, (String, usize)>,
}

/// One device's share of a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    /// The device's index.
    pub device: usize,
    /// Its nodes, each after all that it waits for in the same iteration. Their ops and dtypes are all known.
    pub graph: Graph,
    /// By node, an estimate in nanoseconds of how long it could be put off without delaying the step.
    /// It is 0 on the critical path.
    pub slack: Vec<u64>,
}

/// One transfer in each step, or in each iteration of a loop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edge {
    /// What crosses: `node:slot`, or `^node` for the news that a node has finished.
    pub name: String,
    /// The index of the device that sends.
    pub from: usize,
    /// The index of the device that receives.
    pub to: usize,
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
    let of_lowered = lowered.as_ref().map(|it| asked.of(it));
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
