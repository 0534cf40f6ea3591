"""Runs the examples of docs/tasks/frameworks.md. ./dev frameworks runs it."""

import os
import re

import accelerate
import lightning
import optstate
import pytest
import torch
import transformers
from conftest import ROOT
from drawn_accelerate import Progress
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import alone
from runs import Module, tiny_gpt2, tokens

PAGE = (ROOT / "docs/tasks/frameworks.md").read_text()


@pytest.mark.parametrize("number", range(PAGE.count("```py\n")))
def test_an_example_saves_by_name(number, tmp_path):
    def run():
        model = tiny_gpt2()
        given = {
            "model": model,
            "optimizer": torch.optim.AdamW(model.parameters()),
            "module": Module(),
            "loader": torch.utils.data.DataLoader(tokens(1), 2),
            "rows": [{"input_ids": row, "labels": row} for row in tokens(1)],
            "args": transformers.TrainingArguments("run", use_cpu=True),
            "ModelCheckpoint": ModelCheckpoint,
            "progress": Progress(),
            "train_on": lambda batch: model(batch, labels=batch).loss.backward(),
            "evaluate": model.eval,
            "os": os,
        }
        given |= {each.__name__: each for each in (accelerate, lightning, optstate, transformers)}
        exec(re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)[number], given)
        files = [*tmp_path.rglob("optimizer.*"), *tmp_path.rglob("*.ckpt")]
        return repr(
            optstate.read(
                files[0] if files else given["trainer"].checkpoint_callback.best_model_path
            )
        )

    assert "param_names" in alone(run)
