//! Errors, deadlines, cancellation and deaths.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use ErrorKind::*;
use tensorlane::Cancel;

use super::*;

#[test]
fn an_error_travels_down_the_chain_with_its_op_and_line() {
    with_eager(Job::of(3), |_, _, eager| {
        let gate = Gate::new(eager, 1);
        let bad = start(eager, &Op::new("Reshape"), &[&ints(&[1, 2]), &gate.pending(eager)]);
        let line = line!() - 1;
        let near = start(eager, &Op::new("Neg"), &[&bad]);
        let far = start(eager, &on(2, "Neg"), &[&near]);
        gate.open(eager, 3);
        let error = far.shape().unwrap_err();
        let opening = format!("{}:{line}: node 'Reshape' (Reshape) on rank 1: ", file!());
        assert!(error.to_string().starts_with(&opening), "{error}");
        assert_eq!((error.kind(), error.rank()), (InvalidArgument, Some(1)));
        for later in
            [far.tensor().map(drop), eager.run(&on(0, "Neg"), &[&far]).map(drop), eager.finish()]
        {
            assert_eq!(later, Err(error.clone()));
        }
        eager.finish()
    });
}

#[test]
fn a_wrong_call_is_refused_at_once() {
    with_eager(Job::of(2), |_, server, eager| {
        let x = int(1);
        let line = format!("{}:{}: ", file!(), line!() + 1);
        fails(eager.start(&Op::new("Nonesuch"), &[&x]), NotFound, &format!("{line}Nonesuch"));
        fails(eager.start(&Op::new("Neg"), &[&x, &x]), InvalidArgument, "it takes 1 inputs");
        fails(
            eager.start(&Op::new("AddV2"), &[&x, &Tensor::scalar(1f32).into()]),
            InvalidArgument,
            "float32",
        );
        fails(eager.start(&on(2, "Neg"), &[&x]), InvalidArgument, "the workers are");
        fails(eager.start(&Op::new("Neg").device("nonsense"), &[&x]), InvalidArgument, "nonsense");
        let state = variable(eager, 1, 1);
        let elsewhere = on(0, "ReadVariableOp").attr("dtype", DType::I32);
        assert_eq!(start(eager, &elsewhere, &[&state]).device(), device(1));
        fails(
            server.eager()?.start(&Op::new("Neg"), &[&read(eager, &state)]),
            InvalidArgument,
            "another eager context",
        );
        // Those that are part of a graph's workings have no meaning alone, and must not hang.
        for op in [
            "_Recv",
            "_Arg",
            "Placeholder",
            "Enter",
            "Exit",
            "NextIteration",
            "Switch",
            "Merge",
            "",
        ] {
            for inputs in [&[][..], &[&x], &[&x, &Tensor::scalar(true).into()]] {
                let op = match op {
                    "Enter" => on(1, op).attr("frame_name", "f"),
                    "_Recv" | "_Arg" | "Placeholder" => on(1, op).attr("dtype", DType::I32),
                    _ => on(1, op),
                };
                let results = eager.run(&op, inputs);
                for result in results.unwrap_or_default() {
                    assert_eq!(result.tensor()?.dtype(), DType::I32);
                }
            }
        }
        eager.finish()
    });
}

#[test]
fn a_blocked_call_ends_by_timeout_cancel_or_reset() {
    with_eager(Job::of(3), |_, server, eager| {
        let gate = Gate::new(eager, 1);
        let brief = eager.with_timeout(Duration::from_millis(50));
        // Instantiating must not be what times out.
        gate.open(eager, 4);
        assert_eq!(values(&gate.pending(eager)), [4]);
        let timed_out = "QueueDequeueV2: timed out after 50ms, waiting for rank 1";
        fails(brief.run(&Gate::take(), &[&gate.queue]), DeadlineExceeded, timed_out);
        let kept = gate.pending(&brief);
        let cancelled = eager.start(&Gate::take(), &[&gate.queue])?;
        let follower = start(eager, &on(2, "Neg"), &[&cancelled.outputs()[0]]);
        fails(kept.shape(), DeadlineExceeded, timed_out);
        fails(kept.tensor(), DeadlineExceeded, timed_out);
        cancelled.cancel();
        fails(follower.tensor(), Cancelled, "QueueDequeueV2: cancelled");
        gate.open(eager, 5);
        assert_eq!(values(&start(eager, &on(2, "Neg"), &[&kept])), [-5]);
        // The follower was not cancelled itself.
        fails(eager.finish(), Cancelled, "QueueDequeueV2: cancelled");

        let cancel = Cancel::new();
        let never = gate.pending(eager);
        thread::scope(|scope| {
            let cancelled =
                scope.spawn(|| eager.with_cancel(&cancel).run(&on(2, "Neg"), &[&never]));
            let closed =
                [scope.spawn(|| never.shape().map(drop)), scope.spawn(|| never.tensor().map(drop))];
            fails(brief.finish(), DeadlineExceeded, timed_out);
            cancel.cancel();
            fails(cancelled.join().unwrap(), Cancelled, "cancelled");
            server.reset(&[]).unwrap();
            assert!(
                closed
                    .map(|it| it.join().unwrap().unwrap_err().kind())
                    .iter()
                    .all(|it| matches!(it, Cancelled | Aborted))
            );
        });
        fails(eager.run(&on(2, "Neg"), &[&kept]), Aborted, "closed");
        assert_eq!(values(&start(&server.eager()?, &on(2, "Neg"), &[&int(1)])), [-1]);
        Ok(())
    });
}

