"""attach() with Lightning's own options. ./dev frameworks runs it."""

import argparse
import enum
import os
import sys
from pathlib import Path

import fsspec
import lightning
import optstate
import pytest
import torch
from common import assert_same
from conftest import run
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.tuner import Tuner
from processes import Killed, alone, die_inside_a_file, on_ranks, with_warnings
from runs import (
    Lightning,
    Module,
    PyTorchLightning,
    flip_a_bit,
    interrupt,
    tokens,
    unbroken,
)
from storage.s3_server import options_for
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

TWO_EPOCHS = {"max_epochs": 2}


@pytest.mark.parametrize("cls", [Lightning, PyTorchLightning])
def test_load_from_checkpoint_reads_it(cls):
    end = alone(cls())
    weights = alone(lambda: dict(cls.module.load_from_checkpoint("run/last.ckpt").state_dict()))
    assert_same(weights, end["weights"])


def test_a_loop_of_one_s_own_loads_its_optimizer_by_name():
    end = alone(Lightning())

    def load():
        model = Module(Lightning(reordered=True))
        optimizer = torch.optim.AdamW(model.parameters())
        optstate.load("run/last.ckpt", optimizer, model.named_parameters())
        return {name: optimizer.state[param] for name, param in model.named_parameters()}

    assert_same(alone(load), end["state"])


class Resumable:
    def __init__(self):
        self.batches, self.done = tokens(3).split(2), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.done %= len(self)
        for batch in self.batches[self.done :]:
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_a_run_with_a_resumable_loader_resumes_in_mid_epoch():
    class Plain(Module):
        def configure_optimizers(self):
            return self.run.make_optimizer(self)[0]

    def fit(**options):
        each = Lightning(options=TWO_EPOCHS, **options)
        return each(each.make_trainer(every_n_train_steps=2), Plain(each), Resumable())

    expected = alone(lambda: fit(folder="unbroken", attach=False))
    interrupt(lambda **options: lambda: fit(**options))
    assert_same(alone(lambda: fit(resume=True)), expected)


def test_a_checkpoint_from_the_end_of_validation_resumes_exactly():
    def fit(**options):
        each = Lightning(**options)
        return lambda: each(each.make_trainer(monitor="loss", save_on_train_epoch_end=False))

    interrupt(fit)
    assert_same([alone(fit(resume=True))], unbroken(Lightning))


def test_another_number_of_ranks_resumes_and_says_that_its_generators_are_new():
    interrupt(Lightning, 2)
    end, warnings = alone(with_warnings(Lightning(resume=True)))
    assert end["lr"] == unbroken(Lightning)[0]["lr"]
    assert len(warnings) == 1 and "the number of processes was 2 and is now 1" in warnings[0]


def test_a_hook_s_changes_to_the_checkpoint_count():
    class Frozen(Module):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.0

    interrupt(Lightning)
    saved = torch.load("run/last.ckpt")["state_dict"]
    resumed = Lightning(resume=True)
    assert_same(alone(lambda: resumed(model=Frozen(resumed)))["weights"], dict(saved))


def test_no_view_of_the_file_outlives_the_load():
    def fit(**options):
        each = Lightning(**options)
        return lambda: each(each.make_trainer(monitor="loss"))

    def check(step):
        assert ".ckpt" not in Path("/proc/self/maps").read_text()

    interrupt(fit)
    alone(fit(resume=True, after_step=check))


class Size(enum.Enum):
    SMALL = 1


class Node:
    """As Hydra's configurations do, it contains itself."""

    def __init__(self):
        self.parent = self


def fit_with(note, fitting=None, **options):
    each = Lightning(**options)
    return lambda: each(model=Module(each, note), **fitting or {})


def test_everyday_hyperparameters_need_no_trust():
    note = [Path("data"), Size.SMALL, argparse.Namespace(depth=2), 2**70, {(1, 2): {3}}]
    interrupt(lambda **options: fit_with(note, **options))
    assert torch.load("run/last.ckpt", weights_only=False)["hyper_parameters"]["note"] == note
    assert_same([alone(fit_with(note, resume=True))], unbroken(Lightning))


@pytest.mark.parametrize("note", [Node(), torch.nn.Tanh()], ids=["cycle", "module"])
def test_any_other_object_is_saved_and_loads_if_it_is_trusted(note):
    interrupt(lambda **options: fit_with(note, **options))
    with pytest.raises(optstate.Error, match="pass weights_only=False"):
        alone(fit_with(note, resume=True))
    trusting = fit_with(note, {"weights_only": False}, resume=True, reordered=True)
    assert_same([alone(trusting)], unbroken(Lightning))
    flip_a_bit("run/last.ckpt", key="state_dict")
    with pytest.raises(optstate.Error, match="damaged"):
        alone(trusting)


