"""A trainer whose nodes fail, and the share of its time that goes into steps that it keeps."""

import math
import os
import random
import shutil
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import optstate
import slow_store
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peer import shapes_of
from processes import Killed, on_ranks
from torch.distributed.tensor import DTensor, Shard, ones

RANKS = 4
STEP_SECONDS = 0.4  # It sleeps, as a host does while its accelerator works.
MEAN_LIFE = 10


def node(rank=None):
    return f"node-{dist.get_rank() if rank is None else rank}"


class Gpt2:
    """Weights and AdamW's state, sharded if there are ranks."""

    def __init__(self, scale):
        make = torch.ones
        if dist.is_initialized():
            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            make = partial(ones, device_mesh=mesh, placements=[Shard(0)])
        shapes = [(max(int(rows * scale), 8), *rest) for rows, *rest in shapes_of("gpt2")]
        self.model = torch.nn.ParameterList(map(make, shapes))
        self.optimizer = torch.optim.AdamW(self.model.named_parameters())
        for param in self.model:
            moments = {key: make(param.shape) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[param] = {"step": torch.tensor(1.0), **moments}
        self.checkpoint = optstate.Checkpoint(model=self.model, optimizer=self.optimizer)

    def tensors(self):
        moments = [t for state in self.optimizer.state.values() for t in state.values() if t.ndim]
        every = (t.detach() for t in (*self.model, *moments))
        return [t.to_local() if isinstance(t, DTensor) else t for t in every]

    def forget(self):
        """As in a new process."""
        self.optimizer.state.clear()
        for tensor in self.tensors():
            tensor.zero_()

    def is_whole(self):
        tensors = self.tensors()
        return len(tensors) == 3 * len(self.model) and all(t.min() == 1 for t in tensors)

    def mark(self):
        """An element that the steps count up in, by which a resume is checked."""
        return self.tensors()[0].view(-1)[:1]


class Directory:
    def __init__(self, url, run, every, has_tiers):
        tiers = {"local": node(), "durable_every": 4 * every} if has_tiers else {}
        options = {"ranks": optstate.Ranks(), "every_steps": 1 if has_tiers else every, **tiers}
        self.directory, self.run = optstate.CheckpointDirectory(url, **options), run

    def resume(self):
        return self.directory.resume(self.run.checkpoint).step or 0

    def after(self, step):
        if self.directory.due(step):
            self.directory.save_async(step, self.run.checkpoint)


class Dcp:
    def __init__(self, url, run, every):
        self.url, self.every, self.saving = url, every, None
        self.state = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
        self.group = dist.new_group(backend="gloo")

    def resume(self):
        whole = Path(self.url.removeprefix("slow://")).glob("*/.metadata")
        step = max((int(file.parent.name) for file in whole), default=0)
        if step:
            dcp.load(self.state, checkpoint_id=f"{self.url}/{step}")
        return step

    def after(self, step):
        if step % self.every == 0:
            self.saving.result() if self.saving else None
            where = {"checkpoint_id": f"{self.url}/{step}", "process_group": self.group}
            self.saving = dcp.async_save(self.state, **where)


def train(make_saver, scale, dies_at):
    kill = partial(os.kill, os.getpid(), signal.SIGKILL)
    threading.Timer(dies_at - time.monotonic(), kill).start()
    with suppress(RuntimeError, optstate.Error):  # Another rank has died a moment sooner.
        run = Gpt2(scale)
        saver = make_saver(f"slow://{Path.cwd()}/store", run)
        step = saver.resume()
        if run.mark() != 1 + step:
            Path("wrong").touch()
        while True:
            time.sleep(STEP_SECONDS)
            dist.barrier()
            run.mark().add_(1)
            step += 1
            if dist.get_rank() == 0:
                Path(f"reached-{dies_at}-{step}").touch()
            saver.after(step)
    if time.monotonic() < dies_at - 0.5:
        Path("wrong").touch()
    time.sleep(3600)


def useful_share(make_saver, scale, lives):
    start = time.monotonic()
    for number, life in enumerate(lives):
        dies_at = time.monotonic() + life
        with suppress(Killed):
            on_ranks(RANKS, partial(train, make_saver, scale, dies_at))
        shutil.rmtree(node(number % RANKS), ignore_errors=True)
        slow_store.reset()
    assert not Path("wrong").exists(), "a trainer failed by itself, or resumed another state"
    kept = max(int(file.name.split("-")[2]) for file in Path().glob(f"reached-{dies_at}-*"))
    return kept * STEP_SECONDS / (time.monotonic() - start)


def compare(arguments):
    scale = arguments.scale / 10
    size = 12 * scale * sum(map(math.prod, shapes_of("gpt2")))
    every = math.ceil(1.25 * size / slow_store.RATE / STEP_SECONDS)  # As often as the store allows.
    chance = random.Random(0)
    count = max(2, round(arguments.seconds / MEAN_LIFE))
    lives = [MEAN_LIFE * chance.uniform(0.7, 1.3) for _ in range(count)]
    print(f"{size / 1e6:.0f} MB, {STEP_SECONDS} s a step, {count} lives of about {MEAN_LIFE} s")
    savers = {
        "with tiers, every step": partial(Directory, every=every, has_tiers=True),
        f"without, every {every} steps": partial(Directory, every=every, has_tiers=False),
        f"DCP's async_save, every {every} steps": partial(Dcp, every=every),
    }
    for number, (name, make_saver) in enumerate(savers.items()):
        os.mkdir(str(number))
        os.chdir(str(number))
        print(f"  {name:34}{useful_share(make_saver, scale, lives):5.0%} useful", flush=True)
        os.chdir("..")
