"""The process's global random generators."""

import array
import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._torch import device_generators, is_used
from .numpy_generator import NumpyEntry

_TWISTER_WORDS = 624  # As a position, it says that none has been taken since the seed.
_FROM_ENTROPY = 2**31  # NumPy's first word when nobody gave it a seed.


def _long(device: str) -> str:
    return "torch.{}.default_generators[{}]".format(*device.split(":"))


def _packed(words: Any) -> torch.Tensor:
    return torch.frombuffer(array.array("I", words), dtype=torch.int32).clone()


def _unpacked(words: torch.Tensor) -> list[int]:
    return [word % 2**32 for word in words.tolist()]


def saved_generators() -> dict[str, Any]:
    """As a file holds them, with nothing that torch.load() would refuse."""
    cpu = torch.get_rng_state()
    version, words, gauss = random.getstate()
    saved: dict[str, Any] = {
        "torch": {"state": cpu, "is_used": is_used(cpu)},
        "random": {
            "state": [version, _packed(words), gauss],
            "is_used": words[-1] != _TWISTER_WORDS,
        },
    }
    saved |= {name: {"state": each.get_state()} for name, each in device_generators().items()}
    if "numpy.random" in sys.modules:
        state: Any = NumpyEntry(sys.modules["numpy.random"]).capture()
        saved["numpy"] = {"state": state}
        if isinstance(state, tuple):
            saved["numpy"] = {
                "state": [state[0], _packed(state[1]), *state[2:]],
                "is_used": state[2] != _TWISTER_WORDS and int(state[1][0]) != _FROM_ENTROPY,
            }
    return saved


def load_generators(saved: dict[str, Any]) -> None:
    generators = {"torch": torch.default_generator, **device_generators()}
    for name, item in saved.items():
        state = item["state"]
        if name in generators:
            generators[name].set_state(state)
        elif name == "random":
            random.setstate((state[0], tuple(_unpacked(state[1])), state[2]))
        elif name == "numpy" and importlib.util.find_spec("numpy"):
            if isinstance(state, list):
                state = (state[0], _unpacked(state[1]), *state[2:])
            NumpyEntry(importlib.import_module("numpy.random")).apply(state, {})


def generator_states() -> dict[str, Any]:
    states: dict[str, Any] = {
        "torch.default_generator": torch.get_rng_state(),
        "the module random": random.getstate(),
    }
    states |= {
        _long(name): generator.get_state() for name, generator in device_generators().items()
    }
    if "numpy.random" in sys.modules:
        states["numpy.random"] = sys.modules["numpy.random"].get_state(legacy=False)
    return states


def set_generator_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch.default_generator"])
    random.setstate(states["the module random"])
    for name, generator in device_generators().items():
        state = states.get(_long(name))
        # Setting any state, even the same, makes cuDNN seed an RNN's dropout again.
        if state is not None and not state.equal(generator.get_state()):
            generator.set_state(state)
    if "numpy.random" in states:
        importlib.import_module("numpy.random").set_state(states["numpy.random"])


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
