"""Saves, loads and exports of DTensors on Gloo ranks. See docs/reference/performance.md.

The state is gpt2, or for the folders GPT-2's weights twice over in four files. Each result is
checked. The others' files are synced inside the time, and torch_checkpointing gathers its metadata
on the CPU.

usage: ./dev bench sharded [--rounds N] [--scale FRACTION] [--only PATTERN]
"""

import argparse
import ctypes
import logging
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from peer import shapes_of, warm_free_memory
from safetensors.torch import load_file, save_file
from sharded_peers import PEERS, Optstate
from torch.distributed.tensor import DTensor, Shard, empty

sys.path.append(str(Path(__file__).parents[1]))
from processes import on_ranks


def counting(tensor):
    """Each row holds its own number, so that a load can be checked in any layout."""
    local, first = tensor.to_local(), 0
    if tensor.placements[0] == Shard(0):
        first = -(-len(tensor) // dist.get_world_size()) * dist.get_rank()
    rows = torch.arange(first, first + len(local)) + 0.1
    return rows.view(-1, *[1] * (local.ndim - 1)).expand_as(local)


def sharded_model(scale, copies, by_columns=False):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model = torch.nn.ParameterList()
    for rows, *rest in shapes_of("gpt2") * copies:
        how = [Shard(len(rest) if by_columns else 0)]
        model.append(empty(max(int(rows * scale), 6), *rest, device_mesh=mesh, placements=how))
    return filled(model) if copies > 1 else model


def adamw(scale, by_columns=False):
    model = sharded_model(scale, 1, by_columns)
    optimizer = torch.optim.AdamW(model.named_parameters())
    for p in model:
        moments = {key: torch.empty_like(p) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[p] = {"step": torch.tensor(1.0), **moments}
    return filled(optimizer)


def tensors_of(target):
    if isinstance(target, torch.nn.Module):
        return [p.detach() for p in target]
    return [t for state in target.state.values() for t in state.values() if type(t) is DTensor]


def filled(target, values=counting):
    for tensor in tensors_of(target):
        tensor.to_local().copy_(values(tensor))
    return target


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def own_share_of(folder):
    files = sorted(filter(Path.is_file, Path(folder).iterdir()))
    return files[dist.get_rank() :: dist.get_world_size()]


def cache(path):
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def timed(action):
    """Returns the seconds, and this rank's peak memory beyond what it held before."""
    if dist.get_rank() == 0:
        warm_free_memory()
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = mebibytes("VmRSS"), time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start, mebibytes("VmHWM") - before


def write(make_peer, operation, path, target):
    peer = make_peer()  # torch_checkpointing leaves the metadata out of a manager's later saves.

    def durably():
        getattr(peer, operation)(path, target)
        if not peer.syncs:
            dist.barrier()
            for file in own_share_of(path):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())

    if dist.get_rank() == 0:
        shutil.rmtree(path, ignore_errors=True)
        os.sync()
    return timed(durably)


def read(make_peer, operation, path, target, fresh=False):
    for name in own_share_of(path):
        cache(name)
    state = sum(t.to_local().nbytes for t in tensors_of(target))
    target.state.clear() if fresh else filled(target, lambda _: torch.zeros(()))
    seconds, peak = timed(partial(getattr(make_peer(), operation), path, target))
    assert state == sum(t.to_local().nbytes for t in tensors_of(target))
    assert all(t.to_local().equal(counting(t)) for t in tensors_of(target))
    return seconds, peak - fresh * state / 2**20


def limit(program, operation, *way):
    seconds = 0.0
    if dist.get_rank() == 0:
        if operation == "reread":
            cache("plain")
        seconds = float(subprocess.check_output([program, operation, "plain", *way]).split()[0])
    dist.barrier()
    return seconds, None


def prepare(scale):
    """On three ranks."""
    optimizer = adamw(scale)
    for name, peer in PEERS.items():
        peer().save(f"{name}-3", optimizer)
    Optstate().export("exported", sharded_model(scale, 2))
    if dist.get_rank() == 0:
        shutil.copytree("exported", "stock", ignore=shutil.ignore_patterns("*.safetensors"))
        with open("plain", "wb") as plain:
            for shard in Path("exported").glob("*.safetensors"):
                plain.write(shard.read_bytes())
                save_file(load_file(shard), f"stock/{shard.name}")
        os.sync()


def cases(arguments):
    """Each as its measure, its contender, and what takes a sample."""
    rows, columns = adamw(arguments.scale), adamw(arguments.scale, by_columns=True)
    model, program = sharded_model(arguments.scale, 2), arguments.bin / "bench_limit"
    as_dcp = partial(Optstate, format="dcp")
    for name, peer in PEERS.items():
        yield "save", name, partial(write, peer, "save", name, rows)
    yield "save", "optstate, as DCP", partial(write, as_dcp, "save", "out", rows)
    yield "writing", "limit", partial(limit, program, "write", "1", "buffered")
    yield "writing", "limit", partial(limit, program, "write", "2", "direct")
    for name, peer in PEERS.items():
        yield "export a folder", name, partial(write, peer, "export", "out", model)
    yield "reading", "limit", partial(limit, program, "reread", "1", "buffered")
    for name, peer in PEERS.items():
        load = partial(read, peer, "load", fresh=name == "optstate")
        yield "load", name, partial(load, name, rows)
        yield "load what 3 saved", name, partial(load, f"{name}-3", rows)
        yield "load rows as columns", name, partial(load, name, columns)
        yield "load a folder", name, partial(read, peer, "load_folder", "stock", model)
    ours = partial(read, Optstate)
    yield "load", "optstate, in place", partial(ours, "load", "optstate", rows)
    yield "load a folder", "optstate, checksums", partial(ours, "load_folder", "exported", model)


def measure(arguments):
    chosen = [case for case in cases(arguments) if re.search(arguments.only, case[1])]
    samples = [[take() for _, _, take in chosen] for _ in range(arguments.rounds)]
    return [
        (*case[:2], *zip(*own, strict=True)) for case, *own in zip(chosen, *samples, strict=True)
    ]


def print_table(by_rank):
    table = {}
    for results in zip(*by_rank, strict=True):
        what, name, seconds, _ = results[0]
        peaks = [f"{max(own):.0f} MiB" for *_, own in results if None not in own]
        row, result = table.setdefault(what, {}), (statistics.median(seconds), ", ".join(peaks))
        row[name] = min(result, row.get(name, result))  # The limit is the best of its ways.
    limits = {way: table.pop(way, {}) for way in ("reading", "writing")}
    for what, row in table.items():
        print(what)
        ours = row.get("optstate", [float("nan")])[0]
        row |= limits["reading" if what.startswith("load") else "writing"]
        for name, (seconds, peaks) in row.items():
            print(f"  {name:22}{seconds:8.3f} s {seconds / ours:7.2f} x ours   {peaks}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of 995 MB")
    parser.add_argument("--only", default="", help="a pattern for the contenders")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.optim.AdamW([torch.zeros(1)])  # Its imports take seconds, which the ranks then inherit.
    # Beside the binaries, since the temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=arguments.bin.parent) as folder, chdir(folder):
        on_ranks(3, partial(prepare, arguments.scale))
        print_table(on_ranks(2, partial(measure, arguments), timeout=None))


if __name__ == "__main__":
    main()
