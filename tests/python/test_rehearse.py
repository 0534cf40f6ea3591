import os
import tempfile

import optstate
import pytest
import torch
from torch import nn, optim


class Trainer:
    def __init__(self, without=None, noise=lambda: 0):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
        self.optimizer = optim.AdamW(self.model.named_parameters())
        self.scheduler = optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)
        self.noise = noise
        self.checkpoint = optstate.Checkpoint().add("optimizer", self.optimizer)
        entries = {"model": self.model, "scheduler": self.scheduler, "rng": torch.default_generator}
        self.checkpoint.global_generators = False
        for name in sorted(entries.keys() - {without}):
            self.checkpoint.add(name, entries[name])

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(3, 4) + self.noise()).sin().sum().backward()
        self.optimizer.step()
        self.scheduler.step()


@pytest.fixture(autouse=True)
def leaves_no_file(tmp_path, monkeypatch):
    Trainer()  # PyTorch makes a folder of its own at its first optimizer.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield
    assert os.listdir(tmp_path) == []


def test_a_complete_checkpoint_passes():
    built = []
    optstate.rehearse(lambda: built.append(Trainer()) or built[-1], steps=3)
    assert [trainer.scheduler.last_epoch for trainer in built] == [6, 6]


@pytest.mark.parametrize(
    ("build", "first", "cause"),
    [
        (
            lambda: Trainer("rng"),
            "0.weight.exp_avg differs 1 step",
            "torch.default_generator, which was not added",
        ),
        (
            lambda: Trainer("scheduler"),
            r"param_groups\[0\].lr differs 1 step",
            "a scheduler that was not added",
        ),
        (
            lambda: Trainer("model"),
            "the parameter itself.* differs right after",
            "a model that was not added",
        ),
    ],
    ids=["generator", "scheduler", "model"],
)
def test_an_incomplete_checkpoint_names_what_differed_and_why(build, first, cause):
    with pytest.raises(optstate.Error, match=f"the checkpoint is incomplete: .*{first}") as raised:
        optstate.rehearse(build)
    assert raised.value.code == "diverged"
    assert cause in raised.value.hint


class Averaging(Trainer):
    """Neither its scheduler nor its average changes one of the first steps."""

    def __init__(self, without):
        super().__init__()
        self.decay = optim.lr_scheduler.StepLR(self.optimizer, 30)
        self.average = optim.swa_utils.AveragedModel(self.model)
        self.wrapped, self.losses = nn.Sequential(self.model), []
        for name in sorted({"decay", "average"} - {without}):
            self.checkpoint.add(name, getattr(self, name))

    def step(self):
        super().step()
        self.decay.step()
        self.average.update_parameters(self.model)
        self.losses.append(0.0)


@pytest.mark.parametrize("without", ["decay", "average"])
def test_a_state_dict_that_is_left_out_is_found_though_it_changes_no_step(without):
    optstate.rehearse(lambda: Averaging(None))
    with pytest.raises(optstate.Error, match=f"does not restore the run's {without};") as raised:
        optstate.rehearse(lambda: Averaging(without))
    assert raised.value.code == "diverged"


def test_a_trainer_that_is_not_deterministic_is_told_apart():
    with pytest.raises(optstate.Error, match="the trainer is not deterministic"):
        optstate.rehearse(lambda: Trainer(noise=lambda: int.from_bytes(os.urandom(2)) / 1e5))
