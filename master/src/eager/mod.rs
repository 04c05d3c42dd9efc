//! Eager execution: ops and functions run one at a time, and their results stay on the workers.
//!
//! Each call is a step of its own. The master tells the call's workers to run it, and tells the
//! ranks that own its arguments to send them there. Only the shapes of the results, or an error,
//! come back.

mod call;
mod context;
mod handle;
mod instance;
mod tracker;

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorlane_base::{Context, Error, Rank, Result, Wait, bail, ensure};
use tensorlane_formats::proto::GraphDef;
use tensorlane_graph::TypeCode;
use tensorlane_worker::protocol::{self, ArgumentTransfer, MASTER, Request, Source};

pub use self::call::Call;
use self::context::{EagerContext, Outbox};
pub use self::handle::Handle;
use self::handle::RemoteResult;
pub use self::instance::{Instance, Op};
use self::instance::{InstanceKey, ResultInfo};
use self::tracker::Progress;
use crate::cache::Cache;
use crate::env::MasterEnv;
use crate::master::Master;
use crate::session::SessionOptions;

/// The capacity of the instance cache.
const MAX_INSTANCES: usize = 1024;

/// An eager session. It closes when its last clone, [`Call`] and [`Handle`] have dropped.
#[derive(Clone)]
pub struct Eager(Arc<Shared>);

struct Shared {
    context: Arc<EagerContext>,
    instances: Mutex<Cache<InstanceKey, Instance, MAX_INSTANCES>>,
}

/// Where a call comes from, and how its caller waits.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// The call site, which errors name.
    pub origin: &'static Location<'static>,
    /// Whether the caller will wait for the call, so that [`Eager::finish`] need not report its
    /// failure.
    pub awaits: bool,
    /// Bounds the wait for instantiation, and for a free slot when too many calls are open.
    pub wait: Wait<'a>,
}

impl Caller<'_> {
    #[cold]
    fn with_call_site(&self, name: &str, error: Error) -> Error {
        error.context(format_args!("{}:{}: {name}", self.origin.file(), self.origin.line()))
    }
}

impl Eager {
    /// Opens an eager session with no functions.
    pub fn new(master: &Master) -> Result<Self> {
        let context =
            Arc::new(EagerContext::new(master.empty_session(SessionOptions::default())?)?);
        Ok(Self(Arc::new(Shared { context, instances: Mutex::default() })))
    }

    fn env(&self) -> &MasterEnv {
        self.0.context.env()
    }

    /// Adds the functions of `graph`, but not its nodes.
    pub fn define(&self, graph: GraphDef) -> Result<()> {
        self.env().endpoint().check_origin()?;
        self.0.context.session.check_functions(&graph)?;
        self.0.context.session.extend(GraphDef { node: Vec::new(), ..graph })
    }

    /// Instantiates a function, outside the cache.
    pub fn instantiate(&self, function: &Op, caller: Caller<'_>) -> Result<Instance> {
        let session = &self.0.context.session;
        (self.0.context.checked_tracker().and_then(|_| InstanceKey::of_function(function, session)))
            .and_then(|key| Instance::new(function, &key, session, caller.wait))
            .map_err(|error| caller.with_call_site(function.title(), self.env().explain(error)))
    }

    /// Starts `op`, instantiating it first unless the cache has an instance for these inputs.
    pub fn start(
        &self,
        op: &Op,
        inputs: &[&Handle],
        caller: Caller<'_>,
    ) -> Result<(Call, Vec<Handle>)> {
        let instance = self.instance(op, InstanceKey::of(op, inputs), caller.wait);
        let instance = instance
            .map_err(|error| caller.with_call_site(op.title(), self.env().explain(error)))?;
        self.start_instance(&instance, inputs, caller)
    }

    fn instance(&self, op: &Op, key: InstanceKey, wait: Wait<'_>) -> Result<Arc<Instance>> {
        self.env().endpoint().check_origin()?;
        let known = self.0.instances.lock().get(&key);
        if let Some(known) = known.filter(|it| it.registration.check().is_ok()) {
            return Ok(known);
        }
        let instance = Arc::new(Instance::new(op, &key, &self.0.context.session, wait)?);
        if key.is_small() {
            self.0.instances.lock().insert(key, instance.clone());
        }
        Ok(instance)
    }

    /// Starts an instance that this context created.
    pub fn start_instance(
        &self,
        instance: &Instance,
        inputs: &[&Handle],
        caller: Caller<'_>,
    ) -> Result<(Call, Vec<Handle>)> {
        let started = self.submit(instance, inputs, caller);
        started.map_err(|error| caller.with_call_site(&instance.name, self.env().explain(error)))
    }

