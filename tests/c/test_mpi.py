"""tensorlane_mpi.h, under each MPI."""

import pytest
from programs import IN_MPI, build_test, scenarios


@pytest.fixture(scope="module")
def in_mpi(prefix, mpi, tmp_path_factory):
    return build_test("in_mpi.c", tmp_path_factory.mktemp(mpi.name), compiler=mpi.cc)


@pytest.mark.parametrize("scenario", scenarios("in_mpi.c"))
def test_in_mpi(mpi, in_mpi, scenario):
    said = mpi.run(4, in_mpi, scenario, **IN_MPI)
    assert said.count("finished") == 4, said
