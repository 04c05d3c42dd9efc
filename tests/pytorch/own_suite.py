#!/usr/bin/env python3
"""Runs PyTorch's own distributed tests on Gloo and on tensorlane, and fails if only Gloo passes one.

    own_suite.py [--ranks N] [--told BACKEND] [PART OF A NAME...]

They are those of torch.testing._internal.distributed. Many run only if the backend is named "gloo", or
"mpi", so the suite is told such a name, and its groups' backend is swapped. Those that need GPUs skip themselves.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import unittest
from collections import Counter
from pathlib import Path

# The tests that may pass on Gloo alone, and why.
WORDS = "it expects the words of Gloo's error"
GLOOS_OWN = {
    "test_barrier_timeout_full_group": WORDS,
    "test_barrier_timeout_group": WORDS,
    "test_monitored_barrier_failure_order": WORDS,
    "test_monitored_barrier_gloo": WORDS,
    "test_monitored_barrier_gloo_rank_0_timeout": WORDS,
    "test_monitored_barrier_gloo_subgroup": WORDS,
    "test_monitored_barrier_wait_all_ranks": WORDS,
    "test_ddp_logging_data_cpu": 'PyTorch logs every backend but its own as "custom"',
    "test_get_backend": "it expects the name that the suite was told",
}


def load_suite(told, ranks, folder):
    os.environ |= {"BACKEND": told, "WORLD_SIZE": str(ranks), "TEMP_DIR": folder}
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    from torch.testing._internal import common_distributed

    # It asks for 8 ranks, to spare PyTorch's CI. These tests need 3.
    common_distributed.skip_if_small_worldsize = lambda test: test
    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Spawning would import PyTorch again for each test.
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Suite


@contextlib.contextmanager
def groups_on(backend):
    import torch.distributed as dist

    init = dist.init_process_group
    new_group = dist.new_group

    def init_on_backend(*arguments, **options):
        return init(backend, *arguments[1:], **{k: v for k, v in options.items() if k != "backend"})

    def new_group_on_backend(*arguments, **options):
        return new_group(*arguments, **options | {"backend": backend})

    dist.init_process_group = init_on_backend
    dist.new_group = new_group_on_backend
    try:
        yield
    finally:
        dist.init_process_group = init
        dist.new_group = new_group


@contextlib.contextmanager
def output_to(path):
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with path.open("w") as log:
        for descriptor in saved:
            os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


def run(suite, name, backend, log):
    result = unittest.TestResult()
    with groups_on(backend), output_to(log):
        unittest.TestSuite([suite(name)]).run(result)
        for _, traceback in result.errors + result.failures:
            print(traceback)
    return "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--told", default="gloo")
    parser.add_argument("parts", nargs="*", default=[""])
    args = parser.parse_args()
    sys.argv[1:] = []
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder:
        suite = load_suite(args.told, args.ranks, folder)
        log = Path(folder, "log")
        for name in unittest.TestLoader().getTestCaseNames(suite):
            if not any(part in name for part in args.parts):
                continue
            control = run(suite, name, "gloo", log)
            if control == "skipped":
                outcome = "skipped"
            elif run(suite, name, "tensorlane", log) == "passed":
                outcome = "passed on both" if control == "passed" else "passed on tensorlane alone"
            elif control == "failed":
                outcome = "failed on both"
            elif name in GLOOS_OWN:
                outcome = "Gloo's own"
            else:
                outcome = "FAILED"
                print(log.read_text()[-4000:])
            print(name, outcome, GLOOS_OWN[name] if outcome == "Gloo's own" else "", flush=True)
            tally[outcome] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    sys.exit(tally["FAILED"] > 0 or tally["passed on both"] == 0)


if __name__ == "__main__":
    main()
