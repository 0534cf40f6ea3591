"""Run by test_wrappers.py under torchrun, first with "save" and then with "resume"."""

import sys
from pathlib import Path

import optstate
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

sys.path.insert(0, str(Path(__file__).parents[1]))
from common import assert_same  # noqa: E402

ZERO_FORMS = ("wrapper", "inner", "named")


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 2))


class ZeroRun:
    """Every rank has the same gradients, so the result does not depend on their number."""

    def __init__(self, form="wrapper"):
        self.model = make_model()
        named = dict(self.model.named_parameters())
        group = {"params": list(named.values())}
        if form == "named":
            group["param_names"], named = list(named), None
        self.zero = ZeroRedundancyOptimizer([group], torch.optim.Adam, lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.zero, 0.5)
        entry = self.zero.optim if form == "inner" else self.zero
        self.checkpoint = (
            optstate.Checkpoint().add("model", self.model).add("scheduler", self.scheduler)
        )
        self.checkpoint.add("optimizer", entry, named)
        self.ranks = optstate.Ranks() if form == "inner" else None

    def train(self):
        for _ in range(3):
            self.model.zero_grad()
            self.model(torch.ones(4)).sin().sum().backward()
            self.zero.step()
            self.scheduler.step()
        return self.model.state_dict()


def evaluated_fsdp(seed):
    model = fully_shard(
        make_model(seed), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),))
    )
    with torch.no_grad():
        model(torch.ones(4))
    return model, optstate.Checkpoint().add("model", model)


def save():
    evaluated_fsdp(0)[1].save("fsdp")
    for form in ZERO_FORMS:
        run = ZeroRun(form)
        run.train()
        run.checkpoint.save(f"zero-{form}", ranks=run.ranks)
    replicas = optstate.Checkpoint().add("model", nn.parallel.DistributedDataParallel(make_model()))
    with pytest.warns(UserWarning, match="each rank has its own rng"):
        replicas.add("rng", torch.default_generator).save(f"ddp-{dist.get_rank()}")


def resume():
    model, checkpoint = evaluated_fsdp(1)
    checkpoint.load("fsdp")
    whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    assert_same(whole, dict(make_model(0).state_dict()))
    unbroken = ZeroRun()
    unbroken.train()
    expected = unbroken.train()
    for form in ZERO_FORMS:
        run = ZeroRun(form)
        run.checkpoint.load(f"zero-{form}", ranks=run.ranks)
        assert_same(run.train(), expected)


dist.init_process_group("gloo")
{"save": save, "resume": resume}[sys.argv[1]]()
dist.barrier()
print("rank passed")
dist.destroy_process_group()
