"""The engine and the package meet only at the declared protocol."""

import ast
import re
import shutil
import sys
from pathlib import Path

import optstate
import pytest
import torch
from conftest import ROOT, run, torchrun

PACKAGE = ROOT / "runtime/python/optstate"


def names_declared_in(*files):
    """The fields and methods of their classes."""
    classes = [
        node
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef)
    ]
    items = [item for node in classes for item in node.body]
    methods = {item.name for item in items if isinstance(item, ast.FunctionDef)}
    return methods | {item.target.id for item in items if isinstance(item, ast.AnnAssign)}


@pytest.mark.parametrize(
    ("source", "declarations"),
    [
        ("entry.cpp", ["_entries/protocol.py"]),
        ("run.cpp", ["_api/run.py"]),
        ("tools.cpp", ["_tools/rehearse.py"]),
        ("values.cpp", ["_values/registry.py"]),
        ("storage.cpp", ["_storage/interface.py"]),
    ],
)
def test_cpp_reads_only_declared_attributes(source, declarations):
    text = (PACKAGE.parent / "binding" / source).read_text()
    read = set(re.findall(r'(?<!"os"\))(?:\.|->)attr\("(\w+)"\)|names\("(\w+)"\)', text))
    read = {name for pair in read for name in pair if name}
    assert read
    assert read <= names_declared_in(*(PACKAGE / name for name in declarations))


def test_cpp_imports_none_of_the_package():
    for source in (PACKAGE.parent / "binding").iterdir():
        assert 'import("optstate' not in source.read_text(), source


def test_only_one_file_uses_pytorch_s_private_names():
    holders = (torch, torch.ones(1), torch.nn.Linear(1, 1), torch.optim.SGD([torch.ones(1)]))
    private = {name for holder in holders for name in dir(holder) if re.match("_[a-zA-Z]", name)}
    private |= {"_metadata", "_local_tensor", "_spec"}
    for file in PACKAGE.rglob("*.py"):
        used = {
            node.attr
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        }
        assert bool(used & private) == (file.name == "_torch.py"), (file, used & private)


NEW_KIND = """
import collections

from .protocol import Entry, StatePlan
from .registry import kind


class QueueEntry(Entry):
    def __init__(self, queue):
        self.queue = queue

    def capture(self):
        return list(self.queue)

    def plan(self, saved):
        return StatePlan(list(self.queue))

    def apply(self, state, attributes):
        self.queue.clear()
        self.queue.extend(state)


@kind(turn=0)
def accept(added):
    is_queue = isinstance(added.target, collections.deque)
    return (lambda: QueueEntry(added.target)) if is_queue else None
"""


def test_a_new_kind_of_entry_takes_one_new_file():
    shutil.copytree(Path(optstate.__file__).parent, "optstate")
    Path("optstate/_entries/queue.py").write_text(NEW_KIND)
    program = """
import collections, optstate
optstate.Checkpoint().add("q", collections.deque([1, 2])).save("run")
optstate.Checkpoint().add("q", queue := collections.deque([3])).load("run")
print(queue)
"""
    assert run(sys.executable, "-c", program).strip() == "deque([1, 2])"


def test_a_file_s_name_is_never_respelt():
    name = "optstate::Rename::LoadOptions::x"
    with pytest.raises(optstate.Error, match=f"cannot read {name}"):
        optstate.read(name)


def test_options_that_would_mean_nothing_are_refused():
    checkpoint = optstate.Checkpoint().add("progress", {"step": 1})
    with pytest.raises(optstate.Error, match="overlap is for save_async") as raised:
        checkpoint.save("run", overlap=True)
    assert raised.value.code == "usage"
    assert not Path("run").exists()
    checkpoint.save("run")
    with pytest.raises(optstate.Error, match="in_place needs live tensors"):
        optstate.read("run", mode="in_place")


def test_a_warning_points_at_the_caller():
    with pytest.warns(UserWarning, match="did you mean 'adamw'") as warned:
        optstate.save("run", torch.optim.AdamW([("w", torch.ones(1))]), kind="adamww")
    assert warned[0].filename == __file__


def test_a_refusal_with_ranks_reads_as_on_one_process():
    assert torchrun(2, Path(__file__).with_name("refusal_worker.py")).count("rank passed") == 2