class Locked(MemoryFileSystem):
    """As with S3, one can be made without credentials, and fails when it is used."""

    protocol, files, pseudo_dirs = "locked", {}, [""]

    @property
    def store(self):
        assert self.storage_options.get("password") == "open"
        return self.files

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("locked://"))


@pytest.mark.parametrize("note", [None, Node()], ids=["plain", "object"])
@pytest.mark.parametrize(("url", "options"), [("memory", None), ("locked", {"password": "open"})])
@pytest.mark.parametrize("is_named", [False, True], ids=["last", "named"])
def test_checkpoints_at_a_url_are_saved_rotated_and_resumed(is_named, url, options, note):
    def fit(fitting, **changes):
        each = Lightning(f"{url}://bucket/run", attach=False, **changes)
        trainer = optstate.attach(each.make_trainer(), storage_options=options)
        return each(trainer, Module(each, note), **fitting)

    def fit_twice():
        fsspec.register_implementation("locked", Locked)
        fit({}, options=TWO_EPOCHS)
        names = fsspec.filesystem(url, **options or {}).find("/bucket")
        fitting = {"weights_only": False} if note else {}
        path, steps = f"{url}://bucket/run/last.ckpt" if is_named else "last", []
        return names, steps, fit(fitting, resume=path, reordered=True, after_step=steps.append)

    names, steps, end = alone(fit_twice)
    assert steps == [5, 6]
    assert names == ["/bucket/run/epoch=1-step=4.ckpt", "/bucket/run/last.ckpt"]
    assert not os.listdir()
    assert_same([end], unbroken(Lightning))


@pytest.fixture
def s3_options(s3_port):
    return options_for(s3_port)


def fit_in_s3(folder, s3_options, saving=None, *, starts_from_last=False, **changes):
    """Returns the steps that it took, and its outcome."""
    steps = []
    each = Lightning(f"s3://{folder}", attach=False, after_step=steps.append, **changes)
    trainer = optstate.attach(each.make_trainer(**saving or {}), storage_options=s3_options)
    model = Module(each)
    each.resume |= starts_from_last  # Only now, since it would have changed the model's seed.
    return steps, each(trainer, model)


def names_in_s3(folder, s3_options):
    return [Path(key).name for key in fsspec.filesystem("s3", **s3_options).find(folder)]


def test_one_script_starts_a_run_in_s3_and_resumes_its_last_checkpoint(s3_options):
    alone(lambda: fit_in_s3("bucket/last", s3_options, starts_from_last=True, options=TWO_EPOCHS))
    steps, end = alone(lambda: fit_in_s3("bucket/last", s3_options, resume=True, reordered=True))
    assert steps == [5, 6]
    assert_same([end], unbroken(Lightning))
    assert names_in_s3("bucket/last", s3_options) == ["epoch=2-step=6.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    ("saving", "names"),
    [
        ({}, ["epoch=2-step=6.ckpt"]),
        (
            {"filename": "a", "save_top_k": 3, "monitor": "loss"},
            ["a-v1.ckpt", "a-v2.ckpt", "a.ckpt"],
        ),
    ],
    ids=["rotated", "numbered"],
)
def test_a_folder_in_s3_that_was_not_empty_keeps_the_right_files(s3_options, saving, names):
    folder = f"bucket/{len(names)}"
    fsspec.filesystem("s3", **s3_options).pipe_file(f"{folder}/notes", b"")
    alone(lambda: fit_in_s3(folder, s3_options, saving | {"save_last": False}))
    assert names_in_s3(folder, s3_options) == [*names, "notes"]


def test_the_background_plugin_saves_through_optstate():
    def plugins():
        return {"plugins": [AsyncCheckpointIO()]}

    alone(Lightning(options=TWO_EPOCHS | plugins()))
    assert_same(
        [alone(Lightning(resume=True, reordered=True, options=plugins()))], unbroken(Lightning)
    )
    flip_a_bit("run/last.ckpt")
    with pytest.raises(optstate.Error, match="damaged"):
        alone(Lightning(resume=True, options=plugins()))


