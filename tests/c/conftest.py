"""The install that scripts/test-c.sh has made, and the launchers that start programs on it."""

import os
from dataclasses import dataclass
from pathlib import Path

import commands
import pytest

# Under AddressSanitizer, these plugins of hwloc's add a second to each rank's MPI_Init.
NO_DEVICE_SCAN = {"HWLOC_COMPONENTS": "-pci,-opencl,-gl"}


@dataclass(frozen=True)
class Mpi:
    """One MPI's compiler wrappers and its launcher."""

    name: str
    cc: str
    cxx: str
    fortran: str
    launcher: tuple[str, ...]

    def run(self, size, *command, **options):
        """Takes the options of `commands.run`, and gives what the ranks wrote."""
        return commands.run(*self.launcher, "-n", size, *command, **(NO_DEVICE_SCAN | options))


MPIS = [
    Mpi(
        name="openmpi",
        cc="mpicc.openmpi",
        cxx="mpicxx.openmpi",
        fortran="mpifort.openmpi",
        launcher=("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"),
    ),
    Mpi(
        name="mpich",
        cc="mpicc.mpich",
        cxx="mpicxx.mpich",
        fortran="mpifort.mpich",
        launcher=("mpiexec.mpich",),
    ),
]


@pytest.fixture(scope="session")
def prefix():
    """The install. pkg-config and CMake find it through the environment."""
    assert "INSTALL_PREFIX" in os.environ, "run these tests with scripts/test-c.sh"
    prefix = Path(os.environ["INSTALL_PREFIX"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PKG_CONFIG_PATH", str(prefix / "lib/pkgconfig"))
        patch.setenv("CMAKE_PREFIX_PATH", str(prefix))
        patch.delenv("LD_LIBRARY_PATH", raising=False)
        yield prefix


@pytest.fixture(scope="session", params=MPIS, ids=lambda mpi: mpi.name)
def mpi(request):
    return request.param


@pytest.fixture(scope="session")
def launch(prefix):
    """As `Mpi.run`, with `tensorlane launch` and its `flags`."""

    def launch(size, *command, flags=(), **options):
        launcher = (prefix / "bin/tensorlane", "launch", "-n", size, *flags, "--")
        return commands.run(*launcher, *command, **options)

    return launch
