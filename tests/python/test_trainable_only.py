"""Checkpoints that leave a frozen base model out."""

from pathlib import Path

import optstate
import pytest
import torch
from common import assert_same
from conftest import torchrun
from torch import nn

formats = pytest.mark.parametrize("format", ["optstate", "torch", "safetensors", "dcp"])


class Adapted(nn.Module):
    """The base is the same in every build, and the adapter is not."""

    def __init__(self, width=64, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(256, width)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.embed.weight
        self.requires_grad_(False)
        torch.seed()
        self.down, self.up = nn.Linear(width, 2), nn.Linear(2, width)

    def forward(self, tokens):
        hidden = self.norm(self.embed(tokens))
        return self.head(self.layers(hidden) + self.up(self.down(hidden)))


class Run:
    def __init__(self, model=None, trainable_only=True, optimizer=torch.optim.AdamW):
        self.model = model or Adapted()
        self.optimizer = optimizer(self.model.named_parameters())
        self.checkpoint = optstate.Checkpoint()
        self.checkpoint.add("model", self.model, trainable_only=trainable_only)
        self.checkpoint.add("optimizer", self.optimizer)

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.arange(8)).square().mean().backward()
        self.optimizer.step()

    def train(self, steps=2):
        for _ in range(steps):
            self.step()
        return {name: t.clone() for name, t in self.model.state_dict().items()}


def only(model, trainable_only=True):
    return optstate.Checkpoint().add("model", model, trainable_only=trainable_only)


def saved_names(checkpoint):
    checkpoint.save("names.pt")
    return {name for name in torch.load("names.pt")["model"] if not name.startswith("norm.")}


ADAPTER = {"down.weight", "down.bias", "up.weight", "up.bias"}


class LoadsItself(torch.optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@formats
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, LoadsItself])
def test_an_adapter_resumes_exactly_with_its_buffers(format, optimizer):
    source = Run(optimizer=optimizer)
    source.train()
    source.checkpoint.save("run", format=format)
    expected = source.train()
    for target in (Run(optimizer=optimizer), source):
        report = target.checkpoint.load("run")
        assert_same(target.train(), expected)
        assert not report.missing
        assert "model/embed.weight" not in report.loaded
        assert saved_names(target.checkpoint) == ADAPTER


def test_the_file_is_small_and_stock_code_loads_it():
    source, target = Adapted(), Adapted()
    only(source).save("small.pt")
    only(source, False).save("whole.pt")
    assert Path("small.pt").stat().st_size * 10 < Path("whole.pt").stat().st_size
    result = target.load_state_dict(torch.load("small.pt")["model"], strict=False)
    assert not result.unexpected_keys
    assert_same(target.state_dict(), source.state_dict())


@formats
def test_the_record_of_the_base_survives_read_and_write(format):
    only(Adapted()).save("run")
    optstate.write("copy", optstate.read("run"), format=format)
    only(Adapted()).load("copy")
    with pytest.raises(optstate.Error, match="had shape"):
        only(resized()).load("copy")


def resized():
    model = Adapted()
    model.layers[1] = nn.Linear(64, 32).requires_grad_(False)
    return model


def cast():
    model = Adapted()
    model.layers.bfloat16()
    return model


@formats
@pytest.mark.parametrize(
    ("build", "code", "problem", "consent"),
    [
        (lambda: Adapted(depth=3), "missing", "layers.2.weight: not in", {"allow_missing": True}),
        (lambda: Adapted(depth=1), "unexpected", "layers.1.*base", {"allow_unexpected": True}),
        (resized, "wrong_shape", r"shape \[64, 64\].*32", {"default_shape_policy": "keep_live"}),
        (cast, "wrong_dtype", "layers.0.weight: had dtype float32", {"allow_casts": True}),
    ],
)
def test_another_base_is_refused_unless_it_is_allowed(format, build, code, problem, consent):
    source, target = Adapted(), build()
    only(source).save("run", format=format)
    before = target.up.weight.clone()
    for dry_run in (True, False):
        with pytest.raises(optstate.Error, match=problem) as raised:
            only(target).load("run", dry_run=dry_run)
        assert {each.code for each in raised.value.problems} == {code}
    assert_same(target.up.weight.clone(), before)
    only(target).load("run", **consent)
    assert_same(target.up.weight, source.up.weight)


