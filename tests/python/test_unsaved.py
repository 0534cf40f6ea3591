"""What a run depends on and no state_dict() holds is restored, or else checked."""

import io
import logging
import random
from collections import deque
from types import SimpleNamespace

import optstate
import pytest
import torch
from common import assert_same
from odd_optimizers import CountsInAttribute, Run
from torch import nn, optim

pytestmark = pytest.mark.filterwarnings("error:optstate")


def refused(checkpoint, problem, path="run", **options):
    with pytest.raises(optstate.Error, match=problem):
        checkpoint.load(path, **options)


class Rotary(nn.Linear):
    def __init__(self, base=2.0, length=4):
        super().__init__(2, 2)
        self.register_buffer("inv_freq", base ** torch.arange(2.0), persistent=False)
        self.register_buffer("mask", torch.ones(length, length), persistent=False)
        self.register_buffer("last", torch.zeros(2), persistent=False)
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.seen += 2
        self.last = x


@pytest.mark.parametrize("path", ["run", "run.pt", "run.safetensors"])
def test_a_constant_buffer_is_checked_and_a_cache_is_not(path):
    source = nn.ModuleDict({"rotary": Rotary()})
    checkpoint = optstate.Checkpoint(model=source)
    source.rotary(torch.ones(2))
    checkpoint.save(path)
    target = nn.ModuleDict({"rotary": Rotary(length=8)})
    optstate.Checkpoint(model=target).load(path)
    assert (target.rotary.calls, target.rotary.seen) == (1, 2)

    other = optstate.Checkpoint(model=nn.ModuleDict({"rotary": Rotary(base=3.0)}))
    refused(other, '(?s)model: rotary.inv_freq: is a buffer .*"model/rotary.inv_freq"', path)
    assert "inv_freq" in other.load(path, allow_changes=["model/rotary.inv_freq"]).notes[0]


