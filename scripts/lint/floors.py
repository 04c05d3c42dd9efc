#!/usr/bin/env python3
"""Fails unless each crate uses only crates on lower floors of the table in docs/architecture.md."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main() -> None:
    rows = re.findall(
        r"^\| (\d+) \|(.*?)\|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE
    )
    floors = {
        name: int(floor) for floor, names in rows for name in re.findall(r"`([\w/]+)`", names)
    }

    def floor_of(folder: Path) -> int:
        name = "src" if folder == ROOT else str(folder.relative_to(ROOT))
        return floors[name] if name in floors else sys.exit(f"{name} is on no floor")

    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    for crate in json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]:
        floor = floor_of(Path(crate["manifest_path"]).parent)
        for used in crate["dependencies"]:
            if "path" in used and floor_of(Path(used["path"])) >= floor:
                sys.exit(f"{crate['name']} uses {used['name']}, which is not on a lower floor")


if __name__ == "__main__":
    main()
