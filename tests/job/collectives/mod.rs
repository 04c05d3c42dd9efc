//! Collective operations: their results in `cases` and `kinds`, and here their failures and their limits.

mod background;
mod cases;
mod kinds;

use std::time::Duration;

use ErrorKind::*;
use tensorlane::{Cancel, Group, Reduce, f16};

pub use self::cases::run_cases;
use crate::harness::*;

type Call<'a> = &'a dyn Fn(&Group) -> Result<()>;

fn everyone(world: &World, name: &str) -> Group {
    world.group(name, 0..world.size()).unwrap()
}

fn ones(world: &World, len: usize) -> Tensor {
    world.tensor([len], &vec![1f32; len]).unwrap()
}

#[track_caller]
fn check_sum(world: &World, group: &Group, len: usize) -> Result<()> {
    let sum = group.all_reduce(&ones(world, len), Reduce::Sum)?;
    assert!(sum.as_slice::<f32>()? == vec![group.ranks().len() as f32; len]);
    Ok(())
}

#[test]
fn random_cases_match_a_sequential_reference_in_groups_of_every_size() {
    let size = if is_emulated() { 3 } else { 9 };
    Job::of(size).alone().run(|world| {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in 1..=size {
            let mut ranks = Vec::from_iter(0..size);
            rng.shuffle(&mut ranks);
            if ranks[..count].contains(&world.rank()) {
                run_cases(
                    &world,
                    &world.group(&count.to_string(), ranks[..count].to_vec())?,
                    count as u64,
                );
            }
        }
        world.barrier()
    });
}

/// F10.
#[test]
fn calls_that_differ_all_fail_with_both_and_poison_their_group() {
    Job::of(3).run(|world| {
        let is_odd = world.rank() == 2;
        let small = ones(&world, 2);
        let large = ones(&world, MIB);
        let sum = |group: &Group, x: &Tensor| group.all_reduce(x, Reduce::Sum).map(drop);
        let odd: [(Call<'_>, &str); 5] = [
            (&|it| sum(it, &large), "all_reduce(sum, 1048576 of float32)"),
            (&|it| sum(it, &Tensor::from_slice([2], &[1i32; 2])?), "all_reduce(sum, 2 of int32)"),
            (&|it| it.all_reduce(&small, Reduce::Max).map(drop), "all_reduce(max, 2 of float32)"),
            (&|it| it.all_gather(&small).map(drop), "all_gather(2 of float32)"),
            (&|it| it.barrier().and(sum(it, &small)), "barrier()"),
        ];
        for (index, (call, words)) in odd.into_iter().enumerate() {
            let group = everyone(&world, &index.to_string());
            let error = fails(
                if is_odd { call(&group) } else { sum(&group, &small) },
                InvalidArgument,
                words,
            );
            assert!(error.to_string().contains("all_reduce(sum, 2 of float32)"), "{error}");
            assert_eq!(group.barrier(), Err(error));
        }
        let root =
            everyone(&world, "root").broadcast(usize::from(is_odd), &mut world.zeros::<u8>([1])?);
        assert!(fails(root, InvalidArgument, "root 0").to_string().contains("root 1"));
        let order = world.group("order", if is_odd { [2, 1, 0] } else { [0, 1, 2] })?;
        fails(order.barrier(), InvalidArgument, "their order");
        // One member's own mistake must not leave the others waiting.
        let mean = everyone(&world, "mean")
            .all_reduce(&if is_odd { Tensor::scalar(1) } else { small }, Reduce::Mean);
        fails(mean, InvalidArgument, "on rank 2: Mean is not defined for int32");
        check_sum(&world, &everyone(&world, "fresh"), 3)?;
        world.barrier()
    });
}

/// F10.
#[test]
fn a_deadline_names_the_rank_that_skipped_the_call() {
    Job::of(3).run(|world| {
        let group = everyone(&world, "all");
        group.barrier()?;
        world.barrier()?;
        if world.rank() == 1 {
            let late = group.with_timeout(Duration::from_millis(200)).barrier();
            fails(late, DeadlineExceeded, "waiting for rank 0, rank 2");
        }
        world.barrier()?;
        // The news may be slower than the world's barrier, and rank 1's side of one call is there.
        let error =
            fails(group.barrier().and(group.barrier()), DeadlineExceeded, "failed on rank 1");
        assert_eq!(error.rank(), Some(0));
        world.barrier()
    });
}

#[test]
fn a_cancelled_call_poisons_its_group() {
    Job::of(2).run(|world| {
        let group = everyone(&world, "all");
        let cancel = Cancel::new();
        if world.rank() == 0 {
            cancel.cancel();
            let error = fails(group.with_cancel(&cancel).barrier(), Cancelled, "cancelled");
            assert_eq!(group.barrier(), Err(error));
        }
        world.barrier()
    });
}

fn lose_a_member(job: Job, fault: Signal) {
    let mut job = job.alone().start(|world| {
        let all = everyone(&world, "all");
        let len = given("LEN").parse().unwrap();
        check_sum(&world, &all, len)?;
        say("busy");
        let error =
            std::iter::repeat(()).try_for_each(|()| check_sum(&world, &all, len)).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (Unavailable, Some(1)), "{error}");
        say("noticed");
        check_sum(&world, &world.group("survivors", [0, 2])?, len)?;
        pause();
        Ok(())
    });
    (0..3).for_each(|rank| job.expect(rank, "busy"));
    job.signal(1, fault);
    [0, 2].into_iter().for_each(|rank| job.expect(rank, "noticed"));
    [0, 2].into_iter().for_each(|rank| job.expect(rank, "paused"));
    job.kill(1);
    [0, 2].into_iter().for_each(|rank| job.resume(rank));
    job.finish();
}

