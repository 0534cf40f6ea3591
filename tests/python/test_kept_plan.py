"""A Checkpoint keeps its last file's plan, and must still write what a fresh one would."""

import copy
import gc
import random
import weakref
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optstate
import pytest
import torch
from common import assert_same
from torch import nn


class Trainer:
    def __init__(self, cls=torch.optim.AdamW, **added):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        self.model.register_buffer("scale", torch.ones(3))
        self.optimizer = cls(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.items = {"n": 1, "x": 0.5, "on": True, "text": "abc", "raw": b"ab", "none": None}
        self.items |= {"ints": [1, 2], "reals": (0.5, 1.5), "mixed": [1, 0.5, "a", torch.ones(())]}
        self.items |= {"a": torch.ones(2, 3), "b": torch.ones(2, 3), "empty": torch.ones(0)}
        self.items |= {"array": np.ones(3), "space": SimpleNamespace(n=1, t=torch.ones(1))}
        self.added = added
        self.step()
        self.kept = self.checkpoint()

    def checkpoint(self):
        whole = optstate.Checkpoint(model=self.model, scheduler=self.scheduler, items=self.items)
        return whole.add("optimizer", self.optimizer, **self.added)

    def step(self):
        self.optimizer.zero_grad()
        self.backward()
        self.optimizer.step()
        self.scheduler.step()

    def backward(self):
        self.model(torch.randn(2, 4)).square().sum().backward()

    @property
    def state(self):
        """Of a parameter that follows others like it."""
        return self.optimizer.state[self.model[2].weight]

    @property
    def group(self):
        return self.optimizer.param_groups[0]

    def outcome(self, checkpoint, save):
        Path("run").unlink(missing_ok=True)
        try:
            save(checkpoint)
        except optstate.Error as error:
            return str(error)
        return Path("run").read_bytes()

    def save(self, save=lambda checkpoint: checkpoint.save("run")):
        """Returns the file or the error, and whether the plan served again."""
        reuses = self.kept._kept_plan.reuses
        outcome = self.outcome(self.kept, save)
        assert outcome == self.outcome(self.checkpoint(), save)
        return outcome, self.kept._kept_plan.reuses > reuses


def replace_all_state(t):
    for state in t.optimizer.state.values():
        state.update({key: tensor + 1 for key, tensor in state.items()})


def add_parameter(t):
    t.model[0].register_parameter("more", nn.Parameter(torch.ones(2)))
    t.group["params"].append(t.model[0].more)


def remove_parameter(t):
    del t.optimizer.state[t.group["params"].pop()]
    t.model[3].bias = None


def split_group(t):
    t.optimizer.add_param_group({"params": [t.group["params"].pop()]})


def tie_weights(t):
    del t.optimizer.state[t.group["params"].pop(6)]
    t.model[3].weight = t.model[2].weight


def rename_layer(t):
    t.model._modules["9"] = t.model._modules.pop("3")


def convert_layer(t, convert):
    t.model[2].weight.grad = None
    for tensor in (t.model[2].weight, t.state["exp_avg"], t.state["exp_avg_sq"]):
        tensor.data = convert(tensor.data)


SAME_LAYOUT = {
    "a step": Trainer.step,
    "an option": lambda t: t.group.update(lr=0.25, betas=(0.5, 0.75), maximize=True),
    "one step count": lambda t: t.state["step"].add_(4),
    "a tensor replaced": lambda t: t.state.update(exp_avg=torch.rand(4, 4)),
    "a tensor's memory replaced": lambda t: t.state["exp_avg"].set_(torch.rand(4, 4)),
    "all tensors replaced": replace_all_state,
    "two tensors swapped": lambda t: t.state.update(
        exp_avg=t.state["exp_avg_sq"], exp_avg_sq=t.state["exp_avg"]
    ),
    "a NaN in the state": lambda t: t.state["exp_avg"].fill_(torch.nan),
    "a NaN in a weight": lambda t: t.model[1].bias.data.fill_(torch.nan),
    "numbers": lambda t: t.items.update(
        n=-(2**63), x=-0.0, on=False, ints=[7, 8], reals=(2.0, 3.0)
    ),
    "mixed items": lambda t: t.items.update(mixed=[2, torch.nan, "b", torch.tensor(3.0)]),
    "texts": lambda t: t.items.update(text="xyz", raw=b"\0\xff"),
    "objects": lambda t: t.items.update(
        array=np.zeros(3), space=SimpleNamespace(n=2, t=torch.zeros(1))
    ),
    "a generator": lambda t: (torch.rand(1), random.random(), np.random.rand()),
}
OTHER_LAYOUT = {
    "resized": lambda t: convert_layer(t, lambda x: x[:3].clone()),
    "reshaped": lambda t: convert_layer(t, lambda x: x.view(2, 8)),
    "retyped": lambda t: convert_layer(t, torch.Tensor.double),
    "transposed": lambda t: t.state["exp_avg"].t_(),
    "a parameter transposed": lambda t: t.model[2].weight.detach_().t_().requires_grad_(),
    "a step count retyped": lambda t: t.state.update(step=t.state["step"].double()),
    "a step count as a number": lambda t: t.state.update(step=1),
    "state tied": lambda t: t.state.update(exp_avg=t.state["exp_avg_sq"]),
    "state tied by a view": lambda t: t.state["exp_avg"].set_(t.state["exp_avg_sq"]),
    "tied across entries": lambda t: setattr(t.model[0].weight, "data", t.state["exp_avg"]),
    "weights tied": tie_weights,
    "items tied": lambda t: t.items.update(a=t.items["b"]),
    "a parameter added": add_parameter,
    "a parameter removed": remove_parameter,
    "parameters reordered": lambda t: t.group["params"].reverse(),
    "a parameter renamed": rename_layer,
    "a group added": split_group,
    "a state key added": lambda t: t.state.update(max_exp_avg_sq=torch.ones(4, 4)),
    "state keys reordered": lambda t: t.state.update(step=t.state.pop("step")),
    "a state removed": lambda t: t.optimizer.state.pop(t.model[2].weight),
    "all state removed": lambda t: t.optimizer.state.clear(),
    "an option added": lambda t: t.group.update(name="decay"),
    "an option retyped": lambda t: t.group.update(lr=torch.tensor(0.5)),
    "an option set": lambda t: t.group.update(foreach=True),
    "unused gradients": Trainer.backward,
    "a buffer resized": lambda t: t.model.scale.resize_(2),
    "an int as a float": lambda t: t.items.update(n=1.0),
    "an int as a bool": lambda t: t.items.update(n=True),
    "None as an int": lambda t: t.items.update(none=0),
    "a text as bytes": lambda t: t.items.update(text=b"abc"),
    "a longer text": lambda t: t.items.update(text="abcd"),
    "a longer list": lambda t: t.items["ints"].append(3),
    "a list as a tuple": lambda t: t.items.update(ints=(1, 2)),
    "a key renamed": lambda t: t.items.update(place=t.items.pop("space")),
    "a class": lambda t: t.items.update(space=OrderedDict(n=1, t=torch.ones(1))),
    "an item retyped": lambda t: t.items.update(a=t.items["a"].view(torch.int32)),
}
REFUSED = {
    "a shape": (lambda t: t.state["exp_avg"].resize_(2, 8), "2.weight: exp_avg has shape"),
    "a dtype": (lambda t: t.state.update(exp_avg=torch.ones(4, 4).double()), "has dtype float64"),
    "a parameter's shape": (lambda t: setattr(t.model[2].weight, "data", torch.ones(3)), "shape"),
    "a step count": (lambda t: t.state["step"].fill_(-1), "2.weight: step is -1"),
    "half a step": (lambda t: t.state["step"].fill_(1.5), "expected an integer"),
    "an option": (lambda t: t.group.update(lr=-1.0), "lr is -1.0"),
    "a condition": (lambda t: t.group.update(amsgrad=True), "max_exp_avg_sq is missing"),
    "a state key removed": (lambda t: t.state.pop("exp_avg"), "2.weight: exp_avg is missing"),
    "a state key renamed": (lambda t: t.state.update(v=t.state.pop("exp_avg_sq")), "is missing"),
    "sparse state": (lambda t: t.state.update(exp_avg=torch.ones(4, 4).to_sparse()), "sparse"),
    "a meta tensor": (lambda t: t.items.update(a=t.items["a"].to("meta")), "meta device"),
    "freed memory": (lambda t: t.state["exp_avg"].untyped_storage().resize_(0), "no storage"),
}


@pytest.mark.parametrize("change", SAME_LAYOUT)
def test_the_plan_serves_again_with_new_values(change):
    trainer = Trainer()
    SAME_LAYOUT["a generator"](trainer)  # A first use is recorded.
    first, _ = trainer.save()
    SAME_LAYOUT[change](trainer)
    second, is_reused = trainer.save()
    assert type(second) is bytes and second != first and is_reused


@pytest.mark.parametrize("change", OTHER_LAYOUT)
def test_a_changed_layout_is_planned_anew_in_either_direction(change):
    plain, changed = Trainer(), Trainer()
    OTHER_LAYOUT[change](changed)
    changed.kept._kept_plan = plain.kept._kept_plan
    for trainer in (plain, changed, plain):
        file, is_reused = trainer.save()
        assert type(file) is bytes and not is_reused, file
        assert trainer.save() == (file, True)


def test_a_run_with_a_sparse_tensor_is_planned_each_time():
    trainer = Trainer()
    for _ in range(3):
        assert not trainer.save()[1]
        trainer.items["a"] = torch.rand(2, 3).round().to_sparse()


@pytest.mark.parametrize("change", REFUSED)
def test_a_newly_broken_rule_is_refused(change):
    trainer = Trainer()
    trainer.save()
    breaks, message = REFUSED[change]
    breaks(trainer)
    assert message in trainer.save()[0]


def test_rules_on_values_and_names_apply_to_every_parameter_in_every_save():
    Path("sgd.fbs").write_text("""include "optstate.fbs";
table Mine (optimizer: "mine", version: 1) { group: Group; state: State; }
table Group { lr: double; }
table State {
  total: optstate.Tensor (values: "finite", optional);
  n: long (check: "n == 0 or param.name != '2.weight'");
}""")
    trainer = Trainer(torch.optim.SGD, kind=optstate.load_schema("sgd.fbs"))
    for param in trainer.model.parameters():
        trainer.optimizer.state[param] = {"n": 0}
    trainer.save()
    for state in trainer.optimizer.state.values():
        state["n"] = 1
    assert "2.weight: n is 1" in trainer.save()[0]
    for param, state in trainer.optimizer.state.items():
        state.update(n=0, total=torch.zeros_like(param))
    trainer.save()
    trainer.state["total"][1, 1] = torch.inf
    assert "2.weight: total has an element that is not finite" in trainer.save()[0]


def test_the_health_follows_which_parameters_are_trained():
    trainer = Trainer()
    trainer.model.register_parameter("mask", nn.Parameter(torch.full((2,), torch.nan), False))
    healthy, _ = trainer.save()
    trainer.model.mask.requires_grad_()
    assert trainer.save()[0] != healthy


@pytest.mark.parametrize(
    "options", [{"score": 0.5}, {"groups": False}, {"format": "torch"}, {"overlap": True}, {}]
)
def test_background_saves_and_the_options_of_a_save_share_the_plan(options):
    trainer = Trainer()
    for _ in range(2):
        trainer.save(lambda checkpoint: checkpoint.save_async("run", **options).wait())
        trainer.step()
        trainer.save()
    fresh = Trainer()
    fresh.kept.load("run")
    assert_same(fresh.optimizer.state_dict(), trainer.optimizer.state_dict())


def test_the_plan_keeps_no_tensor_alive_and_does_not_prevent_a_copy():
    trainer = Trainer()
    trainer.save()
    assert trainer.save()[1]
    tensors = [weakref.ref(tensor.untyped_storage()) for tensor in trainer.state.values()]
    trainer.optimizer.state.clear()
    gc.collect()
    assert [tensor() for tensor in tensors] == [None] * 3
    assert copy.deepcopy(trainer.kept)._kept_plan.reuses == 0
