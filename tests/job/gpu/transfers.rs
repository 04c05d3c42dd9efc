//! Each path between GPUs, and to and from hosts.

use std::time::Duration;

use ErrorKind::*;
use tensorlane::{GpuPath, Transport::*};

use super::*;

pub const LENS: [usize; 7] = [0, 1, 1024, 1025, PIECE, PIECE + 1, 5 * PIECE + 7];

/// Every way to send and to receive, from each of two ranks to the other.
pub fn check_every_way(world: &World, lens: &[usize], path: GpuPath, why: &str) -> Result<()> {
    let gpu = world.gpu()?;
    let peer = 1 - world.rank();
    for (&len, round) in lens.iter().zip(1..) {
        let [ours, theirs] = [world.rank(), peer].map(|rank| 2 * round + rank as u64);
        let tensor = on_gpu(world, ours, len);
        (0..5).try_for_each(|_| gpu.send(peer, "x", &tensor))?;
        world.send(peer, "x", pattern(world, ours, len))?;
        gpu.send(world.rank(), "x", &tensor)?;

        assert_on_gpu(&gpu, &gpu.recv(peer, "x")?, theirs, len);
        fails(
            gpu.recv_into(peer, "x", &mut gpu.zeros::<i8>([len])?),
            InvalidArgument,
            "the destination is int8",
        );
        let mut into = gpu.zeros::<u8>([len])?;
        let address = into.address();
        gpu.recv_into(peer, "x", &mut into)?;
        assert_on_gpu(&gpu, &into, theirs, len);
        assert_eq!(into.address(), address);
        assert_pattern(&world.recv(peer, "x")?, theirs, len);
        assert_pattern(&world.start_recv_view(peer, "x")?.wait()?, theirs, len);
        let mut pinned = gpu.pinned_zeros::<u8>([len])?;
        world.recv_into(peer, "x", &mut pinned)?;
        assert_pattern(&pinned.freeze(), theirs, len);
        assert_on_gpu(&gpu, &gpu.recv(peer, "x")?, theirs, len);
        assert_on_gpu(&gpu, &gpu.recv(world.rank(), "x")?, ours, len);
    }
    let route = gpu.path_from(peer).unwrap();
    assert!(route.path == path && route.reason.contains(why), "{route:?}");
    let reads = 2 * lens.iter().filter(|&&len| len > 0).count() as u64;
    assert_eq!(world.counters()[&format!("gpu.{path}_reads")], reads);
    eventually(|| gpu.memory_usage().in_use == 0);
    world.barrier()
}

/// The sender's kernel has not run when the offer arrives, and then the sender leaves.
pub fn check_stream_order(world: World) -> Result<()> {
    let gpu = world.gpu()?;
    let len = PIECE + 1;
    let is_filled = |tensor: Tensor, value| tensor.as_slice::<u8>().unwrap() == vec![value; len];
    // The second round has the region's handle already, and so asks only whether it is written.
    for value in [1, 2] {
        if world.rank() == 0 {
            let user = User::of(&gpu);
            let mut tensor = gpu.zeros::<u8>([len])?;
            let held = user.hold();
            user.fill(gpu.address_mut(&mut tensor)?, value, len);
            ["gpu", "host", "impatient"].iter().try_for_each(|name| gpu.send(1, name, &tensor))?;
            signal(&world, 1);
            await_signal(&world, 1);
            drop((held, tensor));
            if value == 1 {
                eventually(|| gpu.memory_usage().in_use == 0);
            }
        } else {
            await_signal(&world, 0);
            let mut to_host = world.start_recv(0, "host")?;
            let brief = world.with_timeout(Duration::from_millis(50));
            fails(brief.gpu()?.recv(0, "impatient"), DeadlineExceeded, "timed out");
            assert!(to_host.wait_timeout(Duration::from_millis(50))?.is_none());
            signal(&world, 0);
            assert!(is_filled(gpu.download(&gpu.recv(0, "gpu")?)?, value));
            assert!(is_filled(to_host.wait()?, value));
            let impatient = match value {
                1 => gpu.download(&gpu.recv(0, "impatient")?)?,
                _ => world.recv(0, "impatient")?,
            };
            assert!(is_filled(impatient, value));
        }
    }
    world.close()
}

