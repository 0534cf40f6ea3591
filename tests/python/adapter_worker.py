"""One rank of test_trainable_only.py."""

import sys
from pathlib import Path

import optstate
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(Path(__file__).parents[1]))
from common import assert_same  # noqa: E402
from test_trainable_only import Adapted, Run  # noqa: E402


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
wrappers = {"replicas": DistributedDataParallel, "shards": lambda m: fully_shard(m, mesh=mesh)}
for name, wrap in wrappers.items():
    source, target = Run(wrap(Adapted())), Run(wrap(Adapted()))
    state = source.train()
    source.checkpoint.global_generators = target.checkpoint.global_generators = False
    source.checkpoint.save(name, ranks=optstate.Ranks())
    weight = whole(next(t for key, t in state.items() if key.endswith("up.weight")))
    if dist.get_rank() == 0:
        torch.save(weight, f"{name}.pt")
        assert sum(file.stat().st_size for file in Path(name).iterdir()) < 256 * 64 * 4
    target.checkpoint.load(name, ranks=optstate.Ranks())
    assert_same(*({k: whole(t) for k, t in run.train().items()} for run in (source, target)))
dist.destroy_process_group()
