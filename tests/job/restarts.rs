//! Processes that replace a rank that has died.

use std::time::Duration;

use ErrorKind::*;
use tensorlane::{DType, Graph, Handle, Node, Op, Reduce, Server};

use crate::harness::*;
use crate::serving::int_node;

fn sum_of_ranks(world: &World) -> Result<i64> {
    let mut sum = [world.rank() as i64];
    world.group("all", 0..world.size())?.all_reduce_slice(&mut sum, Reduce::Sum)?;
    Ok(sum[0])
}

/// Kills a rank once it has paused, and starts it again.
fn restart(job: &mut Job, rank: usize) {
    job.expect(rank, "paused");
    job.kill(rank);
    job.spawn(rank);
}

#[test]
fn a_replacement_can_be_read_at_once_and_is_talked_to_only_once_accepted() {
    const LIVES: usize = 3;
    let mut job = Job::of(3).start(|world| {
        let life = world.restarts() as u64;
        if world.rank() == 2 {
            world.publish("x", pattern(&world, life, MIB))?;
            for rank in 0..2 {
                world.send(rank, "hello", pattern(&world, life, 64))?;
                world.send(rank, "hello", pattern(&world, life, MIB))?;
            }
            assert_eq!(sum_of_ranks(&world)?, 3);
            world.barrier()?;
            if world.restarts() + 1 < LIVES {
                // Nobody may take this for the next process's.
                (0..2).try_for_each(|rank| world.send(rank, "hello", pattern(&world, 99, 64)))?;
                (0..2).for_each(|rank| await_signal(&world, rank));
                pause();
            }
            return world.close();
        }
        for life in 0..LIVES as u64 {
            assert_pattern(&world.recv(2, "hello")?, life, 64);
            assert_pattern(&world.recv(2, "hello")?, life, MIB);
            assert_eq!(sum_of_ranks(&world)?, 3);
            let old = world.open(2, "x");
            world.barrier()?;
            if life + 1 == LIVES as u64 {
                break;
            }
            assert!(!world.accept(2)?);
            signal(&world, 2);
            eventually(|| world.restarted().unwrap() == [2]);
            eventually(|| world.fetch(2, "x").is_ok_and(|it| is_pattern(&it, life + 1, MIB)));
            fails(
                old?.read(),
                Unavailable,
                "rank 2 has restarted, and what its last process had sent or published",
            );
            fails(world.recv(2, "hello"), Unavailable, "call accept");
            fails(world.send(2, "x", Tensor::scalar(1)), Unavailable, "call accept");
            fails(world.barrier(), Unavailable, "rank 2");
            fails(sum_of_ranks(&world), Unavailable, "rank 2");
            assert_eq!(world.alive()?, [0, 1]);
            assert!(world.accept(2)?);
            assert_eq!((world.alive()?, world.restarted()?), (vec![0, 1, 2], vec![]));
        }
        world.close()
    });
    (1..LIVES).for_each(|_| restart(&mut job, 2));
    job.finish();
}

#[test]
fn a_receive_that_is_dropped_after_accepting_gives_nothing_of_the_old_process_back() {
    let mut job = Job::of(2).start(|world| {
        let life = world.restarts() as u64;
        if world.rank() == 1 {
            world.send(0, "x", pattern(&world, life, 64))?;
            if life == 0 {
                await_signal(&world, 0);
                pause();
            }
            return world.close();
        }
        let early = world.start_recv(1, "x")?;
        eventually(|| early.is_ready());
        signal(&world, 1);
        eventually(|| world.restarted().unwrap() == [1]);
        world.accept(1)?;
        drop(early);
        assert_pattern(&world.recv(1, "x")?, 1, 64);
        world.close()
    });
    restart(&mut job, 1);
    job.finish();
}

#[test]
fn a_world_is_duplicated_anew_after_a_restart() {
    let mut job = Job::of(3).start(|world| {
        let _old = (world.restarts() == 0).then(|| world.duplicate().unwrap());
        if world.rank() == 2 && world.restarts() == 0 {
            pause();
        } else if world.rank() != 2 {
            eventually(|| world.accept(2).unwrap());
        }
        let new = world.duplicate()?;
        assert_eq!((sum_of_ranks(&new)?, new.restarts()), (3, 0));
        new.barrier()?;
        world.barrier()
    });
    restart(&mut job, 2);
    job.finish();
}

