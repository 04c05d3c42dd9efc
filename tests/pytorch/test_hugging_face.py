"""examples/hugging_face.py gives Gloo's losses, with each library."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TORCHRUN = "-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2"


def losses(library, backend):
    program = [ROOT / "examples/hugging_face.py", library, "--model", ROOT / "target/distilgpt2"]
    command = [sys.executable, *TORCHRUN.split(), *program, "--backend", backend]
    said = subprocess.check_output(command, text=True, timeout=600)
    return json.loads(re.search(rf"Losses on {backend}: (.*)", said)[1])


@pytest.mark.parametrize("library", ["trainer", "accelerate"])
def test_the_losses_are_gloos(library):
    theirs = losses(library, "gloo")
    assert len(theirs) == 4 and theirs[-1] < theirs[0]
    assert losses(library, "tensorlane") == pytest.approx(theirs, rel=1e-4)
