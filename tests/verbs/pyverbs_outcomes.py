"""Runs rdma-core's tests on the first device, and prints a line of JSON for each.

pyverbs_outcomes.py FOLDER [FLAG OF THE SUITE...]

Each test has a process of its own, so that one which hangs or crashes takes no other with it.
"""

import json
import os
import signal
import sys
import unittest
from importlib import import_module

SECONDS = 120


def cases(suite):
    for member in suite:
        yield from cases(member) if isinstance(member, unittest.TestSuite) else [member]


def outcome(case):
    result = unittest.TestResult()
    case.run(result)
    for _, trace in result.errors + result.failures:
        return "failed", trace.strip().splitlines()[-1]
    for _, why in result.skipped:
        return "skipped", why
    return "passed", ""


def report(case, verdict, detail):
    print(json.dumps({"test": case.id(), "verdict": verdict, "detail": detail}), flush=True)


def main():
    folder = sys.argv.pop(1)
    sys.path[:0] = [folder, os.path.dirname(folder)]
    import_module("args_parser").parser.parse_args()
    for case in cases(unittest.defaultTestLoader.loadTestsFromModule(import_module("tests"))):
        child = os.fork()
        if child == 0:
            os.setpgid(0, 0)
            signal.alarm(SECONDS)
            report(case, *outcome(case))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != 0:
            report(case, "failed", f"it ended with status {status}")
        try:
            os.killpg(child, signal.SIGKILL)
        except ProcessLookupError:
            pass


main()
