#!/usr/bin/env python3
"""Measures how much of a core a task farm's master takes while it waits for eight workers."""

import asyncio
import json
import sys
import time
from collections.abc import Callable

from contest import output
from tables import Row, publish

import tensorlane

WORKERS = 8
SECONDS = 3.0
TRANSPORTS = ["shm", "tcp"]


def by_wait_any(world: tensorlane.World) -> object:
    pendings = [world.start_recv(worker, "result") for worker in range(1, world.size)]
    return pendings[tensorlane.wait_any(pendings)].wait()


def by_probe(world: tensorlane.World) -> object:
    found = world.probe_any("result", block=True)
    assert found
    return world.recv(found.source, "result")


async def by_await(world: tensorlane.World) -> object:
    return (await world.start_recv_any("result"))[1]


WAYS: dict[str, Callable[[tensorlane.World], object]] = {
    "`recv_any`": lambda world: world.recv_any("result")[1],
    "`probe_any(block=True)`": by_probe,
    "`wait_any`": by_wait_any,
    "`await`": lambda world: asyncio.run(by_await(world)),
}


def rank_main() -> None:
    with tensorlane.join() as world:
        group = world.group()
        shares = {}
        for name, wait in WAYS.items():
            group.all_to_all(bytes(world.size))
            if world.rank == 1:
                time.sleep(SECONDS)
                world.send(0, "result", 7)
            elif world.rank == 0:
                start = time.monotonic()
                used = time.process_time()
                assert wait(world) == 7
                shares[name] = (time.process_time() - used) / (time.monotonic() - start)
        group.barrier()
        if world.rank == 0:
            print(json.dumps(shares))


def main() -> None:
    launch = [sys.executable, "-m", "tensorlane", "launch", "-n", str(WORKERS + 1), "--"]
    columns = []
    for transport in TRANSPORTS:
        said = output(
            [*launch, sys.executable, __file__, "rank"], {"TENSORLANE_TRANSPORT": transport}
        )
        columns.append(json.loads(said[said.index("{") :]))
    rows: list[Row] = [[name, *(f"{100 * it[name]:.2f}%" for it in columns)] for name in WAYS]
    title = "The share of a core that a waiting master takes in Python, with all its threads"
    publish("python-farm", title, ["Waiting in", *(f"`{it}`" for it in TRANSPORTS)], rows)


if __name__ == "__main__":
    rank_main() if sys.argv[1:] == ["rank"] else main()
