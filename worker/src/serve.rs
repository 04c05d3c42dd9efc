//! A worker's life: one thread that takes the master's orders and the tensors of every step.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use foldhash::HashMap;
use tensorlane_base::{Rank, Result, Wait, error};
use tensorlane_formats::proto::decode_graph;
use tensorlane_graph::Graph;
use tensorlane_rendezvous_rdma::{Endpoint, StepId};

use crate::eager::{Calls, closed};
use crate::executor::{Awaited, Execution, Scratch};
use crate::mailbox::Mailbox;
use crate::protocol::{
    self, Call, Issue, MASTER, ORDERS, Order, Probe, ProgramId, clock, control_key, done_key,
};
use crate::step::{EagerCall, Purpose, Step};
use crate::{Files, Program, Worker};

/// Works until the master says stop. Fails only if the master is lost: an error in a step is the
/// master's to report.
pub fn serve(endpoint: &Endpoint, files: Files) -> Result<()> {
    serve_with(Worker::new(endpoint.clone(), files))
}

/// The same, for a worker that others use too.
pub fn serve_with(worker: Arc<Worker>) -> Result<()> {
    let mailbox = Mailbox::new(&worker.endpoint)?;
    let mut server = Server {
        calls: Calls::new(worker.endpoint.clone(), mailbox.clone()),
        mailbox,
        worker,
        master: [MASTER].into(),
        programs: HashMap::default(),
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
    scratch: Scratch<'static>,
}

impl Server {
    fn serve(&mut self) -> Result<()> {
        loop {
            self.mailbox.post(control_key(MASTER, ORDERS), Awaited::Order)?;
            let message = loop {
                self.calls.settle(&mut self.scratch);
                if let Some(message) = self.mailbox.dispatch(&mut self.scratch, Wait::FOREVER)? {
                    break message;
                }
            };
            match protocol::parse(MASTER, &message)? {
                Order::Run { issue, program, probe } => {
                    self.within(&issue, |it| it.run(issue.step, program, probe))
                }
                Order::Call(call) => self.call(call)?,
                Order::Give(handle, gift) => self.calls.give(handle, gift),
                Order::Drop(handles) => handles.into_iter().for_each(|it| self.calls.forget(it)),
                Order::Retire(issue) => self.within(&issue, |_| Ok(())),
                Order::Clock(issue) => self.within(&issue, |it| {
                    protocol::send(&it.worker.endpoint, done_key(MASTER, issue.step), &clock())
                }),
                Order::Register { issue, program, seat, incarnation, slack, graph } => {
                    self.within(&issue, |it| {
                        let endpoint = &it.worker.endpoint;
                        endpoint.check_incarnation(endpoint.rank(), incarnation)?;
                        let graph = Graph::from_def(decode_graph(graph)?)?;
                        it.programs.insert(program, it.worker.compile(&seat, &graph, &slack)?);
                        protocol::send(endpoint, done_key(MASTER, issue.step), &())
                    })
                }
                Order::Release(program) => _ = self.programs.remove(&program),
                Order::Close(session) => {
                    self.programs.retain(|_, program| program.scope.seat.session != session);
                    self.calls.close(session);
                    self.worker.close(session);
                }
                Order::Reset(containers) => self.worker.reset(&containers),
                Order::Stop => return Ok(()),
            }
        }
    }

    /// Does work whose failure aborts its step. Tidying up comes second, as nobody waits for it.
    fn within(&mut self, issue: &Issue, work: impl FnOnce(&mut Self) -> Result<()>) {
        let outcome = work(self);
        let endpoint = &self.worker.endpoint;
        endpoint.retire_steps(issue.step, &issue.open);
        if let Err(error) = outcome {
            endpoint.abort_step(issue.step, error.caused_by(endpoint.rank()), &self.master);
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
        self.watch(&step)
    }

    fn call(&mut self, call: Call<'_>) -> Result<()> {
        let Call { step, program, ledger, sources, others, origin: (file, line) } = call;
        let Some(program) = self.programs.get(&program) else {
            self.calls.report(ledger, step, Err(&closed()));
            return Ok(());
        };
        let call = EagerCall { ended: self.calls.ended.clone(), origin: (file.into(), line) };
        let step = Step::new(
            step,
            &self.worker,
            program,
            &self.mailbox,
            others.into(),
            Purpose::Call(call),
        );
        self.calls.add(&step, ledger, &sources, &mut self.scratch);
        self.watch(&step)
    }

    /// Has a step that goes on hear if it is aborted.
    fn watch(&self, step: &Arc<Step>) -> Result<()> {
        if step.is_over.load(Acquire) {
            return Ok(());
        }
        self.mailbox.post(done_key(MASTER, step.id), Awaited::End(Arc::downgrade(step)))
    }
}