def test_a_load_without_the_flag_is_told_what_the_file_lacks():
    source, target = Adapted(), Adapted()
    only(source).save("run")
    with pytest.raises(optstate.Error, match="(?s)embed.weight: not in.*trainable_only=True"):
        only(target, False).load("run")
    assert "model/embed.weight" in only(target, False).load("run", allow_missing=True).missing
    assert_same(target.state_dict(), source.state_dict())
    with pytest.raises(optstate.Error, match="had shape"):
        only(resized(), False).load("run", allow_missing=True)


@pytest.mark.filterwarnings("error")
def test_a_whole_model_s_file_loads_whole_and_only_what_it_changed_is_saved_again():
    source, target = Adapted(), Adapted()
    source.layers[0].weight.normal_()
    only(source, False).save("run")
    checkpoint = only(target)
    checkpoint.load("run")
    assert_same(target.state_dict(), source.state_dict())
    with pytest.warns(match="are not left out: layers.0.weight$"):
        assert saved_names(checkpoint) == ADAPTER | {"layers.0.weight"}
    assert saved_names(checkpoint) == ADAPTER | {"layers.0.weight"}


@pytest.mark.parametrize("saves_between", [False, True])
@pytest.mark.filterwarnings("ignore:optstate. model. frozen parameters that changed")
def test_what_trained_and_was_then_frozen_stays_in_every_later_checkpoint(saves_between):
    source = Run()
    source.checkpoint.save("start")
    source.model.layers[0].weight.requires_grad_()
    source.train()
    if saves_between:
        source.checkpoint.save("between")
    source.model.layers[0].weight.requires_grad_(False)
    source.checkpoint.save("run")
    target = Run()
    target.checkpoint.load("run", dry_run=True)
    assert saved_names(target.checkpoint) == ADAPTER
    target.checkpoint.load("run")
    assert_same(target.train(), source.train())
    assert saved_names(target.checkpoint) == ADAPTER | {"layers.0.weight"}
    with pytest.raises(optstate.Error, match="(?s)layers.0.weight: not in.*have changed since"):
        source.checkpoint.load("start")


def test_a_frozen_parameter_that_changes_is_saved_with_a_warning():
    model = Adapted()
    checkpoint = only(model)
    model.layers[1].bias.lerp_(model.up.bias.detach(), 0.1)
    with pytest.warns(match="changed after add.. are not left out: layers.1.bias$"):
        assert saved_names(checkpoint) == ADAPTER | {"layers.1.bias"}


def test_freezing_may_follow_add_and_a_frozen_adapter_loads_for_inference():
    source, target = Adapted().requires_grad_(), Adapted().requires_grad_(False)
    checkpoint = only(source)
    for part in (source.embed, source.layers, source.norm):
        part.requires_grad_(False)
    assert saved_names(checkpoint) == ADAPTER
    only(target).load("names.pt")
    assert_same(target.state_dict(), source.state_dict())


def test_a_parameter_that_trains_here_and_was_left_out_is_missing():
    only(Adapted()).save("run")
    target = Adapted()
    target.head.requires_grad_()
    with pytest.raises(optstate.Error, match="(?s)embed.weight: not in.*that train here"):
        only(target).load("run")


def test_renames_apply_to_the_base_s_names():
    source, target = Adapted(), Adapted()
    only(nn.ModuleDict({"net": source})).save("run")
    with pytest.raises(optstate.Error, match="net.up"):
        only(target).load("run")
    only(target).load("run", renames=[optstate.Rename.drop("net")])
    assert_same(target.state_dict(), source.state_dict())


def test_a_background_save_and_a_rehearsal_work():
    run = Run()
    run.checkpoint.save_async("run", overlap=True).wait()
    target = Run()
    target.checkpoint.load("run")
    assert_same(target.train(), run.train())
    optstate.rehearse(Run, steps=2)


def test_only_a_module_takes_the_flag():
    with pytest.raises(TypeError, match="no module"):
        optstate.Checkpoint().add("progress", {}, trainable_only=True)


def test_replicas_and_shards_resume_and_load_on_one_process():
    torchrun(2, Path(__file__).with_name("adapter_worker.py"))
    for name, renames in {"replicas": [optstate.Rename.drop("module")], "shards": []}.items():
        target = Adapted()
        only(target).load_entry(name, "model", renames=renames)
        assert_same(target.up.weight.detach(), torch.load(f"{name}.pt"))
        with pytest.raises(optstate.Error, match=r"had shape \[64, 64\]"):
            only(resized()).load_entry(name, "model", renames=renames)
