"""A load reaches the optimizer that trains, and proves that the state arrived."""

import copy

import optstate
import pytest
import torch
from common import assert_same
from odd_optimizers import (
    ForgetsMoments,
    HoldsInner,
    KeyedByTuple,
    Lookahead,
    Run,
    TensorRate,
)
from torch import optim

pytestmark = pytest.mark.filterwarnings("error:optstate")

COMPLETE = {
    "inner": HoldsInner,
    "own form": lambda params: Lookahead(optim.Adam(params, lr=0.1)),
    "wrapper of a wrapper": lambda params: Lookahead(HoldsInner(params)),
    "odd key": KeyedByTuple,
    "tensor option": TensorRate,
}


@pytest.mark.parametrize("path", ["run.optstate", "run.pt"])
@pytest.mark.parametrize("target", ["fresh", "reordered", "live"])
@pytest.mark.parametrize("make", COMPLETE.values(), ids=COMPLETE)
def test_unusual_optimizers_resume_exactly(make, target, path):
    run = Run(make)
    run.train(3)
    run.checkpoint.save(path)
    expected = run.train(5)
    run = run if target == "live" else Run(make, is_reversed=target == "reordered")
    run.checkpoint.load(path)
    assert_same(run.train(5), expected)


def test_the_report_shows_a_tensor_option_s_old_value():
    source = Run(TensorRate)
    source.train(1)
    source.checkpoint.save("run")
    target = Run(TensorRate)
    rate = target.optimizer.param_groups[0]["lr"]
    (change,) = target.checkpoint.load("run").changed.values()
    assert [float(value) for value in change] == pytest.approx([0.1, 0.05])
    assert target.optimizer.param_groups[0]["lr"] is rate


def test_another_inner_optimizer_is_refused():
    source = Run(HoldsInner)
    source.train(1)
    source.checkpoint.save("run")
    with pytest.raises(optstate.Error, match="base was saved as .*Adam, and is .*Adamax"):
        Run(lambda params: HoldsInner(params, optim.Adamax)).checkpoint.load("run")


def test_state_that_does_not_arrive_fails_the_load_and_is_undone():
    run = Run(ForgetsMoments)
    run.train(2)
    run.checkpoint.save("run")
    run.train(2)
    before = copy.deepcopy([run.model.state_dict(), run.optimizer.state_dict()])
    with pytest.raises(optstate.Error, match="0.weight.exp_avg reads back differently") as raised:
        run.checkpoint.load("run")
    assert raised.value.code == "diverged"
    assert_same([run.model.state_dict(), run.optimizer.state_dict()], before)


def test_a_save_refuses_an_optimizer_that_holds_a_replaced_parameter(tmp_path):
    run = Run(optim.Adam)
    run.model[2].weight = torch.nn.Parameter(torch.ones(6, 4))
    with pytest.raises(optstate.Error, match="2.weight: is no longer the tensor of that name"):
        run.checkpoint.save("run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_live", [False, True])
def test_column_major_state_keeps_its_layout(is_live):
    source, target = Run(optim.Adam), Run(optim.Adam)
    source.train(1)
    target.train(is_live)
    moments = source.optimizer.state[source.model[0].weight]
    moments["exp_avg"] = moments["exp_avg"].t().contiguous().t()
    source.checkpoint.save("run")
    target.model[0].weight.data = target.model[0].weight.data.clone()
    target.checkpoint.load("run")
    loaded = target.optimizer.state[target.model[0].weight]
    assert [loaded[key].stride() for key in ("exp_avg", "exp_avg_sq")] == [(1, 4), (4, 1)]
    assert_same(loaded, moments)


def scheduled(groups, t_max=10):
    params = {name: torch.nn.Parameter(torch.ones(2)) for name in "ab"}
    optimizer = optim.SGD([{"params": [(n, params[n]) for n in names]} for names in groups], 0.1)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, t_max)
    return optstate.Checkpoint().add("optimizer", optimizer).add("scheduler", scheduler)


def test_a_scheduler_with_another_number_of_groups_is_refused():
    scheduled(["ab"]).save("run")
    with pytest.raises(optstate.Error, match="scheduler: was saved for 1 group, expected 2"):
        scheduled(["a", "b"]).load("run", allow_regrouping=True)


def test_a_scheduler_s_changed_setting_is_reported():
    scheduled(["ab"]).save("run")
    assert scheduled(["ab"], t_max=99).load("run").changed == {"scheduler/T_max": (99, 10)}


def test_a_load_that_cannot_check_shapes_says_so_where_they_differ():
    class Unruled(torch.optim.SGD):
        pass

    source = torch.nn.Linear(3, 4)
    optimizer = Unruled(source.named_parameters(), momentum=0.9)
    source(torch.ones(3)).sum().backward()
    optimizer.step()
    optstate.save("a.pt", optimizer)
    assert optstate.load("a.pt", optimizer).notes == []
    (note,) = optstate.load("a.pt", Unruled(torch.nn.Linear(1, 4).named_parameters())).notes
    assert (
        "momentum_buffer has shape [4, 3] and its parameter [4, 1]; shapes went unchecked" in note
    )
