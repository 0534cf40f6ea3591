import shutil
from pathlib import Path

import pytest
from compiler import run_compiler
from conftest import BUILD, ROOT, optstatec

HERE = Path(__file__).parent


def compile_with(*flags, status, compiler=None, source=HERE / "misuses.cpp.in"):
    optstatec(ROOT / "tests/schema/factored.fbs")
    optstatec(HERE / "keywords.fbs")
    return run_compiler("-fsyntax-only", *flags, "-xc++", source, status=status, compiler=compiler)


def test_correct_use_and_awkward_names_compile():
    assert compile_with(status=0) == ""


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_generated_code_compiles_with_no_warning(compiler):
    if shutil.which(compiler) is None:
        pytest.skip(f"there is no {compiler}")
    optstatec(BUILD / "tests/random.fbs")
    schemas = ["std_::at::Words", "edges::Edges", *(f"random{i}::Random" for i in range(8))]
    Path("all.cpp").write_text(
        '#include "keywords.hpp"\n#include "random.hpp"\n'
        + "".join(f"template struct optstate::detail::Compiled<{s}>;\n" for s in schemas)
    )
    assert compile_with(status=0, compiler=compiler, source="all.cpp") == ""


@pytest.mark.parametrize(
    ("misuse", "message", "names"),
    [
        ("UNBOUND_FIELD", "a schema field is not bound", "exp_avg"),
        ("WRONG_TYPE", "a type that can hold it", "exp_avg"),
        ("UNKNOWN_FIELD", "the schema has no such field", "exp_avh"),
        ("NOT_A_SCHEMA", "this is not a schema", "Group"),
        ("NO_NAMES", "pass names with the tensors", "Tensor"),
        ("UNSAVEABLE", "a checkpoint cannot hold this type", "int"),
        ("BASE_CLASS", "make the base a member", "Derived"),
        ("C_ARRAY", "use std::array", "WithArray"),
        ("TEMPORARY", "must be a variable", "Base"),
        ("NO_SETTER", "a getter and a setter", "exp_avg"),
    ],
)
def test_a_misuse_ends_in_one_static_assert(misuse, message, names):
    output = compile_with(f"-D{misuse}", status=1)
    (error,) = (line for line in output.splitlines() if "error:" in line)
    assert message in error
    assert names in output


def test_with_an_old_boost_only_a_plain_struct_is_refused_and_in_one_sentence():
    # Boost.PFR names fields since 1.84, in a header that older releases lack.
    header = (ROOT / "include/optstate/detail/struct_fields.hpp").read_text()
    Path("optstate/detail").mkdir(parents=True)
    Path("optstate/detail/struct_fields.hpp").write_text(header.replace("core_name", "absent"))
    program = "#include <optstate/optstate.hpp>\nstruct Counters { int step; } counters;\n"
    for name, entry in (("plain.cpp", "counters"), ("number.cpp", "counters.step")):
        Path(name).write_text(program + f'auto run = optstate::Checkpoint().add("a", {entry});\n')
    assert compile_with(status=0, source="number.cpp") == ""
    output = compile_with(status=1, source="plain.cpp")
    (error,) = (line for line in output.splitlines() if "error:" in line)
    assert "saving a plain struct needs the headers of Boost 1.84 or later" in error


def test_two_schemas_with_no_namespace_end_in_one_message():
    for name in "ab":
        Path(f"{name}.fbs").write_text(
            f'include "optstate.fbs"; table Group {{ {name}: long; }}'
            f'table {name.upper()} (optimizer: "{name}") {{ group: Group; }}'
        )
    optstatec("a.fbs", "b.fbs")
    Path("both.cpp").write_text('#include "a.hpp"\n#include "b.hpp"\n')
    (error,) = (
        line
        for line in run_compiler("-E", "-o", "out", "both.cpp", status=1).splitlines()
        if "error:" in line
    )
    assert "a different Group; give each its own namespace" in error
