//! A plan whose partitions are registered with the workers, and running steps of it.

use std::io::Write;
use std::sync::Arc;

use tensorlane_base::{Context, Error, ErrorKind, Rank, Result, Wait, ensure, error, list_first};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{AttrValue, GraphDef};
use tensorlane_graph::{Edge, Feed, Partition, Plan, Signature, ops};
use tensorlane_rendezvous_rdma::Device;
use tensorlane_tensor::Tensor;
use tensorlane_worker::protocol::{MASTER, Probe, ProbeReport, Request};
use tensorlane_worker::{Program, Running};

use crate::inspection::Inspection;
use crate::lifetime::Lifetime;
use crate::registration::Registration;
use crate::steps::OpenStep;

/// A plan that is ready to run. Dropping it releases its partitions on the workers.
pub struct Prepared {
    pub(crate) lifetime: Arc<Lifetime>,
    local: Arc<Program>,
    pub(crate) remote: Registration,
    pub(crate) plan: Plan,
    /// The device of each partition.
    devices: Vec<Device>,
    pub(crate) signature: Signature,
}

/// The nodes that were placed on one device.
#[derive(Clone, Debug)]
pub struct Assignment {
    /// The device.
    pub device: Device,
    /// The names of the nodes from the user's graph and its functions.
    pub nodes: Vec<String>,
}

/// The result of a step.
pub struct StepResult {
    /// In the order of the signature.
    pub fetches: Vec<Tensor>,
    /// Empty unless the step was inspected.
    pub inspection: Inspection,
}

/// A running step. The field order matters: on drop, the step is aborted before it is retired.
pub(crate) struct Started {
    pub running: Running,
    _open: OpenStep,
}

impl Prepared {
    pub(crate) fn new(
        lifetime: &Arc<Lifetime>,
        signature: &Signature,
        plan: Plan,
        wait: Wait<'_>,
    ) -> Result<Self> {
        let env = &lifetime.env;
        let ranks = plan.partitions.iter().map(|part| part.device);
        let devices = env.resolve(ranks, wait)?;
        // The master's own partition is the first.
        let own = &plan.partitions[0];
        let others = &plan.partitions[1..];
        let compile = || {
            let local = env.worker.compile(&lifetime.session_info(MASTER), &own.graph, &own.slack);
            drop(lifetime.hold().inspect_err(|_| env.worker.close(lifetime.id))?);
            local
        };
        let (remote, local) = Registration::new(lifetime, others, compile, wait)?;
        Ok(Self {
            lifetime: lifetime.clone(),
            local,
            remote,
            plan,
            devices,
            signature: signature.clone(),
        })
    }

    pub(crate) fn feeds(&self) -> &[Feed] {
        &self.plan.feeds
    }

    /// Checks `feeds` against the signature, and converts them to the graph's dtypes.
    pub fn accept(&self, feeds: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let want = self.feeds().len();
        let got = feeds.len();
        let memory = self.lifetime.env.endpoint();
        ensure!(want == got, InvalidArgument, "the step takes {want} feeds, but was given {got}");
        feeds.into_iter().zip(self.feeds()).map(|(it, feed)| feed.accept(it, memory)).collect()
    }

    /// The ranks other than the master's that take part.
    pub(crate) fn workers(&self) -> &Arc<[Rank]> {
        &self.remote.workers
    }

    pub(crate) fn shares_host(&self, rank: Rank) -> bool {
        let host = &self.devices[0].locality.host_id;
        self.devices.iter().any(|it| it.rank == rank && it.locality.host_id == *host)
    }

    pub(crate) fn open(&self) -> Result<OpenStep> {
        let Lifetime { env, id, .. } = &*self.lifetime;
        let step = self.lifetime.hold().and_then(|_open| env.steps.open(*id, self.workers()))?;
        self.remote.check().map(|()| step)
    }

    /// Starts a step on all its ranks. `probes` is empty, or has one for each partition.
    pub(crate) fn start(
        &self,
        open: OpenStep,
        feeds: Vec<Tensor>,
        probes: &[Probe],
    ) -> Result<Started> {
        let env = &self.lifetime.env;
        let Registration { id, workers, .. } = &self.remote;
        let step = open.new_step.step;
        let probe = |part: usize| probes.get(part).cloned().map(Box::new);
        let tell = |(part, &worker)| {
            env.send_request(
                worker,
                &Request::Run { new_step: open.new_step.clone(), program: *id, probe: probe(part) },
            )
        };
        let running = ((1..).zip(workers.iter()).try_for_each(tell))
            .and_then(|()| Running::start(&env.worker, &self.local, step, workers, feeds, probe(0)))
            .inspect_err(|error| env.endpoint().abort_step(step, error.clone(), workers))?;
        Ok(Started { running, _open: open })
    }

