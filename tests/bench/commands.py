"""The commands that read whole checkpoints, beside a plain read. See docs/reference/performance.md.

usage: ./dev bench commands
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
MAKE_RUN = """
import sys, optstate, peer, torch
model = torch.nn.ParameterList(torch.randn(shape) for shape in peer.shapes_of("gpt2"))
optimizer = torch.optim.AdamW(model.parameters())
with optstate.CheckpointDirectory(sys.argv[1]) as directory:
    for step in range(3):
        peer.fill_state(optimizer, list(model))
        directory.save(step, optstate.Checkpoint(model=model, optimizer=optimizer))
        for param in model:
            param.data += 1
"""


def measured(*command):
    """Seconds, and the peak of memory in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == ("diff" in command)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def set_cache(files, cache):
    for path in files:
        with path.open("rb", buffering=0) as file:
            if cache == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cache == "warm" and file.read(1 << 20):
                pass


def main(programs, folder):
    subprocess.run([sys.executable, "-c", MAKE_RUN, folder], cwd=Path(__file__).parent, check=True)
    files = sorted(folder.glob("step-*"))
    program, mean = programs / "optstate", folder / "mean.optstate"
    cases = {  # With the number of checkpoints' worth that each reads.
        "history": (3, "history", folder),
        "inspect --stats": (1, "inspect", "--stats", files[0]),
        "diff": (2, "diff", *files[:2]),
        "average": (1, "average", *files, "--key", "model", "-o", mean),
    }
    start_up = [measured(program, "--version") for _ in range(ROUNDS)]
    idle_seconds, idle_memory = map(statistics.median, zip(*start_up, strict=True))
    print(f"the program itself: {idle_seconds:.2f} s, {idle_memory:.0f} MiB")

    def limit(operation, file, *way):
        command = [programs / "bench_limit", operation, file, *way]
        return float(subprocess.check_output(command).split()[0])

    for cache, way in (("warm", ("1", "buffered")), ("cold", ("2", "direct"))):
        for name, (count, *arguments) in cases.items():
            samples = []
            for _ in range(ROUNDS if cache == "warm" else 3):
                mean.unlink(missing_ok=True)  # The limit replaces no file either.
                set_cache(files, cache)
                plain = count * limit("reread" if cache == "warm" else "read", files[0], *way)
                set_cache(files, cache)
                seconds, memory = measured(program, *arguments)
                if name == "average":
                    plain += limit("write", mean, "2", "direct")
                samples.append((seconds - idle_seconds, plain, memory - idle_memory))
            seconds, plain, memory = map(statistics.median, zip(*samples, strict=True))
            print(f"{cache} {name}: {seconds:.2f} s, plain {plain:.2f} s, {memory:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=Path(sys.argv[1]).parent) as scratch:
        main(Path(sys.argv[1]), Path(scratch))
