import pathlib
import threading

import optstate
import pytest
import torch
from torch import nn


class Unhooked(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params, momentum=0.9)
        type(self).step = Unhooked.plain_step

    @torch.no_grad()
    def plain_step(self):
        for param in self.param_groups[0]["params"]:
            param.mul_(0.5)


class Run:
    def __init__(self, cls=torch.optim.AdamW):
        self.model = nn.Sequential(
            nn.Embedding(9, 1500, max_norm=0.5), nn.Linear(1500, 1500), nn.BatchNorm1d(1500)
        )
        self.model[1].bias.requires_grad_(False)
        self.optimizer = cls(self.model.named_parameters())
        self.counts = {"seen": torch.zeros(2)}
        self.checkpoint = optstate.Checkpoint().add("model", self.model)
        self.checkpoint.add("optimizer", self.optimizer).add("counts", self.counts)
        self.checkpoint.add("generator", torch.default_generator)

    def backward(self):
        self.optimizer.zero_grad()
        self.model(torch.randint(9, (4,))).square().sum().backward()
        self.counts["seen"] += 1


@pytest.fixture
def held_back():
    """Options with which a save is copied, but not written until the event is set."""
    event = threading.Event()
    yield event, {"overlap": True, "progress": lambda done, total: event.wait()}
    event.set()


@pytest.mark.parametrize("kind", ["plain", "compiled", "unhooked"])
def test_an_overlapped_save_holds_the_state_of_its_call(kind, held_back):
    run = Run(Unhooked if kind == "unhooked" else torch.optim.AdamW)
    step = run.optimizer.step
    if kind == "compiled":
        step = torch.compile(step, backend="eager")
    event, options = held_back
    with optstate.CheckpointDirectory("runs") as directory:
        for number in range(3):
            run.backward()
            step()
            run.checkpoint.save("expected")
            event.clear()
            directory.save_async(number, run.checkpoint, **options)
            run.backward()
            step()
            event.set()
            directory.wait()
            is_same = (
                directory.path_of(number).read_bytes() == pathlib.Path("expected").read_bytes()
            )
            assert is_same
    assert len(run.optimizer._optimizer_step_pre_hooks) <= 1


def counted(weight):
    return lambda: weight.detach()[-1].add_(1)


def through_data(weight):
    return lambda: weight.data[-1].add_(1)


def as_an_output(weight):
    return lambda: torch.ones(weight.shape[1], out=weight.data[-1])


def in_a_list(weight):
    return lambda: torch._foreach_add_([weight.data[-1]], 1)


def through_a_new_array(weight):
    return lambda: weight.detach().numpy()[-1].fill(1)


def through_an_old_array(weight):
    array = weight.detach().numpy()
    return lambda: array[-1].fill(1)


def on_another_thread(weight):
    thread = threading.Thread(target=through_data(weight))
    return lambda: (thread.start(), thread.join())


WRITES = [counted, through_data, as_an_output, in_a_list, on_another_thread]


@pytest.mark.parametrize("writer", [*WRITES, through_a_new_array, through_an_old_array])
def test_a_write_outside_a_step_is_not_in_an_overlapped_save(writer):
    model = nn.Linear(3000, 3000)
    checkpoint = optstate.Checkpoint(model=model, optimizer=torch.optim.SGD(model.parameters()))
    before, write = model.weight.detach().clone(), writer(model.weight)
    pending = checkpoint.save_async("run", overlap=True)
    write()
    pending.wait()
    assert not model.weight.equal(before)
    assert optstate.read("run")["model"]["weight"].equal(before)


def test_a_weight_that_is_pointed_at_new_memory_is_saved_as_it_was(held_back):
    run = Run()
    run.checkpoint.save("expected")
    event, options = held_back
    pending = run.checkpoint.save_async("run", **options)
    run.model[1].weight.data = torch.zeros(3)
    event.set()
    pending.wait()
    assert pathlib.Path("run").read_bytes() == pathlib.Path("expected").read_bytes()
