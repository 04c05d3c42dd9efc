"""The publisher and the readers of weight_syncs.py. They take orders on standard input."""

import sys
import time
from typing import Any

import numpy as np

import tensorlane

# Tensors in the set.
COUNT = 16


def expected(mib: int) -> dict[str, Any]:
    values = np.arange(mib << 18, dtype=np.uint32).reshape(COUNT, -1)
    return {str(index): row for index, row in enumerate(values)}


def check(got: dict[str, Any]) -> None:
    want = expected(sum(it.nbytes for it in got.values()) >> 20)
    if len(got) != COUNT or not all(np.array_equal(got[name], it) for name, it in want.items()):
        sys.exit("the bytes are wrong")


def publish(mib: str, interface: str | None = None) -> None:
    with tensorlane.join() as world:
        world.publish("w", expected(int(mib)), 1)
        print(world.invite(interface=interface), flush=True)
        sys.stdin.read()


def attach() -> None:
    ticket = input()
    start = time.perf_counter()
    with tensorlane.attach(ticket) as world:
        got = world.open(0, "w").fetch_all()
        took = time.perf_counter() - start
        check({name: it.numpy() for name, it in got.items()})
    print(took)


def read() -> None:
    with tensorlane.attach(input()) as world:
        listed = world.open(0, "w").list()
        out = {name: np.ones(shape, dtype) for name, (dtype, shape) in listed.items()}
        print("ready", flush=True)
        for way in sys.stdin:
            start = time.monotonic()
            with world.open(0, "w", relay=way == "relay\n") as held:
                held.fetch_all(out=out)
            print([start, time.monotonic()], flush=True)
            # Not until all are done, since they share the cores.
            input()
            check(out)
            for array in out.values():
                array[:] = 1
            print("checked", flush=True)


if __name__ == "__main__":
    roles: dict[str, Any] = {"publish": publish, "attach": attach, "read": read}
    roles[sys.argv[1]](*sys.argv[2:])
