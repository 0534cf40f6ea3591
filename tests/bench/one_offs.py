"""Two figures that need no peer: a generated header's compile time, and convert's memory.

usage: ./dev run python tests/bench/one_offs.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build/bin"
MAKE_5_GB = """
import torch
torch.save({f"w{i}": torch.full((250_000_000,), i + 0.5) for i in range(5)}, "in.pt")
"""
CHECK_5_GB = """
import torch
result = torch.load("out.pt", weights_only=True, mmap=True)
assert all(result[f"w{i}"][::1000].eq(i + 0.5).all() for i in range(5))
"""


def cost(*command):
    """CPU seconds and peak MiB."""
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def header_time():
    subprocess.run([BIN / "optstatec", ROOT / "schema/optimizers/adamw.fbs"], check=True)
    folders = [ROOT / "include", ROOT / ".deps/include"]
    folders.append(folders[1] / "torch/csrc/api/include")
    folders.append(BIN.parent / "generated")
    flags = ["-std=c++20", "-O2", "-c", "test.cpp", *(f"-I{folder}" for folder in folders)]
    for extra in ("", '#include "adamw.hpp"\n'):
        Path("test.cpp").write_text("#include <ATen/core/Tensor.h>\n" + extra)
        seconds = statistics.median(cost("g++", *flags)[0] for _ in range(3))
        print(f"Tensor.h{' and a generated header' if extra else ''}: {seconds:.1f} s")


def convert_memory():
    subprocess.run([sys.executable, "-c", MAKE_5_GB], check=True)
    chain = ["in.pt", "a.optstate", "b.safetensors", "out.pt"]
    for source, target in zip(chain, chain[1:], strict=False):
        start = time.perf_counter()
        peak = cost(BIN / "optstate", "convert", source, target)[1]
        print(f"{source} to {target}: {peak:.0f} MiB, {time.perf_counter() - start:.0f} s")
        os.remove(source)
    subprocess.run([sys.executable, "-c", CHECK_5_GB], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=BIN.parent) as folder:
        os.chdir(folder)
        header_time()
        convert_memory()