macro_rules! on_each_path {
    ($($name:ident: $job:expr, $path:ident, $why:literal;)+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn every_way_to_send_and_receive_works() {
                $job.run(|world| check_every_way(&world, &LENS, GpuPath::$path, $why));
            }

            #[test]
            fn an_offer_is_read_only_after_its_kernels() {
                $job.run(check_stream_order);
            }

            #[test]
            fn a_sender_that_closes_still_serves() {
                $job.run(serve_while_closing);
            }

            #[test]
            fn an_unfinished_offer_holds_up_no_other() {
                // CUDA forbids a host function to wait for another stream's copy, as `hold` does here.
                if has_double() {
                    $job.run(pass_an_unfinished_offer);
                }
            }

            #[test]
            fn a_reader_catches_up_from_the_limit_on_offers() {
                $job.with("TENSORLANE_OFFER_LIMIT", 1024).run(catch_up);
            }

            #[test]
            fn a_sender_that_dies_is_named() {
                die_with_an_unwritten_offer($job);
            }
        }
    )+};
}

on_each_path! {
    by_ipc: with_gpus(2).over(Shm), Ipc, "it works";
    staged_by_choice: with_gpus(2).over(Shm).with("TENSORLANE_GPU_PATH", "staged"), Staged, "GPU_PATH";
    by_tcp: with_gpus(2).over(Tcp), Staged, "only shm and verbs";
    by_soft_roce: with_gpus(2).over(SoftRoce), Staged, "only shm and verbs";
}

fn pass_an_unfinished_offer(world: World) -> Result<()> {
    let gpu = world.gpu()?;
    if world.rank() == 0 {
        let tensor = on_gpu(&world, 1, MIB);
        drop(gpu.download(&tensor)?);
        gpu.send(1, "written", &tensor)?;
        let _held = User::of(&gpu).hold();
        gpu.send(1, "unfinished", &tensor)?;
        signal(&world, 1);
        await_signal(&world, 1);
    } else {
        await_signal(&world, 0);
        let brief = world.with_timeout(Duration::from_millis(50));
        fails(brief.gpu()?.recv(0, "unfinished"), DeadlineExceeded, "timed out");
        assert_on_gpu(&gpu, &gpu.recv(0, "written")?, 1, MIB);
        fails(brief.recv(0, "unfinished"), DeadlineExceeded, "timed out");
        signal(&world, 0);
        assert_on_gpu(&gpu, &gpu.recv(0, "unfinished")?, 1, MIB);
    }
    world.close()
}

fn catch_up(world: World) -> Result<()> {
    let gpu = world.gpu()?;
    if world.rank() == 0 {
        let tensor = on_gpu(&world, 1, 2048);
        let sent = std::iter::repeat_with(|| gpu.send(1, "x", &tensor)).take_while(Result::is_ok);
        world.set_value("sent", sent.count().to_string())?;
    } else {
        assert_eq!(world.get_value(0, "sent")?, b"1024");
        assert_on_gpu(&gpu, &gpu.recv(0, "x")?, 1, 2048);
        (1..1024).try_for_each(|_| world.recv(0, "x").map(|it| assert_pattern(&it, 1, 2048)))?;
    }
    world.close()
}

#[test]
fn a_receive_that_finds_no_room_consumes_nothing() {
    with_gpus(2).with("TENSORLANE_GPU_LIMIT", "8MiB").run(|world| {
        let gpu = world.gpu()?;
        let held = on_gpu(&world, 1, 6 * MIB);
        if world.rank() == 0 {
            gpu.send(1, "x", &held)?;
            world.send(1, "x", pattern(&world, 2, 6 * MIB))?;
        } else {
            let mut held = held;
            for seed in [1, 2] {
                fails(gpu.recv(0, "x"), ResourceExhausted, "no room for 6 MiB");
                drop(held);
                held = gpu.recv(0, "x")?;
                assert_on_gpu(&gpu, &held, seed, 6 * MIB);
            }
        }
        world.close()
    });
}

#[test]
fn a_sender_that_cannot_stage_keeps_its_connection() {
    with_gpus(2).with("TENSORLANE_ARENA_LIMIT", "8MiB").run(|world| {
        let gpu = world.gpu()?;
        if world.rank() == 0 {
            let full = gpu.pinned_zeros::<u8>([8 * MIB])?;
            let tensor = on_gpu(&world, 1, MIB);
            gpu.send(1, "x", &tensor)?;
            await_signal(&world, 1);
            drop(full);
            gpu.send(1, "y", &tensor)?;
        } else {
            fails(world.recv(0, "x"), ResourceExhausted, "on rank 0");
            signal(&world, 0);
            assert_pattern(&world.recv(0, "y")?, 1, MIB);
            assert_pattern(&world.recv(0, "x")?, 1, MIB);
        }
        world.close()
    });
}

