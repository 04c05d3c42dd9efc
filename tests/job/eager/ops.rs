//! Single ops, and where their results are.

use std::thread;

use tensorlane::{OpType, register_op};

use super::*;

#[test]
fn a_chain_across_three_workers_moves_no_data_through_the_caller() {
    with_figures(4, |world, eager| {
        let len = 4 * MIB;
        let filled = start(eager, &on(1, "Fill"), &[&ints(&[len as i32 / 4]), &int(3)]);
        let squared = start(eager, &on(2, "Square"), &[&filled]);
        let both = start(eager, &on(3, "AddV2"), &[&squared, &filled]);
        assert_eq!((both.dtype(), both.device()), (Some(DType::I32), device(3)));
        assert_eq!(both.shape()?, [len / 4]);
        let sum = start(eager, &Op::new("Sum"), &[&both, &int(0)]);
        assert_eq!((sum.device(), values(&sum)), (device(3), vec![3 * len as i32]));

        let own = world.counters();
        assert!(own["bytes_sent"] + own["bytes_received"] < 16 << 10, "{own:?}");
        let moved =
            |task| ["bytes_sent", "bytes_received"].map(|name| figure(eager, task, name) / len);
        assert_eq!([1, 2, 3].map(moved), [[2, 0], [1, 1], [0, 2]]);
        assert!(values(&both).iter().all(|&it| it == 12));
        assert_eq!(world.counters()["bytes_received"] as usize / len, 1);

        let held = |task| figure(eager, task, "arena.in_use") / len;
        assert_eq!([1, 2, 3].map(held), [1; 3]);
        let kept = filled.clone();
        drop((filled, squared, both));
        eventually(|| [1, 2, 3].map(held) == [1, 0, 0]);
        drop(kept);
        eventually(|| held(1) == 0);
        Ok(())
    });
}

#[test]
fn ops_run_on_any_device_with_any_kind_of_value() {
    with_eager(Job::of(2), |_, _, eager| {
        let here = start(eager, &Op::new("AddN"), &[&int(1), &int(2), &int(3)]);
        assert_eq!((here.device(), values(&here)), (device(0), vec![6]));
        let parts =
            eager.run(&on(1, "Split").attr("num_split", 2), &[&int(0), &ints(&[1, 2, 3, 4])])?;
        let back = start(eager, &on(0, "Mul"), &[&parts[1], &here]);
        assert_eq!([values(&parts[0]), values(&back)], [[1, 2], [18, 24]]);
        let gathered = start(eager, &Op::new("Neg").outputs_here(), &[&parts[0]]);
        assert_eq!((gathered.device(), values(&gathered)), (device(0), vec![-1, -2]));

        let words = Tensor::from_strings([2], &["é", ""])?;
        let there = start(eager, &on(1, "Identity"), &[&words.clone().into()]);
        assert_eq!(start(eager, &on(0, "Identity"), &[&there]).tensor()?, words);
        assert_eq!(start(eager, &on(1, "Neg"), &[&ints(&[])]).shape()?, [0]);
        assert!(eager.run(&on(1, "NoOp"), &[])?.is_empty());

        let list = start(eager, &on(1, "TensorListFromTensor"), &[&ints(&[7, 8]), &ints(&[])]);
        let stack = on(0, "TensorListStack").attr("element_dtype", DType::I32);
        assert_eq!(
            (list.dtype(), values(&start(eager, &stack, &[&list, &ints(&[])]))),
            (None, vec![7, 8])
        );
        fails(list.tensor(), ErrorKind::InvalidArgument, "not a tensor");
        eager.finish()
    });
}

#[test]
fn calls_queue_behind_pending_results_and_take_a_variable_in_order() {
    with_eager(Job::of(3), |_, _, eager| {
        let gate = Gate::new(eager, 1);
        let total = variable(eager, 2, 1);
        let other = variable(eager, 2, 100);
        let late = start(eager, &on(0, "Square"), &[&gate.pending(eager)]);
        let before = read(eager, &total);
        let add = eager.start(&Op::new("AssignAddVariableOp"), &[&total, &late])?;
        let skipped = eager.start(&Op::new("AssignVariableOp"), &[&total, &int(-1)])?;
        let after = read(eager, &total);
        skipped.cancel();
        fails(skipped.wait(), ErrorKind::Cancelled, "AssignVariableOp");
        drop((late, total));
        assert_eq!([values(&before), values(&read(eager, &other))], [[1], [100]]);
        assert!(!add.is_ready());
        gate.open(eager, 3);
        assert_eq!(values(&after), [10]);
        eventually(|| add.is_ready());
        eager.finish()
    });
}

