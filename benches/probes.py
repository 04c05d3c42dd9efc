#!/usr/bin/env python3
"""Counts what the ability to watch and trace costs a step that does neither, in instructions.

It takes the command as built with BUILD_WITHOUT_PROBES. docs/benchmarks.md explains the method.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from contest import TENSORLANE, output
from tables import Ratio, Row, publish

FLOAT = "value { type: DT_FLOAT }"
STEPS = 5000


def chain(op: str, length: int) -> str:
    """The scalar 3, and then `op` so many times."""
    three = "attr { key: 'value' value { tensor { dtype: DT_FLOAT float_val: 3 } } }"
    nodes = [f"name: 'n0' op: 'Const' attr {{ key: 'dtype' {FLOAT} }} {three}"]
    for n in range(length):
        nodes.append(f"name: 'n{n + 1}' op: '{op}' input: 'n{n}' attr {{ key: 'T' {FLOAT} }}")
    return "".join(f"node {{ {node} }}\n" for node in nodes)


def instructions(binary: str, op: str, length: int) -> float:
    """Those of one step. Two runs of different lengths cancel what is done only once."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.pbtxt")
        counts = Path(folder, "counts")
        model.write_text(chain(op, length))

        def count(steps: int) -> int:
            command = ["valgrind", "--tool=cachegrind", "--cache-sim=no"]
            command += [f"--cachegrind-out-file={counts}", binary, "run", str(model), "-n", "1"]
            report = output([*command, "--fetch", f"n{length}", "--steps", str(steps), "--json"])
            if json.loads(report)["fetches"][0]["values"] != [3]:
                sys.exit(f"{binary} gave the wrong result")
            return int(re.findall(r"^summary: (\d+)", counts.read_text(), re.MULTILINE)[0])

        return (count(STEPS + 10) - count(10)) / STEPS


def main() -> None:
    rows: list[Row] = []
    for op, length in (("Neg", 2), ("Neg", 100), ("Identity", 100)):
        without, with_them = (instructions(it, op, length) for it in (sys.argv[1], TENSORLANE))
        more = Ratio(100 * (with_them / without - 1), is_race=False, unit="%")
        rows.append([f"{length} scalar `{op}`", f"{without:,.0f}", f"{with_them:,.0f}", more])
    publish("probes", "Instructions in a step", ["Step", "Without probes", "With", "More"], rows)


if __name__ == "__main__":
    main()
