"""One pass of a loader over its data, and what shows that a resume has not repeated it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .. import _core
from .._entries.protocol import StateDict
from .._results import warn
from .loaders import is_map_style


def _fingerprints_of(batch: object) -> list[int]:
    if isinstance(batch, Mapping | list | tuple):
        items = batch.values() if isinstance(batch, Mapping) else batch
        return [each for item in itertools.islice(items, 16) for each in _fingerprints_of(item)]
    if type(batch) is torch.Tensor and batch.layout == torch.strided and not batch.is_meta:
        return [_core.fingerprint(batch)]
    return []


@dataclass
class Pass:
    begun: StateDict
    """The generators as its iterator was made."""
    had_workers: bool
    taken: int = 0
    marks: dict[int, StateDict] = field(default_factory=dict)
    """The generators before the first fetch and before the latest ones, by their numbers."""
    first_batch: list[int] | None = None

    def mark(self, moment: StateDict, depth: int) -> None:
        self.marks.setdefault(0, moment)
        self.marks[self.taken] = moment
        if self.taken > depth + 1:
            self.marks.pop(self.taken - depth - 1, None)

    def check(self, number: int, batch: object) -> None:
        if number > 0:
            return
        expected, self.first_batch = self.first_batch, _fingerprints_of(batch)
        if expected not in (None, self.first_batch) and not self.had_workers:
            warn(
                "a loader does not start this epoch with the batch that it did in the saved run, "
                "so the resume is not exact; if its data is the same, seed it, or give it a "
                "state_dict()"
            )


class Replay:
    def __init__(self, saved: StateDict, loader: object) -> None:
        self.old = Pass(**saved)
        self.stream = dict(self.old.begun)
        """The generators that the loader draws from until it has caught up."""
        self.jump = 0
        """The number of the batch that follows the first one."""
        self._may_buffer = not is_map_style(loader) and not hasattr(loader, "state_dict")

    def stream_at(self, number: int) -> StateDict:
        marks = self.old.marks
        if number in marks and number > 0 and number - 1 not in marks and self._may_buffer:
            self._warn_if_shared(marks[0]["global"], marks[number]["global"])
        self.stream.update(marks.get(number, {}))
        return self.stream

    def _warn_if_shared(self, first: StateDict, then: StateDict) -> None:
        """A shuffle buffer that shares a generator with training cannot be filled as it was."""
        for name, state in self.stream["global"].items():
            if not any(_core.is_kept(each.get(name), state) for each in (first, then)):
                warn(
                    f"a loader draws from the global generator of {name}, as training does. If its "
                    "order depends on that, the resume is not exact; give it a generator of its own"
                )