#[test]
fn a_queue_that_is_not_made_yet_takes_calls_in_any_order() {
    with_eager(Job::of(2), |world, _, eager| {
        let mut body = Graph::new();
        body.add(Node::placeholder("x", DType::I32));
        body.add(
            Node::new("q", "FIFOQueueV2", &[]).attr("component_types", [DType::I32]).after("x"),
        );
        let mut library = Graph::new();
        library.add_function("queue", body, &["x"], &["q"])?;
        eager.define(library)?;
        let gate = Gate::new(eager, 1);
        let queue = start(eager, &on(1, "queue"), &[&gate.pending(eager)]);
        let taken = start(eager, &Gate::take(), &[&queue]);
        let large = ints(&vec![6; MIB / 4]);
        (0..20).try_for_each(|_| {
            eager.start(&Op::new("QueueEnqueueV2"), &[&queue, &large]).map(drop)
        })?;
        assert!(world.memory_usage().peak < 2 * MIB);
        gate.open(eager, 0);
        assert_eq!(values(&taken)[0], 6);
        eager.finish()?;
        eager.run(&Op::new("QueueCloseV2"), &[&queue])?;
        drop(eager.start(&Op::new("QueueEnqueueV2"), &[&queue, &large])?);
        fails(eager.finish(), ErrorKind::Cancelled, "closed");
        Ok(())
    });
}

#[test]
fn a_named_variable_is_shared_with_sessions() {
    with_eager(Job::of(2), |_, server, eager| {
        let mut graph = Graph::new();
        graph.add_variable("v", &Tensor::scalar(5), "/task:1");
        server.session(graph, &Default::default())?.run(&[], &[], &["v/init"])?;
        let op = on(1, "VarHandleOp").attr("dtype", DType::I32).attr("shared_name", "v");
        assert_eq!(values(&read(eager, &start(eager, &op, &[]))), [5]);
        Ok(())
    });
}

#[test]
fn collectives_run_on_packed_handles() {
    with_eager(Job::of(3), |_, _, eager| {
        let parts =
            [0, 1, 2].map(|task| start(eager, &on(task, "Identity"), &[&ints(&[task as i32, 10])]));
        let packed = Handle::pack(&parts.each_ref())?;
        let reduce = |group: i64| {
            let op = Op::new("CollectiveReduce").attr("merge_op", "Add").attr("final_op", "Id");
            op.attr("group_size", 3).attr("group_key", group).attr("instance_key", 1)
        };
        for _ in 0..3 {
            let doubled = start(eager, &Op::new("Mul"), &[&packed, &int(2)]);
            let sums = start(eager, &reduce(1), &[&doubled]).parts();
            let found = Vec::from_iter(sums.iter().map(|it| (it.device(), values(it))));
            assert_eq!(found, [0, 1, 2].map(|task| (device(task), vec![6, 60])));
        }
        let keyed = Op::new("CollectiveReduceV2").attr("merge_op", "Max").attr("final_op", "Id");
        let most = start(eager, &keyed, &[&packed, &int(3), &int(2), &int(1)]).parts();
        assert_eq!(Vec::from_iter(most.iter().map(values)), [[2, 10]; 3]);
        fails(
            eager.run(&reduce(2), &[&parts[1]]),
            ErrorKind::InvalidArgument,
            "give it a packed handle",
        );
        let failed = start(eager, &Op::new("Reshape"), &[&parts[2], &ints(&[5])]);
        let broken = Handle::pack(&[&parts[0], &parts[1], &failed])?;
        fails(
            start(eager, &reduce(1), &[&broken]).parts()[0].tensor(),
            ErrorKind::InvalidArgument,
            "Reshape",
        );
        let alone = start(eager, &Op::new("Neg"), &[&Handle::pack(&[&parts[1]])?]).parts();
        assert_eq!(Vec::from_iter(alone.iter().map(values)), [[-1, -10]]);
        Ok(())
    });
}