fn serve_while_closing(world: World) -> Result<()> {
    let gpu = world.gpu()?;
    let len = 2 * PIECE;
    if world.rank() == 0 {
        ["a", "b"].iter().try_for_each(|name| gpu.send(1, name, &on_gpu(&world, 1, len)))?;
        return world.close();
    }
    fails(world.recv(0, "never"), Unavailable, "rank 0 has left");
    assert_on_gpu(&gpu, &gpu.recv(0, "a")?, 1, len);
    assert_pattern(&world.recv(0, "b")?, 1, len);
    Ok(())
}

fn die_with_an_unwritten_offer(job: Job) {
    let mut job = job.start(|world| {
        let gpu = world.gpu()?;
        if world.rank() == 0 {
            let tensor = on_gpu(&world, 1, PIECE);
            let _held = User::of(&gpu).hold();
            ["a", "b"].iter().try_for_each(|name| gpu.send(1, name, &tensor))?;
            signal(&world, 1);
            pause();
        }
        await_signal(&world, 0);
        let to_host = world.start_recv(0, "a")?;
        say("reading");
        assert_eq!(fails(gpu.recv(0, "b"), Unavailable, "rank 0").rank(), Some(0));
        fails(to_host.wait(), Unavailable, "rank 0");
        Ok(())
    });
    job.expect(1, "reading");
    job.kill(0);
    job.finish();
}

#[test]
fn where_ipc_is_refused_tensors_are_staged() {
    if has_double() {
        let job = with_gpus(2).over(Shm).with("CUDA_DOUBLE", "no-ipc");
        job.run(|world| check_every_way(&world, &[1, PIECE], GpuPath::Staged, "not ipc, because"));
    }
}

#[test]
fn staging_holds_a_few_pieces_however_large_the_tensor() {
    if !has_double() {
        return;
    }
    with_gpus(2).over(Tcp).run(|world| {
        let gpu = world.gpu()?;
        let len = 32 * PIECE;
        let tensor = if world.rank() == 0 { gpu.zeros::<u8>([len])? } else { gpu.recv(0, "x")? };
        if world.rank() == 0 {
            gpu.send(1, "x", &tensor)?;
        }
        world.barrier()?;
        // The double's own memory is shared too.
        assert!(kilobytes("status", "RssShmem:") <= len + 12 * PIECE);
        Ok(())
    });
}

#[test]
fn a_rank_with_no_gpu_receives_from_one_and_is_told_why_it_has_none() {
    let mut job = with_gpus(2).define(|| {
        let world = World::join()?;
        if world.rank() == 0 {
            world.gpu()?.send(1, "x", &on_gpu(&world, 1, 2 * PIECE))?;
        } else {
            fails(world.gpu(), FailedPrecondition, "rank 1 has no GPU to use");
            assert_pattern(&world.recv(0, "x")?, 1, 2 * PIECE);
        }
        world.close()
    });
    job.spawn(0);
    job.set("LD_LIBRARY_PATH", std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    job.set("CUDA_VISIBLE_DEVICES", "");
    job.spawn(1);
    job.finish();
}

#[test]
fn float8_and_records_are_moved_and_not_reduced() {
    with_gpus(2).run(|world| {
        let gpu = world.gpu()?;
        let eighths = Tensor::from_slice([4000], &[tensorlane::F8E4M3Fn(7); 4000])?;
        let records = Tensor::from_slice([1000, 4], &[tensorlane::RecordByte(9); 4000])?;
        for tensor in [eighths, records] {
            let dtype = tensor.dtype().name();
            let other = 1 - world.rank();
            gpu.send(other, "x", &gpu.upload(&tensor)?)?;
            let received = gpu.recv(other, "x")?;
            assert_eq!(gpu.download(&received)?, tensor);
            let group = world.group(dtype, 0..2)?;
            let reduced = group.all_reduce_gpu(&received, tensorlane::Reduce::Sum);
            fails(reduced, InvalidArgument, dtype);
        }
        world.barrier()?;
        world.close()
    });
}
