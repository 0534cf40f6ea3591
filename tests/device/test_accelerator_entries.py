"""Every kind of entry on a device: it resumes exactly, and its state crosses the bus once."""

import copy
import dataclasses
import math

import optstate
import pytest
import torch
from accelerator import (
    DEVICE,
    KIND,
    Generator,
    count,
    counted,
    extra_memory,
    keep_the_stream_busy,
)
from common import assert_same
from torch import nn, optim

WIDTH = 1024
WEIGHT = 4 * WIDTH * WIDTH  # In bytes.
SLACK = WEIGHT // 8
SCRATCH = 26 << 20  # For sums of tensors of any size, as CUDA's allocator rounds it.


def layers(cls=nn.Linear):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), cls(WIDTH, 2)).to(DEVICE)


def stepped(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.randn(param.shape).to(DEVICE)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def weight():
    return torch.randn(WIDTH, WIDTH).to(DEVICE)


def hooked(part):
    model = layers()
    part(model).register_load_state_dict_pre_hook(lambda *arguments: None)
    return model


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return getattr(self, "scale", torch.ones(2))

    def set_extra_state(self, state):
        self.scale = state


class LoadsItself(optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state)


class NestsItsState(LoadsItself):
    """As the optimizers of bitsandbytes do."""

    def state_dict(self):
        saved = super().state_dict()
        return saved | {"state": {i: {"nested": each} for i, each in saved["state"].items()}}

    def load_state_dict(self, saved):
        state = {i: dict(each["nested"]) for i, each in saved["state"].items()}
        super().load_state_dict(saved | {"state": state})


class WithAverage(optim.SGD):
    """Its progress is in an attribute."""

    def __init__(self, params):
        super().__init__(params)
        self.average = torch.zeros(WIDTH, WIDTH).to(DEVICE)

    def step(self):
        self.average = self.average + self.param_groups[0]["params"][0].grad


class Average:
    def __init__(self):
        self.shadow = weight()

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow.copy_(state["shadow"])


@dataclasses.dataclass
class Totals:
    sums: torch.Tensor


def optimizer_of(cls, **options):
    return stepped(cls(layers().named_parameters(), **options))


def scheduler():
    optimizer = optimizer_of(optim.SGD, lr=torch.rand(()).to(DEVICE))
    return {"optimizer": optimizer, "scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}


def with_gradients():
    model = layers()
    for param in model.parameters():
        param.grad = torch.randn(param.shape).to(DEVICE)
    return {"model": model, "optimizer": optim.SGD(model.parameters())}


def weight_normed():
    model = layers()
    nn.utils.parametrizations.weight_norm(model[1])
    return model


# In weights: the state, what a load copies to the host to undo or confirm it, and what a load
# stages on the device because the entry takes new tensors.
KINDS = {
    "module": (layers, 1, 0, 0),
    "load hook on a part": (lambda: hooked(lambda model: model[1]), 1, 0, 0),
    "load hook on the whole": (lambda: hooked(lambda model: model), 1, 2, 0),
    "weight_norm": (weight_normed, 1, 0, 0),
    "extra state": (lambda: layers(WithExtraState), 1, 0, 0),
    "parts": (lambda: [layers()[:1], layers()[1:]], 1, 0, 0),
    "averaged model": (lambda: optim.swa_utils.AveragedModel(layers()), 1, 0, 0),
    "optimizer": (lambda: optimizer_of(optim.AdamW, fused=True), 2, 0, 0),
    "optimizer that loads itself": (lambda: optimizer_of(LoadsItself, fused=True), 2, 2, 0),
    "optimizer that nests its state": (lambda: optimizer_of(NestsItsState), 2, 2, 0),
    "optimizer's attribute": (lambda: optimizer_of(WithAverage), 1, 2, 0),
    "gradients": (with_gradients, 2, 0, 1),
    "scheduler": (scheduler, 0, 0, 0),
    "object": (Average, 1, 1, 1),
    "dict": (lambda: {"extra": {"sums": weight()}}, 1, 0, 1),
    "dataclass": (lambda: Totals(weight()), 1, 0, 1),
}


def build(kind, seed):
    torch.manual_seed(seed)
    made = KINDS[kind][0]()
    return made if isinstance(made, dict) else {"entry": made}


def state_of(value):
    if isinstance(value, torch.Tensor):
        return [str(value.device), value.detach().cpu().clone()]
    if isinstance(value, dict):
        return {key: state_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(state_of, value))
    if isinstance(value, nn.Module):
        return state_of([value.state_dict(), [param.grad for param in value.parameters()]])
    if hasattr(value, "state_dict"):
        return state_of([value.state_dict(), getattr(value, "average", None)])
    return state_of(vars(value)) if isinstance(value, Totals) else value


@pytest.mark.parametrize("kind", KINDS)
def test_an_entry_resumes_on_its_device_and_its_state_crosses_once(kind):
    _, state, undone, staged = KINDS[kind]
    slack = SLACK + (SCRATCH if kind == "optimizer's attribute" else 0)
    source, target = build(kind, 0), build(kind, 1)
    saving, loading = optstate.Checkpoint(**source), optstate.Checkpoint(**target)
    with optstate.CheckpointDirectory("runs") as directory:
        for save, most in (
            (lambda: saving.save("run.pt"), slack),
            (lambda: directory.save(1, saving), slack),
            (lambda: saving.save_async("run", overlap=True).wait(), SCRATCH + SLACK),
        ):
            assert extra_memory(save) < most
            if KIND == "sim":
                assert count("bytes_out") == pytest.approx(state * WEIGHT, abs=SLACK)
    assert extra_memory(lambda: loading.load("run")) < staged * WEIGHT + slack
    if KIND == "sim":
        assert count("bytes_in") == pytest.approx(state * WEIGHT, abs=SLACK)
        assert count("bytes_out") < undone * WEIGHT + SLACK
        assert count("calls", 0) == 0
    assert_same(state_of(target), state_of(source))


@pytest.mark.parametrize("how", ["save", "save_async", "overlap"])
@pytest.mark.parametrize(("local", "compress"), [(None, True), ("node", False), ("node", True)])
def test_compression_and_a_local_tier_add_no_transfer(local, compress, how):
    source, target = build("optimizer", 0), build("optimizer", 1)
    options = {"compress": compress} | ({"overlap": True} if how == "overlap" else {})
    tier = {"local": local, "durable_every": 1} if local else {}

    def save():
        with optstate.CheckpointDirectory("runs", **tier) as directory:
            call = directory.save if how == "save" else directory.save_async
            call(1, optstate.Checkpoint(**source), **options)

    def resume():
        with optstate.CheckpointDirectory("runs", **tier) as directory:
            assert directory.resume(optstate.Checkpoint(**target)).step == 1

    for action, direction in [(save, "bytes_out"), (resume, "bytes_in")]:
        assert extra_memory(action) < SLACK + (SCRATCH if how == "overlap" else 0)
        if KIND == "sim":
            assert count(direction) == pytest.approx(2 * WEIGHT, abs=SLACK)
            assert count("bytes_in") + count("bytes_out") < 2 * WEIGHT + SLACK
    assert_same(state_of(target), state_of(source))
    assert optstate.CheckpointDirectory("runs").steps() == [1]


def test_a_view_of_a_tensor_on_the_device_is_that_view_again():
    whole, resumed = weight(), {}
    optstate.Checkpoint(items={"whole": whole, "row": whole[1]}).save("run")
    optstate.Checkpoint(items=resumed).load("run")
    resumed["row"].add_(1)
    whole[1].add_(1)
    assert_same(state_of(resumed["whole"]), state_of(whole))


@pytest.mark.parametrize("home", ["group", "attribute"])
def test_an_optimizer_s_flat_buffer_returns_to_the_device_with_its_views(home):
    class Flat(optim.Optimizer):
        def step(self):
            (param,) = self.param_groups[0]["params"]
            if not self.state:
                flat = torch.ones(2, 3).to(DEVICE)
                if home == "group":
                    self.param_groups[0]["flat"] = flat
                else:
                    self.flat = flat
                self.state[param]["row"] = flat[1]
            (self.param_groups[0]["flat"] if home == "group" else self.flat).mul_(2)
            return self.state[param]["row"].cpu().tolist()

    saved, resumed = (Flat([("p", torch.ones(3).to(DEVICE))], {}) for _ in range(2))
    saved.step()
    optstate.Checkpoint(optimizer=saved).save("run")
    optstate.Checkpoint(optimizer=resumed).load("run")
    assert resumed.step() == [4, 4, 4]


class Refuses:
    is_undoing = False

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.is_undoing = not self.is_undoing
        assert not self.is_undoing


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_load_leaves_an_entry_on_its_device_as_it_was(kind):
    optstate.Checkpoint(**build(kind, 0), last=Refuses()).save("run")
    target = build(kind, 1)
    before = state_of(target)
    with pytest.raises(optstate.Error, match="last: refused its state"):
        optstate.Checkpoint(**target, last=Refuses()).load("run", allow_changes=["last"])
    assert_same(state_of(target), before)


@pytest.mark.parametrize("cls", [optim.AdamW, LoadsItself])
def test_a_load_in_place_keeps_the_addresses_that_a_graph_would_hold(cls):
    def addresses():
        return [t.data_ptr() for state in target.state.values() for t in state.values()]

    optstate.save("run", optimizer_of(cls, fused=True))
    target = optimizer_of(cls, fused=True)
    before, kept = addresses(), [dict(state) for state in target.state.values()]
    optstate.load("run", target, mode="in_place")
    assert addresses() == before
    del kept


def test_a_directory_finds_a_nan_on_the_device_in_the_bytes_that_it_saves():
    model = layers()
    checkpoint = optstate.Checkpoint(model=model)
    with optstate.CheckpointDirectory("runs") as directory:
        directory.save(1, checkpoint)
        model[0].weight.detach()[-1, -1] = math.nan
        directory.save_async(2, checkpoint)
        directory.wait()
        with pytest.warns(UserWarning):
            assert directory.resume(checkpoint).step == 1
    assert model[0].weight.isfinite().all()


def test_fingerprints_on_the_device_tell_another_base_model_and_leave_it_there():
    def adapter(seed, device):
        torch.manual_seed(seed)
        model = layers().to(device)
        model[0].requires_grad_(False)
        return optstate.Checkpoint().add("model", model, trainable_only=True)

    checkpoint = adapter(0, DEVICE)
    assert extra_memory(lambda: checkpoint.save("run")) < SCRATCH + SLACK
    if KIND == "sim":
        assert count("bytes_out") < SLACK
    for device in (DEVICE, "cpu"):
        adapter(0, device).load("run")
        with pytest.raises(optstate.Error, match="0.weight: is frozen and not saved, and differs"):
            adapter(1, device).load("run")


@pytest.mark.parametrize("how", ["save", "save_async"])
def test_a_save_waits_for_a_queued_copy_to_pinned_memory(how):
    host, ones = torch.zeros(WIDTH, WIDTH).pin_memory(), torch.ones(WIDTH, WIDTH).to(DEVICE)
    checkpoint = optstate.Checkpoint(averages={"weight": host})
    keep_the_stream_busy()
    host.copy_(ones, non_blocking=True)
    checkpoint.save("run") if how == "save" else checkpoint.save_async("run").wait()
    assert optstate.read("run")["averages"]["weight"].eq(1).all()


def test_a_queued_copy_to_pinned_memory_cannot_undo_a_load():
    model, ones = nn.Linear(WIDTH, WIDTH), torch.ones(WIDTH, WIDTH).to(DEVICE)
    model.weight.data = model.weight.data.pin_memory()
    saved = copy.deepcopy(model.state_dict())
    checkpoint = optstate.Checkpoint(model=model)
    checkpoint.save("run")
    keep_the_stream_busy()
    model.weight.detach().copy_(ones, non_blocking=True)
    checkpoint.load("run")
    ones.cpu()
    assert_same(model.state_dict(), saved)


@counted
def test_a_save_sets_a_device_generator_only_if_an_entry_drew_from_it():
    class Draws(Average):
        def state_dict(self):
            torch.rand(1, generator=generator)
            return super().state_dict()

    generator = torch.sim.default_generators[DEVICE.index]
    before, Generator.times_set = generator.get_state(), 0
    optstate.Checkpoint(optimizer=optimizer_of(optim.SGD), average=Average()).save("run")
    assert Generator.times_set == 0
    optstate.Checkpoint(average=Draws()).save("run")
    assert generator.get_state().equal(before)
