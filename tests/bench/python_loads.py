"""What a Python load costs beside its bytes: time on a large heap, and memory for modules.

usage: ./dev run python tests/bench/python_loads.py
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optstate
import torch


class LoadsItself(torch.optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state)


def tiny_load(path):
    items = {"step": 1, "average": torch.ones(4)}
    checkpoint = optstate.Checkpoint().add("model", torch.nn.Linear(4, 4)).add("items", items)
    checkpoint.save(path)
    heap = []
    for objects in (0, 5_000_000):
        heap += [[] for _ in range(objects)]
        times = []
        for _ in range(21):
            start = time.perf_counter()
            checkpoint.load(path)
            times.append(time.perf_counter() - start)
        print(f"tiny load, {objects:,} more objects: {statistics.median(times) * 1e3:.2f} ms")


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def large_run(path, cls, is_saving):
    """A model of 128 MiB, with twice as much in its optimizer."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8)))
    optimizer = {"stock": torch.optim.AdamW, "own": LoadsItself}[cls](model.named_parameters())
    checkpoint = optstate.Checkpoint().add("model", model).add("optimizer", optimizer)
    if is_saving:
        model(torch.ones(2048)).sum().backward()
        optimizer.step()
        return checkpoint.save(path)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = mebibytes("VmRSS")
    checkpoint.load(path)
    state = sum(t.nbytes for fields in optimizer.state.values() for t in fields.values()) / 2**20
    print(f"{cls} load_state_dict: {mebibytes('VmHWM') - before - state:.0f} MiB beyond the state")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(large_run(*sys.argv[1:], is_saving=False))
    with tempfile.TemporaryDirectory() as folder:
        for cls in ("stock", "own"):
            large_run(f"{folder}/large", cls, is_saving=True)
            subprocess.run([sys.executable, __file__, f"{folder}/large", cls], check=True)
        tiny_load(f"{folder}/tiny")
