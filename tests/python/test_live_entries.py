"""Modules, dicts and other entries: what a load gives them arrives, and nothing else moves."""

import enum

import optstate
import pytest
import torch
from common import assert_same
from torch import nn


class Old(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([3.0]))


class New(nn.Module):
    """Version 2 renamed its parameter, and holds half the value."""

    _version = 2

    def __init__(self, value=0.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([value]))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "scale"] = state.pop(prefix + "gain") / 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def holding(entry):
    return optstate.Checkpoint().add("entry", entry)


@pytest.mark.parametrize("writer", ["run.optstate", "run.pt", "run.safetensors", "torch"])
@pytest.mark.parametrize(("source", "expected"), [(Old(), 1.5), (New(7.0), 7.0)])
def test_a_module_migrates_only_from_an_older_version(source, expected, writer):
    if writer == "torch":
        torch.save({"entry": nn.Sequential(source).state_dict()}, writer)
    else:
        holding(nn.Sequential(source)).save(writer)
    target = nn.Sequential(New())
    held = target[0].scale
    holding(target).load(writer)
    assert target[0].scale is held
    assert held.item() == expected


def test_torch_reads_the_versions_that_we_write():
    holding(nn.Sequential(New(7.0))).save("run.pt")
    target = nn.Sequential(New())
    target.load_state_dict(torch.load("run.pt")["entry"])
    assert target[0].scale.item() == 7.0


def test_a_module_that_drops_its_state_fails_the_load():
    class Deaf(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            pass

    holding(Deaf(2, 2)).save("run")
    with pytest.raises(optstate.Error, match="weight reads back differently"):
        holding(Deaf(2, 2)).load("run")


def test_a_module_on_the_meta_device_is_refused():
    holding(nn.Linear(2, 2)).save("run")
    with pytest.raises(optstate.Error, match="meta"):
        holding(nn.Linear(2, 2, device="meta")).load("run")


class Drawing:
    """Draws from the global generator whenever it is asked or told, as a data loader may."""

    position = 0

    def state_dict(self):
        torch.rand(1)
        return {"position": self.position}

    def load_state_dict(self, state):
        torch.rand(1)
        self.position = state["position"]


def test_an_entry_s_own_draws_never_move_the_global_generator():
    checkpoint = optstate.Checkpoint().add("rng", torch.default_generator).add("data", Drawing())
    at_save = torch.get_rng_state()
    checkpoint.save("run")
    assert_same(torch.get_rng_state(), at_save)
    torch.rand(5)
    later = torch.get_rng_state()
    checkpoint.load("run", dry_run=True)
    with pytest.raises(optstate.Error):
        holding(Drawing()).load("run")
    assert_same(torch.get_rng_state(), later)
    checkpoint.load("run")
    assert_same(torch.get_rng_state(), at_save)


def test_an_object_that_ignores_part_of_its_state_fails_the_load():
    class Forgetful(Drawing):
        def load_state_dict(self, state):
            pass

    source = Forgetful()
    source.position = 4
    holding(source).save("run")
    with pytest.raises(optstate.Error, match="entry: .*position reads back differently"):
        holding(Forgetful()).load("run")


def test_an_object_that_holds_another_entry_loads_beside_it():
    class Trainer:
        def __init__(self):
            self.model = nn.Linear(2, 2)
            self.checkpoint = optstate.Checkpoint().add("model", self.model).add("trainer", self)

        def state_dict(self):
            return {"model": self.model.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])

    source, target = Trainer(), Trainer()
    source.checkpoint.save("run")
    target.checkpoint.load("run")
    assert_same(target.model.state_dict(), source.model.state_dict())


class Norm(enum.IntEnum):
    ROWS = 1
    COLUMNS = 2


@pytest.mark.parametrize("path", ["run.optstate", "run.pt"])
def test_an_enum_comes_back_as_its_member(path):
    optstate.Checkpoint().add("options", {"norm": Norm.COLUMNS}).save(path)
    options = {"norm": Norm.ROWS}
    optstate.Checkpoint().add("options", options).load(path)
    assert options["norm"] is Norm.COLUMNS
