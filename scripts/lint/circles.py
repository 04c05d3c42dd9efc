#!/usr/bin/env python3
"""Fails if files of one crate import each other in a circle.

A file imports whichever file defines a name that it uses, so a `pub use` is followed and does not
count itself. Arguments are the folders to report on; the default is all.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

Name = tuple[str, ...]

USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]*);", re.MULTILINE)
INLINE_PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def flatten(tree: str) -> Iterator[tuple[Name, str]]:
    """Each path of a `use` tree, with the name that it binds."""
    while group := re.search(r"((?:\w+::)*)\{([^{}]*)\}", tree):
        members = [group[1] + it.strip() for it in group[2].split(",") if it.strip()]
        tree = tree[: group.start()] + ",".join(members) + tree[group.end() :]
    for member in tree.split(","):
        text, _, alias = member.strip().partition(" as ")
        path = tuple(text.removesuffix("::self").split("::"))
        yield path, alias or path[-1]


class Crate:
    """The modules under one `src`, and what each imports."""

    def __init__(self, source: Path) -> None:
        self.files: dict[Name, Path] = {}
        self.bindings: dict[Name, Name] = {}
        self.imports: dict[Name, list[Name]] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            if parts != ("main",):
                self.files[parts[:-1] if parts[-1] in ("lib", "mod") else parts] = file
        for module, file in self.files.items():
            self.read(module, file)

    def read(self, module: Name, file: Path) -> None:
        code = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])
        paths = [tuple(it.split("::")) for it in INLINE_PATH.findall(USE.sub("", code))]
        words = set(re.findall(r"\w+", USE.sub("", code)))
        for is_exported, tree in USE.findall(code):
            for path, name in flatten(tree):
                if target := self.absolute(module, path):
                    self.bindings[(*module, name)] = target
                if not is_exported or name in words and (*module, name) not in self.files:
                    paths.append(path)
        self.imports[module] = [it for path in paths if (it := self.absolute(module, path))]

    def absolute(self, module: Name, path: Name) -> Name | None:
        """The path from the crate's root, or None if it leads to another crate."""
        if path[0] == "crate":
            return path[1:]
        if path[0] == "self":
            return module + path[1:]
        if path[0] == "super":
            rest = path[1:] if path[1:2] == ("super",) else ("self", *path[1:])
            return self.absolute(module[:-1], rest)
        return module + path if (*module, path[0]) in self.files else None

    def definer(self, path: Name) -> Name:
        """The module that defines what `path` names."""
        depth = max(it for it in range(len(path) + 1) if path[:it] in self.files)
        target = self.bindings.get(path[: depth + 1]) if depth < len(path) else None
        return self.definer(target) if target and target != path else path[:depth]

    def circles(self) -> Iterator[list[Path]]:
        graph = {
            module: {self.definer(path) for path in paths} - {module}
            for module, paths in self.imports.items()
        }
        while True:
            try:
                TopologicalSorter(graph).prepare()
                return
            except CycleError as error:
                circle = error.args[1][::-1]
                yield [self.files[it].relative_to(ROOT) for it in circle]
                graph[circle[0]].remove(circle[1])


def main() -> None:
    command = ["git", "ls-files", "-co", "--exclude-standard", *(sys.argv[1:] or ["."])]
    files = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    sources = [(ROOT / it).parent for it in files if f"/{it}".endswith("/src/lib.rs")]
    circles = [circle for source in sources for circle in Crate(source).circles()]
    if circles:
        sys.exit("\n".join(" imports ".join(map(str, circle)) for circle in circles))


if __name__ == "__main__":
    main()
