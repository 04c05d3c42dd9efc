//! Receives to the GPU that go on in the background.

use std::time::Duration;

use ErrorKind::*;
use tensorlane::Transport::*;

use super::*;

/// Each rank waits for its send first, which ends only if the other's receive goes on by itself.
fn exchange(world: World) -> Result<()> {
    let gpu = world.gpu()?;
    let peer = 1 - world.rank();
    for len in [0, 8, PIECE + 1] {
        let new = gpu.start_recv(peer, "x")?;
        let into = gpu.start_recv_into(peer, "x", gpu.zeros::<u8>([len])?)?;
        let from_host = gpu.start_recv(peer, "x")?;
        for seed in [1, 2] {
            gpu.start_send(peer, "x", &on_gpu(&world, seed, len))?.wait()?;
        }
        world.start_send(peer, "x", pattern(&world, 3, len))?.wait()?;
        for (seed, receive) in [(3, from_host), (2, into), (1, new)] {
            assert_on_gpu(&gpu, &receive.wait()?, seed, len);
        }
    }
    world.close()
}

#[test]
fn they_end_with_no_call_by_ipc() {
    with_gpus(2).over(Shm).run(exchange);
}

#[test]
fn they_end_with_no_call_when_staged() {
    with_gpus(2).over(Tcp).run(exchange);
}

#[test]
fn one_that_is_dropped_at_any_point_consumes_nothing() {
    with_gpus(2).run(|world| {
        let gpu = world.gpu()?;
        if world.rank() == 0 {
            let tensors = [1, 2].map(|seed| on_gpu(&world, seed, MIB));
            await_signal(&world, 1);
            let held = User::of(&gpu).hold();
            tensors.iter().try_for_each(|it| gpu.send(1, "x", it))?;
            signal(&world, 1);
            await_signal(&world, 1);
            drop(held);
            return world.close();
        }
        drop(gpu.start_recv(0, "x")?);
        signal(&world, 0);
        await_signal(&world, 0);
        let mut matched = gpu.start_recv(0, "x")?;
        assert!(matched.wait_timeout(Duration::from_millis(50))?.is_none());
        drop(matched);
        signal(&world, 0);
        let wrong = gpu.start_recv_into(0, "x", gpu.zeros::<u8>([1])?)?;
        fails(wrong.wait(), InvalidArgument, "the destination is uint8[1]");
        let landed = gpu.start_recv_into(0, "x", gpu.zeros::<u8>([MIB])?)?;
        eventually(|| landed.is_ready());
        drop(landed);
        for seed in [1, 2] {
            assert_on_gpu(&gpu, &gpu.start_recv(0, "x")?.wait()?, seed, MIB);
        }
        world.close()
    });
}

#[test]
fn one_fails_when_its_sender_leaves_or_its_world_closes() {
    with_gpus(2).run(|world| {
        let gpu = world.gpu()?;
        world.route(1 - world.rank())?;
        let receive = gpu.start_recv(1 - world.rank(), "never")?;
        world.barrier()?;
        if world.rank() == 0 {
            world.close()?;
            fails(receive.wait(), FailedPrecondition, "closed");
        } else {
            fails(receive.wait(), Unavailable, "rank 0 has left");
        }
        Ok(())
    });
}
