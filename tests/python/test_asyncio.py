"""Awaiting pending calls."""

import asyncio

import numpy as np
from harness import job, raises

import tensorlane


@job(2)
def test_calls_are_awaited_while_other_tasks_run(world):
    other = 1 - world.rank

    async def answer():
        # This task runs only if the receives that were awaited first have let go of the loop.
        await asyncio.sleep(0.02)
        await asyncio.gather(*(world.start_send(other, "x", np.full(9000, it)) for it in range(50)))

    async def main():
        receives = [world.start_recv(other, "x") for _ in range(49)]
        *first, (source, last), _ = await asyncio.gather(
            *receives, world.start_recv_any("x"), answer()
        )
        assert [it.numpy()[-1] for it in [*first, last]] == [*range(50)] and source == other
        assert await receives[0] is first[0]
        assert await world.group().start_all_reduce(2.5) == 5

    asyncio.run(main())


@job(2)
def test_a_cancelled_await_consumes_nothing(world):
    if world.rank == 1:
        world.recv(0, "go")
        world.send(0, "x", 1)
        world.send(0, "y", 2)
        world.close()
        return

    async def main():
        cancelled = world.start_recv(1, "x")
        shielded = world.start_recv(1, "y")
        for awaited in cancelled, asyncio.shield(shielded):
            with raises(TimeoutError, ""):
                await asyncio.wait_for(awaited, 0.02)
        world.send(1, "go", 0)
        assert await world.start_recv(1, "x") == 1 and await shielded == 2
        with raises(tensorlane.CancelledError, "asyncio.shield"):
            await cancelled
        with raises(tensorlane.UnavailableError, "rank 1"):
            await world.start_recv(1, "x")

    asyncio.run(main())


@job(1, ("shm",))
def test_asyncio_wait_takes_it_as_a_task_and_otherwise_says_so(world):
    async def main():
        pending = world.start_recv(0, "x")
        with raises(AttributeError, "add_done_callback"):
            await asyncio.wait([pending])
        task = asyncio.ensure_future(pending)
        asyncio.get_running_loop().call_soon(world.send, 0, "x", 7)
        assert await asyncio.wait([task]) == ({task}, set()) and task.result() == 7

    asyncio.run(main())
