"""Policies, errors, hooks, and optimizers that have no schema."""

import collections
import copy
import functools
import pickle

import numpy
import optstate
import pytest
import torch
from common import assert_same, train, trained


class Odd(torch.optim.Optimizer):
    """Holds what load_state_dict() would cast or destroy."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "widths": [1, 2]})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        self.state["calls"] = self.state.get("calls", 0) + 1
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state.setdefault("codes", torch.zeros(3, dtype=torch.uint8)).add_(100)
            state.setdefault("master", p.double()).sub_(p.grad * self.param_groups[0]["lr"])
            state.update(phase="warm", nested={1: (None, torch.tensor(7))}, seed=2**100)
            p.copy_(state["master"])


class Extended(Odd):
    """Keeps an attribute in its state_dict()."""

    epoch = 0

    def state_dict(self):
        saved = super().state_dict()
        return {**saved, "epoch": self.epoch}

    def load_state_dict(self, state_dict):
        self.epoch = state_dict["epoch"]
        super().load_state_dict(state_dict)


def test_an_unknown_optimizer_is_saved_exactly_and_checked_by_name_and_shape():
    params, optimizer = trained(Odd)
    optstate.save("run", optimizer)
    other = Odd(list(reversed(params.items())), lr=5)
    optstate.load("run", other)
    assert_same(
        {n: other.state[p] for n, p in params.items()},
        {n: optimizer.state[p] for n, p in params.items()},
    )
    assert (other.state["calls"], other.param_groups[0]["lr"]) == (3, 0.1)

    with pytest.raises(
        optstate.Error, match=r"wide: was saved with shape \[3, 8\], expected \[8, 3\]"
    ):
        optstate.load("run", Odd({**params, "wide": torch.zeros(8, 3, requires_grad=True)}.items()))
    with pytest.raises(optstate.Error, match="holds state of test_optimizers.Odd, expected sgd"):
        optstate.load("run", torch.optim.SGD(params.items()))
    torch.save(trained()[1].state_dict(), "adamw.pt")
    with pytest.raises(optstate.Error, match="lacks the option 'widths'"):
        optstate.load("adamw.pt", other)
    torch.save(optimizer.state_dict(), "odd.pt")
    assert len(optstate.load("odd.pt", other).loaded) == 4


def test_a_class_s_own_load_state_dict_runs_and_its_casts_are_undone():
    params, optimizer = trained(Extended)
    optimizer.epoch = 4
    optstate.save("run", optimizer)
    other = Extended(params.items())
    optstate.load("run", other)
    assert other.epoch == 4
    assert_same(other.state_dict(), optimizer.state_dict())


def test_a_subclass_can_name_its_schema():
    class Mine(torch.optim.AdamW):
        pass

    params, optimizer = trained(Mine)
    optstate.save("run", optimizer, kind="adamw")
    assert len(optstate.load("run", torch.optim.AdamW(params.items())).loaded) == 4
    optimizer.state[params["wide"]]["exp_avg"] = torch.zeros(2)
    with pytest.raises(optstate.Error, match="wide: exp_avg has shape"):
        optstate.save("run", optimizer, kind="adamw")


def test_names_that_outnumber_a_group_s_parameters_are_not_paired_with_them():
    params, optimizer = trained()
    del optimizer.state[optimizer.param_groups[0]["params"].pop(0)]
    with pytest.raises(
        optstate.Error, match=r"param_groups\[0\]: has \d param_names for"
    ) as raised:
        optstate.save("run", optimizer)
    assert raised.value.code == "ambiguous"
    optstate.save("run", optimizer, params)
    assert optstate.read("run")["param_groups"][0]["param_names"] == list(params)[1:]


def test_arguments_in_the_wrong_form_are_told_the_right_one():
    _, optimizer = trained()
    checkpoint = optstate.Checkpoint().add("optimizer", optimizer)
    with pytest.raises(TypeError, match="the step and then a Checkpoint"):
        optstate.CheckpointDirectory("runs").save(checkpoint, 1)
    with pytest.raises(TypeError, match="a list of rules"):
        checkpoint.load("run", renames=optstate.Rename.drop("module"))
    with pytest.raises(TypeError, match="pass its class"):
        optstate.rehearse(checkpoint)


def test_a_refusal_lists_every_problem_and_changes_nothing():
    params, optimizer = trained()
    optstate.save("run", optimizer, {f"module.{name}": p for name, p in params.items()})
    _, other = trained(steps=1, lr=0.5)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(optstate.Error) as raised:
        optstate.load("run", other)
    assert_same(other.state_dict(), before)
    error = pickle.loads(pickle.dumps(raised.value))
    assert {(p.code, p.path) for p in error.problems} >= {("missing", (name,)) for name in params}
    assert error.hint == 'load with renames=[optstate.Rename.drop("module")]'

    renames = [optstate.Rename.drop("module")]
    report = optstate.load("run", other, renames=renames, dry_run=True)
    assert report.changed == {"param_groups[0].lr": (0.5, 0.001)}
    assert report.dry_run
    assert_same(other.state_dict(), before)
    moment = other.state_dict()["state"][0]["exp_avg"]
    report = optstate.load("run", other, renames=renames, policies={"lr": "keep_live"})
    assert report.renamed["module.wide"] == "wide"
    assert other.param_groups[0]["lr"] == 0.5
    assert other.state_dict()["state"][0]["exp_avg"] is moment
    assert_same(other.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_new_parameter_keeps_its_state_only_if_that_is_allowed():
    params, optimizer = trained()
    optstate.save("run", optimizer)
    params["new"] = torch.ones(2, requires_grad=True)
    other = torch.optim.AdamW(params.items())
    train(other, params, 1)
    with pytest.raises(optstate.Error, match="new: not in the file"):
        optstate.load("run", other)
    assert optstate.load("run", other, allow_missing=True).missing == ["new"]
    assert [other.state[params[name]]["step"] for name in ("new", "wide")] == [1, 3]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"mode": "fast"}, ValueError, "mode is 'fast', expected one of automatic"),
        ({"strict": False}, TypeError, "there is no option 'strict'"),
        ({"renames": {"a": "b"}}, TypeError, "expected Rename.prefix"),
        ({"names": 3}, TypeError, "names cannot be 3"),
        ({"kind": "AdamW"}, ValueError, "kind is 'AdamW'; the shipped kinds are .*adamw"),
        ({"named_parameters": torch.nn.Linear(1, 1)}, TypeError, "not the model"),
        ({"named_parameters": [torch.ones(2)]}, TypeError, "pass names with the tensors"),
        ({"named_parameters": {}}, optstate.Error, r"params\[0\]: has no name"),
    ],
)
def test_wrong_arguments_are_named(options, error, text):
    with pytest.raises(error, match=text):
        optstate.load("run", trained()[1], **options)


def test_the_optimizer_s_own_hooks_run():
    params, optimizer = trained()
    calls = []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("before save"))
    optimizer.register_state_dict_post_hook(lambda _, saved: saved["param_groups"][0].update(tag=1))
    optstate.save("run", optimizer)

    def double_first_moment(_, saved):
        saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"] * 2

    other = torch.optim.AdamW(params.items())
    other.register_load_state_dict_pre_hook(double_first_moment)
    other.register_load_state_dict_post_hook(lambda o: calls.append(len(o.state)))
    optstate.load("run", other)
    assert calls == ["before save", 4]
    assert other.param_groups[0]["tag"] == 1
    first = params["a.weight"]
    assert_same(other.state[first]["exp_avg"], optimizer.state[first]["exp_avg"] * 2)


@pytest.mark.parametrize("layout", ["by_param", "by_section"])
@pytest.mark.parametrize(
    "cls", [torch.optim.AdamW, torch.optim.SGD, type("Mine", (torch.optim.Adam,), {})]
)
def test_flatten_and_unflatten_are_state_dict_hooks(cls, layout):
    params, optimizer = trained(cls, lr=0.02)
    optimizer.register_state_dict_post_hook(functools.partial(optstate.flatten, layout=layout))
    flat = optimizer.state_dict()
    assert flat["wide.lr" if layout == "by_param" else "param_groups.wide.lr"] == 0.02

    other = cls(list(reversed(params.values())))
    other.register_load_state_dict_pre_hook(
        functools.partial(optstate.unflatten, named_parameters=params)
    )
    other.load_state_dict(flat)
    assert other.param_groups[0]["lr"] == 0.02
    assert_same(
        [other.state[p] for p in params.values()], [optimizer.state[p] for p in params.values()]
    )
    with pytest.raises(optstate.Error, match="wide: not in the file"):
        other.load_state_dict({key: v for key, v in flat.items() if "wide" not in key})
    optstate.save("run", optimizer)
    assert len(optstate.load("run", other, params).loaded) == 4


def test_objects_come_back_only_if_they_are_harmless():
    values = {
        "array": numpy.arange(6, dtype=">i2").reshape(2, 3).T,
        "scalar": numpy.float32(0.1),
        "counter": collections.Counter({30: 1, 80: 2}),
        "queue": collections.deque([1, 2], maxlen=3),
        "others": [{1.5: {2}}, frozenset([1]), 1j, -(2**70), bytearray(b"x"), torch.Size([2])],
        "torch": (torch.bfloat16, torch.device("cpu"), collections.defaultdict(list, a=[1])),
    }
    optstate.Checkpoint().add("values", values).save("run")
    loaded = {}
    optstate.Checkpoint().add("values", loaded).load("run")
    assert repr(loaded) == repr(values)

    with pytest.raises(optstate.Error, match="holds builtins.print, which a load will not call"):
        optstate.Checkpoint().add("values", {"callback": print}).save("run")

    class Call:
        def __reduce__(self):
            return open, ("created", "w")

    torch.save({"values": {"call": Call()}}, "call.pt")
    with pytest.raises(optstate.Error, match="values: call: holds _?io.open"):
        optstate.Checkpoint().add("values", loaded).load("call.pt", allow_missing=True)
    assert repr(loaded) == repr(values)