    pub(crate) fn run(&self, feeds: Vec<Tensor>, wait: Wait<'_>) -> Result<StepResult> {
        let feeds = self.accept(feeds)?;
        let started = self.start(self.open()?, feeds, &[])?;
        self.finish(&started, wait)?;
        Ok(StepResult {
            fetches: self.fetch_all(&started, wait)?,
            inspection: Inspection::default(),
        })
    }

    pub(crate) fn finish(
        &self,
        step: &Started,
        wait: Wait<'_>,
    ) -> Result<Vec<(Rank, ProbeReport)>> {
        step.running.finish(wait).map_err(|error| self.name_awaited(step, error))
    }

    /// If `error` is a timeout, adds the tensors that the master's partition was waiting for.
    #[cold]
    fn name_awaited(&self, step: &Started, error: Error) -> Error {
        const SHOWN: usize = 4;
        let mut edges = step.running.awaited_edges();
        if error.kind() != ErrorKind::DeadlineExceeded || error.rank().is_some() || edges.is_empty()
        {
            return error;
        }
        edges.sort_unstable();
        edges.dedup();
        let edges = edges.iter().map(|&edge| &self.plan.edges[edge]);
        let names = edges.map(|Edge { name, from, .. }| format!("'{name:.200}' from rank {from}"));
        error!(DeadlineExceeded, "{error}; waiting for {}", list_first(names, SHOWN))
    }

    pub(crate) fn fetch_all(&self, step: &Started, wait: Wait<'_>) -> Result<Vec<Tensor>> {
        (0..self.signature.fetches.len()).map(|index| self.fetch(step, index, wait)).collect()
    }

    pub(crate) fn fetch(&self, step: &Started, index: usize, wait: Wait<'_>) -> Result<Tensor> {
        let fetch =
            step.running.fetch(index, wait).map_err(|error| self.name_awaited(step, error))?;
        let dead = || error!(InvalidArgument, "it is in a branch that was not taken");
        fetch
            .ok_or_else(dead)
            .context(|| format!("cannot fetch '{}'", self.signature.fetches[index]))
    }

    /// The placement: one entry for the master, and one for each worker that takes part.
    pub fn assignments(&self) -> Vec<Assignment> {
        let assign = |(device, part): (&Device, &Partition)| {
            let own = part
                .graph
                .nodes()
                .iter()
                .filter(|it| !it.op.starts_with('_') && !it.name.starts_with("_Loop_"));
            Assignment {
                device: device.clone(),
                nodes: own.map(|node| node.name.clone()).collect(),
            }
        };
        self.devices.iter().zip(&self.plan.partitions).map(assign).collect()
    }

    pub(crate) fn log_placement(&self) {
        let nodes = self.plan.partitions.iter().flat_map(|part| part.graph.nodes());
        let mut log = std::io::stderr().lock();
        for node in nodes.filter(|node| !node.op.starts_with('_')) {
            let _ = writeln!(log, "{}: ({}): {}", node.name.escape_debug(), node.op, node.device);
        }
    }

    /// The graph of each partition. Send and receive nodes get the attributes that TensorFlow's
    /// tools expect.
    pub fn partition_graphs(&self) -> Vec<GraphDef> {
        let devices = &self.lifetime.env.devices;
        let describe = |part: &Partition| {
            let mut def = part.graph.to_def();
            for (def, node) in def.node.iter_mut().zip(part.graph.nodes()) {
                let edge = node
                    .attrs
                    .get::<usize>("edge")
                    .ok()
                    .filter(|_| [ops::SEND, ops::RECV].contains(&&*node.op));
                let Some((number, Edge { name, from, to })) =
                    edge.and_then(|it| Some((it, self.plan.edges.get(it)?)))
                else {
                    continue;
                };
                let texts = [
                    ("tensor_name", format!("edge_{number}_{name}")),
                    ("send_device", devices[*from].to_string()),
                    ("recv_device", devices[*to].to_string()),
                ];
                def.attr.extend(texts.map(|(key, text)| {
                    (key.into(), AttrValue { value: Some(Value::S(text.into())) })
                }));
            }
            def
        };
        self.plan.partitions.iter().map(describe).collect()
    }
}
