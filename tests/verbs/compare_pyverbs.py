#!/usr/bin/env python3
"""Runs rdma-core's own tests on the software device, and on rxe in the guest, and compares them.

    compare_pyverbs.py TENSORLANE

It fails if a test fails here, or passes only on rxe, with no reason below; and if a reason is stale.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Debian's pyverbs is built for Debian's Python.
RECORD = [
    "/usr/bin/python3",
    "-B",
    str(ROOT / "tests/verbs/pyverbs_outcomes.py"),
    str(ROOT / "target/rdma-core/tests"),
]
REASONS = {
    r"MWTest\.|_bind_mw$": "the device has no memory windows",
    r"_uc_qp": "the device has no unreliable connections",
    r"test_query_gid_ex_bad_flow$": "it needs an empty GID entry, and a port's table has no other",
    r"test_rdmacm_async_udp_traffic$": "connection management is for reliable connections only",
}


def outcomes(command):
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = (json.loads(line) for line in lines.splitlines() if line.startswith('{"test"'))
    return {it["test"]: it for it in found}


def main():
    ours = outcomes([ROOT / "scripts/unprivileged.sh", sys.argv[1], "soft-roce", "--", *RECORD])
    theirs = outcomes([ROOT / "scripts/guest.sh", *RECORD, "--gid", "1"])
    assert ours and ours.keys() == theirs.keys(), "the two runs had different tests"
    for name, run in ("softroce0", ours), ("rxe", theirs):
        counts = Counter(it["verdict"] for it in run.values())
        print(
            f"{name}: " + ", ".join(f"{counts[it]} {it}" for it in ("passed", "skipped", "failed"))
        )
    used = set()
    problems = []
    for test, outcome in ours.items():
        verdict = outcome["verdict"]
        if verdict == "failed" or verdict != theirs[test]["verdict"] == "passed":
            pattern = next((it for it in REASONS if re.search(it, test)), None)
            used.add(pattern)
            print(f"{test} {verdict}: {REASONS.get(pattern, outcome['detail'])}")
            problems += [] if pattern else [f"{test} has no reason"]
    problems += [f"no test needs the reason {it!r}" for it in REASONS if it not in used]
    sys.exit("\n".join(problems) or 0)


main()
