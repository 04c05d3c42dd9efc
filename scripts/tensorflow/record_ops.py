#!/usr/bin/env python3
"""Records what TensorFlow's CPU kernels make of seeded inputs, for the tests of `kernels`.

Each family in `op_cases` gives FAMILY.pb: a GraphDef with one unconnected node for each case. Its
attribute `_inputs` lists the inputs, and either `_outputs` the outputs or `_error` the status code.
The tests read the folder in the variable OP_CASES, if that is set. Needs tensorflow-cpu.
"""

import argparse
import importlib
import pkgutil
from pathlib import Path

import op_cases
from op_cases.common import reseed
from op_cases.record import record

RECORDED = Path(__file__).resolve().parents[2] / "dataflow/kernels/tests/cases"


def main() -> None:
    # Imported only now that `op_cases` has set its environment.
    import tensorflow.compat.v1 as tf

    modules = {module.name for module in pkgutil.iter_modules(op_cases.__path__)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=sorted(modules - {"common", "record"}))
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RECORDED, help="the folder to write to")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for family in args.families:
        reseed(args.seed)
        cases = [record(*case) for case in importlib.import_module(f"op_cases.{family}").cases()]
        graph = tf.GraphDef(node=cases)
        (args.out / f"{family}.pb").write_bytes(graph.SerializeToString(deterministic=True))
        refused = sum("_error" in node.attr for node in cases)
        print(f"{family}: {len(cases)} cases, {refused} refused by TensorFlow {tf.__version__}")


if __name__ == "__main__":
    main()
