//! Ops and functions that run one at a time, on results that stay where they were made.
//!
//! A call is a step of its own. The master tells its workers to run it, and the owners of its
//! arguments to send them there; it hears back only the shapes of the results, or an error.

mod handle;
mod instance;
mod ledger;

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorlane_base::{Context, Error, ErrorKind, Rank, Result, Wait, bail, ensure, error};
use tensorlane_formats::proto::GraphDef;
use tensorlane_graph::TypeCode;
use tensorlane_rendezvous_rdma::{StepId, Take};
use tensorlane_tensor::Tensor;
use tensorlane_worker::protocol::{self, Gift, HandleId, MASTER, Order, Source};

pub use self::handle::Handle;
use self::handle::Held;
use self::instance::{Form, Port};
pub use self::instance::{Instance, Op};
use self::ledger::{Ledger, Progress};
use crate::cache::Cache;
use crate::{Master, Session, SessionOptions};

/// The most instances that are kept for ops which were called by name.
const MAX_INSTANCES: usize = 1024;
/// A worker hears which calls are over once in this many orders, or in as many as there are calls
/// open, since the news lists those.
const BETWEEN_NEWS: usize = 128;

/// A session with no graph. It is closed when its last clone, call and handle have dropped.
#[derive(Clone)]
pub struct Eager(Arc<Shared>);

struct Shared {
    session: Session,
    instances: Mutex<Cache<Form, Instance, MAX_INSTANCES>>,
    ledger: Ledger,
    /// By rank. Calls are made under this lock, so that all workers have them in one order.
    outboxes: Mutex<Vec<Outbox>>,
}

#[derive(Clone, Default)]
struct Outbox {
    since_news: usize,
    /// The results that it has yet to be told to forget.
    dropped: Vec<HandleId>,
}

/// A call that has been made. It goes on if this drops.
#[derive(Clone)]
pub struct Call {
    eager: Eager,
    progress: Arc<Progress>,
}

/// Who makes a call.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// The line that errors name.
    pub origin: &'static Location<'static>,
    /// Whether it goes on to wait for the call, so that [`Eager::finish`] need not report it.
    pub awaits: bool,
    /// For instantiating, and for room.
    pub wait: Wait<'a>,
}

impl Caller<'_> {
    #[cold]
    fn blame(&self, name: &str, error: Error) -> Error {
        error.context(format_args!("{}:{}: {name}", self.origin.file(), self.origin.line()))
    }
}

impl Eager {
    /// A context with no functions.
    pub fn new(master: &Master) -> Result<Self> {
        let session = Session::new(master, SessionOptions::default())?;
        let ledger =
            session.lifetime.hold().and_then(|_open| Ledger::new(master, session.lifetime.id))?;
        let outboxes = Mutex::new(vec![Outbox::default(); master.endpoint().size()]);
        Ok(Self(Arc::new(Shared { session, instances: Mutex::default(), ledger, outboxes })))
    }

    fn master(&self) -> &Master {
        &self.0.session.lifetime.master
    }

    fn ledger(&self) -> Result<&Ledger> {
        self.master().endpoint().check_origin().map(|()| &self.0.ledger)
    }

    /// Adds the functions of `graph`, but not its nodes.
    pub fn define(&self, graph: GraphDef) -> Result<()> {
        self.master().endpoint().check_origin()?;
        self.0.session.check_functions(&graph)?;
        self.0.session.extend(GraphDef { node: Vec::new(), ..graph })
    }

    /// Instantiates a function, outside the cache.
    pub fn instantiate(&self, function: &Op, caller: Caller<'_>) -> Result<Instance> {
        let session = &self.0.session;
        (self.ledger().and_then(|_| Form::of_function(function, session)))
            .and_then(|form| Instance::new(function, &form, session, caller.wait))
            .map_err(|error| caller.blame(function.title(), self.master().explain(error)))
    }

    /// Starts `op`, which is instantiated unless it has been for such inputs.
    pub fn start(
        &self,
        op: &Op,
        inputs: &[&Handle],
        caller: Caller<'_>,
    ) -> Result<(Call, Vec<Handle>)> {
        let instance = self.instance(op, Form::of(op, inputs), caller.wait);
        let instance =
            instance.map_err(|error| caller.blame(op.title(), self.master().explain(error)))?;
        self.start_instance(&instance, inputs, caller)
    }

