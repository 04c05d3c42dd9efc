//! A session: a graph that can be extended, its cached plans, and its state on the workers.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tensorlane_base::{Result, Wait, ensure};
use tensorlane_formats::proto::{GraphDef, NodeDef};
use tensorlane_graph::{DeviceFilters, Plan, Policy, Signature, Target, plan};
use tensorlane_tensor::{DeviceName, Tensor};
use tensorlane_worker::protocol::MASTER;

use crate::cache::Cache;
use crate::inspection::Inspect;
use crate::lifetime::Lifetime;
use crate::partial::PartialRun;
use crate::prepared::{Prepared, StepResult};
use crate::session_graph::SessionGraph;

/// The most plans that a session keeps.
const MAX_PLANS: usize = 256;

/// Where nodes that name no device go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Beside their inputs, or else their readers. For a TensorFlow client, where TensorFlow would
    /// put them: on the first device that suits, unless they compute nothing.
    #[default]
    Follow,
    /// Spread over the workers, by estimated compute and transfer times.
    Auto,
}

/// How a session plans and what it shares.
#[derive(Clone, Debug, Default)]
pub struct SessionOptions {
    /// Whether the session's variables and queues are private. Otherwise sessions share them by
    /// name.
    pub isolated: bool,
    /// Whether a node that asks for a missing kind of device is placed on another.
    pub soft_placement: bool,
    /// Whether each plan's placement is written to standard error.
    pub log_placement: bool,
    /// Where nodes that name no device go. Under [`Policy::Client`], which is TensorFlow's way, a
    /// node's device is checked as soon as the node is added.
    pub policy: Policy,
    /// The devices that the session may use. Rank 0 also runs the nodes that fit none of them.
    pub filters: DeviceFilters,
}

/// A graph and its state on the workers. Dropping the session closes it.
pub struct Session {
    pub(crate) lifetime: Arc<Lifetime>,
    options: SessionOptions,
    pub(crate) graph: Arc<Mutex<SessionGraph>>,
    plans: Mutex<Cache<Signature, Prepared, MAX_PLANS>>,
    /// Whether each rank has a GPU. The ranks are queried when a node first names a GPU.
    gpus: OnceLock<Vec<bool>>,
}

impl Session {
    pub(crate) fn new(lifetime: Arc<Lifetime>, options: SessionOptions) -> Self {
        Self {
            lifetime,
            options,
            graph: Arc::default(),
            plans: Mutex::default(),
            gpus: OnceLock::new(),
        }
    }

    pub(crate) fn target(&self) -> Target<'_> {
        Target {
            devices: &self.lifetime.env.devices,
            gpus: self.gpus.get().map_or(&[], Vec::as_slice),
            client: MASTER,
            filters: Some(self.filters()),
            policy: self.options.policy,
            soft: self.options.soft_placement,
            ..Target::default()
        }
    }

    /// The filters that limit which tasks the session uses.
    pub fn filters(&self) -> &DeviceFilters {
        &self.options.filters
    }

    pub(crate) fn learn_gpus(&self) -> Result<()> {
        if self.gpus.get().is_none() {
            let gpus = self.lifetime.env.gpus(self.filters())?;
            self.gpus.get_or_init(|| gpus);
        }
        Ok(())
    }

    /// Fails if `more` redefines a function with a different body, which [`extend`](Self::extend)
    /// would silently ignore.
    pub fn check_functions(&self, more: &GraphDef) -> Result<()> {
        let graph = &self.graph.lock().graph;
        for new in more.library.iter().flat_map(|it| &it.function) {
            let name = new.signature.as_ref().map_or("", |it| &it.name);
            let is_same = graph.function(name).is_none_or(|known| known == new);
            ensure!(is_same, AlreadyExists, "there is already another function '{name}'");
        }
        Ok(())
    }

    /// Adds nodes and functions. If that fails, no node is added.
    pub fn extend(&self, more: GraphDef) -> Result<()> {
        drop(self.lifetime.hold()?);
        let bodies = more.library.iter().flat_map(|it| &it.function).flat_map(|it| &it.node_def);
        let names_gpu =
            |node: &NodeDef| node.device.parse().is_ok_and(|it: DeviceName| it.is_gpu());
        if more.node.iter().chain(bodies).any(names_gpu) {
            self.learn_gpus()?;
        }
        let graph = &mut self.graph.lock().graph;
        let target = self.target();
        let before = graph.nodes().len();
        graph.extend(more)?;
        let mut added = graph.nodes()[before..].iter().filter(|_| target.policy == Policy::Client);
        added.try_for_each(|node| target.check_device(node)).inspect_err(|_| graph.truncate(before))
    }

    /// Returns the plan for `signature`, building and registering it unless it is cached. `shapes`
    /// are the feeds' typical shapes, if known, and guide placement.
    pub fn prepare(
        &self,
        signature: &Signature,
        shapes: &[Vec<usize>],
        wait: Wait<'_>,
    ) -> Result<Arc<Prepared>> {
        drop(self.lifetime.hold()?);
        let known = self.plans.lock().get(signature);
        if let Some(known) = known.filter(|it| it.remote.check().is_ok()) {
            return Ok(known);
        }
        let planned = self
            .plan(signature, shapes, wait)
            .and_then(|plan| Prepared::new(&self.lifetime, signature, plan, wait));
        let prepared = Arc::new(planned.map_err(|error| self.lifetime.env.explain(error))?);
        tracing::info!(fetches = ?signature.fetches, targets = ?signature.targets, workers = ?prepared.workers(), "planned");
        if self.options.log_placement {
            prepared.log_placement();
        }
        self.plans.lock().insert(signature.clone(), prepared.clone());
        Ok(prepared)
    }

    fn plan(&self, signature: &Signature, shapes: &[Vec<usize>], wait: Wait<'_>) -> Result<Plan> {
        let is_spread = self.options.policy == Policy::Spread;
        let env = &self.lifetime.env;
        let sites = &if is_spread { env.sites(self.filters(), wait)? } else { Vec::new() };
        let SessionGraph { graph, pinned } = &mut *self.graph.lock();
        let mut plan = plan(
            graph,
            signature,
            &Target { sites, shapes, pinned: Some(pinned), ..self.target() },
        )?;
        pinned.extend(plan.pinned.drain(..));
        Ok(plan)
    }

    /// Runs one step. After an error the step is aborted everywhere, and the session goes on.
    pub fn run(
        &self,
        prepared: &Prepared,
        feeds: Vec<Tensor>,
        inspect: Option<&Inspect>,
        wait: Wait<'_>,
    ) -> Result<StepResult> {
        ensure!(
            Arc::ptr_eq(&prepared.lifetime, &self.lifetime),
            InvalidArgument,
            "the plan is of another session"
        );
        let outcome = match inspect {
            None => prepared.run(feeds, wait),
            Some(asked) => prepared.inspect(feeds, asked, wait),
        };
        outcome.map_err(|error| self.lifetime.env.explain(error))
    }

    /// Starts a step whose feeds are given, and whose fetches are taken, a few at a time.
    pub fn start_partial(&self, signature: &Signature, wait: Wait<'_>) -> Result<PartialRun> {
        PartialRun::new(self.graph.clone(), self.prepare(signature, &[], wait)?, signature)
    }

    /// Cancels the session's steps and frees its state. Later calls fail.
    ///
    /// An error means that a worker could not be reached. That worker is lost, and so is its state.
    pub fn close(&self) -> Result<()> {
        let told = self.lifetime.close();
        *self.plans.lock() = Cache::default();
        told
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
