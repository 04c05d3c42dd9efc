"""A test marked with `job` runs once in each rank of a job of its own."""

import functools
import importlib
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import tensorlane

ROOT = Path(__file__).parents[2]
COMMAND = str(Path(sysconfig.get_path("scripts"), "tensorlane"))
# Seconds that only a hang reaches.
PATIENCE = 240


def run(*command, status=0, **env):
    """Gives what it wrote to standard output and standard error."""
    done = subprocess.run(
        [str(it) for it in command],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert done.returncode == status and "panicked" not in done.stdout, done.stdout
    return done.stdout


def launch(size, *arguments, flags=(), **options):
    return run(COMMAND, "launch", "-n", size, *flags, "--", sys.executable, *arguments, **options)


def job(size, transports=("shm", "tcp"), **options):
    def decorate(rank_main):
        @pytest.mark.parametrize("transport", transports)
        def test(transport):
            where = (rank_main.__module__, rank_main.__name__)
            given = {name: it() if callable(it) else it for name, it in options.items()}
            said = launch(size, __file__, *where, TENSORLANE_TRANSPORT=transport, **given)
            assert said.count("finished") == size - ("status" in options), said

        test.rank_main = rank_main
        return test

    return decorate


def raises(error, words):
    return pytest.raises(error, check=functools.partial(_says, words))


def _says(words, error):
    return words in str(error)


def eventually(condition):
    end = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < end, "it never came to be"
        time.sleep(0.005)


if __name__ == "__main__":
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2]).rank_main(tensorlane.join())
    print("finished")
