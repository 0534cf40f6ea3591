"""Every optimizer of torch.optim resumes bit for bit through the Python module."""

import copy

import optstate
import pytest
import torch
from common import CONFIGURATIONS, assert_same, label, make_params, train
from conftest import driver

MODES = ["automatic", "direct", "map", "in_place"]


def by_name(optimizer, params):
    return {name: dict(optimizer.state.get(p, {})) for name, p in params.items()}


def reordered_copy(params, cls):
    names = list(params) if cls is torch.optim.LBFGS else list(reversed(params))
    return {name: params[name].detach().clone().requires_grad_() for name in names}


def test_the_configurations_cover_torch_optim():
    classes = {c for c in vars(torch.optim).values() if isinstance(c, type)}
    assert {cls for cls, _ in CONFIGURATIONS} == classes - {torch.optim.Optimizer}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("cls", "options"), CONFIGURATIONS, ids=label)
def test_a_resumed_run_continues_bit_for_bit(cls, options, dtype):
    params = make_params(cls, dtype)
    optimizer = cls(params.values(), **copy.deepcopy(options))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    train(optimizer, params, 3, scheduler)
    optstate.Checkpoint().add("optim", optimizer, params).add("lr", scheduler).save("run")
    at_save = reordered_copy(params, cls)
    train(optimizer, params, 3, scheduler)

    for mode, history in [(mode, steps) for mode in MODES for steps in (0, 1)]:
        resumed = {name: p.detach().clone().requires_grad_() for name, p in at_save.items()}
        other = cls(resumed.values(), **{k: v * 2 for k, v in options.items() if k == "lr"})
        other_scheduler = torch.optim.lr_scheduler.StepLR(other, 5)
        train(other, resumed, history)
        for name, p in resumed.items():
            p.detach().copy_(at_save[name])
        checkpoint = optstate.Checkpoint().add("lr", other_scheduler).add("optim", other, resumed)
        assert checkpoint.load("run", mode=mode).payload_verified
        train(other, resumed, 3, other_scheduler)
        assert_same(resumed, params, mode)
        if cls is not torch.optim.LBFGS:  # Some of its numbers are tensors only at times.
            assert_same(by_name(other, resumed), by_name(optimizer, params), mode)


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad])
def test_fused_steps_get_their_parameter_s_strides(cls):
    def build(memory_format):
        torch.manual_seed(0)
        params = {"conv": torch.randn(4, 3, 2, 2).to(memory_format=memory_format).requires_grad_()}
        momentum = {"momentum": 0.9} if cls is torch.optim.SGD else {}
        return params, cls(params.items(), fused=True, **momentum)

    params, optimizer = build(torch.contiguous_format)
    train(optimizer, params, 2)
    optstate.save("run", optimizer)
    resumed, other = build(torch.channels_last)
    resumed["conv"].detach().copy_(params["conv"])
    optstate.load("run", other)
    train(optimizer, params, 2)
    train(other, resumed, 2)
    torch.testing.assert_close(resumed, params, rtol=0, atol=1e-6)


@pytest.mark.parametrize("path", ["run.optstate", "run.pt", "run.safetensors"])
def test_state_crosses_to_cpp_and_back(path):
    params = make_params()
    optimizer = torch.optim.AdamW(params.items(), amsgrad=True, betas=(0.5, 0.6))
    train(optimizer, params, 3)
    optstate.save(path, optimizer)
    torch.save({"model": {name: p.detach() for name, p in params.items()}}, "model.pt")
    driver("adamw", "model.pt", path, "cpp.optstate", 0)
    other = torch.optim.AdamW(params.items())
    optstate.load("cpp.optstate", other, key="optimizer")
    assert_same(other.state_dict(), optimizer.state_dict())
