"""Runs commands for the tests."""

import os
import signal
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Seconds that only a hang reaches.
PATIENCE = 240


def run(*command, status=0, cwd=None, **env):
    """Gives what it wrote to standard output and standard error. A `status` of None is any."""
    with subprocess.Popen(
        [str(it) for it in command],
        env=os.environ | {name: str(value) for name, value in env.items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            said, _ = process.communicate(timeout=PATIENCE)
        except BaseException:
            # A launcher that gets SIGTERM ends its ranks, which SIGKILL would leave running.
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert status in (None, process.returncode) and "panicked" not in said, said
    return said