    fn instance(&self, op: &Op, form: Form, wait: Wait<'_>) -> Result<Arc<Instance>> {
        self.master().endpoint().check_origin()?;
        if let Some(known) = self.0.instances.lock().get(&form) {
            return Ok(known);
        }
        let instance = Arc::new(Instance::new(op, &form, &self.0.session, wait)?);
        if form.is_small() {
            self.0.instances.lock().insert(form, instance.clone());
        }
        Ok(instance)
    }

    /// Starts an instance that this context made.
    pub fn start_instance(
        &self,
        instance: &Instance,
        inputs: &[&Handle],
        caller: Caller<'_>,
    ) -> Result<(Call, Vec<Handle>)> {
        let started = self.submit(instance, inputs, caller);
        started.map_err(|error| caller.blame(&instance.name, self.master().explain(error)))
    }

    fn submit(
        &self,
        instance: &Instance,
        inputs: &[&Handle],
        caller: Caller<'_>,
    ) -> Result<(Call, Vec<Handle>)> {
        caller.wait.check_cancel()?;
        instance.check(inputs)?;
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
        self.ledger()?.make_room(caller.wait)?;

        let mut outboxes = self.0.outboxes.lock();
        let lifetime = &self.0.session.lifetime;
        let open = lifetime.hold()?;
        let progress = Arc::new(Progress {
            step: self.master().0.steps.open_call(lifetime.id, workers.clone())?,
            workers: workers.clone(),
            outcomes: workers.iter().map(|_| OnceLock::new()).collect(),
            name: instance.name.clone(),
            origin: caller.origin,
            is_heeded: caller.awaits.into(),
            owners,
        });
        self.0.ledger.add(&progress)?;
        let told = self.tell(&mut outboxes, instance, &progress, &given);
        drop((open, outboxes));

        // Made even after a failure, so that the workers that were told forget them.
        let call = Call { eager: self.clone(), progress };
        let held = |&Port { code, home, place }| {
            Handle::from(Held { call: call.clone(), code, home, place })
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
        if let Some(Held { call, code, home, .. }) = part.held() {
            ensure!(
                Arc::ptr_eq(&call.eager.0, &self.0),
                InvalidArgument,
                "it is of another eager context"
            );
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

    /// `given` has the inputs of one partition after another.
    fn tell(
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
            let order = protocol::Call {
                step,
                program: instance.registration.id,
                ledger: self.0.ledger.step,
                sources: inputs.iter().map(|input| source(input, rank)).collect(),
                others: workers.iter().copied().filter(|&it| it != rank).collect(),
                origin: (call.origin.file(), call.origin.line()),
            };
            self.order(outboxes, rank, &Order::Call(order))?;
            told += 1;
            inputs.iter().zip(takes).try_for_each(|(input, &place)| {
                self.bring(outboxes, input, Gift { peer: rank, step, place })
            })
        });
        outcome.inspect_err(|error| {
            call.is_heeded.store(true, Relaxed);
            self.master().endpoint().abort_step(step, call.blame(error.clone()), workers);
            self.0.ledger.give_up(call, &workers[told..], error);
        })
    }

    fn bring(&self, outboxes: &mut [Outbox], input: &Handle, gift: Gift) -> Result<()> {
        match (input.to_send(self.master().endpoint())?, input.held()) {
            (Some(it), _) => {
                gift.with_key(|key| self.master().endpoint().send(key, it, Wait::FOREVER))
            }
            (_, Some(it)) if it.home.rank != gift.peer => {
                self.order(outboxes, it.home.rank, &Order::Give(it.id(), gift))
            }
            _ => Ok(()),
        }
    }

    fn order(&self, outboxes: &mut [Outbox], rank: Rank, order: &Order<'_>) -> Result<()> {
        let master = self.master();
        let outbox = &mut outboxes[rank];
        outbox.since_news += 1;
        if outbox.since_news >= BETWEEN_NEWS && outbox.since_news >= self.0.ledger.len() {
            master.order(rank, &Order::Retire(master.0.steps.retire_calls()?))?;
            outbox.since_news = 0;
        }
        self.send_drops(rank, outbox);
        master.order(rank, order)
    }

    /// A worker that is far behind is told later, and one that has gone needs no telling.
    fn send_drops(&self, rank: Rank, outbox: &mut Outbox) {
        if !outbox.dropped.is_empty() {
            let order = Order::Drop(std::mem::take(&mut outbox.dropped));
            if let (Err(error), Order::Drop(all)) = (self.master().order(rank, &order), order) {
                outbox.dropped =
                    if error.kind() == ErrorKind::ResourceExhausted { all } else { Vec::new() };
            }
        }
    }

    fn forget(&self, rank: Rank, handle: HandleId) {
        if self.master().endpoint().is_inherited() {
            return;
        }
        let mut outboxes = self.0.outboxes.lock();
        if let Ok(_open) = self.0.session.lifetime.hold() {
            let outbox = &mut outboxes[rank];
            outbox.dropped.push(handle);
            // Each try encodes them all.
            if outbox.dropped.len().is_power_of_two() {
                self.send_drops(rank, outbox);
            }
        }
    }

    fn fetch(&self, held: &Held, wait: Wait<'_>) -> Result<Tensor> {
        let master = self.master();
        let lifetime = &self.0.session.lifetime;
        let owner = held.home.rank;
        master.endpoint().check_origin()?;
        let mut outboxes = self.0.outboxes.lock();
        let open = lifetime.hold()?;
        let step = master.0.steps.open_call(lifetime.id, Arc::default())?;
        let gift = |peer| Gift { peer, step, place: 0 };
        let asked = self.order(&mut outboxes, owner, &Order::Give(held.id(), gift(MASTER)));
        drop((open, outboxes));
        let receive =
            |()| gift(owner).with_key(|key| master.endpoint().recv(key, Take::Copy, wait));
        let outcome =
            asked.and_then(receive).inspect_err(|error| self.abort(step, error, &[owner]));
        master.0.steps.end_call(step);
        outcome.map_err(|error| held.call.explain(error, wait))
    }

    fn abort(&self, step: StepId, why: &Error, workers: &[Rank]) {
        self.master().endpoint().abort_step(step, why.clone(), workers);
    }

    /// Waits for the calls that have been made. Fails with the first of them that has failed since
    /// the last time, unless it was awaited or cancelled.
    pub fn finish(&self, wait: Wait<'_>) -> Result<()> {
        self.ledger()?.finish(wait).and_then(|()| self.0.session.lifetime.hold().map(drop))
    }
}

fn source(input: &Handle, rank: Rank) -> Source {
    match input.held() {
        Some(it) if it.home.rank != rank => Source::From(it.home.rank),
        Some(it) => Source::Held(it.id()),
        None => Source::From(MASTER),
    }
}

impl Call {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.eager.ledger().map_or(true, |ledger| {
            ledger.catch_up();
            self.progress.outcome().is_some()
        })
    }