def test_spawned_ranks_stay_attached():
    Path("spawn.py").write_text("""
import lightning, optstate, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=1, logger=False
    )
    model = Model()
    optstate.attach(trainer).fit(model, torch.utils.data.DataLoader(torch.ones(4, 1)))
    torch.save(model.state_dict(), "weights.pt")
""")
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    run(sys.executable, "spawn.py", env=os.environ | loopback, timeout=300)
    saved = torch.load("checkpoints/epoch=0-step=2.ckpt")
    assert saved["optimizer_states"][0]["param_groups"][0]["param_names"][0] == "layer.weight"
    assert [bool(own) for own in saved["optstate_run"]["ranks"]] == [True, True]
    assert_same(saved["state_dict"], torch.load("weights.pt"))


def zero(params):
    return ZeroRedundancyOptimizer(params, torch.optim.AdamW, lr=0.01)


class Lookahead(torch.optim.Optimizer):
    """Its state_dict() has a form of its own."""

    def __init__(self, params):
        self.inner = torch.optim.AdamW(params, lr=0.01)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        return self.inner.step(closure)

    def state_dict(self):
        return {"fast": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.param_groups = self.inner.param_groups


@pytest.mark.parametrize(("optimizer", "size"), [(zero, 2), (Lookahead, 1)])
def test_a_wrapped_optimizer_resumes_by_name_and_in_stock_code(optimizer, size):
    expected = unbroken(Lightning, size)
    interrupt(Lightning, size, optimizer=optimizer)
    stock = on_ranks(
        size, Lightning(attach=False, resume=True, optimizer=optimizer).copy_to("stock")
    )
    assert stock[0]["lr"] == expected[0]["lr"]
    found = on_ranks(size, Lightning(resume=True, reordered=True, optimizer=optimizer))
    assert_same([end["weights"] for end in found], [end["weights"] for end in expected])
    _, warnings = on_ranks(
        size, with_warnings(Lightning("stock", resume=True, optimizer=optimizer))
    )[0]
    assert ("matched by position" in "".join(warnings)) == (optimizer is Lookahead)


def test_a_checkpoint_with_other_optimizers_is_refused():
    interrupt(Lightning)
    saved = torch.load("run/last.ckpt")
    torch.save(saved | {"optimizer_states": saved["optimizer_states"] * 2}, "run/last.ckpt")
    with pytest.raises(optstate.Error, match="has 2 optimizers, and the trainer has 1"):
        alone(Lightning(resume=True))


def test_the_tuner_and_evaluation_load_through_it():
    def tune_and_validate():
        each = Lightning()
        trainer, model = each.make_trainer(monitor="loss", save_weights_only=True), Module(each)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        loader = DataLoader(tokens(2), 2)
        Tuner(trainer).lr_find(model, loader, num_training=3, update_attr=False)
        assert_same(dict(model.state_dict()), before)
        each(trainer, model)
        best = trainer.checkpoint_callback.best_model_score.item()
        return best, trainer.validate(Module(), DataLoader(tokens(1), 2), ckpt_path="best")

    best, [found] = alone(tune_and_validate)
    assert found == {"loss": pytest.approx(best)}


def test_a_killed_save_does_not_hide_the_last_hpc_checkpoint():
    def save_twice():
        each = Lightning(options=TWO_EPOCHS)
        each(trainer := each.make_trainer())
        trainer.save_checkpoint("run/hpc_ckpt_1.ckpt")
        die_inside_a_file(10_000)
        trainer.save_checkpoint("run/hpc_ckpt_2.ckpt")

    with pytest.raises(Killed, match="SIGXFSZ"):
        alone(save_twice)
    resumed = Lightning(resume="hpc", options={"default_root_dir": "run"})
    assert_same([alone(resumed)], unbroken(Lightning))


def test_a_checkpoint_that_is_not_there_raises_as_in_stock_code():
    with pytest.raises(FileNotFoundError, match="nothing.ckpt"):
        alone(Lightning(resume="nothing.ckpt"))


class OwnFiles(TorchCheckpointIO):
    pass


class OnCpu(FSDPStrategy):
    """Lightning keeps FSDPStrategy itself for GPUs."""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"strategy": OnCpu()}, "OnCpu is not supported"),
        (lambda: {"plugins": [OwnFiles()]}, "the plugin OwnFiles already saves"),
    ],
)
def test_what_is_not_supported_is_refused_at_attach_and_left_as_it_was(options, message):
    def attach():
        trainer = lightning.Trainer(accelerator="cpu", logger=False, **options())
        before = dict(vars(trainer.strategy))
        with pytest.raises(optstate.Error, match=message):
            optstate.attach(trainer)
        assert vars(trainer.strategy) == before

    alone(attach)
