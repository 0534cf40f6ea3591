"""A small real trainer, and what can happen to its local folders."""

import hashlib
import shutil
from datetime import timedelta
from pathlib import Path

import optstate
import torch
import torch.distributed as dist
import torch.distributed.checkpoint  # FSDP would import it in each forked rank.
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

torch.optim.AdamW([torch.zeros(1)])  # Its imports take seconds, which forked ranks then inherit.


class Job:
    def __init__(self, wrap="fsdp", width=48):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 8)]
        self.model, self.width = torch.nn.Sequential(*layers), width
        if dist.is_initialized() and wrap == "fsdp":
            fully_shard(self.model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        elif dist.is_initialized():
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        torch.manual_seed(1 + rank())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.checkpoint = optstate.Checkpoint(
            model=self.model, optimizer=self.optimizer, scheduler=self.scheduler
        )

    @property
    def step(self):
        return self.scheduler.last_epoch

    def train(self, directory=None, until=None, save="save"):
        """One step by default. Returns the digest after each."""
        digests = {}
        for _ in range(self.step, self.step + 1 if until is None else until):
            self.model(torch.randn(4, self.width)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            digests[self.step] = self.digest()
            if directory is not None:
                getattr(directory, save)(self.step, self.checkpoint)
        return digests

    def digest(self):
        states = [self.optimizer.state[p] for p in self.model.parameters()]
        tensors = [*self.model.parameters(), torch.get_rng_state()]
        tensors += [state[key] for state in states for key in sorted(state)]
        own = (t.to_local() if isinstance(t, DTensor) else t for t in tensors)
        return hashlib.sha1(b"".join(t.detach().numpy().tobytes() for t in own)).hexdigest()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def directory(nodes="abcd", path="run", **options):
    """Each letter is the node of one rank."""
    ranks = optstate.Ranks(timeout=timedelta(seconds=60)) if dist.is_initialized() else None
    return optstate.CheckpointDirectory(path, ranks=ranks, local=nodes[rank()], **options)


def local_files(node, step="*", name="rank-*"):
    pattern = step if step == "*" else f"{step:09}"
    return sorted(Path(node).glob(f"optstate-*/step-{pattern}.*/{name}.optstate"))


def local_steps(node):
    return sorted({int(file.parent.name[5:14]) for file in local_files(node)})


def wipe(*nodes):
    for node in nodes:
        shutil.rmtree(node, ignore_errors=True)


def spoil(file, at=-4090):
    """By default, a bit of a tensor."""
    with open(file, "r+b") as opened:
        opened.seek(at, 2 if at < 0 else 0)
        byte = opened.read(1)[0]
        opened.seek(-1, 1)
        opened.write(bytes([byte ^ 1]))
