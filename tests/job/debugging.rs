//! Watches, the check for NaNs, and traces, through the public API.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use ErrorKind::*;
use tensorlane::{DebugOp, Sample, Sink, Trace};

use crate::eager::*;
use crate::harness::*;

/// `near` is -log(x), by way of rank 1.
fn graph() -> Graph {
    let node = |name, op, input, device| {
        Node::new(name, op, &[input]).attr("T", DType::F32).device(device)
    };
    let mut graph = Graph::new();
    graph.add(Node::placeholder("x", DType::F32)).add(node("scope/far", "Log", "x", "/task:1"));
    graph.add(node("near", "Neg", "scope/far", "/task:0")).add(node("idle", "Neg", "x", "/task:1"));
    graph
}

fn floats(values: &[f32]) -> Tensor {
    Tensor::from_slice([values.len()], values).unwrap()
}

fn recorder() -> (Sink, impl Fn() -> Vec<Sample>) {
    let (tell, told) = mpsc::channel();
    let sink = Sink::callback(move |it| {
        tell.send(it.clone()).unwrap();
        Ok(())
    });
    (sink, move || told.try_iter().collect())
}

#[test]
fn a_watch_is_for_its_own_steps_and_sees_causes_first() {
    with_eager(Job::of(2), |_, server, _| {
        let session = server.session(graph(), &Default::default())?;
        let (sink, taken) = recorder();
        let watched = session.with_watch(".*", DebugOp::Identity, &sink).with_watch(
            "near:0",
            DebugOp::NanCount,
            &sink,
        );
        let x = floats(&[1.0; MIB]);
        watched.run(&[("x", &x)], &["near"], &[])?;
        let samples = taken();
        let seen =
            Vec::from_iter(samples.iter().map(|it| (&*it.node, it.op, Some(it.device.clone()))));
        let plain = |node, task| (node, DebugOp::Identity, device(task));
        assert_eq!(
            seen,
            [
                plain("x", 0),
                plain("scope/far", 1),
                plain("near", 0),
                ("near", DebugOp::NanCount, device(0))
            ]
        );
        assert!(samples.is_sorted_by(|a, b| a.time < b.time));
        assert_eq!([&samples[0].tensor, &samples[1].tensor], [&x, &floats(&[0.0; MIB])]);

        session.run(&[("x", &x)], &["near"], &[])?;
        assert!(taken().is_empty());
        watched.callable(&["x"], &["near"], &[])?.run([floats(&[-1.0, 2.0])])?;
        assert_eq!(taken()[3].tensor.as_slice::<i64>()?, [1]);
        fails(watched.partial_run(&["x"], &["near"], &[]), Unimplemented, "partial run");
        Ok(())
    });
}

#[test]
fn a_sink_that_fails_or_blocks_ends_its_step_alone() {
    with_eager(Job::of(2), |_, server, _| {
        let session = server.session(graph(), &Default::default())?;
        let x = floats(&[1.0]);
        let run = |session: &tensorlane::Session, sink| {
            session.with_watch("scope/far", DebugOp::Identity, &sink).run(
                &[("x", &x)],
                &["near"],
                &[],
            )
        };
        let full = Sink::callback(|_| Err(Error::new(ResourceExhausted, "no room")));
        fails(run(&session, full), ResourceExhausted, "watching 'scope/far:0' on rank 1: no room");
        fails(
            run(&session, Sink::callback(|_| panic!("a bug"))),
            Internal,
            "the callback panicked",
        );
        fails(
            run(&session, Sink::files(server, "/dev/null/dumps")?),
            FailedPrecondition,
            "/dev/null/dumps",
        );

        let lock = Arc::new(Mutex::new(()));
        let _held = lock.lock().unwrap();
        let lock = lock.clone();
        let stuck = Sink::callback(move |_| {
            drop(lock.lock());
            Ok(())
        });
        let timed_out = run(&session.with_timeout(seconds(1)), stuck);
        let said =
            fails(timed_out, DeadlineExceeded, "waiting for a callback to take 'scope/far:0'");
        assert!(said.to_string().ends_with("waiting for 'scope/far:0' from rank 1"), "{said}");
        assert_eq!(run(&session, recorder().0)?, [floats(&[-0.0])]);
        Ok(())
    });
}

#[test]
fn the_check_names_the_first_node_that_gives_a_nan_or_an_infinity() {
    with_eager(Job::of(2), |_, server, _| {
        let session = server.session(graph(), &Default::default())?;
        let (sink, taken) = recorder();
        let run = |session: &tensorlane::Session, x: f32| {
            session.run(&[("x", &floats(&[1.0, x]))], &["near"], &[])
        };
        let checked = session.with_numerics_check();
        run(&checked, 2.0).and(run(&session, -1.0))?;
        let said = "node 'scope/far' (Log) on rank 1: output 0, float32[2], has 1 NaN and 0 infinite; the first is element 1";
        fails(run(&checked, -1.0), InvalidArgument, said);
        fails(run(&checked, f32::INFINITY), InvalidArgument, "node 'x'");
        fails(
            run(&checked.with_watch(".*", DebugOp::Identity, &sink), 0.0),
            InvalidArgument,
            "0 NaN and 1 infinite",
        );
        assert_eq!(Vec::from_iter(taken().into_iter().map(|it| it.node)), ["x", "scope/far"]);
        Ok(())
    });
}

fn traced(server: &Server) -> Result<Trace> {
    let session = server.session(graph(), &Default::default())?;
    let (fetches, trace) = session.run_traced(&[("x", &floats(&[1.0; 5000]))], &["near"], &[])?;
    let elapsed = trace.start.elapsed().unwrap();
    assert_eq!(fetches, [floats(&[-0.0; 5000])]);
    assert!(
        trace.nodes.iter().all(|it| it.start <= it.end && it.end <= elapsed + trace.clock_error),
        "{trace:?}"
    );
    let ends = |it: &tensorlane::TransferTiming| [it.send, it.receive].map(|end| &trace.nodes[end]);
    let crossed = Vec::from_iter(
        trace.transfers.iter().map(|it| (&*it.name, ends(it).map(|end| end.rank), it.bytes)),
    );
    assert_eq!(crossed.len(), 2);
    assert!(
        crossed.contains(&("x:0", [0, 1], 20000))
            && crossed.contains(&("scope/far:0", [1, 0], 20000)),
        "{crossed:?}"
    );
    for it in &trace.transfers {
        let [send, receive] = ends(it);
        assert!(
            send.start <= receive.end + trace.clock_error
                && it.waited == receive.end - receive.start
        );
        assert_eq!(it.transport, Some(transport()));
    }
    let far = trace.nodes.iter().find(|it| &*it.name == "scope/far").unwrap();
    assert_eq!(
        (&*far.op, Some(far.device.to_string()), &far.outputs[0].shape[..]),
        ("Log", device(1), &[5000][..])
    );
    Ok(trace)
}

#[test]
fn a_trace_has_each_node_and_transfer() {
    with_eager(Job::of(2), |_, server, _| {
        traced(server).map(|it| assert_eq!(it.clock_error, Duration::ZERO))
    });
}

#[test]
fn a_trace_aligns_a_clock_that_is_a_day_ahead() {
    let job = Job::of(2).wrap(1, &["unshare", "--time", "--monotonic", "86400", "--kill-child"]);
    with_eager(job, |_, server, _| traced(server).map(|it| assert!(!it.clock_error.is_zero())));
}