#[test]
fn waiting_for_a_replacement_ends_at_its_timeout_and_with_rank_0() {
    let mut job = Job::of(3).start(|world| {
        world.barrier()?;
        if world.rank() != 1 {
            pause();
        }
        fails(world.recv(2, "x"), Unavailable, "rank 2");
        let brief = world.with_timeout(Duration::from_millis(50));
        fails(brief.accept(2), DeadlineExceeded, "a replacement of rank 2");
        fails(world.accept(3), InvalidArgument, "own 3 ranks");
        say("waiting");
        fails(world.accept(2), Unavailable, "rank 0 cannot be replaced");
        fails(world.accept(0), Unavailable, "rank 0 cannot be replaced");
        Ok(())
    });
    [0, 2].into_iter().for_each(|rank| job.expect(rank, "paused"));
    job.kill(2);
    job.expect(1, "waiting");
    job.kill(0);
    job.finish();
}

/// Runs `lead` on rank 0. The function that it is given has rank 2 killed, and waits for its replacement.
fn serve_through_a_restart(lead: impl FnOnce(&Server, &dyn Fn()) -> Result<()>) {
    let mut job = Job::of(3).start(|world| {
        let server = Server::start(&world, &Default::default())?;
        if world.rank() == 0 {
            let restart = || {
                say("now");
                eventually(|| world.restarted().unwrap() == [2]);
            };
            lead(&server, &restart)?;
            server.stop()?;
        }
        server.join()?;
        world.close()
    });
    job.expect(0, "now");
    job.kill(2);
    job.spawn(2);
    job.finish();
}

#[test]
fn a_server_takes_a_worker_back_and_reports_its_state_as_lost() {
    serve_through_a_restart(|server, restart| {
        let mut graph = Graph::new();
        graph
            .add_variable("kept", &Tensor::scalar(1), "/task:1")
            .add_variable("lost", &Tensor::scalar(20), "/task:2")
            .add(int_node("there", "AddV2", &["kept/read", "lost/read"]).device("/task:2"))
            .add(int_node("back", "AddV2", &["kept/read", "there"]).device("/task:1"));
        let session = server.session(graph.clone(), &Default::default())?;
        session.run(&[], &[], &["kept/init", "lost/init"])?;
        let callable = session.callable(&[], &["back"], &[])?;
        assert_eq!(callable.run([])?, [Tensor::scalar(22)]);

        restart();
        fails(callable.run([]), Unavailable, "rank 2 has restarted");
        assert_eq!(session.run(&[], &["kept/read"], &[])?, [Tensor::scalar(1)]);
        fails(session.run(&[], &["back"], &[]), Unavailable, "variables, queues");
        fails(session.run(&[], &["back"], &[]), FailedPrecondition, "'lost' is uninitialized");
        server.session(graph, &Default::default())?.run(&[], &[], &["lost/init"])?;
        assert_eq!(session.run(&[], &["back"], &[])?, [Tensor::scalar(22)]);
        session.close()
    });
}

#[test]
fn eager_handles_of_a_restarted_worker_are_lost_and_new_calls_reach_it() {
    serve_through_a_restart(|server, restart| {
        let eager = server.eager()?;
        let negate = |task: usize, of: &Handle| {
            let op = Op::new("Neg").device(&format!("/task:{task}"));
            eager.run(&op, &[of]).map(|it| it[0].clone())
        };
        let kept = negate(1, &Tensor::scalar(5).into())?;
        let lost = negate(2, &kept)?;
        restart();
        fails(lost.tensor(), Unavailable, "rank 2 has restarted");
        fails(negate(1, &lost), Unavailable, "rank 2 has restarted");
        fails(negate(2, &kept), Unavailable, "rank 2 has restarted");
        assert_eq!(negate(1, &negate(2, &kept)?)?.tensor()?, Tensor::scalar(-5));
        Ok(())
    });
}

#[test]
fn a_collective_op_runs_again_with_a_restarted_worker() {
    serve_through_a_restart(|server, restart| {
        let mut graph = Graph::new();
        for task in 1..3 {
            let device = format!("/task:{task}");
            let input = format!("x{task}");
            let sum = Node::new(&format!("sum{task}"), "CollectiveReduce", &[&input])
                .attr("T", DType::I32)
                .attr("group_size", 2)
                .attr("group_key", 1)
                .attr("instance_key", 1)
                .attr("merge_op", "Add")
                .attr("final_op", "Id");
            graph.add(Node::constant(&input, &Tensor::scalar(task)).device(&device));
            graph.add(sum.device(&device));
        }
        // In two steps, so that the members must find each other.
        let run = || {
            let session = server.session(graph.clone(), &Default::default())?;
            std::thread::scope(|scope| {
                let other = scope.spawn(|| session.run(&[], &["sum1"], &[]));
                assert_eq!(session.run(&[], &["sum2"], &[])?, other.join().unwrap()?);
                Result::<()>::Ok(())
            })
        };
        server.reset(&[])?;
        run()?;
        restart();
        run()
    });
}
