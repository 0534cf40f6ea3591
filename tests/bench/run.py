"""Runs the benchmarks by the method in docs/reference/performance.md, and prints their medians."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
PEERS = {
    "optstate, Python": "optstate",
    "torch.save": "torch",
    "safetensors": "safetensors",
    "DCP": "dcp",
}


@dataclass
class Case:
    measure: str
    contender: str
    command: list
    file: Path
    cache: str = "warm"  # Or "cold", or "absent" for a save.
    samples: list = field(default_factory=list)
    timed_out: bool = False


def cases_for(workload, arguments, folder):
    stem = folder / workload.replace("*", "x")
    native, archive = Path(f"{stem}.optstate"), Path(f"{stem}.archive")
    cases = []

    def add(measure, contender, command, file, cache="warm"):
        cases.append(Case(f"{workload} {measure}", contender, command, file, cache))

    def cpp(measure, contender, operation, file=native, cache="warm"):
        command = [arguments.bin / "bench_contender", operation, workload, file, arguments.device]
        add(measure, contender, command, file, cache)

    def limit(measure, operation, cache="warm", ways=((1, "buffered"),)):
        for way in ways:
            add(
                measure,
                "limit",
                [arguments.bin / "bench_limit", operation, native, *way],
                native,
                cache,
            )

    def peers(measure, operation, cache="warm", names=PEERS):
        for name in names:
            file = Path(f"{stem}-peer.{PEERS[name]}")
            command = [sys.executable, HERE / "peer.py", operation, PEERS[name], workload, file]
            add(measure, name, [*command, arguments.device], file, cache)

    def python(measure, contender, operation, file, cache="warm"):
        command = [sys.executable, HERE / "peer.py", operation, "optstate", workload, file]
        add(measure, contender, [*command, arguments.device], file, cache)

    def typed(measure, contender, operation):
        add(measure, contender, [arguments.bin / "bench_typed", operation], native)

    both_ways = ((1, "buffered"), (2, "direct"))
    cpp("save", "optstate", "save", cache="absent")
    cpp("load warm", "optstate", "load")
    if workload.startswith("many"):
        cpp("flatten, match, rename", "optstate", "flatten")
        cpp("keyed()", "optstate", "keyed")
    if "*" in workload:
        return cases
    cpp("save", "libtorch", "save-libtorch", archive, "absent")
    whole = Path(f"{stem}.checkpoint")
    for which, operation in (("first", "save-checkpoint"), ("second", "save-again")):
        cpp("save", f"Checkpoint, {which}", operation, whole, "absent")
        python("save", f"Checkpoint, {which}, Python", operation, whole, "absent")
    peers("save", "save", "absent")
    limit("save", "write", ways=both_ways)
    cpp("load warm", "libtorch", "load-libtorch", archive)
    peers("load warm", "load")
    limit("load warm", "read")
    if arguments.device == "cpu":
        cpp("load warm", "floor", "load-floor")
        cpp("load warm", "optstate, from .pt", "load", Path(f"{stem}-peer.torch"))
    else:
        cpp("load warm", "pinned copy", "copy-pinned")
    if workload == "many":
        typed("step", "optstate", "step-by-option")
        typed("step", "optstate, params.numel", "step-by-total")
        typed("step", "by hand", "step-by-hand")
        for operation in ("snapshot", "validate", "flatten", "unflatten"):
            typed(operation, "optstate", operation)
        typed("flatten", "floor", "flat-build")
        typed("unflatten", "floor", "flat-read")
        return cases
    cpp("load warm after idling", "optstate", "load-idle")
    cpp("load warm after idling", "libtorch", "load-libtorch-idle", archive)
    cpp("load warm after idling", "floor", "load-floor-idle")
    cpp("in_place", "optstate", "load-in-place")
    limit("in_place", "reread")
    python("save a dict", "optstate", "save-dict", Path(f"{stem}.dict"), "absent")
    python("over live tensors", "optstate", "load-dict", Path(f"{stem}.dict"))
    python("over live tensors", "optstate, as a module", "load-module", Path(f"{stem}.dict"))
    cpp("map", "optstate", "load-map")
    cpp("map", "optstate, unchecked", "load-map-unchecked")
    limit("map", "hash")
    cpp("load and step", "optstate", "load-step")
    cpp("load and step", "optstate, map", "load-map-step")
    peers("load and step", "load-step", names=["safetensors"])
    cpp("load cold", "optstate", "load", cache="cold")
    cpp("load cold", "libtorch", "load-libtorch", archive, "cold")
    peers("load cold", "load", "cold", ["optstate, Python", "torch.save", "DCP"])
    limit("load cold", "read", "cold", both_ways)
    cpp("save_async stall", "optstate", "save-async", Path(f"{stem}.async"), "absent")
    cpp("save_async stall", "optstate, overlap", "save-overlap", Path(f"{stem}.async"), "absent")
    python("save_async stall", "Python, overlap", "save-overlap", Path(f"{stem}.async"), "absent")
    limit("save_async stall", "copy")
    return cases


def prepare(case):
    files = sorted(case.file.glob("*")) if case.file.is_dir() else [case.file]
    if case.cache == "absent":
        shutil.rmtree(case.file, ignore_errors=True)
        case.file.unlink(missing_ok=True)
        os.sync()
        return
    for path in files:
        with path.open("rb", buffering=0) as file:
            if case.cache == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while case.cache == "warm" and file.read(1 << 20):
                pass


def sample(case, time_limit):
    if case.timed_out or (case.cache != "absent" and not case.file.exists()):
        case.timed_out = True
        return
    prepare(case)
    try:
        output = subprocess.check_output([str(word) for word in case.command], timeout=time_limit)
        case.samples.append([float(number) for number in output.split()])
    except subprocess.TimeoutExpired:
        case.timed_out = True
        shutil.rmtree(case.file, ignore_errors=True)


def medians(cases):
    """By measure and contender. The limit is the best of its ways."""
    table = {}
    for case in cases:
        row = table.setdefault(case.measure, {})
        if case.timed_out:
            row[case.contender] = None
            continue
        median = [statistics.median(column) for column in zip(*case.samples, strict=True)]
        row[case.contender] = min(median, row.get(case.contender, median))
    return table


def print_table(table):
    for measure, row in table.items():
        print(measure)
        ours = (row.get("optstate") or [float("nan")])[0]
        for contender, result in row.items():
            if result is None:
                print(f"  {contender:28} did not finish")
                continue
            memory = f"{result[1]:8.0f} MiB" if result[1] else ""
            print(f"  {contender:28}{result[0]:8.4f} s {result[0] / ours:7.2f} x ours{memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True)
    parser.add_argument("--workloads", nargs="+", default=["gpt2", "gpt2*0.1", "many", "many*10"])
    parser.add_argument("--only", default="", help="a pattern for 'MEASURE: CONTENDER'")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--time-limit", type=float, default=40, help="seconds for one process")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="write the medians to this file")
    arguments = parser.parse_args()
    # Beside the binaries, since the temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=arguments.bin.parent) as folder:
        cases = [c for w in arguments.workloads for c in cases_for(w, arguments, Path(folder))]
        chosen = [c for c in cases if re.search(arguments.only, f"{c.measure}: {c.contender}")]
        for case in cases:
            needed = any(case.file == other.file for other in chosen)
            if case.cache == "absent" and needed and not any(case is other for other in chosen):
                sample(case, arguments.time_limit)
        for round_number in range(arguments.rounds):
            print(f"round {round_number + 1} of {arguments.rounds}", file=sys.stderr)
            for case in sorted(chosen, key=lambda c: (c.measure.split()[0], c.cache != "absent")):
                sample(case, arguments.time_limit)
    table = medians(chosen)
    print_table(table)
    if arguments.json:
        arguments.json.write_text(json.dumps(table))


if __name__ == "__main__":
    main()
