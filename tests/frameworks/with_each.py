"""What attach() promises in every framework. ./dev frameworks runs it."""

import functools
import os
from pathlib import Path

import optstate
import pytest
import torch
from common import assert_same
from processes import Killed, alone, die_inside_a_file, on_ranks, with_warnings
from runs import (
    Accelerate,
    HuggingFace,
    Lightning,
    PyTorchLightning,
    copying_every_state,
    flip_a_bit,
    interrupt,
    skip_with_oldest,
    unbroken,
)

each = pytest.mark.parametrize("cls", [Lightning, HuggingFace, Accelerate])
each_package = pytest.mark.parametrize(
    "cls", [Lightning, PyTorchLightning, HuggingFace, Accelerate]
)


def assert_resumes_in_stock_code(cls, folder="run", size=1, lora=False):
    """Stock Lightning restores no generator, so there only the steps and rates can be equal."""
    found = on_ranks(size, cls(folder, attach=False, resume=True, lora=lora))
    expected = unbroken(cls, size, lora)
    if issubclass(cls, Lightning):
        found, expected = (
            [(end["lr"], {k: v.get("step") for k, v in end["state"].items()}) for end in ends]
            for ends in (found, expected)
        )
    assert_same(found, expected)


@each_package
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_a_killed_and_resumed_run_equals_an_unbroken_one(cls, size, lora):
    interrupt(cls, size, lora=lora)
    steps = []

    def resume():
        return cls(resume=True, lora=lora, after_step=steps.append)(), steps

    for (found, steps), expected in zip(
        on_ranks(size, resume), unbroken(cls, size, lora), strict=True
    ):
        assert steps == [5, 6]
        assert_same(found, expected)
    assert not list(Path().rglob("_optstate*"))


@each
@pytest.mark.parametrize(("size", "lora"), [(1, False), (2, True)])
def test_stock_code_resumes_what_was_written(cls, size, lora):
    if cls is HuggingFace and size > 1:
        skip_with_oldest("stock code cannot resume several ranks on a CPU")
    interrupt(cls, size, lora=lora)
    assert_resumes_in_stock_code(cls, size=size, lora=lora)


@each
@pytest.mark.parametrize("size", [1, 2])
def test_the_files_are_those_of_stock_code(cls, size):
    on_ranks(size, cls("ours"))
    on_ranks(size, cls("stock", attach=False))
    ours, stock = ({p.relative_to(d) for p in Path(d).rglob("*")} for d in ("ours", "stock"))
    assert {path for path in ours if not path.name.startswith("optstate")} == stock


@each_package
def test_a_checkpoint_from_before_resumes_and_says_that_it_matched_by_position(cls):
    interrupt(cls, attach=False)
    expected = alone(cls(attach=False, resume=True).copy_to("stock"))
    found, warnings = alone(with_warnings(cls(resume=True)))
    assert_same(found, expected)
    assert len(warnings) == 1
    assert cls.optimizer_file in warnings[0] and "matched by position" in warnings[0]


@each_package
def test_two_layers_declared_in_another_order_resume_exactly(cls):
    interrupt(cls)
    stock = alone(cls(attach=False, resume=True, reordered=True).copy_to("stock"))
    with pytest.raises(AssertionError):
        assert_same(stock, alone(cls(attach=False, resume=True).copy_to("control")))
    assert_same([alone(cls(resume=True, reordered=True))], unbroken(cls))


@each
@pytest.mark.parametrize("part", ["optimizer_file", "weights_file"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda p: os.truncate(p, 999)], ids=["bit", "cut"])
def test_damage_is_refused(cls, part, damage):
    interrupt(cls)
    damage(Path("run", getattr(cls, part)))
    with pytest.raises(optstate.Error, match=getattr(cls, part)) as raised:
        alone(cls(resume=True))
    assert raised.value.code in ("damaged", "truncated")


@pytest.mark.parametrize("cls", [HuggingFace, Accelerate])
def test_each_file_of_a_folder_is_checked(cls):
    interrupt(cls)
    folder = Path("run", cls.optimizer_file).parent
    for path in sorted(set(folder.iterdir()) - {folder / "optstate.json"}):
        data = path.read_bytes()
        path.unlink()
        with pytest.raises(optstate.Error, match=f"{path.name}: was saved, but is missing"):
            alone(cls(resume=True))
        path.write_bytes(data)
    (folder / "optstate.json").write_text('{"version": 1, "files": {"../x": {"bytes": 1}}}')
    with pytest.raises(optstate.Error, match="optstate.json: is damaged"):
        alone(cls(resume=True))


@pytest.mark.parametrize("cls", [Lightning, Accelerate])
def test_another_optimizer_is_refused(cls):
    interrupt(cls)
    with pytest.raises(optstate.Error) as raised:
        alone(cls(resume=True, optimizer=torch.optim.RAdam))
    assert raised.value.code == "wrong_optimizer" and cls.optimizer_file in str(raised.value)


@each
def test_a_kill_at_any_moment_of_a_save_leaves_a_checkpoint_that_resumes(cls):
    alone(cls(after_step=copying_every_state("run", first_step=6)))
    moments = sorted(Path("moments").iterdir())
    assert len(moments) > 4
    for moment in moments:
        stock = cls(str(moment)).copy_to(f"{moment}-stock").folder
        assert_same([alone(cls(str(moment), resume=True))], unbroken(cls))
        assert_resumes_in_stock_code(cls, stock)


@each
def test_a_kill_inside_a_file_leaves_the_checkpoint_before(cls):
    def limit_files(step):
        if step == 6:
            die_inside_a_file(Path("run", cls.optimizer_file).stat().st_size * 3 // 4)

    with pytest.raises(Killed, match="SIGXFSZ"):
        alone(cls(after_step=limit_files))
    assert list(Path().rglob("_optstate*"))
    assert_same([alone(cls(resume=True))], unbroken(cls))
    assert not list(Path().rglob("_optstate*"))


def make(cls, **options):
    run = cls(attach=False, **options)
    return run.prepare() if cls is Accelerate else run.make_trainer()


@pytest.mark.parametrize(
    ("cls", "package"),
    [
        (Lightning, "lightning"),
        (PyTorchLightning, "pytorch_lightning"),
        (HuggingFace, "transformers"),
        (Accelerate, "accelerate"),
    ],
)
def test_versions_are_checked_at_attach(cls, package):
    def attach_as(version):
        trainer = make(cls)
        __import__(package).__version__ = version
        optstate.attach(trainer)

    major = int(__import__(package).__version__.partition(".")[0])
    for version in ("0.9.1", f"{major + 1}.0.0"):
        with pytest.raises(optstate.Error, match=f"{package} {version} is not supported"):
            alone(functools.partial(attach_as, version))
    with pytest.raises(UserWarning, match="the last that was tested"):
        alone(functools.partial(attach_as, f"{major}.99.0.dev0"))


@each
def test_attaching_twice_is_refused(cls):
    with pytest.raises(optstate.Error, match="attached already"):
        alone(lambda: optstate.attach(optstate.attach(make(cls))))