#[test]
fn a_registered_op_runs_eagerly_and_in_a_graph() {
    Job::of(3).run(|world| {
        let any = [OpType::Attr("T")];
        if world.rank() != 2 {
            register_op("Offset", &any, &any, |run| {
                let x = &run.inputs()[0];
                let by = run.int("by")?;
                assert!(by != 13, "unlucky");
                let mut y = run.zeros::<i32>(x.shape())?;
                y.as_mut_slice()
                    .iter_mut()
                    .zip(x.as_slice::<i32>()?)
                    .for_each(|(y, x)| *y = x + by as i32);
                Ok(vec![if by == 0 { Tensor::scalar(0f32) } else { y.freeze() }])
            })?;
        }
        serve(world, |_, server, eager| {
            let offset =
                |task, by: i64| eager.run(&on(task, "Offset").attr("by", by), &[&ints(&[1, 2])]);
            assert_eq!(values(&offset(1, 5)?[0]), [6, 7]);
            fails(offset(1, 13), ErrorKind::Internal, "(Offset) on rank 1: it panicked: unlucky");
            fails(offset(0, 0), ErrorKind::InvalidArgument, "it must give [int32]");
            fails(offset(2, 5), ErrorKind::NotFound, "Offset");
            fails(eager.run(&on(1, "Offset"), &[&int(1)]), ErrorKind::InvalidArgument, "'by'");
            for (name, kind) in [
                ("Offset", ErrorKind::AlreadyExists),
                ("Neg", ErrorKind::AlreadyExists),
                ("_x", ErrorKind::InvalidArgument),
            ] {
                fails(register_op(name, &[], &[], |_| Ok(Vec::new())), kind, name);
            }
            let mut graph = Graph::new();
            graph.add(Node::constant("x", &Tensor::scalar(1)));
            graph.add(
                Node::new("y", "Offset", &["x"])
                    .attr("T", DType::I32)
                    .attr("by", 2)
                    .device("/task:1"),
            );
            assert_eq!(
                server.session(graph, &Default::default())?.run(&[], &["y"], &[])?,
                [Tensor::scalar(3)]
            );
            Ok(())
        })
    });
}

#[test]
fn many_threads_share_a_context() {
    // With so few offers allowed, callers must also wait for room.
    with_eager(Job::of(3).with("TENSORLANE_OFFER_LIMIT", 1024), |_, _, eager| {
        let steps = [1, 2, 0].map(|task| on(task, "AddV2"));
        let count = |by: i32| {
            let mut sum = int(0);
            for (round, op) in steps.iter().cycle().take(600).enumerate() {
                sum = start(eager, op, &[&sum, &int(by)]);
                if round % (50 * by as usize) == 0 {
                    assert!(sum.shape().unwrap().is_empty());
                }
            }
            assert_eq!(values(&sum), [600 * by]);
        };
        thread::scope(|scope| (1..=4).for_each(|by| _ = scope.spawn(move || count(by))));
        eager.finish()
    });
}

#[test]
fn a_million_ops_leave_memory_flat() {
    with_figures(2, |_, eager| {
        let add = on(1, "AddV2");
        let one = start(eager, &on(1, "Identity"), &[&int(1)]);
        let mut sum = int(0);
        let mut used = Vec::new();
        for _ in 0..10 {
            (0..100_000).for_each(|_| sum = start(eager, &add, &[&sum, &one]));
            // More kinds of op than the cache keeps.
            for kind in 0..1100 {
                let op = on(1, "Neg").attr("_kind", (used.len() * 1100 + kind) as i64);
                eager.run(&op, &[&one])?;
            }
            used.push(
                [0, 1].map(|task| {
                    figure(eager, task, "private") + figure(eager, task, "arena.in_use")
                }),
            );
        }
        assert_eq!(values(&sum), [1_000_000]);
        // Queues and tables take their few steps to full size at moments that chance picks. A leak,
        // even of four bytes an op, would show in every round.
        for task in 0..2 {
            let flat = used.windows(2).filter(|it| it[1][task] < it[0][task] + 400_000);
            assert!(flat.count() >= 3, "{used:?}");
            assert!(used[9][task] < used[1][task] + 24 * MIB, "{used:?}");
        }
        Ok(())
    });
}
