"""The generators that a loader draws from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._entries.generator import GeneratorEntry, entry_for_generator
from .._entries.global_generators import load_generators, saved_generators
from .._entries.holdings import held_by
from .._entries.numpy_generator import entry_for_numpy
from .._entries.protocol import StateDict


def generators_in(holder: object) -> list[GeneratorEntry]:
    held = {id(each): each for each in held_by(holder)}.values()
    return [e for each in held if (e := entry_for_generator(each) or entry_for_numpy(each))]


class Draws:
    """The global generators, and those of one loader, its sampler and its dataset."""

    def __init__(self, loader: object) -> None:
        # A running iterator holds more of them than a new loader does.
        parts = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")
        is_usual = isinstance(loader, DataLoader)
        self._own = generators_in([getattr(loader, x) for x in parts] if is_usual else loader)

    def own_states(self) -> list[object]:
        return [each.capture() for each in self._own]

    def set_own(self, states: list[object]) -> None:
        for each, state in zip(self._own, states, strict=False):
            each.apply(state, {})

    def now(self) -> StateDict:
        return {"global": saved_generators(), "own": self.own_states()}

    @contextmanager
    def as_at(self, moment: StateDict) -> Iterator[None]:
        """What is drawn within it comes from `moment`, and moves that on. Nothing else changes."""
        real = self.now()
        self._go_to(moment)
        try:
            yield
            moment.update(self.now())
        finally:
            self._go_to(real)

    def _go_to(self, moment: StateDict) -> None:
        load_generators(moment["global"])
        self.set_own(moment["own"])


class NoticingDraws:
    """A collate function that tells whether a worker has used a global generator."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self.has_drawn = torch.zeros((), dtype=torch.bool).share_memory_()  # type: ignore[no-untyped-call]

    def __call__(self, samples: Any) -> Any:
        batch = self.collate(samples)
        if not self.has_drawn and any(each.get("is_used") for each in saved_generators().values()):
            self.has_drawn.fill_(True)
        return batch
