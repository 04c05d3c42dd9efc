//! A worker's main loop: one thread that receives the master's requests and the tensors of every
//! step.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use foldhash::HashMap;
use tensorlane_base::{Rank, Result, Wait, ensure, error};
use tensorlane_formats::proto::decode_graph;
use tensorlane_graph::Graph;
use tensorlane_rendezvous_rdma::{Endpoint, StepId};

use crate::eager::{Calls, closed};
use crate::executor::{Awaited, Execution, Scratch};
use crate::mailbox::Mailbox;
use crate::protocol::{
    self, Call, MASTER, NewStep, Probe, ProgramId, REQUESTS, Request, clock, control_key, done_key,
};
use crate::step::{EagerCall, Purpose, Step};
use crate::{Files, Program, Worker};

/// Serves the master's requests until it sends `Stop`. Fails only if the master is lost; an error
/// in a step is sent to the master instead.
pub fn serve(endpoint: &Endpoint, files: Files) -> Result<()> {
    serve_with(Worker::new(endpoint.clone(), files))
}

/// Like [`serve`], with an existing worker that other threads may also use.
pub fn serve_with(worker: Arc<Worker>) -> Result<()> {
    let is_member = !worker.endpoint.is_attached();
    ensure!(is_member, FailedPrecondition, "a process that has attached cannot be a worker");
    let mailbox = Mailbox::new(&worker.endpoint)?;
    let mut server = Server {
        calls: Calls::new(worker.endpoint.clone(), mailbox.clone()),
        mailbox,
        worker,
        master: [MASTER].into(),
        programs: HashMap::default(),
        unaccepted: Vec::new(),
        scratch: Scratch::default(),
    };
    let outcome = server.serve();
    server.mailbox.fail_steps(
        &outcome.clone().err().unwrap_or_else(|| error!(Cancelled, "the worker has stopped")),
    );
    outcome
}

struct Server {
    worker: Arc<Worker>,
    mailbox: Arc<Mailbox<Awaited>>,
    master: Arc<[Rank]>,
    programs: HashMap<ProgramId, Arc<Program>>,
    calls: Calls,
    /// The ranks whose replacements the master has accepted, and this worker has not.
    unaccepted: Vec<Rank>,
    scratch: Scratch<'static>,
}

impl Server {
    fn serve(&mut self) -> Result<()> {
        loop {
            self.mailbox.post(control_key(MASTER, REQUESTS), Awaited::Request)?;
            let message = loop {
                self.calls.handle_events(&mut self.scratch);
                if let Some(message) = self.mailbox.dispatch(&mut self.scratch, Wait::FOREVER)? {
                    break message;
                }
            };
            self.accept_replacements()?;
            match protocol::parse(MASTER, &message)? {
                Request::Accept { rank, resets } => self.handle_restart(rank, resets)?,
                Request::Run { new_step, program, probe } => {
                    self.in_step(&new_step, |it| it.run(new_step.step, program, probe))
                }
                Request::Call(call) => self.call(call)?,
                Request::SendResult(handle, transfer) => self.calls.send_result(handle, transfer),
                Request::Drop(handles) => handles.into_iter().for_each(|it| self.calls.forget(it)),
                Request::Retire(new_step) => self.in_step(&new_step, |_| Ok(())),
                Request::Clock(new_step) => self.in_step(&new_step, |it| {
                    protocol::send(&it.worker.endpoint, done_key(MASTER, new_step.step), &clock())
                }),
                Request::Register {
                    new_step,
                    program,
                    session_info,
                    incarnation,
                    slack,
                    graph,
                } => self.in_step(&new_step, |it| {
                    let endpoint = &it.worker.endpoint;
                    endpoint.check_incarnation(endpoint.rank(), incarnation)?;
                    let graph = Graph::from_def(decode_graph(graph)?)?;
                    it.programs.insert(program, it.worker.compile(&session_info, &graph, &slack)?);
                    protocol::send(endpoint, done_key(MASTER, new_step.step), &())
                }),
                Request::Release(program) => _ = self.programs.remove(&program),
                Request::Close(session) => {
                    self.programs
                        .retain(|_, program| program.scope.session_info.session != session);
                    self.calls.close(session);
                    self.worker.close(session);
                }
                Request::Reset(containers) => self.worker.reset(&containers),
                Request::Stop => return Ok(()),
            }
        }
    }

    fn handle_restart(&mut self, rank: Rank, resets: u64) -> Result<()> {
        let endpoint = &self.worker.endpoint;
        if rank == endpoint.rank() {
            self.worker.groups.set_resets(resets);
        }
        // This brings the news of the replacement, if that has not come yet.
        endpoint.restarted(Wait::FOREVER)?;
        self.unaccepted.push(rank);
        self.accept_replacements()
    }

    /// One cannot be accepted until its old process has let go of this rank's memory.
    #[inline]
    fn accept_replacements(&mut self) -> Result<()> {
        let endpoint = &self.worker.endpoint;
        for rank in std::mem::take(&mut self.unaccepted) {
            if !endpoint.try_accept(rank)? && endpoint.known_replacements()?.contains(&rank) {
                self.unaccepted.push(rank);
            }
        }
        Ok(())
    }

    /// Runs `work`, and aborts the step if it fails. Old steps are retired afterwards, off the
    /// critical path.
    fn in_step(&mut self, new_step: &NewStep, work: impl FnOnce(&mut Self) -> Result<()>) {
        let outcome = work(self);
        let endpoint = &self.worker.endpoint;
        endpoint.retire_steps(new_step.step, &new_step.open);
        if let Err(error) = outcome {
            endpoint.abort_step(new_step.step, error.caused_by(endpoint.rank()), &self.master);
        }
    }

    fn run(&mut self, id: StepId, program: ProgramId, probe: Option<Box<Probe>>) -> Result<()> {
        let program = self.programs.get(&program).ok_or_else(closed)?;
        let step = Step::new(
            id,
            &self.worker,
            program,
            &self.mailbox,
            self.master.clone(),
            Purpose::Step(probe),
        );
        Execution::start(&step, &self.mailbox, Vec::new(), &mut self.scratch);
        self.watch_for_abort(&step)
    }

    fn call(&mut self, call: Call<'_>) -> Result<()> {
        let Call { step, program, reply_step, sources, others, origin: (file, line) } = call;
        let Some(program) = self.programs.get(&program) else {
            self.calls.report(reply_step, step, Err(&closed()));
            return Ok(());
        };
        let call = EagerCall { events: self.calls.events.clone(), origin: (file.into(), line) };
        let step = Step::new(
            step,
            &self.worker,
            program,
            &self.mailbox,
            others.into(),
            Purpose::Call(call),
        );
        self.calls.add(&step, reply_step, &sources, &mut self.scratch);
        self.watch_for_abort(&step)
    }

    /// If the step is still running, posts the receive that tells it of an abort.
    fn watch_for_abort(&self, step: &Arc<Step>) -> Result<()> {
        if step.is_over.load(Acquire) {
            return Ok(());
        }
        self.mailbox.post(done_key(MASTER, step.id), Awaited::Abort(Arc::downgrade(step)))
    }
}
