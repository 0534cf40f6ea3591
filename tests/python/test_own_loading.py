"""Objects that load with code of their own: when it runs, what it sees, and what it costs."""

import copy

import optstate
import pytest
import torch
from common import assert_same
from odd_optimizers import Run
from torch import nn, optim
from torch.optim import lr_scheduler


def holding(**entries):
    checkpoint = optstate.Checkpoint()
    for name, entry in entries.items():
        checkpoint.add(name, entry)
    return checkpoint


class Refusing:
    def __init__(self):
        self.refusals = 1

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.refusals -= 1
        assert self.refusals < 0


class Counted(optim.SGD):
    loads = 0

    def load_state_dict(self, state):
        type(self).loads += 1
        super().load_state_dict(state)


class WithExtraState(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def test_weights_fill_in_place_whatever_else_loads_itself():
    def build():
        model = nn.Sequential(nn.Linear(64, 64), WithExtraState(64, 64))
        return model, holding(model=model, optimizer=Counted(model.named_parameters()))

    (source, saved), (target, loaded) = build(), build()
    source[1].count = 5
    saved.save("run")
    Counted.loads = 0
    report = loaded.load("run")
    assert_same(target.state_dict(), source.state_dict())
    # What passes through load_state_dict() is not counted.
    assert report.bytes_copied == sum(p.nbytes for p in target.parameters())
    assert Counted.loads == 1


class ChecksWeights(optim.SGD):
    """Keeps their sum, and scales the momentum that it is given in place."""

    def state_dict(self):
        state = super().state_dict()
        halves = {i: {k: t / 2 for k, t in s.items()} for i, s in state["state"].items()}
        return {**state, "state": halves, "sum": self.sum()}

    def sum(self):
        return sum(p.detach().sum() for p in self.param_groups[0]["params"])

    def load_state_dict(self, state):
        for fields in state["state"].values():
            fields["momentum_buffer"] = fields["momentum_buffer"] * 2
        assert state["sum"] == self.sum()
        super().load_state_dict(state)


def test_an_optimizer_that_needs_the_loaded_weights_resumes_and_can_be_undone():
    def make(params):
        return ChecksWeights(params, lr=0.1, momentum=0.9)

    source, target = Run(make), Run(make)
    source.train(2)
    source.checkpoint.add("last", Refusing()).save("run")
    before = target.train(1)
    picky = Refusing()
    picky.refusals = 100
    with pytest.raises(optstate.Error, match="last: refused its state"):
        holding(model=target.model, last=picky).add(
            "optimizer", target.optimizer, target.model.named_parameters()
        ).load("run")
    assert_same(target.train(0), before)
    target.checkpoint.load("run", allow_unexpected=True)
    assert_same(target.train(3), source.train(3))


class Average:
    def __init__(self, value):
        self.shadow = [torch.full((3,), value), torch.full((2,), value)]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        torch._foreach_copy_(self.shadow, state["shadow"])


def test_tensors_that_a_failed_load_wrote_to_get_their_values_back():
    holding(average=Average(1.0), last=Refusing()).save("run")
    target = Average(2.0)
    with pytest.raises(optstate.Error, match="last: refused"):
        holding(average=target, last=Refusing()).load("run")
    assert_same(target.shadow, Average(2.0).shadow)


class Lazy:
    """Takes a loaded position when it next runs, and starts an epoch when it is asked."""

    def __init__(self, keep):
        self.keep, self.epoch, self.position, self.pending, self.order = keep, 0, 0, None, None

    def start(self):
        if self.order is None:
            self.order = [(self.epoch, i) for i in range(9)]
        if self.pending is not None:
            self.position, self.pending = int(self.pending["position"]), None

    def take(self):
        self.start()
        self.position += 1
        return self.order[self.position - 1]

    def state_dict(self):
        self.start()
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.order, self.pending = None, self.keep(state)


@pytest.mark.parametrize("keep", [lambda state: state, dict, copy.deepcopy])
def test_confirming_never_starts_an_object_that_applies_its_state_lazily(keep):
    source, target = Lazy(keep), Lazy(keep)
    source.epoch = 2
    source.take()
    holding(data=source).save("run")
    holding(data=target).load("run")
    target.epoch = 2
    assert target.take() == source.take() == (2, 1)


def test_a_value_of_any_type_that_is_not_kept_fails_the_load():
    class Keeper:
        def __init__(self, value):
            self.value = value

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            pass

    for saved, live in [(torch.float16, torch.float32), (1j, 2j), ({1, 2}, {1, 3})]:
        holding(keeper=Keeper(saved)).save("run")
        with pytest.raises(optstate.Error, match="value reads back differently"):
            holding(keeper=Keeper(live)).load("run")


class PerParameter(optim.Optimizer):
    def __init__(self, params, key):
        super().__init__(params, {})
        self.inner = {key(p): optim.Adam([p], lr=1e-6) for p in self.param_groups[0]["params"]}

    def step(self):
        for optimizer in self.inner.values():
            optimizer.step()


@pytest.mark.filterwarnings("error:optstate")
@pytest.mark.parametrize("path", ["run.optstate", "run.pt"])
@pytest.mark.parametrize("key", [lambda param: param, id])
def test_inner_optimizers_that_are_kept_by_parameter_follow_its_name(key, path):
    source = Run(lambda params: PerParameter(params, key))
    for param in source.model.parameters():
        param.data.fill_(1)  # They all print alike.
    source.train(2)
    source.checkpoint.save(path)
    target = Run(lambda params: PerParameter(params, key), is_reversed=True)
    target.checkpoint.load(path)
    assert_same(target.train(3), source.train(3))


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.after.step()


def warmed_up():
    run = Run(lambda params: optim.SGD(params, lr=0.1))
    scheduler = WarmUp(run.optimizer, lr_scheduler.ExponentialLR(run.optimizer, 0.5))
    run.checkpoint.add("scheduler", scheduler)
    run.optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return run, scheduler


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("is_pickled_whole", [False, True])
def test_a_scheduler_inside_another_goes_on_driving_the_live_optimizer(is_pickled_whole):
    (source, scheduler), (target, _) = warmed_up(), warmed_up()
    source.train(4)
    source.checkpoint.save("run.pt")
    with torch.serialization.safe_globals([lr_scheduler.ExponentialLR, optim.SGD]):
        if is_pickled_whole:
            optstate.write(
                "run.pt", optstate.read("run.pt") | {"scheduler": scheduler.state_dict()}
            )
        target.checkpoint.load("run.pt")
    assert_same(target.train(3), source.train(3))


def test_any_other_copy_of_the_run_s_optimizer_is_refused():
    class Holder:
        def __init__(self, optimizer):
            self.state = {"tools": [optimizer]}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    run = Run(optim.SGD)
    run.checkpoint.add("holder", Holder(run.optimizer))
    with torch.serialization.safe_globals([optim.SGD]):
        run.checkpoint.save("run")
        with pytest.raises(optstate.Error, match=r"holder: tools\[0\]: is a SGD that holds"):
            run.checkpoint.load("run")
