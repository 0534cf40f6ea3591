"""One tiny training run in each framework, as its users would write it.

Each takes six steps of two batches, with dropout and a scheduler, and saves every second step.
"""

import functools
import os
import random
import shutil
import sys
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import accelerate
import lightning
import numpy
import optstate
import peft
import pytest
import pytorch_lightning
import torch
import transformers
from lightning_utilities import module_available
from processes import Killed, die, on_ranks
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

STEPS, SAVE_EVERY, BATCHES, ROWS = 6, 2, 2, 2

module_available("s3fs")  # Lightning would import it again in every run.


def skip_with_oldest(reason):
    if transformers.__version__.startswith("5.0."):
        pytest.skip(reason)


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 32}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def tokens(steps):
    rows = steps * BATCHES * ROWS * int(os.environ.get("WORLD_SIZE", 1))
    return torch.randint(32, (rows, 8), generator=torch.Generator().manual_seed(1))


def outcome(model, optimizer):
    """By name, whatever the order of declaration."""
    return {
        "weights": {name: tensor.clone() for name, tensor in model.state_dict().items()},
        "state": {
            name: deepcopy(optimizer.state.get(p, {})) for name, p in model.named_parameters()
        },
        "lr": [group["lr"] for group in optimizer.param_groups],
    }


@dataclass
class Run:
    folder: str = "run"
    attach: bool = True
    resume: Any = False
    lora: bool = False
    reordered: bool = False
    after_step: Any = None
    """It gets the step's number, before that step's checkpoint is saved."""
    optimizer: Any = lambda params: torch.optim.AdamW(params, lr=0.01)  # noqa: E731
    options: dict = field(default_factory=dict)
    load_options: dict = field(default_factory=dict)
    edit_model: Any = None

    def make_model(self):
        model = tiny_gpt2()
        seed = 100 * bool(self.resume) + int(os.environ.get("RANK", 0))
        for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
            seed_with(seed)
        if self.reordered:
            layers = model.transformer.h[0]._modules
            names = ["ln_2", "attn", "ln_1", "mlp"]
            model.transformer.h[0]._modules = {name: layers[name] for name in names}
        if self.edit_model:
            self.edit_model(model)
        if self.lora:
            config = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True)
            model = peft.get_peft_model(model, config)
        return model

    def make_optimizer(self, model):
        optimizer = self.optimizer([p for p in model.parameters() if p.requires_grad])
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def copy_to(self, folder):
        """The same run, on a copy of its checkpoints."""
        shutil.copytree(self.folder, folder)
        return replace(self, folder=folder)

    def attached(self, trainer):
        return optstate.attach(trainer, **self.load_options) if self.attach else trainer

    def stepped(self, step):
        if self.after_step:
            self.after_step(step)


def killed_at(last):
    return lambda step: die() if step == last else None