    /// Waits for it to end everywhere, or to fail anywhere. If the wait ends first, it is aborted.
    pub fn wait(&self, wait: Wait<'_>) -> Result<()> {
        self.eager.ledger()?.until(wait, || self.progress.outcome()).unwrap_or_else(|error| {
            self.progress.is_heeded.store(true, Relaxed);
            let error = self.explain(error, wait);
            self.eager.abort(self.progress.step, &error, &self.progress.workers);
            Err(error)
        })
    }

    /// Has its partitions fail, unless they have ended.
    pub fn cancel(&self) {
        let Progress { step, workers, is_heeded, .. } = &*self.progress;
        is_heeded.store(true, Relaxed);
        self.eager.abort(*step, &self.progress.blame(error!(Cancelled, "cancelled")), workers);
    }

    fn shape(&self, (part, index): (usize, usize), wait: Wait<'_>) -> Result<Vec<usize>> {
        let outcome = self.eager.ledger()?.until(wait, || self.progress.outcomes[part].get());
        let shapes =
            outcome.map_err(|error| self.explain(error, wait))?.as_ref().map_err(Error::clone)?;
        shapes.get(index).cloned().ok_or_else(|| error!(Internal, "a worker gave too few shapes"))
    }

    /// Says what a wait that has ended early was for. Any other error has its own say.
    #[cold]
    fn explain(&self, error: Error, wait: Wait<'_>) -> Error {
        match wait.check().err().as_ref() == Some(&error) {
            true => self.progress.explain(error),
            false => self.eager.master().explain(error),
        }
    }
}
