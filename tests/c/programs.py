"""Builds C and C++ programs from the install, with every warning and with the sanitizers."""

import re
import shlex
import tomllib
from pathlib import Path

from commands import ROOT, run

HERE = Path(__file__).parent
VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
# Under newer kernels, older AddressSanitizers crash at random in position-independent programs.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-no-pie"]
# Both MPIs leak memory of their own.
IN_MPI = {"ASAN_OPTIONS": "detect_leaks=0"}


def pkg_config(*flags, **env):
    return shlex.split(run("pkg-config", *flags, "tensorlane", **env))


def build(source, folder, *flags, compiler="cc", libraries=None):
    """Gives the program. It links the shared library, unless `libraries` says otherwise."""
    program = folder / source.stem
    standard = "-std=c++20" if source.suffix == ".cc" else "-std=c99"
    options = [standard, *WARNINGS, *SANITIZERS, *flags, *pkg_config("--cflags")]
    run(compiler, *options, source, *(libraries or pkg_config("--libs")), "-o", program)
    return program


def build_test(name, folder, **options):
    flags = ["-g1", "-pthread", "-D_GNU_SOURCE", f'-DVERSION="{VERSION}"']
    return build(HERE / name, folder, *flags, **options)


def scenarios(name):
    """The names in a test program's list."""
    found = re.findall(r"^    SCENARIO\((\w+)\),$", (HERE / name).read_text(), re.MULTILINE)
    assert found, name
    return found


def symbols(*arguments):
    """The names that nm lists."""
    lines = run("nm", "--portability", *arguments).splitlines()
    return {line.split()[0] for line in lines if line and not line.endswith(":")}


def functions_of(header):
    return set(re.findall(r"^\w[\w *]*\b(tl_\w+)\(", header.read_text(), re.MULTILINE))
