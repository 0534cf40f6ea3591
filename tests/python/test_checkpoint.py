"""Whole runs, background saves and the checkpoint directory, from Python."""

import copy
import random
import sys
import threading
from pathlib import Path

import optstate
import pytest
import torch
from common import assert_same, trained
from conftest import run
from torch.optim import lr_scheduler


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()]
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(4, 4))
        self.model[3].weight = self.model[0].weight
        self.optimizer = torch.optim.NAdam(self.model.parameters())
        self.schedule = lr_scheduler.MultiStepLR(self.optimizer, [2, 4 + seed])
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.sampler = random.Random(seed)
        self.progress = {"step": 0}
        self.checkpoint = optstate.Checkpoint().add("model", self.model)
        self.checkpoint.add("optimizer", self.optimizer, self.model.named_parameters())
        for name in ("schedule", "scaler", "sampler", "progress"):
            self.checkpoint.add(name, getattr(self, name))
        self.checkpoint.add("dropout", torch.default_generator)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self.model(torch.randn(8, 4) * self.sampler.random()).square().mean()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.schedule.step()
            self.progress["step"] += 1
        return self

    def state(self):
        parts = (self.model, self.optimizer, self.schedule, self.scaler)
        return copy.deepcopy(
            [*(p.state_dict() for p in parts), self.progress, self.sampler.getstate()]
        )


def test_a_whole_run_resumes_from_its_directory():
    first = Run(1)
    with optstate.CheckpointDirectory("runs", keep_last=2) as directory:
        fresh = directory.resume(first.checkpoint)
        assert fresh.step is None
        assert not fresh
        for step in (1, 2, 3, 4):
            directory.save_async(step, first.train(1).checkpoint)
        with pytest.raises(optstate.Error, match="one writer at a time") as raised:
            optstate.CheckpointDirectory("runs")
        assert raised.value.code == "busy"
    expected = first.train(3).state()

    directory = optstate.CheckpointDirectory("runs")
    assert directory.steps() == [3, 4]
    with pytest.raises(optstate.Error, match="2 checkpoints; name one.*step-000000004.optstate"):
        first.checkpoint.load("runs")
    directory.path_of(4).write_bytes(b"")
    second = Run(2).train(1)
    resumed = directory.resume(second.checkpoint)
    assert resumed
    assert resumed.step == 3
    assert resumed.skipped[4].code == "damaged"
    assert_same(second.train(4).state(), expected)


def test_another_scheduler_s_state_is_refused():
    Run(1).checkpoint.save("run")
    other = lr_scheduler.StepLR(trained()[1], 3)
    with pytest.raises(optstate.Error, match="schedule: step_size: not in the file"):
        optstate.Checkpoint().add("schedule", other).load_entry("run", "schedule")

    def chained(second):
        optimizer = trained()[1]
        parts = [lr_scheduler.LinearLR(optimizer), second(optimizer, 1)]
        return optstate.Checkpoint().add("lr", lr_scheduler.SequentialLR(optimizer, parts, [2]))

    chained(lr_scheduler.CosineAnnealingLR).save("run")
    chained(lr_scheduler.CosineAnnealingLR).load("run")
    with pytest.raises(optstate.Error, match=r"_schedulers\[1\]: gamma is not in the file"):
        chained(lr_scheduler.ExponentialLR).load("run")


def test_a_background_save_holds_the_state_of_its_call_and_can_be_cancelled():
    source = Run(1).train(2)
    expected = source.state()
    proceed = threading.Event()
    pending = source.checkpoint.save_async("run", progress=lambda done, total: proceed.wait())
    source.train(1)
    assert not pending.done()
    proceed.set()
    pending.wait()
    with pytest.raises(optstate.Error, match="cancelled"):
        source.checkpoint.save_async("run", progress=lambda done, total: False).wait()
    source.checkpoint.load("run")
    assert_same(source.state(), expected)


def test_the_gil_is_released_while_a_save_waits():
    """The second save waits for the first, whose thread needs the GIL to get on."""
    _, optimizer = trained()
    proceed = threading.Event()
    first = optstate.save_async("run", optimizer, progress=lambda done, total: proceed.wait())
    threading.Timer(0.2, proceed.set).start()
    optstate.save("run", optimizer)
    first.wait()
    assert len(optstate.load("run", optimizer).loaded) == 4


def test_a_save_that_nobody_waits_for_ends_before_the_program_does():
    program = """
import atexit, time
def slowly(path):
    kept.append(optstate.save_async(path, optimizer, progress=lambda *_: time.sleep(0.2)))
kept = []
atexit.register(slowly, "at-exit")
import torch, optstate
optimizer = torch.optim.Adagrad([("w", torch.ones(3, requires_grad=True))])
slowly("run")
"""
    assert run(sys.executable, "-c", program) == ""
    assert Path("run").exists()
    assert Path("at-exit").exists()


@pytest.mark.parametrize("setting", ["enable", "disable"])
def test_the_import_leaves_the_garbage_collector_as_it_was(setting):
    program = f"import gc, torch; gc.{setting}(); import optstate; print(gc.isenabled())"
    assert run(sys.executable, "-c", program).split()[-1] == str(setting == "enable")


def test_another_pytorch_is_refused_at_import():
    program = "import torch; torch.__version__ = '2.3.0'; import optstate"
    assert "PyTorch 2.3.0 is installed, but" in run(sys.executable, "-c", program, status=1)
