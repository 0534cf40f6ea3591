"""One measurement of a Python peer, in a process of its own. run.py drives it.

usage: peer.py save[-overlap]|load[-step] optstate|torch|safetensors|dcp WORKLOAD FILE DEVICE
       peer.py save-(checkpoint|again|dict)|load-(dict|module) optstate WORKLOAD FILE DEVICE
"""

import mmap
import os
import sys
import time
import warnings
from functools import partial

import torch


def shapes_of(workload):
    if workload == "many":
        return [(256,)] * 20_000
    attention = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,)]
    mlp = [(768,), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
    return [(50257, 768), (1024, 768), (768,), (768,)] + (attention + mlp) * 12


def fill_state(optimizer, params):
    noise = torch.rand(1 << 20)
    for p in params:
        moments = {key: torch.empty_like(p) for key in ("exp_avg", "exp_avg_sq")}
        for moment in moments.values():
            for part in moment.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)])
        optimizer.state[p] = {"step": torch.tensor(1.0), **moments}


def warm_free_memory():
    """As in warm_memory.hpp."""
    with mmap.mmap(-1, 3 << 29, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes(len(memory) // 4096)


def names_of(optimizer):
    return ((f"layers.{i}.weight", p) for i, p in enumerate(optimizer.param_groups[0]["params"]))


def save(peer, optimizer, file):
    if peer == "optstate":
        sys.modules[peer].save(file, optimizer, names_of(optimizer))
        return
    state = optimizer.state_dict()
    if peer == "dcp":
        torch.distributed.checkpoint.save(state, checkpoint_id=file)
        return
    if peer == "torch":
        torch.save(state, file)
    else:
        flat = {f"{i}.{key}": t for i, entry in state["state"].items() for key, t in entry.items()}
        sys.modules["safetensors.torch"].save_file(flat, file)
    descriptor = os.open(file, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def load(peer, optimizer, file, device):
    if peer == "optstate":
        sys.modules[peer].load(file, optimizer, names_of(optimizer))
        return
    state = torch.load(file) if peer == "torch" else optimizer.state_dict()
    if peer == "dcp":
        torch.distributed.checkpoint.load(state, checkpoint_id=file)
    elif peer == "safetensors":
        for name, tensor in sys.modules["safetensors.torch"].load_file(file, device).items():
            index, key = name.split(".")
            state["state"].setdefault(int(index), {})[key] = tensor
    optimizer.load_state_dict(state)


def tensors_in(holder, params):
    """As many as their optimizer's state has."""
    tensors = {f"t{i}": torch.ones_like(p) for i, p in enumerate(params * 2)}
    if holder == "dict":
        return tensors
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def checkpoint_for(what, optimizer, params, file):
    checkpoint = sys.modules["optstate"].Checkpoint()
    if what in ("dict", "module"):
        return checkpoint.add("tensors", tensors_in(what, params))
    checkpoint.add("optimizer", optimizer, names_of(optimizer))
    if what == "again":
        checkpoint.save(f"{file}.first")
        os.unlink(f"{file}.first")
        os.sync()
    return checkpoint


def main(operation, peer, workload, file, device):
    warnings.simplefilter("ignore")
    __import__(
        {"dcp": "torch.distributed.checkpoint", "safetensors": "safetensors.torch"}.get(peer, peer)
    )
    params = [
        torch.empty(shape, device=device, requires_grad=True) for shape in shapes_of(workload)
    ]
    optimizer = torch.optim.AdamW(params)
    if operation.startswith("save") or peer == "dcp":  # DCP loads only into state that exists.
        fill_state(optimizer, params)
    if operation.endswith("step"):
        for p in params:
            p.grad = torch.full_like(p.detach().fill_(1), 0.5)
    verb, _, what = operation.partition("-")
    action = (
        partial(save, peer, optimizer)
        if verb == "save"
        else partial(load, peer, optimizer, device=device)
    )
    if what in ("checkpoint", "again", "dict", "module"):
        action = getattr(checkpoint_for(what, optimizer, params, file), verb)
    settle = getattr(torch, device).synchronize
    settle()
    warm_free_memory()
    start = time.perf_counter()
    if operation == "save-overlap":
        pending = sys.modules[peer].save_async(file, optimizer, names_of(optimizer), overlap=True)
        print(time.perf_counter() - start, 0, flush=True)
        return pending.wait()
    action(file)
    if operation.endswith("step"):
        optimizer.step()
    settle()
    print(time.perf_counter() - start, 0, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
