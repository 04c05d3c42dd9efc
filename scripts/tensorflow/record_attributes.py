#!/usr/bin/env python3
"""Lists the attributes that TensorFlow defines for each of our ops. Run it after adding an op.

usage: record_attributes.py TENSORLANE
       (needs tensorflow-cpu; rewrites dataflow/graph/src/ops/attributes.txt)
"""

import json
import os
import subprocess
import sys
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

from tensorflow.python.framework import op_def_registry

TABLE = Path(__file__).resolve().parents[2] / "dataflow/graph/src/ops/attributes.txt"


def main() -> None:
    ops = sorted(json.loads(subprocess.check_output([sys.argv[1], "ops", "--json"])))
    lines = (" ".join([op, *(attr.name for attr in op_def_registry.get(op).attr)]) for op in ops)
    TABLE.write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
