"""Peak extra memory of DCP with many small values.

usage: ./dev run python tests/bench/dcp_memory.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optstate
import torch
from python_loads import mebibytes


def parameters(is_trained):
    model = torch.nn.ParameterList(torch.ones(16) for _ in range(20_000))
    optimizer = torch.optim.AdamW(model.named_parameters())
    if is_trained:
        for parameter in model:
            parameter.grad = torch.ones(16)
        optimizer.step()
        optimizer.zero_grad()
    return optstate.Checkpoint().add("model", model).add("optimizer", optimizer)


def integers(is_trained):
    counts = {i: i for i in range(100_000 * is_trained)}
    return optstate.Checkpoint().add("seen", {"counts": counts})


WORKLOADS = {"20,000 parameters with AdamW": parameters, "100,000 integers": integers}


def measure(workload, action, path):
    checkpoint = WORKLOADS[workload](is_trained=action == "save")
    Path("/proc/self/clear_refs").write_text("5")
    before, start = mebibytes("VmRSS"), time.perf_counter()
    checkpoint.save(path, format="dcp") if action == "save" else checkpoint.load(path)
    seconds = time.perf_counter() - start
    print(f"{workload}, {action}: {mebibytes('VmHWM') - before:.0f} MiB, {seconds:.1f} s")


if __name__ == "__main__" and sys.argv[1:]:
    measure(*sys.argv[1:])
elif __name__ == "__main__":
    for workload in WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            for action in ("save", "load"):  # Each in a process that has freed nothing yet.
                subprocess.run([sys.executable, __file__, workload, action, folder], check=True)
