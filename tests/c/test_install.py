"""scripts/install.sh, and what it installs."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from commands import ROOT, run
from programs import HERE, SANITIZERS, VERSION, WARNINGS, functions_of, pkg_config, symbols

ODD_NAME = "a b,c&d'e\"f#g$h${i}@VERSION@*|é\\j"
PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(user LANGUAGES C)

foreach(request {refused})
  find_package(tensorlane ${{request}} QUIET)
  if(tensorlane_FOUND)
    message(FATAL_ERROR "it claims to be ${{request}}")
  endif()
endforeach()
find_package(tensorlane REQUIRED)
find_package(tensorlane {version} EXACT REQUIRED)
find_package(tensorlane 0...999 REQUIRED)
if(TARGET tensorlane::fortran)
  message(FATAL_ERROR "the project has not enabled Fortran")
endif()

foreach(library tensorlane static)
  add_executable(${{library}} "{source}")
  target_link_libraries(${{library}} PRIVATE tensorlane::${{library}})
endforeach()
"""


def install(prefix, **options):
    return run(ROOT / "scripts/install.sh", os.environ["BUILD_FOLDER"], prefix, **options)


def test_files(prefix):
    major = VERSION.split(".")[0]
    headers = {f"include/{it.name}" for it in (ROOT / "bindings/c/include").iterdir()}
    assert {str(it.relative_to(prefix)) for it in prefix.rglob("*") if it.is_file()} == headers | {
        "bin/tensorlane",
        "lib/libtensorlane.a",
        "lib/libtensorlane.so",
        f"lib/libtensorlane.so.{major}",
        f"lib/libtensorlane.so.{VERSION}",
        "lib/libtensorlane_soft_verbs.so",
        "lib/pkgconfig/tensorlane.pc",
        "lib/cmake/tensorlane/tensorlane-config.cmake",
        "lib/cmake/tensorlane/tensorlane-config-version.cmake",
        "share/doc/tensorlane/LICENSE-APACHE",
        "share/doc/tensorlane/LICENSE-MIT",
    }
    dynamic = run("readelf", "--dynamic", prefix / "lib/libtensorlane.so")
    assert f"soname: [libtensorlane.so.{major}]" in dynamic
    assert not re.search("mpi|ibverbs|rdmacm", dynamic)
    assert pkg_config("--modversion") == [VERSION]


def test_the_command_finds_its_verbs_library(prefix):
    said = run(prefix / "bin/tensorlane", "soft-roce", "--", "printenv", "LD_PRELOAD")
    assert Path(said.strip()).samefile(prefix / "lib/libtensorlane_soft_verbs.so")


def test_libraries_expose_only_the_header(prefix):
    functions = functions_of(prefix / "include/tensorlane.h")
    exposed = ["--defined-only", "--extern-only"]
    assert symbols(*exposed, prefix / "lib/libtensorlane.a") == functions
    assert symbols(*exposed, "--dynamic", prefix / "lib/libtensorlane.so") == functions
    # The linker merges groups by name, even where their symbols are local.
    assert "no section groups" in run("readelf", "--section-groups", prefix / "lib/libtensorlane.a")


def test_cmake_package_can_be_staged_and_moved(tmp_path):
    install("/opt/tensorlane", DESTDIR=tmp_path / "stage")
    moved = (tmp_path / "stage/opt/tensorlane").rename(tmp_path / "moved & odd")
    assert "prefix=/opt/tensorlane\n" in (moved / "lib/pkgconfig/tensorlane.pc").read_text()

    refused = "0.0.1 999 0...<" + VERSION
    project = PROJECT.format(version=VERSION, refused=refused, source=HERE / "own_symbols.c")
    (tmp_path / "CMakeLists.txt").write_text(project)
    flags = " ".join([*WARNINGS, *SANITIZERS])
    run("cmake", "-B", "build", cwd=tmp_path, CMAKE_PREFIX_PATH=moved, CFLAGS=flags)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert f"{moved}/lib/libtensorlane.so" in run("ldd", tmp_path / "build/tensorlane")
    assert "libtensorlane" not in run("ldd", tmp_path / "build/static")
    for program in ["tensorlane", "static"]:
        assert run(tmp_path / "build" / program) == f"{VERSION} 7\n"


def test_an_odd_relative_prefix_can_be_installed_over_while_in_use(tmp_path):
    install(f"./{ODD_NAME}/", cwd=tmp_path)
    prefix = tmp_path / ODD_NAME
    # pkgconf escapes each byte of a character, so its output is not UTF-8.
    command = ["pkg-config", "--cflags", "--libs", "tensorlane"]
    env = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    said = subprocess.run(command, env=env, capture_output=True, check=True).stdout
    words = [re.sub(rb"\\(.)", rb"\1", it) for it in re.findall(rb"(?:\\.|\S)+", said)]
    flags = [os.fsdecode(it) for it in words]
    assert flags[:2] == [f"-I{prefix}/include", f"-L{prefix}/lib"]

    program = tmp_path / "pause"
    run("cc", *WARNINGS, *SANITIZERS, HERE / "pause.c", *flags, "-o", program)
    library = prefix / "lib/libtensorlane.so"
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"joined\n"
        in_use = library.stat().st_ino
        install(prefix)
        assert library.stat().st_ino != in_use
    assert running.returncode == 0
    assert run(program) == "joined\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["."], "usage"),
        ([".", ""], "usage"),
        ([".", "prefix"], "has no tensorlane"),
        ([".", "two\nlines"], "PREFIX has a line break"),
    ],
)
def test_wrong_arguments_install_nothing(tmp_path, arguments, words):
    assert words in run(ROOT / "scripts/install.sh", *arguments, cwd=tmp_path, status=2)
    assert list(tmp_path.iterdir()) == []