def copying_every_state(folder, first_step):
    """From that step on, copies `folder` as a kill would leave it.

    It looks before each change by Python, and around each call of the engine.
    storage/file_set_test.cpp kills a save between the engine's own system calls.
    """
    changes = {"open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"}
    seen, busy = [], []

    def copy(may_change):
        if not may_change or busy:
            return
        busy.append(True)
        state = {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
        if state not in seen:
            shutil.copytree(folder, f"moments/{len(seen):03}")
            seen.append(state)
        busy.clear()

    def around_the_engine(frame, event, called):
        copy(event.startswith("c_") and called.__module__ == "optstate._core")

    def start(step):
        if step == first_step:
            sys.addaudithook(lambda event, _: copy(event in changes))
            sys.setprofile(around_the_engine)

    return start


class HuggingFace(Run):
    optimizer_file, weights_file = "checkpoint-4/optimizer.pt", "checkpoint-4/model.safetensors"

    def make_trainer(self, model=None, cls=Trainer):
        run = self

        class Steps(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                run.stepped(state.global_step)

        options = {
            "max_steps": STEPS,
            "save_steps": SAVE_EVERY,
            "save_total_limit": 1,
            "per_device_train_batch_size": ROWS,
            "gradient_accumulation_steps": BATCHES,
            "learning_rate": 0.01,
            "weight_decay": 0.1,
            "max_grad_norm": 0,  # The norm's rounding depends on the layers' order.
            "use_cpu": True,
            "disable_tqdm": True,
            "report_to": [],
        }
        args = TrainingArguments(self.folder, **options | self.options)
        rows = [{"input_ids": row, "labels": row} for row in tokens(3)]
        model = model or self.make_model()
        trainer = cls(model, args, train_dataset=rows, eval_dataset=rows[:2], callbacks=[Steps()])
        return self.attached(trainer)

    def __call__(self, model=None, cls=Trainer):
        trainer = self.make_trainer(model, cls)
        trainer.train(resume_from_checkpoint=self.resume)
        return outcome(trainer.model, trainer.optimizer)


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Accelerate(Run):
    optimizer_file = "checkpoints/checkpoint_1/optimizer.bin"
    weights_file = "checkpoints/checkpoint_1/model.safetensors"

    def prepare(self, automatic=True):
        project = accelerate.utils.ProjectConfiguration(
            self.folder, automatic_checkpoint_naming=automatic, total_limit=1, **self.options
        )
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=BATCHES, project_config=project
        )
        self.accelerator, self.progress = self.attached(accelerator), Progress()
        self.model = self.make_model()
        self.prepared = accelerator.prepare(self.model, *self.make_optimizer(self.model))
        accelerator.register_for_checkpointing(self.progress)
        return accelerator

    def step(self):
        accelerator, (model, optimizer, scheduler) = self.accelerator, self.prepared
        batches = tokens(STEPS).view(-1, STEPS, BATCHES, ROWS, 8)
        for batch in batches[accelerator.process_index, self.progress.step]:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, labels=batch).loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        self.progress.step += 1
        self.stepped(self.progress.step)

    def outcome(self):
        return outcome(self.model, self.prepared[1])

    def __call__(self):
        accelerator = self.prepare()
        if self.resume:
            accelerator.load_state()
        if self.resume and not self.attach:
            accelerator.project_configuration.iteration = self.progress.step // SAVE_EVERY
        while self.progress.step < STEPS:
            self.step()
            if self.progress.step % SAVE_EVERY == 0:
                accelerator.save_state()
                accelerator.wait_for_everyone()
        return self.outcome()


class _Module:
    def __init__(self, run=None, note=None):
        super().__init__()
        self.save_hyperparameters({"note": note})
        self.run = run or Run()
        self.gpt2 = self.run.make_model()

    def training_step(self, batch):
        scale = 1 + random.random() + numpy.random.rand()
        return self.gpt2(batch, labels=batch).loss * scale

    def validation_step(self, batch):
        self.log("loss", self.gpt2(batch, labels=batch).loss)

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % BATCHES == 0:
            self.run.stepped(self.global_step)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # It starts the loader early.
        optimizer, scheduler = self.run.make_optimizer(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Module(_Module, lightning.LightningModule):
    pass


class OldModule(_Module, pytorch_lightning.LightningModule):
    pass


class Lightning(Run):
    package, module = lightning.pytorch, Module
    optimizer_file = weights_file = "last.ckpt"

    def make_trainer(self, **saving):
        size = int(os.environ.get("WORLD_SIZE", 1))
        saving = {"dirpath": self.folder, "save_last": True} | saving
        options = {
            "accelerator": "cpu",
            "devices": size,
            "strategy": "ddp" if size > 1 else "auto",
            "max_epochs": STEPS // SAVE_EVERY,
            "accumulate_grad_batches": BATCHES,
            "callbacks": [self.package.callbacks.ModelCheckpoint(**saving)],
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        return self.attached(self.package.Trainer(**options | self.options))

    def __call__(self, trainer=None, model=None, loader=None, **fitting):
        trainer, model = trainer or self.make_trainer(), model or self.module(self)
        loader = loader or torch.utils.data.DataLoader(tokens(SAVE_EVERY), ROWS, shuffle=True)
        held_out = torch.utils.data.DataLoader(tokens(1), ROWS)
        path = "last" if self.resume is True else self.resume or None
        trainer.fit(model, loader, held_out, ckpt_path=path, **fitting)
        return outcome(model, trainer.optimizers[0])


class PyTorchLightning(Lightning):
    package, module = pytorch_lightning, OldModule


def flip_a_bit(path, key=""):
    """Of the largest tensor's bytes, which either format stores as they are."""
    data = bytearray(Path(path).read_bytes())
    leaves = torch.utils._pytree.tree_leaves(optstate.read(path, key=key))
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point()]
    data[data.index(max(tensors, key=torch.numel).numpy().tobytes())] ^= 1
    Path(path).write_bytes(data)


@functools.cache
def unbroken(cls, size=1, lora=False):
    """Stock code is the oracle."""
    return on_ranks(size, cls("unbroken", attach=False, lora=lora))


def interrupt(cls, size=1, **options):
    with pytest.raises(Killed, match="SIGKILL"):
        on_ranks(size, cls(after_step=killed_at(5), **options))
