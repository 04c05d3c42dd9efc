//! Running a graph's steps from this process.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::ensure;
use tensorlane_debugger::{Selector, Watch};
use tensorlane_graph::Signature;
use tensorlane_master::{self as master, Inspect, Policy, Prepared, StepResult};

use crate::wait::WaitOptions;
use crate::{Cancel, DebugOp, Graph, Placement, Result, Server, Sink, Tensor, Trace};

/// How to open a [`Session`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SessionOptions {
    /// Whether its variables and queues are its own. Otherwise it shares those of the same name.
    pub isolated: bool,
    /// Whether a node may ask for a kind of device that is not there.
    pub soft_placement: bool,
    /// Whether each plan's placement is written to standard error.
    pub log_placement: bool,
    /// Where nodes that name no device go.
    pub place: Placement,
}

/// A graph that is open on every worker, from [`Server::session`].
///
/// A step is given feeds, runs what its fetches and targets need, and gives the fetches. It is
/// planned the first time that those names are used. Nothing is serialised, and any number of
/// threads may run steps at once. Clones share the session, which ends at [`close`](Self::close)
/// or when the last clone drops.
///
/// ```
/// # fn main() -> tensorlane::Result<()> {
/// use tensorlane::{DType, Graph, Node, Server, Tensor, World};
///
/// let mut graph = Graph::new();
/// graph
///     .add_variable("total", &Tensor::scalar(1), "")
///     .add(Node::placeholder("x", DType::I32))
///     .add(Node::new("add", "AssignAddVariableOp", &["total", "x"]).attr("dtype", DType::I32));
///
/// let server = Server::start(&World::join()?, &Default::default())?;
/// let session = server.session(graph, &Default::default())?;
/// session.run(&[], &[], &["total/init"])?;
/// session.run(&[("x", &Tensor::scalar(2))], &[], &["add"])?;
/// assert_eq!(session.run(&[], &["total/read"], &[])?, [Tensor::scalar(3)]);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Session {
    open: Arc<(master::Session, Server)>,
    wait_options: WaitOptions,
    inspect: Option<Arc<Inspect>>,
}

fn owned<'a>(names: impl IntoIterator<Item = &'a &'a str>) -> Vec<String> {
    names.into_iter().map(|&name| name.into()).collect()
}

fn signature(feeds: Vec<String>, fetches: &[&str], targets: &[&str]) -> Signature {
    Signature { feeds, fetches: owned(fetches), targets: owned(targets) }
}

impl Server {
    /// Opens a session, on rank 0.
    pub fn session(&self, graph: Graph, options: &SessionOptions) -> Result<Session> {
        let SessionOptions { isolated, soft_placement, log_placement, place } = *options;
        let policy = match place {
            Placement::Auto => Policy::Spread,
            _ => Policy::Follow,
        };
        let options = master::SessionOptions {
            isolated,
            soft_placement,
            log_placement,
            policy,
            ..Default::default()
        };
        let session = self.master()?.session(graph.0, options)?;
        let wait_options = self.wait_options().clone();
        Ok(Session { open: Arc::new((session, self.clone())), wait_options, inspect: None })
    }
}

