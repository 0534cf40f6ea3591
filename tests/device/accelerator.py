"""The simulated accelerator, or with OPTSTATE_DEVICE=cuda a real one."""

import ctypes
import os
import types
from contextlib import contextmanager

import pytest
import torch
from conftest import BUILD

KIND = os.environ.get("OPTSTATE_DEVICE", "sim")
counted = pytest.mark.skipif(KIND != "sim", reason="only the simulation counts")


class Generator(torch.Generator):
    """Setting a GPU's generator, to whatever state, seeds cuDNN's RNN dropout again."""

    def set_state(self, state):
        Generator.times_set += 1
        return super().set_state(state)

    times_set = 0


if KIND == "sim":
    library = ctypes.CDLL(str(next(BUILD.glob("lib*/**/libsimulated_device.so"))))
    library.simulated_count.restype = ctypes.c_int64
    library.simulated_enable()
    module = types.ModuleType("sim")
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: 2
    module.current_device = lambda: 0
    module.manual_seed_all = module.set_device = lambda number: None
    module.default_generators = (Generator(), Generator())
    torch._register_device_module("sim", module)

DEVICE = torch.device(KIND, getattr(torch, KIND).device_count() - 1)
if KIND == "cuda":
    torch.cuda.set_device(DEVICE)  # It also makes the default generators.


def reset():
    library.simulated_reset()


def count(name, device=-1):
    return library.simulated_count(name.encode(), device)


@contextmanager
def setting(name, value):
    library.simulated_set(name.encode(), ctypes.c_int64(value))
    try:
        yield
    finally:
        library.simulated_set(name.encode(), ctypes.c_int64(0))


def extra_memory(action):
    """The most bytes that the device holds during the action, beyond what it held before."""
    if KIND == "sim":
        reset()
        before = count("memory")
        action()
        return count("peak_memory") - before
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


def keep_the_stream_busy():
    """The simulation runs nothing until somebody waits."""
    if KIND == "cuda":
        torch.cuda._sleep(200_000_000)