#[test]
fn a_cancelled_call_keeps_its_variable_until_it_has_stopped_and_starts_nothing_more() {
    Job::of(1).run(|world| {
        let number = [tensorlane::OpType::Is(DType::I32)];
        let turns = Arc::new(Barrier::new(2));
        let theirs = turns.clone();
        tensorlane::register_op("Slow", &[], &number, move |_| {
            (0..2).for_each(|_| _ = theirs.wait());
            Ok(vec![Tensor::scalar(99)])
        })?;
        serve(world, |_, _, eager| {
            let mut body = Graph::new();
            let mut library = Graph::new();
            body.add(Node::resource_placeholder("v")).add(Node::new("slow", "Slow", &[]));
            body.add(
                Node::new("set", "AssignVariableOp", &["v", "slow"]).attr("dtype", DType::I32),
            );
            library.add_function("late", body, &["v"], &[])?;
            eager.define(library)?;
            let state = variable(eager, 0, 1);
            let call = eager.start(&Op::new("late"), &[&state])?;
            turns.wait();
            call.cancel();
            fails(call.wait(), Cancelled, "late");
            let after = read(&eager.with_timeout(Duration::from_millis(50)), &state);
            fails(after.shape(), DeadlineExceeded, "ReadVariableOp");
            turns.wait();
            assert_eq!(values(&read(eager, &state)), [1]);
            eager.finish()
        })
    });
}

#[test]
fn a_workers_death_fails_what_depends_on_it_and_nothing_else() {
    let mut job = Job::of(3).start(|world| {
        let server = Server::start(&world, &Default::default())?;
        if world.rank() != 0 {
            return server.join();
        }
        let eager = &server.eager()?;
        let gate = Gate::new(eager, 1);
        let made = eager.run(&on(1, "Neg"), &[&int(1)])?;
        let pending = gate.pending(eager);
        let follower = start(eager, &on(2, "Neg"), &[&pending]);
        pause();
        for lost in [
            follower.shape().map(drop),
            pending.shape().map(drop),
            made[0].tensor().map(drop),
            eager.run(&on(2, "Neg"), &[&made[0]]).map(drop),
            eager.finish(),
        ] {
            fails(lost, Unavailable, "rank 1");
        }
        assert_eq!(values(&start(eager, &on(2, "Neg"), &[&int(2)])), [-2]);
        fails(server.stop(), Unavailable, "rank 1");
        Ok(())
    });
    job.expect(0, "paused");
    job.kill(1);
    job.resume(0);
    job.finish();
}

#[test]
fn float8_and_records_are_refused_by_calls_and_by_steps() {
    with_eager(Job::of(2), |_, server, eager| {
        let eighths = Tensor::from_slice([2], &[tensorlane::F8E5M2(1); 2])?;
        let records = Tensor::from_slice([1, 2], &[tensorlane::RecordByte(1); 2])?;
        for tensor in [eighths, records] {
            let dtype = tensor.dtype();
            for (task, op) in [(0, "Identity"), (1, "Identity"), (1, "Neg"), (0, "ZerosLike")] {
                let result = eager.run(&on(task, op), &[&tensor.clone().into()]);
                let error = result.and_then(|it| it[0].tensor()).unwrap_err();
                assert!(matches!(error.kind(), InvalidArgument | Unimplemented), "{error}");
                assert!(error.to_string().contains(dtype.name()), "{error}");
            }
            for declared in [dtype, DType::U8] {
                let mut graph = Graph::new();
                graph.add(Node::placeholder("x", declared));
                graph.add(Node::new("y", "Identity", &["x"]).attr("T", declared).device("/task:1"));
                let session = server.session(graph, &Default::default());
                let error =
                    session.and_then(|it| it.run(&[("x", &tensor)], &["y"], &[])).unwrap_err();
                assert!(matches!(error.kind(), InvalidArgument | Unimplemented), "{error}");
                assert!(error.to_string().contains(dtype.name()), "{error}");
            }
        }
        Ok(())
    });
}
