"""The C API, under `tensorlane launch`. Each test is a scenario of one of the C programs."""

import functools

import pytest
from commands import run
from programs import HERE, WARNINGS, build_test, functions_of, pkg_config, scenarios, symbols

# Each with its number of ranks.
JOBS = {"messages.c": 3, "waits.c": 2, "published.c": 2, "collectives.c": 3, "leaving.c": 2}
on_each_transport = pytest.mark.parametrize("transport", ["shm", "tcp"])


@pytest.fixture(scope="module")
def program(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    return functools.cache(lambda name: build_test(name, folder))


@pytest.mark.parametrize("scenario", scenarios("arguments.c"))
def test_arguments(program, scenario):
    assert run(program("arguments.c"), scenario) == "finished\n"


@on_each_transport
@pytest.mark.parametrize(("name", "scenario"), [(job, it) for job in JOBS for it in scenarios(job)])
def test_job(program, launch, name, scenario, transport):
    said = launch(JOBS[name], program(name), scenario, TENSORLANE_TRANSPORT=transport)
    assert sorted(said.splitlines()) == [f"[{rank}] finished" for rank in range(JOBS[name])], said


@on_each_transport
@pytest.mark.parametrize("scenario", scenarios("losses.c"))
def test_a_killed_rank(program, launch, scenario, transport):
    options = {"flags": ["--keep-going"], "status": 137, "TENSORLANE_TRANSPORT": transport}
    said = launch(3, program("losses.c"), scenario, **options)
    assert "[0] finished" in said and "[1] finished" in said, said
    # The launcher reports each rank that ends badly.
    assert "rank 0" not in said and "rank 1" not in said, said


def test_attaching_and_replacing_a_rank(program, launch):
    said = launch(2, program("turnover.c"), flags=["--restart", "1"])
    assert said.count("finished") == 2 and "starting it again" in said, said


def test_every_function_is_tried(prefix, program):
    def called(names):
        return set().union(*(symbols("--undefined-only", program(name)) for name in names))

    functions = functions_of(prefix / "include/tensorlane.h")
    assert len(functions) > 100
    assert functions - called(["arguments.c", "turnover.c", *JOBS]) == set()


def test_describing_an_uninitialized_destination_draws_no_warning(prefix, tmp_path):
    flags = ["-O2", *WARNINGS, *pkg_config("--cflags")]
    assert run("cc", *flags, "-c", HERE / "uninitialized.c", cwd=tmp_path) == ""
