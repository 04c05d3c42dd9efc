"""Runs the tutorial, and the whole programs on the other pages, as a reader would.

A block of code that follows a link to a file in `examples`, and a colon, must equal that file.
A `console` block is run, and must print the lines that it shows, in any order. Its prompts say
where: `$` is this host, and `host0$` and `host1$` are two network namespaces, which run at once.
An `export` lasts to the end of the page.
"""

import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT, run

LISTING = re.compile(r"\]\((?:\.\./)?(examples/\S+)\):\n\n```\w+\n(.*?)```", re.DOTALL)
CONSOLE = re.compile(r"```console\n(.*?)```", re.DOTALL)
PROMPT = re.compile(r"(\w*)\$ (.*)")
ADDRESSES = {"host0": "192.0.2.1", "host1": "192.0.2.2"}


def pages_with(pattern):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    found = [page for page in pages if pattern.search(page.read_text())]
    assert ROOT / "docs/tutorial.md" in found
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Stands for the repository's root, with the examples that `cargo test` has already built."""
    built = Path(os.environ["WHEELS"]).parents[1] / "debug/examples"
    assert (built / "tutorial_hello").exists(), "run `cargo build --examples` first"
    root = tmp_path_factory.mktemp("checkout")
    (root / "examples").symlink_to(ROOT / "examples")
    (root / "target/release").mkdir(parents=True)
    (root / "target/release/examples").symlink_to(built)
    return root


@pytest.fixture(scope="module")
def hosts():
    """By prompt, what goes before a command that is to run there."""
    with ExitStack() as stack:
        pids = {}
        for host in ADDRESSES:
            # This process holds the namespace, and ends when its input closes.
            command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            assert holder.stdout.readline(), "run this under scripts/isolated.sh"
            pids[host] = holder.pid
        enter = {host: ["nsenter", f"--net=/proc/{pid}/ns/net"] for host, pid in pids.items()}
        cable = f"ip link add eth0 type veth peer name eth0 netns {pids['host1']}"
        run(*enter["host0"], *cable.split())
        for host, address in ADDRESSES.items():
            up = f"ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up"
            run(*enter[host], "sh", "-ec", up)
        yield enter | {"": []}


def parse(block):
    """Each host's commands, and the lines that they print."""
    commands = defaultdict(list)
    printed = defaultdict(list)
    for line in filter(None, block.splitlines()):
        if prompt := PROMPT.fullmatch(line):
            host = prompt[1]
            commands[host].append(prompt[2])
        else:
            printed[host].append(line)
    return commands, printed


def shell(wrapper, commands, folder):
    """Gives the lines of standard output. Warnings depend on the machine, and are not compared."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [*wrapper, "bash", "-ec", "\n".join(commands)],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert done.returncode == 0, f"{commands}\n{done.stdout}{done.stderr}"
    return done.stdout.splitlines()


@pages_with(LISTING)
def test_programs_are_the_examples(page):
    for path, shown in LISTING.findall(page.read_text()):
        # A page leaves out the comment at the top of a Rust file.
        assert shown == re.sub(r"\A(//!.*\n)+\n", "", (ROOT / path).read_text()), path


@pages_with(CONSOLE)
def test_commands_print_what_is_shown(page, checkout, hosts):
    exports = defaultdict(list)
    for block in CONSOLE.findall(page.read_text()):
        commands, printed = parse(block)
        with ThreadPoolExecutor() as pool:
            outputs = {
                host: pool.submit(shell, hosts[host], exports[host] + lines, checkout)
                for host, lines in commands.items()
            }
        for host, output in outputs.items():
            assert sorted(output.result()) == sorted(printed[host]), block
            exports[host] += [line for line in commands[host] if line.startswith("export ")]
