"""Optimizers that have yet to step, inside an object whose state_dict() steps them.

DCP's get_state_dict() takes a step with no gradients, to learn the layout of the state. If that
step stayed, Adam would count it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._torch import storage_of, version_of
from .._values.classes import values_within
from .protocol import StateDict
from .trained import optimizers_held_by, plain_tensors

_RECORD = "optimizers before their first step"


class _MadeState:
    """What one such step left in an optimizer."""

    def __init__(self, optimizer: Optimizer, groups_before: list[StateDict]) -> None:
        self._optimizer = optimizer
        self._state = {key: _copied(fields) for key, fields in optimizer.state.items()}
        self._counts = [t for t in _tensors_in(self._state) if t.ndim == 0 and not t.is_inference()]
        self._versions = [version_of(count) for count in self._counts]
        self._before = groups_before
        self._counters = [
            {key: value for key, value in group.items() if key not in old or old[key] is not value}
            for group, old in zip(optimizer.param_groups, groups_before, strict=False)
        ]

    def put_in(self) -> None:
        if self._optimizer.state:
            return
        self._optimizer.state.update({key: _copied(each) for key, each in self._state.items()})
        for group, counters in zip(self._optimizer.param_groups, self._counters, strict=False):
            group.update(counters)

    def take_out(self) -> None:
        self._optimizer.state.clear()
        groups = self._optimizer.param_groups
        for group, old, counters in zip(groups, self._before, self._counters, strict=False):
            for key in counters:
                group.pop(key, None)
            group.update({key: old[key] for key in counters if key in old})

    def is_still_there(self) -> bool:
        """Whether the load gave it back its own step counts, and left its moments at zero."""
        own = {storage_of(count) for count in self._counts}
        now = _tensors_in(self._optimizer.state)
        return (
            bool(own)
            and own == {storage_of(t) for t in now if t.ndim == 0}
            and [version_of(count) for count in self._counts] == self._versions
            and not any(t.any() for t in now if t.ndim)
        )


def _tensors_in(state: dict[Any, Any]) -> list[Tensor]:
    return list(plain_tensors(values_within(list(state.values()))))


def _copied(fields: Any) -> Any:
    return fields.copy() if isinstance(fields, dict) else fields


class Unstepped:
    """Keeps such state out of the optimizers, except while the object is read or loaded."""

    def __init__(self, holder: object) -> None:
        self._optimizers = optimizers_held_by(holder)
        self._made: dict[int, _MadeState] = {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Each reading sees the same tensors, so a load can fill them in place."""
        empty = {
            i: list(map(dict, each.param_groups))
            for i, each in enumerate(self._optimizers)
            if not each.state
        }
        self.put_in()
        try:
            yield
        finally:
            for i, groups in empty.items():
                if i not in self._made and self._optimizers[i].state:
                    self._made[i] = _MadeState(self._optimizers[i], groups)
                if i in self._made:
                    self._made[i].take_out()

    def put_in(self) -> None:
        for made in self._made.values():
            made.put_in()

    def take_out(self) -> None:
        for made in self._made.values():
            made.take_out()

    def record(self) -> StateDict:
        """For the file. "all" also holds where a pipeline has other stages."""
        which = sorted(self._made) if any(each.state for each in self._optimizers) else "all"
        return {_RECORD: {"kind": "progress", "value": which}} if self._made else {}

    def finish(self, attributes: StateDict) -> None:
        """Empties those that were saved before their first step, or got nothing from the file."""
        which = attributes[_RECORD]["value"] if _RECORD in attributes else []
        for i, optimizer in enumerate(self._optimizers):
            was_unstepped = which == "all" or i in which
            if i in self._made and (was_unstepped or self._made[i].is_still_there()):
                self._made[i].take_out()
            elif was_unstepped:
                optimizer.state.clear()
