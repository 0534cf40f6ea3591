"""A header that is out of date never gets into a program."""

import re
from pathlib import Path

import pytest
from compiler import run_compiler
from conftest import optstatec, run

# The start of a header as each of those releases generated it, up to the end of its first type.
RELEASED = Path(__file__).with_name("released")
SCHEMA = """include "optstate.fbs";
namespace mom;
enum Mode : byte { fast, exact }
table Mom (optimizer: "mom") { group: Group; state: State; block: long = 4; }
table Group { lr: double = 0.1; mode: Mode = fast; }
table Inner { count: long; }
table State { inner: Inner; }
"""


def generate(name, schema=SCHEMA):
    Path(f"{name}.fbs").write_text(schema)
    optstatec(f"{name}.fbs")
    return Path(f"{name}.hpp")


def errors_of_including(*headers):
    Path("main.cpp").write_text("".join(f'#include "{header}"\n' for header in headers))
    said = run_compiler("-E", "-o", "main.ii", "main.cpp", status=1)
    return [line for line in said.splitlines() if "error:" in line]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize("after_a_current_one", [False, True])
def test_a_header_of_an_earlier_release_says_to_generate_it_again(release, after_a_current_one):
    current = [generate("current")] * after_a_current_one
    (error,) = errors_of_including(*current, RELEASED / f"{release}.generated")
    assert "generate it again" in error


def test_a_header_of_a_later_release_says_to_generate_it_again():
    header = generate("later")
    header.write_text(re.sub(r"(?<=RELEASE != )\d+", lambda n: f"{n[0]} + 1", header.read_text()))
    (error,) = errors_of_including(header)
    assert "generate it again" in error


def test_objects_link_only_if_they_saw_the_same_version_of_each_type():
    changes = {  # Each with the types that it makes different.
        ("lr: double", "eps: double = 1e-8; lr: double"): {"Group", "Mom"},
        ("fast, exact", "exact, fast"): {"Mode", "Group", "Mom"},
        ("count: long", "count: double"): {"Inner", "State", "Mom"},
        ("block: long = 4", "block: long = 8"): {"Mom"},
        ("namespace mom;", "namespace mom;  // The same schema."): set(),
    }
    types = ["Mode", "Group", "Inner", "State", "Mom"]

    # Parsing libtorch is slow, so each object has all the cases, in namespaces of their own.
    def compile_object(name, schemas, body):
        source = ""
        for number, schema in enumerate(schemas):
            header = generate(f"{name}{number}", schema.replace("mom;", f"mom{number};"))
            source += f'#include "{header}"\n'
            source += "".join(
                body.format(case=f"{t}{number}", of=f"mom{number}::{t}") for t in types
            )
        Path(f"{name}.cpp").write_text(source)
        run_compiler("-DOPTSTATE_SCHEMAS_ONLY", "-c", f"{name}.cpp")

    compile_object("library", [SCHEMA] * len(changes), "void use_{case}({of}*) {{}}\n")
    compile_object(
        "program",
        [SCHEMA.replace(*change) for change in changes],
        "void use_{case}({of}*);\nvoid call_{case}() {{ use_{case}(nullptr); }}\n",
    )
    run("ld", "--relocatable", "library.o", "program.o", "-o", "linked.o")
    unresolved = re.findall(r"use_(\w+)\(", run("nm", "--undefined-only", "-C", "linked.o"))
    assert set(unresolved) == {
        f"{name}{number}" for number, names in enumerate(changes.values()) for name in names
    }
