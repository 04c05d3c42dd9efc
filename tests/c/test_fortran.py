"""The Fortran modules and their example, built from the install."""

import re
import shutil

import pytest
from commands import ROOT, run

TESTS = ROOT / "tests/c"
STRICT = ["-std=f2018", "-Wall", "-Wextra", "-Werror", "-fcheck=all", "-O2"]
# gfortran warns of any function in a condition, and of its own reads of a pointer that it passes to C.
LENIENT = [*STRICT, "-Wno-function-elimination", "-Wno-maybe-uninitialized", "-Wno-uninitialized"]
# It copies sections of components for the calls that block, and would say so at each.
LENIENT.append("-fcheck=no-array-temps")


def link_flags():
    return run("pkg-config", "--libs", "tensorlane").split()


@pytest.fixture(scope="module")
def modules(prefix, tmp_path_factory):
    """A folder with the compiled module `tensorlane`, and the tests' own `checks`."""
    folder = tmp_path_factory.mktemp("fortran")
    warnings = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-O2"]
    run("gfortran", *warnings, "-c", prefix / "include/tensorlane_fortran.c", cwd=folder)
    run("gfortran", *STRICT, "-c", prefix / "include/tensorlane.f90", cwd=folder)
    run("gfortran", *LENIENT, "-c", TESTS / "fortran_checks.f90", cwd=folder)
    return folder


def build(modules, folder, *sources, compiler="gfortran", shim=None):
    objects = [modules / "tensorlane.o", modules / "fortran_checks.o"]
    objects.append(shim or modules / "tensorlane_fortran.o")
    flags = [*LENIENT, "-I", modules]
    run(compiler, *flags, *sources, *objects, *link_flags(), "-o", "program", cwd=folder)
    return folder / "program"


def test_arrays(modules, launch, tmp_path):
    program = build(modules, tmp_path, TESTS / "fortran_arrays.f90")
    assert launch(2, program).count("passed") == 2
    assert run(program) == "passed\n"


def test_sections_of_components(modules, tmp_path):
    assert run(build(modules, tmp_path, TESTS / "fortran_components.f90")) == "passed\n"


def test_calls(prefix, modules, launch, tmp_path):
    version = run("pkg-config", "--modversion", "tensorlane").strip()
    program = build(modules, tmp_path, TESTS / "fortran_calls.f90")
    assert launch(3, program).count(f"passed with {version}\n") == 3


@pytest.mark.parametrize("form", ["started", "blocking"])
def test_groups(modules, launch, tmp_path, form):
    source = (TESTS / "fortran_groups.f90").read_text()
    if form == "blocking":
        source, changes = re.subn(r", (pending=)?pending\)", ")", source)
        assert changes > 0
    (tmp_path / "groups.f90").write_text(source)
    assert launch(3, build(modules, tmp_path, "groups.f90")).count("passed") == 3


def test_a_failure_without_stat_stops_the_program(modules, tmp_path):
    program = build(modules, tmp_path, TESTS / "fortran_stops.f90")
    assert run(program, "nothing") == "went on\n"
    for mistake, message in [
        ("send", "tl_send: to "),
        ("barrier", "tl_barrier: world is NULL"),
        ("size", "tl_size: world is NULL"),
        ("pointer", "tensor is NULL"),
    ]:
        said = run(program, mistake, status=1, GFORTRAN_ERROR_BACKTRACE=0)
        assert message in said and "went on" not in said


def test_joining_refuses_another_compilers_descriptors(prefix, modules, tmp_path):
    header = run("gfortran", "-print-file-name=include/ISO_Fortran_binding.h").strip()
    with open(header) as file:
        other, changes = re.subn(
            r"(CFI_index_t extent;)(\s*)(CFI_index_t sm;)", r"\3\2\1", file.read()
        )
    assert changes == 1
    (tmp_path / "ISO_Fortran_binding.h").write_text(other)
    run("cc", "-I.", "-c", prefix / "include/tensorlane_fortran.c", "-o", "other.o", cwd=tmp_path)
    program = build(modules, tmp_path, TESTS / "fortran_stops.f90", shim=tmp_path / "other.o")
    said = run(program, "nothing", status=1, GFORTRAN_ERROR_BACKTRACE=0)
    assert "the Fortran compiler's own ISO_Fortran_binding.h" in said


