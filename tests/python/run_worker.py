"""One of three ranks of test_whole_run.py. Each has random streams of its own."""

import sys
import warnings
from pathlib import Path

import optstate
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(Path(__file__).parents[1]))
from common import assert_same  # noqa: E402
from test_whole_run import Run, net  # noqa: E402


def resumes(name, wrap, accumulation, batches):
    run = Run(wrap(net()), accumulation)
    run.train(batches)
    run.checkpoint.save(name, ranks=ranks)
    expected = run.train(5)
    run = Run(wrap(net()), accumulation)
    run.checkpoint.load(name, ranks=ranks)
    local = lambda tensors: [getattr(t, "_local_tensor", t) for t in tensors]  # noqa: E731
    assert_same(local(run.train(5)), local(expected))
    return run


warnings.filterwarnings("error", "optstate: ")
dist.init_process_group("gloo")
rank, ranks, mesh = dist.get_rank(), optstate.Ranks(), dist.init_device_mesh("cpu", (3,))
torch.manual_seed(rank)

run = Run(DistributedDataParallel(net()))
with pytest.raises(optstate.Error, match="several ranks save to this path"):
    run.checkpoint.save("shared")

for batches in (0, 1, 4):
    resumes(f"replicas-{batches}", DistributedDataParallel, 1, batches)
resumes("accumulating", DistributedDataParallel, 3, 4)
resumes("shards", lambda model: fully_shard(model, mesh=mesh), 3, 4)

accumulating = Run(DistributedDataParallel(net()), accumulation=3)
accumulating.checkpoint = optstate.Checkpoint(
    model=accumulating.model, optimizer=accumulating.optimizer
)
with accumulating.model.no_sync():
    accumulating.train(1)
if rank == 0:
    accumulating.checkpoint.save("own-gradients")
dist.barrier()
if rank > 0:
    with pytest.raises(optstate.Error, match="gradients.*was saved by rank 0 of 3"):
        accumulating.checkpoint.load("own-gradients")

unsynced = Run(fully_shard(net(), mesh=mesh), accumulation=3)
unsynced.model.set_requires_gradient_sync(False)
unsynced.train(1)
unsynced.checkpoint.save("unsynced")
with pytest.raises(optstate.Error, match="unsynced_gradients: were in FSDP"):
    unsynced.checkpoint.load("unsynced")

with_loader = optstate.Checkpoint(order=torch.Generator())
if rank == 0:
    run.checkpoint.save("first")
    with_loader.save("loader")
dist.barrier()
if rank == 0:
    run.checkpoint.load("first")
    with_loader.load("loader")
else:
    before = torch.get_rng_state()
    with pytest.warns(match="no global random generators for this rank"):
        run.checkpoint.load("first")
    assert_same(torch.get_rng_state(), before)
    with pytest.raises(optstate.Error, match=f"order: was saved by rank 0 of 3.* rank {rank} of 3"):
        with_loader.load("loader")

dist.barrier()
print("rank passed")
dist.destroy_process_group()
