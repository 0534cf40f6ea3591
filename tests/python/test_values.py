"""Paths, enums, namespaces, dataclasses and NumPy's generators."""

import argparse
import collections
import dataclasses
import enum
import gc
import importlib
import random
import sys
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy
import optstate
import pytest
import torch
from common import assert_same

formats = pytest.mark.parametrize("format", ["optstate", "torch", "safetensors", "dcp"])


def holding(entry):
    return optstate.Checkpoint().add("entry", entry)


class Phase(enum.Enum):
    WARM = "warm"
    DECAY = "decay"

    @classmethod
    def _missing_(cls, value):
        Path("ran").touch()


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def settings():
    return {
        "folder": Path("runs/ü"),
        "pure": [PurePosixPath("/a/b"), PureWindowsPath("C:/a")],
        "phase": Phase.DECAY,
        "parts": Parts.HEAD | Parts.BODY,
        "scores": {Path("a.ckpt"): 0.5, Phase.WARM: 1},
        "seen": [{Phase.WARM}, collections.Counter([Phase.DECAY]), collections.deque([Parts.HEAD])],
        "args": argparse.Namespace(lr=0.1, out=Path("out"), inner=argparse.Namespace(), none={}),
    }


@formats
def test_values_keep_their_types(format):
    holding(settings()).save("run", format=format)
    loaded = {}
    holding(loaded).load("run")
    assert_same(loaded, settings())


def test_values_cross_to_and_from_torch():
    holding(settings()).save("ours.pt")
    assert_same(torch.load("ours.pt", weights_only=False)["entry"], settings())
    torch.save({"entry": settings()}, "theirs.pt")
    loaded = {}
    holding(loaded).load("theirs.pt")
    assert_same(loaded, settings())


@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
def test_a_path_of_any_python_and_system_loads(module):
    torch.save(
        {"entry": {"path": PureWindowsPath("C:/a")}}, "run.pt", _use_new_zipfile_serialization=False
    )
    own = f"{PureWindowsPath.__module__}\nPureWindowsPath".encode()
    data = Path("run.pt").read_bytes()
    assert own in data
    Path("run.pt").write_bytes(data.replace(own, f"{module}\nWindowsPath".encode()))
    loaded = {}
    holding(loaded).load("run.pt")
    assert_same(loaded, {"path": PureWindowsPath("C:/a")})


def test_an_enum_s_member_is_looked_up_and_its_class_never_called():
    loaded = {}
    torch.save({"entry": {"phase": Reduced(getattr, (Phase, "WARM"))}}, "run.pt")
    holding(loaded).load("run.pt")
    assert loaded == {"phase": Phase.WARM}
    for call, problem in [
        (Reduced(Phase, ("gone",)), "phase: is 'gone', which no member of Phase has"),
        (Reduced(getattr, (Phase, "_missing_")), "phase: .*_missing_"),
        (Reduced(getattr, (Path("a"), "touch")), "phase: holds builtins.getattr"),
        (Reduced(Path.touch, (Path("ran"),)), "which a load will not call"),
    ]:
        torch.save({"entry": {"phase": call}}, "run.pt")
        with pytest.raises(optstate.Error, match=problem):
            holding(loaded).load("run.pt")
    assert not Path("ran").exists()


def test_a_file_imports_nothing_and_a_moved_class_comes_back_as_the_live_one(monkeypatch):
    Path("old_script.py").write_text("import enum\nclass Stage(enum.Enum):\n    A = 1\n    B = 2\n")
    monkeypatch.syspath_prepend(".")
    holding({"stage": importlib.import_module("old_script").Stage.B}).save("run")
    del sys.modules["old_script"]
    gc.collect()
    with pytest.raises(optstate.Error, match="stage: holds old_script.Stage.*imported"):
        holding({}).load("run")
    moved = enum.Enum("Stage", "A B")
    loaded = {"stage": moved.A}
    holding(loaded).load("run")
    assert loaded["stage"] is moved.B
    assert "old_script" not in sys.modules


@dataclasses.dataclass(frozen=True, slots=True)
class Score:
    step: int
    loss: float


@dataclasses.dataclass
class Best:
    weights: torch.Tensor

    def __post_init__(self):
        Path("ran").touch()


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARM
    folder: Path = Path("runs")
    history: "list[Score]" = dataclasses.field(default_factory=list)
    best: Best | None = None


