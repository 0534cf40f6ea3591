"""The process's global random generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def _device_generators() -> dict[str, torch.Generator]:
    """There are none until the accelerator is in use, and reading one touches no device."""
    kind = torch._C._get_accelerator().type
    generators = getattr(getattr(torch, kind, None), "default_generators", ())
    return {f"torch.{kind}.default_generators[{i}]": each for i, each in enumerate(generators)}


def generator_states() -> dict[str, Any]:
    states: dict[str, Any] = {
        "torch.default_generator": torch.get_rng_state(),
        "the module random": random.getstate(),
    }
    states |= {name: generator.get_state() for name, generator in _device_generators().items()}
    if "numpy.random" in sys.modules:
        states["numpy.random"] = sys.modules["numpy.random"].get_state(legacy=False)
    return states


def set_generator_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch.default_generator"])
    random.setstate(states["the module random"])
    for name, generator in _device_generators().items():
        if name in states:
            generator.set_state(states[name])
    if "numpy.random" in states:
        sys.modules["numpy.random"].set_state(states["numpy.random"])


@contextmanager
def generators_kept() -> Iterator[None]:
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)
