"""examples/pretrain_llama.py, on eight forked ranks."""

import runpy

import pytest
import torch
import torch.distributed as dist
from common import assert_same
from conftest import ROOT
from processes import Killed, die, on_ranks
from sharding.meshes import of_all_ranks, on_another_mesh, optimizer_state

EXAMPLE = runpy.run_path(ROOT / "examples" / "pretrain_llama.py")
Trainer, train = EXAMPLE["Trainer"], EXAMPLE["train"]


def state_of(trainer):
    return {
        "model": of_all_ranks(trainer.named_parameters()),
        "optimizer": of_all_ranks(optimizer_state(trainer.stages, trainer.optimizers)),
        "ema": of_all_ranks(trainer.ema),
        "epochs": {each.last_epoch for each in trainer.schedulers},
        "step": trainer.progress["step"],
        "first unread batch": trainer.loader.next - trainer.loader.rank,
    }


def save_and_go_on_until_killed():
    trainer = Trainer(pp=2, tp=2)
    train(trainer, "runs", 2)
    trainer.step()  # The run is still unbroken.
    expected = state_of(trainer)
    if dist.get_rank() == 0:
        torch.save(expected, "expected.pt")
    die()


def resume_here_and_elsewhere():
    expected = torch.load("expected.pt")
    trainer = Trainer(pp=2, tp=2)
    train(trainer, "runs", 3)
    assert_same(state_of(trainer), expected)
    # One stage's layers now lie beside the other's, and four loaders take over from two.
    elsewhere = Trainer(pp=1, tp=2)
    with on_another_mesh():
        train(elsewhere, "runs", 3)
    assert_same(state_of(elsewhere), expected)
    return elsewhere.loader.next


def test_a_killed_pipeline_resumes_bit_for_bit_and_arrives_on_another_mesh():
    torch.optim.SGD([torch.zeros(1)])  # It imports the compiler, once for all ranks.
    with pytest.raises(Killed):
        on_ranks(8, save_and_go_on_until_killed)
    assert on_ranks(8, resume_here_and_elsewhere) == [6, 6, 7, 7, 8, 8, 9, 9]
