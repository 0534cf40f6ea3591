"""Virtual environments for pip to install optstate into, and what must then work there."""

import re
import sys
from pathlib import Path

import torch
from conftest import run
from tutorial import write_tutorial

TORCH = Path(torch.__file__).parent
RESUME = """
import optstate, torch
def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    return model, torch.optim.AdamW(model.named_parameters())
def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(3)).square().sum().backward()
    optimizer.step()
for path in ("run.pt", "run.optstate"):
    first, second = build(), build()
    step(*first)
    optstate.save(path, first[1])
    second[0].load_state_dict(first[0].state_dict())
    optstate.load(path, second[1])
    step(*first), step(*second)
    assert first[0].weight.equal(second[0].weight)
print(optstate.__file__)
"""


def venv_with_torch(folder):
    """Links to this environment's packages, which take gigabytes."""
    run(sys.executable, "-m", "venv", folder)
    (packages,) = Path(folder).glob("lib/*/site-packages")
    for package in TORCH.parent.iterdir():
        if not (packages / package.name).exists() and not package.name.startswith("pip"):
            (packages / package.name).symlink_to(package)
    return Path(folder).resolve() / "bin"


def assert_module_and_commands_work(folder, **variables):
    alone = {"PATH": str(folder), **variables}  # So no compiler.
    module = Path(run(folder / "python", "-c", RESUME, env=alone).splitlines()[-1])
    assert module.is_relative_to(folder.parent)
    assert module.with_name("py.typed").exists()
    assert "adamw, 1 group" in run(folder / "optstate", "inspect", "run.optstate", env=alone)
    write_tutorial()
    run(folder / "optstatec", "lion.fbs", "-o", "generated", env=alone)
    assert "struct MyLion" in Path("generated/lion.hpp").read_text()
    return module.parent


def assert_exports_only_its_own(library):
    only = ["--defined-only", "--extern-only"]  # The dynamic table may hold local symbols too.
    exported = run("nm", "--dynamic", *only, "--just-symbols", library).split()
    own = r"PyInit__core|_Z[A-Z]{1,5}8optstate"
    assert exported and [name for name in exported if not re.match(own, name)] == []
