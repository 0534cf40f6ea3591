"""Pre-trains a small Llama with pipeline, data and tensor parallelism, and resumes on any mesh.

    torchrun --standalone --nproc-per-node 8 pretrain_llama.py runs --steps 10 --pp 2 --tp 2
    torchrun --standalone --nproc-per-node 4 pretrain_llama.py runs --steps 20 --pp 1 --tp 2

It runs on CPU processes. On GPUs, use the "nccl" backend and a "cuda" mesh.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import optstate
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

VOCABULARY, WIDTH, HEAD, LAYERS, LENGTH = 32, 16, 4, 4, 8
MICROBATCHES = 2  # Of one sequence each.


def rotated(x: Tensor) -> Tensor:
    angles = torch.outer(torch.arange(LENGTH), 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD))
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.o(heads.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        x = x + self.down(functional.silu(self.gate(h)) * self.up(h))
        return x


class Stage(nn.Module):
    """Some layers of the model, under the names that they have in the whole."""

    def __init__(self, index: int, count: int) -> None:
        super().__init__()
        torch.manual_seed(index)
        own = range(index * LAYERS // count, (index + 1) * LAYERS // count)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH) if index == 0 else nn.Identity()
        self.layers = nn.ModuleDict({str(i): Block() for i in own})
        is_last = index == count - 1
        self.norm = nn.RMSNorm(WIDTH) if is_last else nn.Identity()
        self.output = nn.Linear(WIDTH, VOCABULARY, bias=False) if is_last else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for layer in self.layers.values():
            x = layer(x)
        x = self.output(self.norm(x))
        return x


def sharded(stage: Stage, mesh: DeviceMesh) -> Stage:
    for layer in stage.layers.values():
        if mesh["tp"].size() > 1:
            plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
            parallelize_module(
                layer, mesh["tp"], plan | {"o": RowwiseParallel(), "down": RowwiseParallel()}
            )
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(stage, mesh=mesh["dp"])
    return stage


class Loader:
    """Rank r of n reads the batches r, r + n, r + 2n and so on."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.next = rank, size, rank

    def batch(self) -> Tensor:
        source = torch.Generator().manual_seed(self.next)
        self.next += self.size
        start = torch.randint(VOCABULARY, (MICROBATCHES, 1), generator=source)
        return (start + torch.arange(LENGTH + 1)) % VOCABULARY

    def state_dict(self) -> dict[str, int]:
        return {"next": self.next}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.next = state["next"]

    def deal(self, all_saved: Sequence[dict[str, int]]) -> dict[str, int]:
        """On another number of ranks, the run goes on from the first batch that nobody has read."""
        return {"next": min(state["next"] for state in all_saved) + self.rank}


def optimizers_for(stage: Stage) -> list[torch.optim.Optimizer]:
    matrices = [p for p in stage.layers.parameters() if p.ndim == 2]
    others = [p for p in stage.parameters() if not any(p is matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, lr=0.02, ns_steps=2), torch.optim.AdamW(others, lr=0.01)]


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Trainer:
    def __init__(self, pp: int, tp: int) -> None:
        shape = (pp, dist.get_world_size() // (pp * tp), tp)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))
        self.indices = range(mesh["pp"].get_local_rank(), 2 * pp, pp)  # Two stages on each rank.
        self.last_index = 2 * pp - 1
        self.stages = [sharded(Stage(i, 2 * pp), mesh) for i in self.indices]
        self.schedule = ScheduleInterleaved1F1B(
            [
                PipelineStage(stage, i, 2 * pp, torch.device("cpu"), group=mesh["pp"].get_group())
                for stage, i in zip(self.stages, self.indices, strict=True)
            ],
            MICROBATCHES,
            loss_of,
        )
        self.optimizers = [each for stage in self.stages for each in optimizers_for(stage)]
        self.schedulers = [torch.optim.lr_scheduler.LinearLR(each) for each in self.optimizers]
        self.ema = {name: p.detach().clone() for name, p in self.named_parameters().items()}
        self.loader = Loader(mesh["dp"].get_local_rank(), mesh["dp"].size())
        self.progress = {"step": 0}

        # Each list is one entry, so the checkpoint does not depend on which rank has which stage.
        self.checkpoint = optstate.Checkpoint(
            model=self.stages,
            optimizer=self.optimizers,
            scheduler=self.schedulers,
            ema=self.ema,
            progress=self.progress,
        )
        self.checkpoint.add("loader", self.loader, per=mesh["dp"], on_other_ranks=self.loader.deal)

    def named_parameters(self) -> dict[str, Any]:
        return {name: p for stage in self.stages for name, p in stage.named_parameters()}

    def step(self) -> list[Tensor]:
        """Returns the losses, which only the last stage has."""
        tokens = self.loader.batch()
        inputs = [tokens[:, :-1]] if 0 in self.indices else []
        targets = tokens[:, 1:] if self.last_index in self.indices else None
        losses: list[Tensor] = []
        self.schedule.step(*inputs, target=targets, losses=losses)
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        for name, param in self.named_parameters().items():
            self.ema[name].lerp_(param.detach(), 0.1)
        self.progress["step"] += 1
        return losses


def train(trainer: Trainer, folder: str, steps: int) -> None:
    with optstate.CheckpointDirectory(folder, ranks=optstate.Ranks()) as directory:
        directory.resume(trainer.checkpoint)
        while trainer.progress["step"] < steps:
            losses = trainer.step()
            if dist.get_rank() == dist.get_world_size() - 1:
                print(f"step {trainer.progress['step']}: loss {losses[0]:.3f}", flush=True)
            directory.save_async(trainer.progress["step"], trainer.checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--pp", type=int, default=1, choices=(1, 2))
    parser.add_argument("--tp", type=int, default=1, choices=(1, 2, 4))
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(Trainer(arguments.pp, arguments.tp), arguments.folder, arguments.steps)
    dist.destroy_process_group()
