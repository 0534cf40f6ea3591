"""What a newcomer types resumes exactly: names, generators, gradients and loose tensors."""

import itertools
import random
from pathlib import Path

import numpy
import optstate
import pytest
import torch
from common import assert_same
from conftest import optstate as command
from conftest import torchrun
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

pytestmark = pytest.mark.filterwarnings("error:optstate")
formats = pytest.mark.parametrize("format", ["optstate", "torch", "safetensors", "dcp"])


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4))


class Run:
    """It steps after every `accumulation` batches, and draws from all three global generators."""

    def __init__(self, model=None, accumulation=1):
        self.model = model or net()
        self.optimizer = optim.AdamW(self.model.parameters(), 0.1)
        self.progress, self.accumulation = {"batches": 0}, accumulation
        self.checkpoint = optstate.Checkpoint(
            optimizer=self.optimizer, model=self.model, progress=self.progress
        )

    def train(self, batches):
        for _ in range(batches):
            scale = random.random() + numpy.random.rand()
            self.model(torch.randn(3, 4) * scale).square().mean().backward()
            self.progress["batches"] += 1
            if self.progress["batches"] % self.accumulation == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
        return [p.detach().clone() for p in self.model.parameters()]


@formats
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("is_live", [False, True])
def test_the_short_form_resumes_exactly(format, accumulation, is_live):
    run = Run(accumulation=accumulation)
    run.train(4)
    run.checkpoint.save("new/folder/run", format=format)
    expected = run.train(7)
    run = run if is_live else Run(accumulation=accumulation)
    run.checkpoint.load("new/folder/run")
    assert_same(run.train(7), expected)


@formats
@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("zeroes_first", [False, True])
def test_gradients_that_are_zeroed_and_kept_go_on_moving_a_skipped_branch(
    format, is_live, zeroes_first
):
    def build():
        return Run(nn.ModuleList([nn.Linear(90, 90), nn.Linear(90, 90)]))

    def train(run, branches):
        for branch in branches:
            if zeroes_first:
                run.optimizer.zero_grad(set_to_none=False)
            run.model[branch](torch.ones(90)).sum().backward()
            run.optimizer.step()
            if not zeroes_first:
                run.optimizer.zero_grad(set_to_none=False)
        return [p.detach().clone() for p in run.model.parameters()]

    train(run := build(), [0, 1, 0])
    run.checkpoint.save("run", format=format)
    assert set(optstate.read("run")["optstate_gradients.optimizer"].values()) == {"zeros"}
    expected = train(run, [0, 0])
    run = run if is_live else build()
    run.checkpoint.load("run")
    assert_same(train(run, [0, 0]), expected)


class Masters:
    """Steps like an optimizer but is none, and trains fp32 copies of a bf16 model."""

    def __init__(self, model):
        self.model = model
        self.inner = optim.AdamW([p.detach().float() for p in model.parameters()], 0.1)
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    def zero_grad(self):
        self.model.zero_grad()

    def step(self):
        pairs = list(
            zip(self.model.parameters(), self.inner.param_groups[0]["params"], strict=True)
        )
        for param, master in pairs:
            master.grad = param.grad.float()
        self.inner.step()
        for param, master in pairs:
            param.data.copy_(master)


@pytest.mark.parametrize("adds_inner", [False, True])
@pytest.mark.parametrize("is_live", [False, True])
def test_masters_resume_in_the_middle_of_an_accumulation(adds_inner, is_live):
    def build():
        run = Run(net().bfloat16(), accumulation=3)
        run.model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        run.optimizer = Masters(run.model)
        added = run.optimizer.inner if adds_inner else run.optimizer
        run.checkpoint = optstate.Checkpoint(model=run.model, optim=added, progress=run.progress)
        return run

    (run := build()).train(4)
    run.checkpoint.save("run")
    expected = run.train(7)
    run = run if is_live else build()
    run.checkpoint.load("run")
    assert_same(run.train(7), expected)


def names_in(checkpoint, entry="optimizer"):
    checkpoint.save("names.pt")
    groups = torch.load("names.pt", weights_only=True)[entry]["param_groups"]
    return [name for group in groups for name in group["param_names"]]


