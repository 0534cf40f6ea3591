"""The generators that torchdata's loader draws from whenever it starts an iterator.

A resumed run starts one more iterator than an unbroken run, and those draws must leave no trace.
"""

from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .._values.classes import is_a
from .global_generators import generators_kept
from .protocol import StateDict


def _generators_of(loader: Any) -> dict[str, torch.Generator]:
    found = {"loader": loader.generator, "sampler": getattr(loader.sampler, "generator", None)}
    return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}


def _states_of(loader: Any) -> StateDict:
    return {name: each.get_state() for name, each in _generators_of(loader).items()}


def _set_states(loader: Any, states: StateDict) -> None:
    for name, generator in _generators_of(loader).items():
        if name in states:
            generator.set_state(states[name])


def _restart(loader: Any, saved: StateDict) -> Any:
    del loader._get_iterator
    before = _states_of(loader)
    with generators_kept():
        iterator = loader._get_iterator()
    # Between epochs, the program may have seeded them for the next one.
    _set_states(loader, before if iterator._finished else saved)
    return iterator


def draws_of(loader: Any) -> StateDict:
    has_iterator = loader._iterator is not None and not loader._initial_iter_for_state_dict
    has_started = has_iterator or "_get_iterator" in vars(loader)
    return {"has_started": has_started, "generators": _states_of(loader)}


def restore_draws(loader: Any, draws: StateDict) -> None:
    """For one that has just been given its state."""
    _set_states(loader, draws["generators"])
    vars(loader).pop("_get_iterator", None)
    data = loader.dataset
    has_own_state = isinstance(data, IterableDataset) or hasattr(data, "state_dict")
    if draws["has_started"]:
        loader._get_iterator = partial(_restart, loader, draws["generators"])
    elif is_a(loader.sampler, "RandomSampler", "torchdata") and not has_own_state:
        loader.next_iter_state = None  # Its generator is all that it has.
