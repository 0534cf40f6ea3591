"""The process's global random generators."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._torch import device_generators


def generator_states() -> dict[str, Any]:
    states: dict[str, Any] = {
        "torch.default_generator": torch.get_rng_state(),
        "the module random": random.getstate(),
    }
    states |= {name: generator.get_state() for name, generator in device_generators().items()}
    if "numpy.random" in sys.modules:
        states["numpy.random"] = sys.modules["numpy.random"].get_state(legacy=False)
    return states


def set_generator_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch.default_generator"])
    random.setstate(states["the module random"])
    for name, generator in device_generators().items():
        if name in states:
            generator.set_state(states[name])
    if "numpy.random" in states:
        sys.modules["numpy.random"].set_state(states["numpy.random"])


def remember_generators() -> Callable[[], None]:
    """Returns what puts them back as they are now."""
    states = generator_states()
    return lambda: set_generator_states(states)


@contextmanager
def generators_kept() -> Iterator[None]:
    put_back = remember_generators()
    try:
        yield
    finally:
        put_back()