def test_names_come_from_the_modules_in_any_order_of_adding():
    a, b, scale = nn.Linear(1, 1), nn.Linear(1, 1), nn.Parameter(torch.ones(()))
    entries = {
        "a": a,
        "b": b,
        "own": optim.SGD(a.parameters()),
        "both": optim.SGD([*a.parameters(), b.bias, scale]),
    }
    for order in itertools.permutations(entries):
        checkpoint = optstate.Checkpoint(**{name: entries[name] for name in order})
        assert names_in(checkpoint, "own") == ["weight", "bias"]
        assert names_in(checkpoint, "both") == ["a.weight", "a.bias", "b.bias", "(unnamed).0"]
    with pytest.raises(optstate.Error, match="has no name.*into one Checkpoint"):
        optstate.Checkpoint(optimizer=entries["own"]).save("run")


def wrapped(wrap):
    model = net()
    model[2] = wrap(model[2])
    return wrap(model)


WRAPPERS = [nn.DataParallel, checkpoint_wrapper, lambda m: torch.compile(m, backend="eager")]


@pytest.mark.parametrize("wrap", WRAPPERS, ids=["replicated", "checkpointed", "compiled"])
def test_wrappers_leave_no_trace_and_files_with_traces_still_load(wrap):
    plain, other = Run(), Run(wrapped(wrap))
    other.train(2)
    assert names_in(other.checkpoint) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert list(torch.load("names.pt")["model"]) == list(plain.model.state_dict())
    plain.checkpoint.load("names.pt")
    assert_same(plain.train(0), other.train(0))

    stock = optim.AdamW(other.model.named_parameters())
    torch.save({"model": other.model.state_dict(), "optimizer": stock.state_dict()}, "stock.pt")
    for run in (Run(), Run(wrapped(wrap))):
        run.checkpoint.global_generators = False
        run.checkpoint.load("stock.pt", skip=["progress"])
        assert_same(run.train(0), other.train(0))
    optstate.load("names.pt", stock)
    assert len(stock.state) == 4


def test_a_submodule_that_is_called_module_keeps_its_name():
    average = optim.swa_utils.AveragedModel(nn.Linear(1, 1))
    optstate.Checkpoint(average=average).save("run.pt")
    assert list(torch.load("run.pt")["average"]) == list(average.state_dict())


def draws():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def test_only_a_whole_load_with_an_optimizer_restores_the_generators():
    run = Run()
    run.checkpoint.save("run")
    expected = draws()
    run.checkpoint.load_entry("run", "optimizer")
    optstate.Checkpoint(model=run.model).load("run", allow_unexpected=True)
    run.checkpoint.global_generators = False
    run.checkpoint.load("run")
    assert not set(draws()) & set(expected)

    run.checkpoint.save("without.pt")
    assert set(torch.load("without.pt")) == {"model", "optimizer", "progress"}
    run.checkpoint.global_generators = True
    with pytest.warns(match="the file has no global random generators"):
        run.checkpoint.load("without.pt")
    run.checkpoint.load("run", skip=["progress"])
    assert draws() == expected


def test_a_failed_load_leaves_the_generators_and_the_gradients():
    class Refusing(dict):
        def update(self, state):
            super().update(state)
            assert state["value"] == 0

    run = Run(accumulation=2)
    run.checkpoint.add("last", refusing := Refusing(value=1)).save("run")
    refusing["value"] = 0
    run.train(1)
    before = torch.get_rng_state(), random.getstate(), run.model[0].bias.grad.clone()
    with pytest.raises(optstate.Error, match="last: refused"):
        run.checkpoint.load("run")
    assert_same((torch.get_rng_state(), random.getstate(), run.model[0].bias.grad), before)


