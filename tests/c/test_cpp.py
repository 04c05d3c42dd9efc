"""The C++ header."""

import pytest
from commands import run
from programs import HERE, WARNINGS, build_test, pkg_config, scenarios

STRICT = [*WARNINGS, "-Wconversion", "-Wsign-conversion", "-Wshadow", "-Wold-style-cast"]


@pytest.fixture(scope="module")
def wrapper(prefix, tmp_path_factory):
    return build_test("wrapper.cc", tmp_path_factory.mktemp("cpp"), compiler="c++")


@pytest.mark.parametrize("standard", ["c++17", "c++20"])
def test_what_compiles(prefix, standard):
    flags = [f"-std={standard}", "-fsyntax-only", *STRICT, *pkg_config("--cflags")]
    assert run("c++", *flags, HERE / "wrapper_types.cc") == ""


@pytest.mark.parametrize("scenario", [s for s in scenarios("wrapper.cc") if s != "lose_a_tensor"])
def test_wrapper(wrapper, launch, scenario):
    said = launch(2, wrapper, scenario)
    assert said.count("finished") == 2, said
    assert said.count("a callback threw: on purpose") == (2 if scenario == "pendings" else 0), said


def test_a_destructor_hides_no_failure(wrapper, launch):
    said = launch(2, wrapper, "lose_a_tensor", flags=["--keep-going"], status=1)
    assert said.count("finished") == 2 and "not delivered" in said, said
