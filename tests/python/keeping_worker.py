"""One of two ranks of test_keeping.py."""

import math

import optstate
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(8, 8), mesh=dist.init_device_mesh("cpu", (2,)))
checkpoint = optstate.Checkpoint(model=model)
with optstate.CheckpointDirectory("run", keep_last=1, ranks=optstate.Ranks()) as directory:
    directory.save(1, checkpoint)
    if dist.get_rank() == 1:
        model.weight.detach().to_local()[0, 0] = math.nan
    for step in range(1, 7):
        directory.save(step, checkpoint)
    with pytest.warns(match="not finite"):
        resumed = directory.resume(checkpoint)
    assert (resumed.step, list(resumed.skipped)) == (1, [6, 5, 2])
    assert model.weight.full_tensor().isfinite().all()
    directory.remove(6)
    assert directory.steps() == [1, 2, 5]
print("rank passed")
dist.destroy_process_group()
