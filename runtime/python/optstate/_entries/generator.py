"""The random generators of PyTorch and of Python."""

import copy
import random
from collections.abc import Callable
from typing import Any

import torch

from .protocol import Description, Entry, MakeEntry, Role, Saved, StateDict, StatePlan
from .registry import Added, kind


@kind(turn=40)
def _accept(added: Added) -> MakeEntry | None:
    entry = entry_for_generator(added.target)
    return None if entry is None else lambda: copy.copy(entry)


def entry_for_generator(source: Any) -> "GeneratorEntry | None":
    if isinstance(source, torch.Generator):
        return GeneratorEntry(source.get_state, source.set_state)
    if isinstance(source, random.Random) or source is random:
        return GeneratorEntry(source.getstate, source.setstate)
    return None


class GeneratorEntry(Entry):
    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._get = get
        self._put = put

    def glance(self) -> Description:
        return Description(Role.generator, is_per_process=True)

    def capture(self) -> object:
        return self._get()

    def plan(self, saved: Saved) -> StatePlan:
        self._before = self._get()
        return StatePlan(self._before)

    def apply(self, state: Any, attributes: StateDict) -> None:
        self._put(state)

    def undo(self) -> None:
        self._put(self._before)
