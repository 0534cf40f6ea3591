"""examples/pretrain_llama.py in torchtitan's own containers. ./dev torchtitan runs it."""

from dataclasses import dataclass

import optstate
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import assert_same
from processes import Killed, die, on_ranks
from sharding.meshes import of_all_ranks, on_another_mesh
from sharding.test_pretraining import Trainer, train
from torchtitan.components.checkpointer.base import ModelWrapper
from torchtitan.components.optim import (
    EMA,
    AdamW,
    BaseOptimizer,
    LRSchedulersContainer,
    OptimizersContainer,
)


class Muon(torch.optim.Muon, BaseOptimizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseOptimizer.Config):
        pass

    def __init__(self, config, *, params):
        super().__init__(params, lr=0.02, ns_steps=2)


class KeyedLoader:
    """As torchtitan's loaders, it keeps each rank's position under a key of its own."""

    def __init__(self, loader):
        self.loader, self.key = loader, f"dp_rank_{loader.rank}"

    def state_dict(self):
        return {"dp_world_size": self.loader.size, self.key: self.loader.state_dict()}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state[self.key])


class Titan(Trainer):
    def __init__(self, pp, tp):
        super().__init__(pp, tp)
        configs = [Muon.Config(pattern=r"\.(q|k|v|o|gate|up|down)\."), AdamW.Config(pattern=".")]
        optimizers = OptimizersContainer.Config(optimizers=configs).build(model_parts=self.stages)
        schedule = LRSchedulersContainer.Config(warmup_steps=5)
        self.state = {
            "model": ModelWrapper(self.stages),
            "optimizer": optimizers,
            "lr_scheduler": schedule.build(optimizers=optimizers, training_steps=10),
            "ema": EMA.Config(decays=[0.9]).build(model_parts=self.stages),
            "dataloader": KeyedLoader(self.loader),
            "train_state": self.progress,
        }
        self.optimizers, self.schedulers = [optimizers], [self.state["lr_scheduler"]]
        self.checkpoint = optstate.Checkpoint(**self.state)

    def step(self):
        losses = super().step()
        self.state["ema"].step(self.progress["step"])
        return losses

    def gathered(self):
        entries = self.state.items()
        return {k: of_all_ranks(v if isinstance(v, dict) else v.state_dict()) for k, v in entries}


def save_and_go_on_until_killed():
    titan = Titan(pp=2, tp=2)
    train(titan, "runs", 2)
    titan.step()
    expected = titan.gathered()
    others = {name: entry for name, entry in titan.state.items() if name != "model"}
    dcp.save(others | titan.state["model"].state_dict(), checkpoint_id="titan")
    if dist.get_rank() == 0:
        torch.save(expected, "expected.pt")
    die()


def resume():
    titan = Titan(pp=2, tp=2)
    train(titan, "runs", 3)
    assert_same(titan.gathered(), torch.load("expected.pt"))


def arrive_without_a_pipeline():
    titan = Titan(pp=1, tp=2)
    with on_another_mesh():
        train(titan, "runs", 3)
    assert_same(titan.gathered(), torch.load("expected.pt"))
    titan.step()

    model, *others = titan.state.items()
    with on_another_mesh():
        optstate.Checkpoint(**dict(others)).add(*model, key="").load("titan")
    assert_same(titan.gathered(), torch.load("expected.pt"))


def test_the_containers_resume_bit_for_bit_and_arrive_on_another_mesh():
    with pytest.raises(Killed):
        on_ranks(8, save_and_go_on_until_killed)
    on_ranks(8, resume)
    on_ranks(4, arrive_without_a_pipeline)