class Annealing(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.temperature, self.longest = 2.0, 0

    def cool(self):
        self.temperature = max(self.temperature * 0.9, 0.5)

    def forward(self, x):
        self.cool()
        self.longest = max(self.longest, len(x))  # As the size of a cache, which is not saved.
        return x


def test_a_number_that_forward_computes_from_its_old_value_is_restored():
    source, target = Annealing(), Annealing()
    source(torch.ones(3))
    optstate.Checkpoint(model=source).save("run")
    optstate.Checkpoint(model=target).load("run")
    assert (target.temperature, target.longest) == (1.8, 0)


class Merging(nn.Linear):
    folded = False

    def train(self, mode=True):
        if mode == self.folded:
            self.weight.data += -1 if mode else 1
            self.folded = not mode
        return super().train(mode)


def test_weights_that_were_saved_in_another_mode_are_refused_only_if_the_mode_changes_them():
    optstate.Checkpoint(model=Merging(2, 2).eval(), norm=nn.BatchNorm1d(2).eval()).save("run")
    model = Merging(2, 2)
    checkpoint = optstate.Checkpoint(model=model, norm=nn.BatchNorm1d(2))
    refused(checkpoint, "model: folded: is False, and was True")
    model.eval()
    checkpoint.load("run")


def test_a_frozen_base_is_known_by_its_values():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
        return model, optstate.Checkpoint().add("model", model, trainable_only=True)

    source, checkpoint = build(0)
    checkpoint.save("run")
    refused(build(1)[1], "model: 0.bias: is frozen and not saved, and differs")
    build(1)[1].load("run", allow_changes=["model/0"])
    source[0].weight.data[3, 3] += 1
    with pytest.warns(match="changed after add.* 0.weight$"):
        checkpoint.save("run")
    target, checkpoint = build(0)
    checkpoint.load("run")
    assert_same(target.state_dict(), source.state_dict())


class Scaler:
    def __init__(self):
        self.scale = 1.0

    def update(self):
        self.scale *= 0.9


class KeepsMuch(optim.SGD):
    def __init__(self, params, strength=0.5, token="secret"):
        super().__init__(params, lr=0.1)
        self.strength, self.api_token = strength, token
        self.scaler, self.noise = Scaler(), random.Random(0)
        self.rank_updates, self.recent = 0, deque(maxlen=2)
        self.total, self.slow = torch.zeros(()), {}
        self.tally, self.log = SimpleNamespace(steps=0), logging.getLogger(f"run {id(self)}")

    @torch.no_grad()
    def step(self):
        self.rank_updates += 1
        self.scaler.update()
        self.tally.steps += 1
        self.log.debug("step")
        self.recent.append(self.noise.random() / self.tally.steps)
        self.total.add_(sum(self.recent) / self.rank_updates)
        for p in self.param_groups[0]["params"]:
            self.slow.setdefault(p, p.clone()).lerp_(p, self.strength)
            p.grad.mul_(self.total * self.scaler.scale).add_(self.slow[p])
        super().step()


@pytest.mark.parametrize("path", ["run", "run.pt"])
@pytest.mark.parametrize("target", ["fresh", "reordered", "live"])
@pytest.mark.parametrize("make", [CountsInAttribute, KeepsMuch])
def test_an_optimizer_s_progress_in_attributes_is_restored(make, target, path):
    run = Run(make)
    run.train(3)
    run.checkpoint.save(path)
    expected = run.train(4)
    run = run if target == "live" else Run(make, is_reversed=target == "reordered")
    run.checkpoint.load(path)
    assert_same(run.train(4), expected)
    assert path == "run" or torch.load(path, weights_only=True)


def test_a_setting_stays_as_it_is_and_never_reaches_the_file():
    file = io.BytesIO()
    Run(KeepsMuch).checkpoint.save(file)
    assert b"secret" not in file.getvalue()
    run = Run(lambda params: KeepsMuch(params, strength=0.25))
    with pytest.warns(match="the setting strength differs .* the live value stays"):
        run.checkpoint.load(io.BytesIO(file.getvalue()))
    assert run.optimizer.strength == 0.25


def test_an_attribute_that_may_be_either_is_refused_unless_it_is_allowed():
    class Told(optim.SGD):
        def __init__(self, params):
            super().__init__(params)
            self.epoch = 0

        def step(self):
            self.param_groups[0]["lr"] = 1 / (1 + self.epoch)

    source, target = Run(Told), Run(Told)
    source.optimizer.epoch = 3
    source.checkpoint.save("run")
    refused(target.checkpoint, "optimizer: epoch: is an attribute outside")
    target.checkpoint.load("run", allow_changes=["optimizer/epoch"])


class Average:
    def __init__(self, model):
        self.shadow = [p.detach().clone() for p in model.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def test_tensors_that_are_kept_by_position_need_the_layers_in_their_order():
    def build(order):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in order})
        return optstate.Checkpoint(model=model, ema=Average(model))

    build("ab").save("run")
    build("ab").load("run")
    refused(build("ba"), "ema: keeps tensors by position, and model has .* another order")
    build("ba").load("run", skip=["ema"])


def test_a_count_under_the_first_parameter_needs_that_one_first():
    class Counting(optim.SGD):
        def step(self):
            first = self.state[self.param_groups[0]["params"][0]]
            first["t"] = first.get("t", 0) + 1

    source = Run(Counting)
    source.train(2)
    source.checkpoint.save("run")
    Run(Counting).checkpoint.load("run")
    refused(Run(Counting, is_reversed=True).checkpoint, "0.weight: t is kept under the first")


@pytest.mark.parametrize(("second", "fits"), [([2.0, 3.0, 4.0, 5.0], True), ([9.0] * 4, False)])
def test_parameters_that_overlap_in_part_load_only_if_both_can_hold(second, fits):
    def holding(x, y):
        return optstate.Checkpoint(model=nn.ParameterDict({"x": x, "y": y}))

    holding(torch.arange(4.0), torch.tensor(second)).save("run")
    flat = torch.zeros(6)
    if fits:
        holding(flat[:4], flat[2:]).load("run")
    else:
        refused(holding(flat[:4], flat[2:]), "overlaps another")
    assert_same(flat, torch.arange(6.0) * fits)