    fn submit(
        &self,
        instance: &Instance,
        inputs: &[&Handle],
        caller: Caller<'_>,
    ) -> Result<(Call, Vec<Handle>)> {
        caller.wait.check_cancel()?;
        instance.check(inputs)?;
        instance.registration.check()?;
        let workers = instance.workers();
        let mut given = SmallVec::<[_; 4]>::new();
        for (takes, &rank) in instance.takes.iter().zip(workers.iter()) {
            for &place in takes {
                given.push(
                    self.input_for(inputs[place], rank).context(|| format!("input {place}"))?,
                );
            }
        }
        let owners = given.iter().filter_map(|it| Some(it.held()?.home.rank));
        let mut owners =
            SmallVec::from_iter(owners.filter(|rank| workers.binary_search(rank).is_err()));
        owners.sort_unstable();
        owners.dedup();
        self.0.context.checked_tracker()?.make_room(caller.wait)?;

        let mut outboxes = self.0.context.lock_outboxes();
        let lifetime = &self.0.context.session.lifetime;
        let open = lifetime.hold()?;
        let progress = Arc::new(Progress {
            step: self.env().steps.open_call(lifetime.id, workers.clone())?,
            program: instance.registration.id,
            workers: workers.clone(),
            outcomes: workers.iter().map(|_| OnceLock::new()).collect(),
            name: instance.name.clone(),
            origin: caller.origin,
            is_observed: caller.awaits.into(),
            owners,
        });
        self.0.context.tracker.add(&progress)?;
        let told = self.dispatch(&mut outboxes, instance, &progress, &given);
        drop((open, outboxes));

        // The handles are created even after a failure: dropping them frees the results on the
        // workers that did get the call.
        let call = Call::new(self.0.context.clone(), progress);
        let held = |&ResultInfo { code, home, partition, index }| {
            Handle::from(RemoteResult { call: call.clone(), code, home, partition, index })
        };
        let results: Vec<_> = instance.results.iter().map(held).collect();
        told?;
        let Some(copies) = instance.copies else { return Ok((call, results)) };
        let each = results.len() / copies;
        let pack = |first| Handle::pack(results[first..].iter().step_by(each).cloned().collect());
        Ok((call, (0..each).map(pack).collect::<Result<_>>()?))
    }

    fn input_for<'a>(&self, input: &'a Handle, rank: Rank) -> Result<&'a Handle> {
        let Some(part) = input.part_for(rank) else {
            bail!(InvalidArgument, "it is packed, and has no part on rank {rank}");
        };
        if let Some(RemoteResult { call, code, home, .. }) = part.held() {
            ensure!(
                Arc::ptr_eq(call.context(), &self.0.context),
                InvalidArgument,
                "it is of another eager context"
            );
            self.env().restarts.check(home.rank, call.progress().program)?;
            let is_usable = *code != TypeCode::RESOURCE || home.rank == rank;
            let owner = home.rank;
            ensure!(
                is_usable,
                InvalidArgument,
                "it is state on rank {owner}, which rank {rank} cannot use"
            );
        }
        Ok(part)
    }

    /// Sends the call to its workers. `given` holds the inputs of each partition in turn.
    fn dispatch(
        &self,
        outboxes: &mut [Outbox],
        instance: &Instance,
        call: &Arc<Progress>,
        mut given: &[&Handle],
    ) -> Result<()> {
        let step = call.step;
        let workers = &call.workers;
        let mut told = 0;
        let outcome = instance.takes.iter().zip(workers.iter()).try_for_each(|(takes, &rank)| {
            let inputs = given.split_off(..takes.len()).unwrap_or_default();
            let request = protocol::Call {
                step,
                program: instance.registration.id,
                reply_step: self.0.context.tracker.step,
                sources: inputs.iter().map(|input| source(input, rank)).collect(),
                others: workers.iter().copied().filter(|&it| it != rank).collect(),
                origin: (call.origin.file(), call.origin.line()),
            };
            self.0.context.send_request(outboxes, rank, &Request::Call(request))?;
            told += 1;
            inputs.iter().zip(takes).try_for_each(|(input, &place)| {
                self.send_argument(outboxes, input, ArgumentTransfer { peer: rank, step, place })
            })
        });
        outcome.inspect_err(|error| {
            call.is_observed.store(true, Relaxed);
            self.env().endpoint().abort_step(step, call.with_call_site(error.clone()), workers);
            self.0.context.tracker.give_up(call, &workers[told..], error);
        })
    }

    fn send_argument(
        &self,
        outboxes: &mut [Outbox],
        input: &Handle,
        transfer: ArgumentTransfer,
    ) -> Result<()> {
        match (input.to_send(self.env().endpoint())?, input.held()) {
            (Some(it), _) => {
                transfer.with_key(|key| self.env().endpoint().send(key, it, Wait::FOREVER))
            }
            (_, Some(it)) if it.home.rank != transfer.peer => self.0.context.send_request(
                outboxes,
                it.home.rank,
                &Request::SendResult(it.id(), transfer),
            ),
            _ => Ok(()),
        }
    }

    /// Waits for all calls issued so far. Returns the earliest failure since the last `finish`,
    /// ignoring calls that were awaited or cancelled.
    pub fn finish(&self, wait: Wait<'_>) -> Result<()> {
        self.0
            .context
            .checked_tracker()?
            .finish(wait)
            .and_then(|()| self.0.context.session.lifetime.hold().map(drop))
    }
}

fn source(input: &Handle, rank: Rank) -> Source {
    match input.held() {
        Some(it) if it.home.rank != rank => Source::From(it.home.rank),
        Some(it) => Source::Held(it.id()),
        None => Source::From(MASTER),
    }
}