impl Session {
    /// A handle on the same session, through which each step is aborted on every worker after
    /// `timeout`, and fails with [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded).
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        let mut session = self.clone();
        session.wait_options.timeout = Some(timeout);
        session
    }

    /// A handle on the same session, through which each step is aborted on every worker once
    /// `cancel` is thrown, and fails with [`Cancelled`](crate::ErrorKind::Cancelled).
    #[must_use]
    pub fn with_cancel(&self, cancel: &Cancel) -> Self {
        let mut session = self.clone();
        session.wait_options.cancel = Some(cancel.clone());
        session
    }

    /// A handle on the same session, through which each step also gives `sink` what `op` makes of some
    /// tensors. Other handles' steps are not affected, and nothing is planned again.
    ///
    /// `pattern` is `node`, `node:slot`, or a regular expression that matches the whole of either.
    /// Only nodes that the step runs anyway are watched.
    #[must_use]
    pub fn with_watch(&self, pattern: &str, op: DebugOp, sink: &Sink) -> Self {
        let watch = Watch::new(Selector::pattern(pattern), op, sink.sink.clone());
        self.inspecting(|it| it.watches.push(Watch { is_gated: sink.is_gated, ..watch }))
    }

    /// A handle on the same session, through which each step fails at the first NaN or infinity that
    /// a node gives, with an [`InvalidArgument`](crate::ErrorKind::InvalidArgument) that names it.
    #[must_use]
    pub fn with_numerics_check(&self) -> Self {
        self.inspecting(|it| it.check_numerics = true)
    }

    fn inspecting(&self, change: impl FnOnce(&mut Inspect)) -> Self {
        let mut session = self.clone();
        change(Arc::make_mut(session.inspect.get_or_insert_default()));
        session
    }

    /// Adds nodes, which may read those that are there.
    pub fn extend(&self, more: Graph) -> Result<()> {
        self.open.0.check_functions(&more.0)?;
        self.open.0.extend(more.0)
    }

    /// Runs one step, and gives the `fetches` in order. `targets` are nodes to run for their effect.
    pub fn run(
        &self,
        feeds: &[(&str, &Tensor)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<Vec<Tensor>> {
        self.step(feeds, fetches, targets).map(|step| step.fetches)
    }

    /// As [`run`](Self::run), and also gives the timings of the step's nodes and transfers.
    pub fn run_traced(
        &self,
        feeds: &[(&str, &Tensor)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<(Vec<Tensor>, Trace)> {
        let step = self.inspecting(|it| it.trace = true).step(feeds, fetches, targets)?;
        Ok((step.fetches, step.inspection.trace.expect("a trace was asked for")))
    }

    fn step(
        &self,
        feeds: &[(&str, &Tensor)],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<StepResult> {
        let session = &self.open.0;
        let wait = self.wait_options.start();
        let signature = signature(owned(feeds.iter().map(|it| &it.0)), fetches, targets);
        let shapes: Vec<_> = feeds.iter().map(|it| it.1.shape().to_vec()).collect();
        let prepared = session.prepare(&signature, &shapes, wait)?;
        let feeds = feeds.iter().map(|it| it.1.clone()).collect();
        session.run(&prepared, feeds, self.inspect.as_deref(), wait)
    }

    /// Plans a step now, to run many times with no names to look up.
    pub fn callable(&self, feeds: &[&str], fetches: &[&str], targets: &[&str]) -> Result<Callable> {
        let signature = signature(owned(feeds), fetches, targets);
        let prepared = self.open.0.prepare(&signature, &[], self.wait_options.start())?;
        Ok(Callable { prepared, session: self.clone() })
    }

    /// Starts a step that is given these feeds, and gives these fetches, a few at a time.
    pub fn partial_run(
        &self,
        feeds: &[&str],
        fetches: &[&str],
        targets: &[&str],
    ) -> Result<PartialRun> {
        ensure!(
            self.inspect.is_none(),
            Unimplemented,
            "a partial run cannot be watched or checked"
        );
        let signature = signature(owned(feeds), fetches, targets);
        let run = self.open.0.start_partial(&signature, self.wait_options.start())?;
        Ok(PartialRun { run, session: self.clone() })
    }

    /// Ends the session, for every clone. Its running steps are cancelled, and later calls fail
    /// with [`Aborted`](crate::ErrorKind::Aborted).
    ///
    /// It fails if a worker that had a part in the session cannot be told. The session has ended on
    /// the others all the same.
    pub fn close(self) -> Result<()> {
        // This refuses a forked child.
        self.open.1.master()?;
        self.open.0.close()
    }
}

/// A planned step, with the timeout, the cancellation and the watches of the [`Session`] that made it.
#[derive(Clone)]
pub struct Callable {
    prepared: Arc<Prepared>,
    session: Session,
}

impl Callable {
    /// Runs the step. Feeds and fetches are in the order in which they were named.
    pub fn run(&self, feeds: impl IntoIterator<Item = Tensor>) -> Result<Vec<Tensor>> {
        let Session { open, wait_options, inspect } = &self.session;
        let feeds = feeds.into_iter().collect();
        Ok(open.0.run(&self.prepared, feeds, inspect.as_deref(), wait_options.start())?.fetches)
    }
}

/// A step in progress, which ends when every feed has been given and every fetch taken.
#[must_use = "dropping a partial run cancels it"]
pub struct PartialRun {
    run: master::PartialRun,
    session: Session,
}

impl PartialRun {
    /// Gives more feeds, and waits for `fetches`, which must need no feed that is yet to come.
    pub fn run(&mut self, feeds: &[(&str, &Tensor)], fetches: &[&str]) -> Result<Vec<Tensor>> {
        let feeds = feeds.iter().map(|&(name, tensor)| (name.into(), tensor.clone())).collect();
        self.run.run(feeds, &owned(fetches), self.session.wait_options.start())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}

impl fmt::Debug for Callable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callable").finish_non_exhaustive()
    }
}

impl fmt::Debug for PartialRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartialRun").finish_non_exhaustive()
    }
}
