"""Runs the manual's Python, schemas and commands. The build compiles its C++."""

import ast
import shlex
import sys
from pathlib import Path

import pytest
import torch
from common import trained
from conftest import BUILD, optstate, optstatec, run, torchrun
from docs.extract import PAGES, ROOT, blocks, files
from docs.reader import assert_prints_what_the_page_shows, follow

# These build C++ projects, so tests/package follows them against an install.
BUILT = {"quickstart-cpp.md", "python-and-cpp.md", "tutorial.md"}


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_a_page_s_python_runs_as_one_program(page):
    program = "\n".join(blocks(page, "python"))
    Path("program.py").write_text(program)
    if "init_process_group" in program:
        printed = torchrun(2, "program.py")
    else:
        printed = run(sys.executable, "program.py")
    assert list(Path().rglob("*.optstate"))
    assert_prints_what_the_page_shows(page, printed)


@pages_with("py")
def test_a_page_s_fragments_are_python(page):
    for fragment in blocks(page, "py"):
        assert ast.parse(fragment).body


@pytest.mark.parametrize(
    "page", [p for p in PAGES if files(p) and p.name not in BUILT], ids=lambda page: page.name
)
def test_a_page_with_files_works_word_for_word(page):
    follow(page, BUILD / "bin")
    assert list(Path().rglob("*.optstate"))


def test_the_rehearsal_fails_without_the_scheduler_as_the_page_says():
    page = ROOT / "docs/getting-started/resume.md"
    lines = files(page)["run.py"].splitlines()
    Path("run.py").write_text("\n".join(line for line in lines if "scheduler=" not in line))
    (command,) = [block for block in blocks(page, "sh") if "rehearse" in block]
    said = run(sys.executable, *shlex.split(command)[1:], status=1)
    assert "lr" in said and "the likely cause is a scheduler" in said


@pages_with("fbs")
def test_a_page_s_schemas_generate(page):
    for block in blocks(page, "fbs"):
        absent = [name for name in ("Group", "State", "Global") if f"table {name}" not in block]
        rest = "".join(f"table {name} {{ {name.lower()}_value: long; }}\n" for name in absent)
        Path("page.fbs").write_text('include "optstate.fbs";\n' + block + rest)
        optstatec("page.fbs", "-o", ".")
        assert "struct Group" in Path("page.hpp").read_text()


def test_the_commands_work():
    params, optimizer = trained(named=False)
    torch.save({"optimizer_states": [optimizer.state_dict()]}, "last.ckpt")
    Path("names.txt").write_text("\n".join(f"module.{name}" for name in params))
    scripts = [script for page in PAGES if not files(page) for script in blocks(page, "sh")]
    lines = [line for script in scripts for line in script.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("optstate ")]
    for command in commands:
        optstate(*command[1:])
    assert "\n  a.weight:\n" in optstate("inspect", "adamw.optstate")