def test_constants_and_layouts_are_the_headers(prefix, modules, tmp_path):
    header = re.sub(r"//.*", "", (prefix / "include/tensorlane.h").read_text())
    module = (prefix / "include/tensorlane.f90").read_text()
    # Fortran has no calls for attaching.
    constants = re.findall(r"#define (?!TL_TICKET_SIZE|TL_MAX_ATTACHED)(TL_\w+) \d", header)
    assert set(re.findall(r"\b(TL_[A-Z0-9_]+) = \d", module)) == set(constants)
    # Each figure, as C and as Fortran spell it.
    figures = [(name, name) for name in constants]
    types = re.findall(r"type, bind\(C\), public :: (\w+)\n", module)
    assert {"tl_array", "tl_envelope", "tl_world"} <= set(types)
    for name in types:
        struct = re.search(rf"struct {name} {{(.*?)}}", header, re.DOTALL)
        figures.append((f"sizeof({name}{'' if struct else ' *'})", f"c_sizeof(a_{name})"))
        for field in re.findall(r"(\w+)(?:\[\w+\])?;", struct[1]) if struct else []:
            ours = f"a_{name}%{field}"
            figures.append((f"offsetof({name}, {field})", f"loc({ours}) - loc(a_{name})"))
            figures.append((f"sizeof((({name} *)0)->{field})", f"sizeof({ours})"))

    prints = "".join(f'printf("{c} %ld\\n", (long)({c}));\n' for c, _ in figures)
    includes = "#include <stdio.h>\n#include <tensorlane.h>\n"
    (tmp_path / "figures.c").write_text(f"{includes}int main(void) {{\n{prints}}}\n")
    run("cc", "-I", prefix / "include", "figures.c", "-o", "c", cwd=tmp_path)

    # The module's declarations alone, with their private components laid open.
    declarations = re.sub(r"(, )?\bprivate\b", "", module[: module.index("    abstract interface")])
    declarations = re.sub(r"    public :: (.*&\n)*.*\n", "", declarations)
    variables = "".join(f"type({name}) :: a_{name}\n" for name in types)
    prints = "".join(f'print "(a, 1x, i0)", "{c}", &\n{fortran}\n' for c, fortran in figures)
    source = f"{declarations}end module\nuse tensorlane\n{variables}{prints}end\n"
    (tmp_path / "figures.f90").write_text(source)
    run("gfortran", "figures.f90", "-o", "fortran", cwd=tmp_path)
    assert run(tmp_path / "fortran") == run(tmp_path / "c")


def test_interfaces_take_what_the_c_functions_do(prefix):
    """Compares the number of arguments, and which of them are numbers passed by value."""
    sources = [prefix / "include" / name for name in ("tensorlane.h", "tensorlane_fortran.c")]
    c = run("cc", "-E", "-P", *sources)
    module = re.sub(r"&\n\s*", "", (prefix / "include/tensorlane.f90").read_text())
    interface = r'\w+\(([\w, ]*)\) bind\(C, name="(tl_\w+)"\)\n(.*?)end (?:function|subroutine)'
    interfaces = re.findall(interface, module, re.DOTALL)
    assert len(interfaces) == len(re.findall(r'\) bind\(C, name="tl_', module))
    kinds = {"int": "c_int", "size_t": "c_size_t", "uint64_t": "c_int64_t", "double": "c_double"}
    kinds |= dict.fromkeys(["tl_status", "tl_dtype", "tl_op"], "c_int")
    for arguments, name, body in interfaces:
        by_value = {
            argument: kind
            for kind, names in re.findall(r"(?:integer|real)\((\w+)\), value :: (.*)", body)
            for argument in names.split(", ")
        }
        parameters = re.search(rf"\b{name}\(([^)]*)\)", c)[1].split(",")
        expected = [
            None if "*" in it else kinds.get(it.split()[0]) for it in parameters if it != "void"
        ]
        assert [by_value.get(it) for it in re.findall(r"\w+", arguments)] == expected, name


def test_every_public_procedure_is_called(prefix):
    module = (prefix / "include/tensorlane.f90").read_text()
    public = set(re.findall(r"tl_\w+", re.search(r"    public :: (.*&\n)*.*", module)[0]))
    programs = "".join(path.read_text() for path in TESTS.glob("fortran_*.f90"))
    callbacks = {"tl_callback", "tl_all_gather_fn", "tl_broadcast_fn"}
    assert public - set(re.findall(r"(tl_\w+)\(", programs)) == callbacks


def test_joining_through_mpi(prefix, modules, mpi, tmp_path):
    module = prefix / "include/tensorlane_mpi.f90"
    run(mpi.fortran, *STRICT, "-I", modules, "-c", module, cwd=tmp_path)
    sources = [TESTS / "fortran_mpi.f90", "tensorlane_mpi.o"]
    program = build(modules, tmp_path, *sources, compiler=mpi.fortran)
    assert mpi.run(3, program).count("passed") == 3


def residual(said):
    steps, value = re.search(r"residual after (\d+) steps: (\S+)", said).groups()
    return int(steps), float(value)


def test_the_example_agrees_with_mpi_and_with_c(prefix, mpi, tmp_path):
    source = shutil.copytree(ROOT / "examples/fortran", tmp_path / "source")
    flags = [f"-DMPI_Fortran_COMPILER={mpi.fortran}", f"-DCMAKE_Fortran_FLAGS={' '.join(STRICT)}"]
    run("cmake", "-S", source, "-B", "build", *flags, cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    halo = tmp_path / "build/halo"
    in_c = tmp_path / "in_c"
    run(
        "cc", "-O2", "-I", prefix / "include", ROOT / "examples/c/halo.c", *link_flags(), "-o", in_c
    )

    assert residual(mpi.run(1, halo)) == residual(run(in_c))
    for size, side, steps in [(2, 300, 10), (3, 7, 20), (4, 31, 25)]:
        assert residual(mpi.run(size, halo, side, steps)) == residual(run(in_c, side, steps))
    assert "usage: halo" in mpi.run(1, halo, "wide", status=None)
