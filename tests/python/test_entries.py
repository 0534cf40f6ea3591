"""Entries that would load without an error and leave the run wrong, were they not checked."""

import optstate
import pytest
import torch
from common import assert_same, make_params, save_model, state_by_name, trained
from conftest import driver
from torch.optim import lr_scheduler

RATES = {"wide": 0.1, "b.bias": 0.001, "a.weight": 0.5}


def scheduled(*order):
    params = make_params()
    optimizer = torch.optim.SGD([{"params": [(n, params[n])], "lr": RATES[n]} for n in order])
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    return optstate.Checkpoint().add("lr", scheduler).add("sgd", optimizer), optimizer, scheduler


@pytest.mark.parametrize(
    ("order", "problem"),
    [
        (("b.bias", "wide"), r"param_groups\[0\]:? is group 1 in the file, and its scheduler"),
        (("b.bias",), "lr: was saved for 2 groups, expected 1"),
        (("wide", "b.bias", "a.weight"), "lr: was saved for 2 groups, expected 3"),
    ],
)
def test_a_scheduler_needs_its_groups_where_they_were(order, problem):
    scheduled("wide", "b.bias")[0].save("run")
    checkpoint, optimizer, scheduler = scheduled(*order)
    lenient = {"allow_missing": True, "allow_unexpected": True}
    with pytest.raises(optstate.Error, match=problem):
        checkpoint.load("run", **lenient)
    if len(order) == 2:
        report = checkpoint.load("run", allow_regrouping=True, dry_run=True, **lenient)
        assert any("its scheduler keeps state by position" in note for note in report.notes)
    else:
        with pytest.raises(optstate.Error, match=problem):
            checkpoint.load("run", allow_regrouping=True, **lenient)

    checkpoint.load_entry("run", "sgd", **lenient)
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [RATES[name] for name in order]


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"step": 0, "x": [state]}])
def test_a_state_dict_is_no_entry(wrap):
    _, optimizer, scheduler = scheduled("wide")
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer)
    for owner in (
        torch.nn.Linear(1, 1),
        optimizer,
        scheduler,
        plateau,
        torch.amp.GradScaler("cpu"),
    ):
        with pytest.raises(TypeError, match="holds the result of a state_dict"):
            optstate.Checkpoint().add("entry", wrap(owner.state_dict()))
    with pytest.raises(TypeError, match="add each as an entry of its own"):
        optstate.Checkpoint().add("entry", wrap({"optimizer": optimizer}))


def test_a_dict_gains_keys_and_loses_none():
    optstate.Checkpoint().add("progress", {"step": 3, "loss": 0.5}).save("run")
    progress = {"step": 0, "best": 9}
    checkpoint = optstate.Checkpoint().add("progress", progress)
    with pytest.raises(optstate.Error, match="progress: best: not in the file"):
        checkpoint.load("run")
    assert progress == {"step": 0, "best": 9}
    assert checkpoint.load("run", allow_missing=True).missing == ["progress/best"]
    assert progress == {"step": 3, "loss": 0.5, "best": 9}


def test_a_lone_optimizer_s_file_is_no_whole_run():
    checkpoint, optimizer, _ = scheduled("wide")
    optstate.save("run", optimizer)
    with pytest.raises(optstate.Error, match=r"load it with the function load\(\)"):
        checkpoint.load("run")


def test_a_kind_with_no_schema_here_passes_to_cpp_and_back():
    class ScheduleFree(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 1.0})

    params = make_params()
    driver("schedule_free", save_model(params), "-", "fresh.optstate", 0)
    source = ScheduleFree(params.items())
    optstate.load("fresh.optstate", source, kind="adamwschedulefree", key="optimizer")
    for param in params.values():
        source.state[param] = {"z": torch.randn_like(param), "exp_avg_sq": torch.rand_like(param)}
    optstate.save("python.optstate", source, kind="adamwschedulefree")
    driver("schedule_free", "model.pt", "python.optstate", "cpp.optstate", 0)

    target = ScheduleFree(params.items())
    optstate.load("cpp.optstate", target, kind="adamwschedulefree", key="optimizer")
    assert_same(state_by_name(target.state_dict()), state_by_name(source.state_dict()))
    assert len(target.state) == 4
    assert target.param_groups[0]["lr"] != 1.0
    with pytest.raises(optstate.Error, match="holds state of adamwschedulefree, expected adamw"):
        optstate.load("python.optstate", trained()[1])
