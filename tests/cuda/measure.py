"""Measures saves, warm loads and steps beside an overlapped save, and prints each as it is known.

usage: measure.py cuda|cpu FOLDER

On a GPU, the run is a transformer of GPT-2 medium's size with AdamW. On the CPU it is a small one,
which only shows that this program works.
"""

import gc
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress

import optstate
import safetensors.torch
import torch
from torch import nn

DEVICE = sys.argv[1]
IS_GPU = DEVICE == "cuda"
WIDTH, LAYERS, TOKENS = (1024, 24, (16, 1024)) if IS_GPU else (256, 4, (1, 32))
ROUNDS = 5 if IS_GPU else 2
TARGET = 0.85
settle = getattr(torch, DEVICE).synchronize


class Run:
    def __init__(self):
        with torch.device(DEVICE):
            options = {"dropout": 0, "batch_first": True, "norm_first": True}
            shape = (WIDTH, WIDTH // 64, 4 * WIDTH)
            blocks = (nn.TransformerEncoderLayer(*shape, **options) for _ in range(LAYERS))
            self.model = nn.Sequential(nn.Embedding(49 * WIDTH, WIDTH), *blocks)
            self.tokens = torch.randint(49 * WIDTH, TOKENS)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.checkpoint = optstate.Checkpoint(model=self.model, optimizer=self.optimizer)

    def step(self):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=IS_GPU):
            self.model(self.tokens).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self):
        states = self.optimizer.state_dict()["state"].items()
        moments = {f"{i}/{key}": t for i, state in states for key, t in state.items()}
        return self.model.state_dict() | moments

    def save(self, path):
        if path.endswith(".optstate"):
            return self.checkpoint.save(path)
        if path.endswith(".pt"):
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], path)
        else:
            safetensors.torch.save_file(self.tensors(), path)
        with open(path, "rb") as file:  # optstate's is durable too.
            return os.fsync(file.fileno())

    def load(self, path, **options):
        if path.endswith(".optstate"):
            self.checkpoint.load(path, **options)
            return
        if path.endswith(".pt"):
            weights, state = torch.load(path, **options)
        else:
            weights, state = safetensors.torch.load_file(path, DEVICE), self.optimizer.state_dict()
            for name in [name for name in weights if "/" in name]:
                index, key = name.split("/")
                state["state"].setdefault(int(index), {})[key] = weights.pop(name)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


def seconds_of(action, *arguments, **options):
    settle()
    start = time.perf_counter()
    action(*arguments, **options)
    settle()
    return time.perf_counter() - start


def pinned_copy_seconds(size):
    here = torch.ones(size, dtype=torch.uint8, pin_memory=IS_GPU)
    there = here.to(DEVICE, copy=True)
    return min(seconds_of(there.copy_, here, non_blocking=True) for _ in range(ROUNDS))


def read_through(path):
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 24):
            pass


def measure_loads(source, size):
    def show(name, seconds):
        share = floor / seconds
        print(f"  {name:34}{seconds:7.3f} s {size / seconds / 1e9:6.1f} GB/s {share:6.0%} of it")

    print("warm load")
    floor = pinned_copy_seconds(size)
    show("a copy from pinned memory" if IS_GPU else "a copy", floor)
    target, expected, times = Run(), source.tensors(), {}
    for name, path, is_fresh, options in [
        ("optstate", "run.optstate", True, {}),
        ("optstate, over live state", "run.optstate", False, {}),
        ("optstate, with no checksums", "run.optstate", True, {"verify_payload": False}),
        ("torch.load", "run.pt", True, {}),
        ("torch.load, mapped", "run.pt", True, {"mmap": True, "map_location": "cpu"}),
        ("safetensors", "run.safetensors", True, {}),
    ]:
        read_through(path)
        samples = []
        for _ in range(ROUNDS):
            if is_fresh:
                target.optimizer.state.clear()
            for tensor in target.tensors().values():
                tensor.zero_()
            samples.append(seconds_of(target.load, path, **options))
        assert all(t.equal(expected[key]) for key, t in target.tensors().items()), name
        assert len(target.tensors()) == len(expected), name
        times[name] = statistics.median(samples)
        show(name, times[name])
        print(f"    the first of them took {samples[0]:.3f} s")
    if IS_GPU:
        verdict = "met" if floor / times["optstate"] >= TARGET else "MISSED"
        print(f"  The target is {TARGET:.0%} of the pinned copy: {verdict}")


def measure_steps(run):
    """Two steps, since an overlapped save may hold up the first one's update, or slow the next."""

    def sample(options):
        gc.collect()
        settle()
        if IS_GPU:
            torch.cuda.reset_peak_memory_stats()
        start, cpu = time.perf_counter(), time.process_time()
        pending = None if options is None else run.checkpoint.save_async("async", **options)
        call = time.perf_counter() - start
        run.step()
        first = (settle(), time.perf_counter() - start)[1]
        cores = (time.process_time() - cpu) / first
        second = seconds_of(run.step)
        if pending:
            pending.cancel()  # The disk may be slow, and is not what this measures.
            with suppress(optstate.Error):
                pending.wait()
        return call, first, second, cores, torch.cuda.max_memory_allocated() if IS_GPU else 0

    print("steps beside a save: the call, it and a step, the next step, busy cores, device peak")
    for name, options in [("no save", None), ("save_async", {}), ("overlap", {"overlap": True})]:
        sample(options)  # It takes the memory that later saves reuse.
        columns = zip(*(sample(options) for _ in range(3)), strict=True)
        call, first, second, cores, peak = map(statistics.median, columns)
        times = "".join(f"{1000 * seconds:9.1f} ms" for seconds in (call, first, second))
        print(f"  {name:12}{times}{cores:7.1f}{peak / 2**20:9.0f} MiB")


def main():
    run = Run()
    run.step()
    size = sum(tensor.nbytes for tensor in run.tensors().values())
    print(f"{size / 1e9:.2f} GB of weights and state on", "the GPU" if IS_GPU else "the CPU")
    print("durable save")
    for name, path in [
        ("optstate", "run.optstate"),
        ("torch.save", "run.pt"),
        ("safetensors", "run.safetensors"),
    ]:
        print(f"  {name:34}{seconds_of(run.save, path):7.3f} s")
    measure_loads(run, size)
    measure_steps(run)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as folder:
        os.chdir(folder)
        main()