@formats
def test_a_dataclass_resumes_with_the_classes_that_its_fields_declare(format):
    source = Progress()
    checkpoint = holding(source)
    source.step, source.phase, source.best = 7, Phase.DECAY, Best(torch.randn(3))
    source.history += [Score(1, 0.5), Score(2, 0.25)]
    checkpoint.save("run", format=format)
    Path("ran").unlink()
    target = Progress(folder=Path("other"))
    holding(target).load("run")
    assert_same(dataclasses.asdict(target), dataclasses.asdict(source))
    assert target.history == source.history
    assert type(target.best) is Best
    assert not Path("ran").exists()


def test_a_dataclass_s_fields_must_match():
    holding({"step": 3, "gone": 1}).save("run")
    target = Progress(folder=Path("mine"))
    with pytest.raises(optstate.Error, match="(?s)folder: not in the file.*gone: in the file"):
        holding(target).load("run")
    assert target.step == 0
    holding(target).load("run", allow_missing=True, allow_unexpected=True)
    assert target == Progress(step=3, folder=Path("mine"))
    assert not hasattr(target, "gone")


def test_a_nested_dataclass_that_lacks_a_field_is_refused():
    holding({"a": dataclasses.make_dataclass("Growing", ["x"])(1)}).save("run")
    target = {"a": dataclasses.make_dataclass("Growing", ["x", "y"])(2, 3)}
    with pytest.raises(optstate.Error, match="a: is a Growing that was saved without y"):
        holding(target).load("run")


def test_a_class_that_a_fresh_build_would_not_know_is_refused_by_the_save():
    progress = {"best": None}
    checkpoint = holding(progress)
    progress["best"] = dataclasses.make_dataclass("Latecomer", ["x"])(1)
    with pytest.raises(optstate.Error, match="best: holds .*Latecomer.*add_safe_globals"):
        checkpoint.save("run")


@dataclasses.dataclass
class Config:
    out: Path
    phase: Phase

    def __post_init__(self):
        Path("ran").touch()

    def __iter__(self):
        Path("ran").touch()


@dataclasses.dataclass
class Cleaning:
    def __del__(self):
        pass


@formats
def test_write_and_read_keep_values_with_no_entry_to_declare_them(format):
    tree = {"hyper_parameters": {**settings(), "config": Config(Path("a"), Phase.WARM)}, "step": 1}
    Path("ran").unlink()
    optstate.write("run", tree, format=format)
    torch.save(tree, "last.ckpt")
    for path in ("run", "last.ckpt"):
        assert_same(optstate.read(path), tree)
        assert optstate.read(path, key="hyper_parameters.folder") == Path("runs/ü")
    assert not Path("ran").exists()


def test_a_file_cannot_have_a_dataclass_s_methods_run():
    config = Config(Path("a"), Phase.WARM)
    Path("ran").unlink()
    for value, problem in [
        (Reduced(list, (config,)), r"calls list\(\) on a Config"),
        (Reduced(set, (config,)), r"calls set\(\) on a Config"),
        (Reduced(Config, (1, 2)), "holds test_values.Config"),
        (Cleaning(), "holds test_values.Cleaning"),
    ]:
        torch.save({"value": value}, "run.pt")
        with pytest.raises(optstate.Error, match=problem):
            optstate.read("run.pt")
    assert not Path("ran").exists()


def test_an_attribute_that_is_no_field_is_restored():
    source, target = Progress(), Progress()
    source.tokens = 5
    holding(source).save("run")
    holding(target).load("run")
    assert target.tokens == 5


def test_a_dataclass_that_could_not_load_is_refused_by_add():
    with pytest.raises(TypeError, match="frozen dataclass"):
        holding(Score(1, 0.5))
    with pytest.raises(TypeError, match="add each as an entry of its own"):
        holding(Best(torch.nn.Linear(1, 1)))
    with pytest.raises(optstate.Error, match="holds a parameter"):
        holding(Best(torch.nn.Parameter(torch.ones(1))))


def test_a_model_s_tensor_inside_a_dataclass_is_filled():
    source, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    holding(Progress(best=Best(source.weight.detach()))).save("run")
    holding(Progress(best=Best(target.weight.detach()))).load("run")
    assert_same(target.weight, source.weight)


@formats
def test_a_namespace_is_an_entry(format):
    holding(argparse.Namespace(lr=0.1, out=Path("a"))).save("run", format=format)
    args = argparse.Namespace(lr=1.0)
    holding(args).load("run")
    assert args == argparse.Namespace(lr=0.1, out=Path("a"))