@pytest.mark.parametrize("zeroes", [False, True])
def test_gradients_that_a_step_has_used_cost_no_bytes(zeroes):
    model = nn.Linear(256, 256)
    optimizer = optim.SGD(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(256)).sum().backward()
        optimizer.step()
    if zeroes:
        optimizer.zero_grad(set_to_none=False)
    checkpoint = optstate.Checkpoint(model=model, optimizer=optimizer)
    checkpoint.save("used")
    model(torch.ones(256)).sum().backward()
    checkpoint.save("pending")
    sizes = [Path(name).stat().st_size // model.weight.nbytes for name in ("used", "pending")]
    assert sizes == [1, 2]


def test_a_rollback_drops_a_gradient_that_went_bad():
    run = Run()
    run.train(2)
    run.checkpoint.save("run")
    expected = run.train(2)
    flat = torch.full((32,), torch.nan)
    run.model[0].weight.grad, run.model[0].bias.grad = flat.view(8, 4), flat[:8].clone()
    run.checkpoint.load("run")
    assert run.model[0].weight.grad.data_ptr() == flat.data_ptr()
    assert_same(run.train(2), expected)


class Mastered:
    def __init__(self):
        self.model = net().bfloat16()
        self.masters = [nn.Parameter(p.detach().float()) for p in self.model.parameters()]
        self.optimizer = optim.AdamW(self.masters, 1e-3)
        self.checkpoint = optstate.Checkpoint(model=self.model, optimizer=self.optimizer)

    def step(self):
        self.model.zero_grad()
        self.model(torch.randn(3, 4).bfloat16()).square().mean().backward()
        for master, param in zip(self.masters, self.model.parameters(), strict=True):
            master.grad = param.grad.float()
        self.optimizer.step()
        for master, param in zip(self.masters, self.model.parameters(), strict=True):
            param.detach().copy_(master)


def test_tensors_that_only_the_optimizer_holds_are_saved_with_it():
    source, target = Mastered(), Mastered()
    source.step()
    source.checkpoint.save("run")
    target.checkpoint.load("run")
    assert_same(target.masters, source.masters)
    optstate.rehearse(lambda: (torch.manual_seed(0), Mastered())[1])


def test_options_for_one_entry_apply_to_it_alone():
    optstate.Checkpoint(config={"a": 1}, progress={"step": 3}).save("run")
    config, progress = {"a": 0, "b": 0}, {"step": 0}
    checkpoint = optstate.Checkpoint(progress=progress).add("config", config, allow_missing=True)
    checkpoint.add("new", {"c": 0}, allow_missing=True)
    assert checkpoint.load("run").missing == ["config/b", "new"]
    assert (config, progress) == ({"a": 1, "b": 0}, {"step": 3})
    progress["best"] = 0
    with pytest.raises(optstate.Error, match="progress: best: not in the file"):
        checkpoint.load("run")
    with pytest.raises(optstate.Error, match="concern a whole load"):
        checkpoint.add("other", {}, dry_run=True)


def test_renames_and_policies_for_one_entry_reach_its_gradients():
    def build(name, **options):
        model = nn.ModuleDict({name: nn.Linear(2, 2)})
        optimizer = optim.SGD(model.parameters(), len(name))
        checkpoint = optstate.Checkpoint().add("model", model, **options)
        return model[name], optimizer, checkpoint.add("sgd", optimizer, **options)

    source, _, checkpoint = build("old")
    source(torch.randn(2)).sum().backward()
    checkpoint.save("run")
    rule = optstate.Rename.prefix("old", "newer")
    target, optimizer, checkpoint = build("newer", renames=[rule], policies={"lr": "keep_live"})
    checkpoint.load("run")
    assert_same(target.weight.grad, source.weight.grad)
    assert optimizer.param_groups[0]["lr"] == 5


def test_skip_takes_an_entry_of_either_side():
    optstate.Checkpoint(a={"x": 1}, b={"x": 1}, old={}).save("run")
    a, b = {"x": 0}, {"x": 0}
    checkpoint = optstate.Checkpoint(a=a, b=b, new={"x": 0})
    checkpoint.load("run", skip=["b", "old", "new"])
    assert (a, b) == ({"x": 1}, {"x": 0})
    with pytest.raises(optstate.Error, match="skip has 'c', which is no entry"):
        checkpoint.load("run", skip=["c", "old", "new"])


@pytest.mark.parametrize("name", ["a.ckpt", "a.bin", "a.PT", "a.pth.tar"])
def test_pytorch_s_other_extensions_get_its_format(name):
    Run().checkpoint.save(name)
    assert torch.load(name, weights_only=True)["progress"] == {"batches": 0}


def test_diff_passes_over_only_the_generators_that_were_never_used():
    run = Run()
    for name in "ab":
        random.seed()
        numpy.random.seed()
        run.checkpoint.save(name)
    assert command("diff", "a", "b") == "no differences\n"
    torch.rand(1)
    run.checkpoint.save("b")
    assert "optstate_random.torch" in command("diff", "a", "b", status=1)


def test_ranks_resume_exactly_and_never_take_each_other_s_state():
    worker = Path(__file__).with_name("run_worker.py")
    assert torchrun(3, worker).count("rank passed") == 3
    run = Run()
    with pytest.warns(match="no global random generators for this rank"):
        run.checkpoint.load("replicas-4")
    assert run.progress == {"batches": 4}
