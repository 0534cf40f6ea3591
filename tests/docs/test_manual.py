"""Runs the manual's Python, schemas and commands. The build compiles its C++."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from common import trained
from conftest import optstate, optstatec, run, torchrun
from extract import PAGES, ROOT, blocks


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_a_page_s_python_runs_as_one_program(page):
    program = "\n".join(blocks(page, "python"))
    Path("program.py").write_text(program)
    if "init_process_group" in program:
        torchrun(2, "program.py")
    else:
        run(sys.executable, "program.py")
    assert list(Path().rglob("*.optstate"))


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
    lines = [line for page in PAGES for b in blocks(page, "sh") for line in b.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("optstate ")]
    for command in commands:
        optstate(*command[1:])
    assert "\n  a.weight:\n" in optstate("inspect", "adamw.optstate")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "docs/tutorial.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"[^[]\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
