"""The examples, copied out of the checkout and built from the install alone."""

import re
import shutil

import pytest
from commands import ROOT, run
from programs import IN_MPI, SANITIZERS, WARNINGS, build, pkg_config

# No number of ranks divides this side, and the heat reaches every block.
SIDE = 23
STEPS = 40


def residual_line(said):
    [line] = re.findall(r"residual after .*", said)
    return line


@pytest.fixture(scope="module")
def expected():
    """The line that one process gets for the whole plate."""
    cells = [[float(row == 0)] * (SIDE + 2) for row in range(SIDE + 2)]
    inside = [(y, x) for y in range(1, SIDE + 1) for x in range(1, SIDE + 1)]
    for _ in range(STEPS):
        old = [row.copy() for row in cells]
        for y, x in inside:
            cells[y][x] = 0.25 * ((old[y - 1][x] + old[y + 1][x]) + (old[y][x - 1] + old[y][x + 1]))
    residual = max(abs(cells[y][x] - old[y][x]) for y, x in inside)
    return f"residual after {STEPS} steps: {residual:.17g}"


def copy_of(example, factory):
    return shutil.copytree(ROOT / "examples" / example, factory.mktemp(example) / example)


@pytest.fixture(scope="module")
def halo_c(prefix, tmp_path_factory):
    folder = copy_of("c", tmp_path_factory)
    return build(folder / "halo.c", folder, "-O2")


@pytest.fixture(scope="module")
def by_default(halo_c, launch):
    return residual_line(launch(4, halo_c))


@pytest.fixture(scope="module")
def halo_cpp(prefix, mpi, tmp_path_factory):
    folder = copy_of("cpp", tmp_path_factory)
    flags = " ".join(["-Og", *WARNINGS, *SANITIZERS])
    run("cmake", "-B", "build", f"-DMPI_CXX_COMPILER={mpi.cxx}", cwd=folder, CXXFLAGS=flags)
    run("cmake", "--build", "build", cwd=folder)
    return folder / "build/halo"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 6])
def test_c_under_our_launcher(halo_c, launch, expected, size, transport):
    said = launch(size, halo_c, SIDE, STEPS, TENSORLANE_TRANSPORT=transport)
    assert said == f"[0] {expected}\n"


@pytest.mark.parametrize(("size", "transport"), [(3, "tcp"), (4, "shm")])
def test_c_under_mpi_launchers(halo_c, mpi, expected, size, transport):
    said = mpi.run(size, halo_c, SIDE, STEPS, TENSORLANE_TRANSPORT=transport)
    assert residual_line(said) == expected


def test_c_linked_statically(prefix, launch, expected, tmp_path_factory):
    folder = copy_of("c", tmp_path_factory)
    flags = pkg_config("--libs", "--static")
    libraries = ["-l:libtensorlane.a" if flag == "-ltensorlane" else flag for flag in flags]
    halo = build(folder / "halo.c", folder, libraries=libraries)
    assert "libtensorlane" not in run("readelf", "--dynamic", halo)
    for transport in ["shm", "tcp"]:
        said = launch(4, halo, SIDE, STEPS, TENSORLANE_TRANSPORT=transport)
        assert residual_line(said) == expected


@pytest.mark.parametrize(("size", "transport"), [(3, "shm"), (4, "shm"), (4, "tcp")])
def test_cpp(halo_cpp, mpi, expected, size, transport):
    said = mpi.run(size, halo_cpp, SIDE, STEPS, TENSORLANE_TRANSPORT=transport, **IN_MPI)
    assert residual_line(said) == expected


def test_the_defaults_agree(by_default, halo_cpp, mpi):
    assert residual_line(mpi.run(2, halo_cpp, **IN_MPI)) == by_default
