//! Servers and sessions, through the public API.

use std::thread;
use std::time::Duration;

use ErrorKind::*;
use tensorlane::{Attr, Cancel, DType, Graph, Node, Server, ServerOptions, SessionOptions};

use crate::harness::*;
use crate::serving::{int_node, lead_on_rank_0};

const PS: &str = "/job:ps";

fn ints<const N: usize>(values: [i32; N]) -> [Tensor; N] {
    values.map(Tensor::scalar)
}

/// Runs `lead` on rank 0, twice over, since a world can have one server after another.
fn with_server(lead: impl Fn(&Server) -> Result<()>) {
    Job::of(2).run(|world| {
        let mut options = ServerOptions::default();
        options.jobs = Some("worker=1,ps=1".into());
        for _ in 0..2 {
            let server = Server::start(&world, &options)?;
            if world.rank() == 0 {
                lead(&server)?;
                server.stop()?;
                fails(
                    server.session(Graph::new(), &Default::default()),
                    FailedPrecondition,
                    "stopped",
                );
            } else {
                fails(server.stop(), FailedPrecondition, "only rank 0");
            }
            server.join()?;
        }
        world.close()
    });
}

#[test]
fn steps_callables_and_partial_runs() {
    with_server(|server| {
        let mut graph = Graph::new();
        graph
            .add_variable("v", &Tensor::scalar(10), PS)
            .add(Node::placeholder("a", DType::I32))
            .add(Node::placeholder("b", DType::I32).attr("shape", Attr::shape(&[])))
            .add(int_node("sum", "AddV2", &["a", "v/read"]).device(PS));
        let session = server.session(graph.clone(), &Default::default())?;
        let [two, three] = &ints([2, 3]);
        fails(session.run(&[("a", two)], &["sum"], &[]), FailedPrecondition, "v");
        session.run(&[], &[], &["v/init"])?;
        assert_eq!(session.run(&[("a", two)], &["sum", "a"], &[])?, ints([12, 2]));

        let mut more = Graph::new();
        more.add(int_node("product", "Mul", &["sum", "b"]).device("/job:worker").after("v/read"));
        session.extend(more)?;
        let callable = session.callable(&["b", "a"], &["product"], &[])?;
        assert_eq!(callable.run(ints([3, 2]))?, ints([36]));
        let mut partial = session.partial_run(&["a", "b"], &["sum", "product"], &[])?;
        assert_eq!(partial.run(&[("a", three)], &["sum"])?, ints([13]));
        assert_eq!(partial.run(&[("b", two)], &["product"])?, ints([26]));

        let read = |isolated| {
            let mut options = SessionOptions::default();
            options.isolated = isolated;
            server.session(graph.clone(), &options)?.run(&[], &["v/read"], &[])
        };
        assert_eq!(read(false)?, ints([10]));
        fails(read(true), FailedPrecondition, "v");
        server.reset(&[])?;
        fails(callable.run(ints([3, 2])), Aborted, "");
        fails(read(false), FailedPrecondition, "v");
        Ok(())
    });
}

#[test]
fn a_blocked_step_ends_by_timeout_cancel_or_close() {
    with_server(|server| {
        let on_queue = |name, op, inputs: &[&str]| {
            Node::new(name, op, inputs).attr("component_types", [DType::I32]).device(PS)
        };
        let mut graph = Graph::new();
        graph
            .add(on_queue("queue", "FIFOQueueV2", &[]).attr("shapes", Attr::shapes(&[&[]])))
            .add(on_queue("take", "QueueDequeueV2", &["queue"]));
        let session = server.session(graph, &Default::default())?;
        let brief = session.with_timeout(Duration::from_millis(50));
        let cancel = Cancel::new();
        fails(brief.run(&[], &["take"], &[]), DeadlineExceeded, "timed out");
        thread::scope(|scope| {
            let cancelled = scope.spawn(|| session.with_cancel(&cancel).run(&[], &["take"], &[]));
            let closed = scope.spawn(|| session.run(&[], &["take"], &[]));
            fails(brief.run(&[], &["take"], &[]), DeadlineExceeded, "timed out");
            cancel.cancel();
            fails(cancelled.join().unwrap(), Cancelled, "cancelled");
            brief.close().unwrap();
            assert!(matches!(closed.join().unwrap().unwrap_err().kind(), Cancelled | Aborted));
        });
        fails(session.run(&[], &["take"], &[]), Aborted, "");
        Ok(())
    });
}

#[test]
fn closing_a_session_names_a_worker_that_has_gone() {
    let mut job = Job::of(2).start(|world| {
        let stopped = lead_on_rank_0(&world, |server| {
            let mut graph = Graph::new();
            graph.add_variable("v", &Tensor::scalar(1), "/task:1");
            let session = server.session(graph, &Default::default())?;
            session.run(&[], &[], &["v/init"])?;
            pause();
            fails(world.recv(1, "nothing"), Unavailable, "rank 1");
            fails(session.clone().close(), Unavailable, "rank 1");
            fails(session.run(&[], &["v/read"], &[]), Aborted, "closed");
            Ok(())
        });
        fails(stopped, Unavailable, "rank 1");
        Ok(())
    });
    job.expect(0, "paused");
    job.kill(1);
    job.resume(0);
    job.finish();
}
