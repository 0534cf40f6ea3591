"""What the tests of real meshes share."""

import contextlib
import warnings

import optstate
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

LAYERS = 4


def whole(value):
    """A copy with each DTensor gathered. All the ranks of its mesh must ask."""
    if isinstance(value, DTensor):
        return value.detach().full_tensor().clone()
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def of_all_ranks(by_name):
    dicts = [None] * dist.get_world_size()
    dist.all_gather_object(dicts, whole(by_name))
    return {name: value for each in dicts for name, value in each.items()}


def mesh_of(**sizes):
    return dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Layers(nn.ModuleDict):
    """Some of a model's layers. Each has a loss of its own, so stages need not talk."""

    def __init__(self, numbers=range(LAYERS), mesh=None, seed=0):
        super().__init__()
        for i in numbers:
            torch.manual_seed(100 * seed + i)
            self[str(i)] = layer = nn.Linear(3, 6)
            if mesh is not None and "tp" in mesh.mesh_dim_names:
                parallelize_module(layer, mesh["tp"], ColwiseParallel())
            if mesh is not None:
                fully_shard(layer, mesh=mesh["dp"])

    def backward(self):
        for layer in self.values():
            layer(torch.ones(1, 3)).square().sum().backward()


def optimizer_state(modules, optimizers):
    names = {p: name for module in modules for name, p in module.named_parameters()}
    return {
        names[p]: {**each.state.get(p, {}), "lr": group["lr"]}
        for each in optimizers
        for group in each.param_groups
        for p in group["params"]
    }


@contextlib.contextmanager
def on_another_mesh():
    """Each rank had its own global generators, which then stay as they are."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "optstate: .*global random generators")
        yield


def refused(text, call, *arguments, **options):
    with pytest.raises(optstate.Error, match=text):
        call(*arguments, **options)
