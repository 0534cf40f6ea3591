"""Local tiers, by the method in docs/reference/performance.md.

usage: ./dev bench tiers [costs] [loss] [failures] [--rounds N] [--scale FRACTION] [--seconds N]
"""

import argparse
import logging
import mmap
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import optstate
import torch
import torch.distributed as dist
from peer import warm_free_memory

sys.path.append(str(Path(__file__).parents[1]))
import tiers_failures
from processes import on_ranks
from tiers_failures import RANKS, Gpt2, node

PART = 8 << 20


def seconds(action):
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    action()
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter() - start


def medians(rounds, **samples):
    """They take turns."""
    taken = [[take() for take in samples.values()] for _ in range(rounds)]
    return dict(zip(samples, map(statistics.median, zip(*taken, strict=True)), strict=True))


def costs(arguments, threads):
    """One process. The plain ways get as many threads as optstate."""
    run = Gpt2(arguments.scale)
    directory = optstate.CheckpointDirectory("one", local="node", durable_every=0)
    steps = iter(range(1, 10**6))
    save = lambda: directory.save(next(steps), run.checkpoint, max_threads=threads)  # noqa: E731
    save(), save()
    (file,) = sorted(Path("node").glob("*/step-*/rank-0.optstate"))[-1:]
    plain = os.open(shutil.copy(file, "plain"), os.O_RDONLY)
    size = os.fstat(plain).st_size
    twins = [(torch.zeros_like(t), t) for t in run.tensors()]
    used = torch.zeros(size, dtype=torch.uint8).numpy()
    torch.set_num_threads(threads)

    def read(*places):
        """Each place gets the next bytes of the file."""
        parts, at = [], 0
        for view in map(memoryview, places):
            parts += [([view[i : i + PART]], at + i) for i in range(0, len(view), PART)]
            at += len(view)
        with ThreadPoolExecutor(threads) as pool:
            assert sum(pool.map(lambda part: os.preadv(plain, *part), parts)) == size

    def read_alike():
        """As in a new process, where the weights have memory and the optimizer's state has none."""
        warm_free_memory()
        new = mmap.mmap(-1, size - size // 3, flags=mmap.MAP_PRIVATE)
        new.madvise(mmap.MADV_HUGEPAGE)
        return seconds(partial(read, used[: size // 3], new))

    def resume(is_fresh):
        run.forget() if is_fresh else None
        warm_free_memory()
        taken = seconds(partial(directory.resume, run.checkpoint, max_threads=threads))
        assert run.is_whole()
        return taken

    found = medians(
        arguments.rounds,
        copy=partial(seconds, lambda: [to.copy_(source) for to, source in twins]),
        save=partial(seconds, save),
        read=partial(seconds, partial(read, used)),
        read_alike=read_alike,
        resume=partial(resume, True),
        resume_live=partial(resume, False),
    )
    print(f"{size / 1e6:.0f} MB on {threads} thread(s)")
    for name, floor in (("save", "copy"), ("resume", "read_alike"), ("resume_live", "read")):
        ratio = found[name] / found[floor]
        print(f"  {name:12}{found[name]:7.3f} s, {floor:12}{found[floor]:7.3f} s: {ratio:.2f}")
    sys.stdout.flush()


def asking():
    options = {"every_steps": 10**9, "every_seconds": 3600, "on_signals": [signal.SIGTERM]}
    with optstate.CheckpointDirectory("asked", ranks=optstate.Ranks(), **options) as directory:
        start = time.thread_time()
        assert not any(directory.due(step) for step in range(1, 100_001))
        return (time.thread_time() - start) * 10


def on_nodes(durable_every=0):
    url = f"slow://{Path.cwd()}/four"
    options = {"ranks": optstate.Ranks(), "local": node(), "durable_every": durable_every}
    return optstate.CheckpointDirectory(url, **options)


def saving_on_nodes(arguments):
    run, steps = Gpt2(arguments.scale), iter(range(1, 10**6))
    with on_nodes() as directory:

        def save(call):
            taken = seconds(lambda: call(next(steps), run.checkpoint))
            directory.wait()
            return taken

        save(directory.save), save(directory.save_async)
        ways = {"save": directory.save, "save_async blocks": directory.save_async}
        return medians(arguments.rounds, **{name: partial(save, ways[name]) for name in ways})


def resuming_on_nodes(arguments):
    run = Gpt2(arguments.scale)
    run.forget()
    warm_free_memory() if dist.get_rank() == 0 else None
    held = []
    taken = seconds(lambda: held.append(on_nodes()) or held[0].resume(run.checkpoint))
    assert run.is_whole()
    return taken


def loss(arguments):
    def resume(*lost):
        for rank in lost:
            shutil.rmtree(node(rank))
        return on_ranks(RANKS, partial(resuming_on_nodes, arguments))[0]

    found = on_ranks(RANKS, partial(saving_on_nodes, arguments))[0]
    ways = {"resume": resume, "resume after losing a node": partial(resume, 1)}
    found |= medians(min(arguments.rounds, 3), **ways)
    found["resume from the store"] = resume(*range(RANKS))
    print(f"{RANKS} ranks, one replica, a store of 100 MB/s")
    for name, taken in found.items():
        print(f"  {name:28}{taken:7.3f} s")
    ratio = found["resume from the store"] / found["resume after losing a node"]
    print(f"  losing a node is {ratio:.1f} times as fast as the store")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["costs", "loss", "failures"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="of 1.5 GB; 1 needs 12 GB")
    parser.add_argument("--seconds", type=float, default=120, help="for each failing trainer")
    arguments = parser.parse_args()
    warnings.showwarning = lambda *_: None
    warnings.filterwarnings = lambda *_, **__: None  # on_ranks would make them errors.
    logging.disable(logging.WARNING)
    torch.optim.AdamW([torch.zeros(1)])  # Its imports take seconds, which the ranks then inherit.
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            os.chdir(folder)
            if part == "costs":
                for threads in sorted({1, len(os.sched_getaffinity(0))}):
                    on_ranks(1, partial(costs, arguments, threads))
                    shutil.rmtree("node"), shutil.rmtree("one")
                print(f"due() on {RANKS} ranks: {max(on_ranks(RANKS, asking)):.2f} microseconds")
            else:
                {"loss": loss, "failures": tiers_failures.compare}[part](arguments)


if __name__ == "__main__":
    main()