def test_a_namespace_or_dataclass_that_torch_save_pickled_loads_into_its_entry():
    saved = {"args": argparse.Namespace(lr=0.1), "progress": Progress(3, history=[Score(1, 0.5)])}
    torch.save(saved, "run.pt")
    args, progress = argparse.Namespace(lr=1.0), Progress()
    optstate.Checkpoint().add("args", args).add("progress", progress).load("run.pt")
    assert {"args": args, "progress": progress} == saved
    with pytest.raises(optstate.Error, match="Namespace.*expected a map"):
        optstate.Checkpoint().add("args", progress).load("run.pt", allow_unexpected=True)


@formats
def test_an_empty_dict_takes_keys_that_are_paths_or_enums(format):
    holding({Path("a"): 1, Phase.WARM: 2}).save("run", format=format)
    loaded = {}
    holding(loaded).load("run")
    assert loaded == {Path("a"): 1, Phase.WARM: 2}


@formats
def test_an_empty_dict_and_a_dict_s_class_are_kept(format):
    values = {"empty": {}, "list": [{}, {"a": 1}], "ordered": collections.OrderedDict(a={})}
    holding(values).save("run", format=format)
    loaded = {}
    holding(loaded).load("run")
    assert_same(loaded, values)


BITS = ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"]
GENERATORS = {
    "module": lambda: numpy.random,
    "RandomState": numpy.random.RandomState,
    "RandomState-PCG64": lambda: numpy.random.RandomState(numpy.random.PCG64()),
    **{name: getattr(numpy.random, name) for name in BITS},
    **{
        f"Generator-{name}": lambda name=name: numpy.random.Generator(getattr(numpy.random, name)())
        for name in BITS
    },
}


def draw(entry):
    """An odd number of each, so that half a word and a spare normal number stay behind."""
    if isinstance(entry, numpy.random.BitGenerator):
        entry = numpy.random.Generator(entry)
    if not isinstance(entry, numpy.random.Generator):
        return [*entry.standard_normal(3), *entry.randint(9999, size=3, dtype="uint32")]
    return [*entry.random(3, dtype="float32"), entry.spawn(1)[0].random()]


@formats
@pytest.mark.parametrize("kind", GENERATORS)
def test_a_numpy_generator_resumes_exactly(kind, format):
    source = GENERATORS[kind]()
    draw(source)
    holding(source).save("run", format=format)
    expected = draw(source)
    for target in (GENERATORS[kind](), source):
        holding(target).load("run")
        assert draw(target) == expected


def test_numpy_s_own_setters_take_what_torch_load_gives():
    old, new = numpy.random.RandomState(), numpy.random.Generator(numpy.random.Philox())
    optstate.Checkpoint().add("old", old).add("new", new).save("run.pt")
    saved = torch.load("run.pt", weights_only=True)
    other, bits = numpy.random.RandomState(), numpy.random.Philox()
    other.set_state(saved["old"])
    bits.state = saved["new"]
    assert (other.rand(), bits.random_raw()) == (old.rand(), new.bit_generator.random_raw())


def test_the_generators_that_hugging_face_s_trainer_saves_load():
    new = numpy.random.Generator(numpy.random.SFC64())
    states = {"python": random.getstate(), "numpy": numpy.random.get_state()}
    torch.save({**states, "cpu": torch.get_rng_state(), "new": new.bit_generator.state}, "rng.pth")
    expected = [random.random(), numpy.random.rand(), torch.rand(1), new.random()]
    checkpoint = optstate.Checkpoint().add("python", random).add("numpy", numpy.random)
    checkpoint.add("cpu", torch.default_generator).add("new", new).load("rng.pth")
    assert [random.random(), numpy.random.rand(), torch.rand(1), new.random()] == expected


@pytest.mark.parametrize(
    ("kind", "state", "problem"),
    [
        ("Generator-PCG64DXSM", numpy.random.PCG64(0).state, "must be for a PCG64DXSM"),
        ("module", ("MT19937", [1] * 624, 10**6, 0, 0.0), "pos is 1000000"),
        ("RandomState", ("MT19937", [1] * 9, 0, 0, 0.0), "refused its state"),
        ("Philox", {**numpy.random.Philox(0).state, "buffer_pos": -9}, "buffer_pos is -9"),
    ],
)
def test_a_state_that_does_not_fit_leaves_the_generator_alone(kind, state, problem):
    target = GENERATORS[kind]()
    holding(target).save("before.pt")
    torch.save({"entry": state}, "run.pt")
    with pytest.raises(optstate.Error, match=problem):
        holding(target).load("run.pt")
    holding(target).save("after.pt")
    assert_same(torch.load("after.pt"), torch.load("before.pt"))


def test_a_generator_is_no_value():
    with pytest.raises(optstate.Error, match="rng: is a random generator; add it as an entry"):
        holding({"rng": numpy.random.default_rng()}).save("run")
