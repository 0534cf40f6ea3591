"""One rank of a measurement over DTensors, under torchrun. run.py drives it.

usage: sharded_peer.py save|load-rows|load-columns optstate|dcp DIRECTORY
"""

import os
import sys
import time

import optstate
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peer import shapes_of, warm_free_memory
from torch.distributed.tensor import Shard, empty, init_device_mesh


def main(operation, peer, directory):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    params = {}
    for i, shape in enumerate(shapes_of("gpt2")):
        placement = Shard(len(shape) - 1 if operation.endswith("columns") else 0)
        params[f"p{i}"] = empty(shape, device_mesh=mesh, placements=[placement], requires_grad=True)
    optimizer = torch.optim.AdamW(params.items())
    if operation == "save" or peer == "dcp":  # DCP loads only into state that exists.
        for p in params.values():
            moments = {key: torch.empty_like(p) for key in ("exp_avg", "exp_avg_sq")}
            for moment in moments.values():
                moment.to_local().uniform_()
            optimizer.state[p] = {"step": torch.tensor(1.0), **moments}
    ranks = optstate.Ranks()
    if dist.get_rank() == 0:
        warm_free_memory()
    dist.barrier()
    start = time.perf_counter()
    if peer == "optstate":
        (optstate.save if operation == "save" else optstate.load)(directory, optimizer, ranks=ranks)
    else:
        (dcp.save if operation == "save" else dcp.load)(
            optimizer.state_dict(), checkpoint_id=directory
        )
    dist.barrier()
    if dist.get_rank() == 0:
        print(time.perf_counter() - start, 0, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