/// F8. The peer timeout is an hour, so it is not that which notices a kill.
#[test]
fn a_killed_member_is_named_and_the_survivors_form_a_new_group() {
    [2, MIB].into_iter().for_each(|len| lose_a_member(Job::of(3).with("LEN", len), Signal::KILL));
}

/// F8.
#[test]
fn a_stopped_member_is_named_too() {
    lose_a_member(Job::of(3).with("LEN", MIB).with_peer_timeout(seconds(2)), Signal::STOP);
}

#[test]
fn started_calls_keep_their_order_and_finish_while_the_program_does_nothing() {
    Job::of(2).run(|world| {
        let group = everyone(&world, "all");
        let start = |len| {
            let x = ones(&world, len);
            group.start(move |group| group.all_reduce(&x, Reduce::Sum))
        };
        let lens = [100_000, 1, 3000];
        // Rank 1 makes the same calls in the foreground.
        if world.rank() == 1 {
            await_signal(&world, 0);
            lens.into_iter().chain([7]).try_for_each(|len| check_sum(&world, &group, len))?;
            return world.barrier();
        }
        let mut started = lens.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        assert!(started[0].wait_timeout(Duration::from_millis(10))?.is_none());
        signal(&world, 1);
        eventually(|| started[0].is_ready());
        check_sum(&world, &group, 7)?;
        for (call, len) in started.into_iter().zip(lens) {
            assert!(call.is_ready() && call.wait()?.as_slice::<f32>()? == vec![2.0; len]);
        }
        world.barrier()
    });
}

#[test]
fn halves_are_rounded_once_and_inexact_sums_have_the_same_bits_everywhere() {
    Job::of(3).run(|world| {
        let group = everyone(&world, "all");
        let mut rng = fastrand::Rng::with_seed(world.rank() as u64);
        for len in [5, 200_000] {
            // In float16, 2048 and 1 make 2048.
            let x = vec![f16::from_f32(if world.rank() == 1 { 2048.0 } else { 1.0 }); len];
            let sum = group.all_reduce(&world.tensor([len], &x)?, Reduce::Sum)?;
            assert!(sum.as_slice::<f16>()? == vec![f16::from_f32(2050.0); len]);

            let x = world.tensor([len], &Vec::from_iter((0..len).map(|_| rng.f32().ln())))?;
            let sum = group.all_reduce(&x, Reduce::Sum)?;
            assert!(group.all_reduce(&x, Reduce::Sum)? == sum);
            assert!(group.all_gather(&sum)?.as_bytes()? == sum.as_bytes()?.repeat(3));
        }
        world.barrier()
    });
}

#[test]
fn scratch_memory_does_not_grow_with_the_tensor() {
    let len = if is_emulated() { 24 * MIB } else { 96 * MIB };
    Job::of(3).alone().run(|world| {
        let group = everyone(&world, "all");
        let mut x = world.zeros::<u8>([len])?;
        x.as_mut_slice().fill(world.rank() as u8 + 1);
        group.broadcast(1, &mut x)?;
        group.all_reduce_in_place(&mut x, Reduce::Sum)?;
        let scratch = world.memory_usage().peak - len;
        assert!(x.as_slice().iter().all(|&it| it == 6) && scratch < 16 * MIB, "{scratch}");
        world.barrier()
    });
}

#[test]
fn bad_groups_and_arguments_are_refused() {
    let world = World::join().unwrap();
    for ranks in [&[][..], &[0, 0], &[0, 1]] {
        fails(world.group("bad", ranks.to_vec()), InvalidArgument, "group 'bad'");
    }
    let strings = Tensor::from_strings([1], &["a"]).unwrap();
    fails(everyone(&world, "a").all_gather(&strings), InvalidArgument, "strings");
    fails(everyone(&world, "a").barrier(), InvalidArgument, "strings");
    fails(everyone(&world, "b").reduce(1, &ones(&world, 1), Reduce::Sum), InvalidArgument, "root");
    fails(everyone(&world, "c").all_to_all(&Tensor::scalar(1)), InvalidArgument, "first axis");
    fails(
        everyone(&world, "d").reduce_scatter(&Tensor::scalar(1), Reduce::Sum),
        InvalidArgument,
        "first axis",
    );
    fails(world.group("d", [0, 1]), InvalidArgument, "other members");
}
