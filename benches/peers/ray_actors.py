"""Two Ray actors pass a tensor by each transport in turn, for weight_syncs.py."""

import json
import sys
import time
from typing import Any

import ray
import torch
from ray.experimental.collective import create_collective_group

import tensorlane.ray

ELEMENTS = 16 << 20
WARM_UP = 3


class Actor:
    def __init__(self) -> None:
        self.tensor = torch.arange(ELEMENTS, dtype=torch.int32)
        self.got = self.tensor

    def change(self) -> None:
        self.tensor += 1

    def give(self) -> torch.Tensor:
        return self.tensor

    def take(self, tensor: torch.Tensor) -> None:
        self.got = tensor

    def check(self) -> bool:
        is_right: bool = torch.equal(self.got, self.tensor)
        self.got = torch.zeros(0)
        return is_right


def main(rounds: int) -> None:
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=1 << 30)
    remote: Any = ray.remote(enable_tensor_transport=True)(Actor)
    source, reader = (remote.remote() for _ in range(2))
    create_collective_group([source, reader], backend="torch_gloo")
    transports = {"tensorlane": tensorlane.ray.NAME, "gloo": "gloo", "store": None}
    times: dict[str, list[float]] = {name: [] for name in transports}
    for _ in range(WARM_UP + rounds):
        for name, transport in transports.items():
            give = source.give.options(tensor_transport=transport) if transport else source.give
            ray.get([source.change.remote(), reader.change.remote()])
            start = time.perf_counter()
            ray.get(reader.take.remote(give.remote()))
            times[name].append(time.perf_counter() - start)
            if not ray.get(reader.check.remote()):
                sys.exit(f"{name} gave wrong bytes")
    ray.shutdown()
    print(json.dumps({name: it[WARM_UP:] for name, it in times.items()}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