def test_an_option_that_the_file_lacks_is_not_replaced_by_its_default():
    optimizer = optim.AdamW(nn.Linear(1, 1).named_parameters(), lr=3e-5, weight_decay=0.1)
    state = optimizer.state_dict()
    for option in ("lr", "weight_decay", "maximize"):
        del state["param_groups"][0][option]
    torch.save(state, "run.pt")
    with pytest.raises(optstate.Error) as raised:
        optstate.load("run.pt", optimizer)
    assert [problem.path[-1] for problem in raised.value.problems] == ["lr", "weight_decay"]
    optstate.load("run.pt", optimizer, allow_missing=True)
    assert [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")] == [3e-5, 0.1]


def test_a_load_of_nothing_is_refused():
    optstate.Checkpoint(model=nn.ModuleDict({"a": nn.Linear(1, 1)})).save("run")
    checkpoint = optstate.Checkpoint(model=nn.ModuleDict({"b": nn.Linear(1, 1)}))
    refused(checkpoint, "nothing in it matches", allow_missing=True, allow_unexpected=True)


class Best(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.zeros(())


def scheduled():
    run = Run(optim.SGD)
    return run.checkpoint, optim.lr_scheduler.StepLR(run.optimizer, 1)


def test_a_schedule_that_would_start_again_is_saved_and_not_loaded():
    checkpoint, scheduler = scheduled()
    checkpoint.save("run")
    refused(checkpoint, "optimizer: has a scheduler that is not in the checkpoint")
    checkpoint.load("run", allow_missing=True)
    checkpoint.load("run", policies={"lr": "keep_live"})
    checkpoint.load_entry("run", "optimizer")
    checkpoint.add("scheduler", scheduler).load("run", skip=["scheduler"])


MISTAKES = {
    "has a scheduler that is not in": lambda: scheduled()[0],
    "best: has state in its attributes": lambda: optstate.Checkpoint(best=Best()),
    "f: holds builtins.print": lambda: optstate.Checkpoint(config={"f": print}),
    "weight: is on the meta device": lambda: optstate.Checkpoint(m=nn.Linear(1, 1, device="meta")),
    "has no name": lambda: optstate.Checkpoint(sgd=optim.SGD([torch.ones(1)])),
    "policy for 'rl'": lambda: Run(optim.SGD).checkpoint.add("x", {}, policies={"rl": "keep_live"}),
}


@pytest.mark.parametrize("problem", MISTAKES)
def test_a_mistake_shows_at_step_0(problem):
    refusal = pytest.raises(optstate.Error, match=f"(?s)cannot resume from .*{problem}")
    with optstate.CheckpointDirectory("runs") as directory, refusal:
        directory.resume(MISTAKES[problem]())


def test_what_has_no_state_or_none_yet_passes_at_step_0():
    lazy = nn.LazyLinear(2)
    checkpoint = optstate.Checkpoint(
        lazy=lazy,
        sgd=optim.SGD(lazy.parameters()),
        loss=nn.CrossEntropyLoss(),
        scaler=torch.amp.GradScaler("cpu", enabled=False),
    )
    with optstate.CheckpointDirectory("runs") as directory:
        assert not directory.resume(checkpoint, renames=[optstate.Rename.prefix("", "old")])


def test_lbfgs_passes_a_rehearsal():
    def build():
        run = Run(lambda params: optim.LBFGS(params, max_iter=2, line_search_fn="strong_wolfe"))

        def closure():
            for p in run.model.parameters():
                p.grad = p.detach().sin()
            return sum((1 - p.detach().cos()).sum() for p in run.model.parameters())

        run.step = lambda: run.optimizer.step(closure)
        return run

    optstate.rehearse(build)
