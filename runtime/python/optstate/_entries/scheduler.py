"""An object that drives an optimizer, and whose state refers to its groups by position."""

import copy
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from .. import _core
from .protocol import Description, MakeEntry, StateDict
from .registry import Added, kind
from .stateful import StatefulEntry, is_stateful, steps_like_an_optimizer
from .wrappers import unwrapped
from .zero import Zero


@kind(turn=20)
def _accept(added: Added) -> MakeEntry | None:
    if type(added.target) in (list, tuple) and added.target:
        parts = list(added.target)
        return (lambda: _SchedulersEntry(parts)) if all(map(_is_scheduler, parts)) else None
    return (lambda: _SchedulerEntry(added.target)) if _is_scheduler(added.target) else None


def driven_by(scheduler: object) -> object:
    return getattr(unwrapped(scheduler), "optimizer", None)


def _is_scheduler(value: object) -> bool:
    is_driver = is_stateful(value) and not steps_like_an_optimizer(value)
    return is_driver and isinstance(driven_by(value), Optimizer)


def _opened(state: Any) -> Any:
    """A warm-up's state may hold the next scheduler itself, and with it the optimizer."""
    if type(state) is dict:
        return {key: _opened(item) for key, item in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_opened, state))
    return _opened(state.state_dict()) if _is_scheduler(state) else state


def _closed(state: Any, live: Any) -> Any:
    """Loads each scheduler in `live`, and puts it in the place of its state."""
    if _is_scheduler(live) and isinstance(state, dict):
        live.load_state_dict(_closed(state, live.state_dict()))
        return live
    if type(state) is dict and type(live) is dict:
        return {key: _closed(item, live.get(key)) for key, item in state.items()}
    if type(state) in (list, tuple) and type(live) in (list, tuple) and len(state) == len(live):
        return type(state)(map(_closed, state, live))
    return state


class _SchedulerEntry(StatefulEntry):
    def glance(self) -> Description:
        return self._driving(super().glance())

    def _driving(self, about: Description) -> Description:
        return replace(about, drives=[id(unwrapped(driven_by(self.target)))])

    def describe(self) -> Description:
        # The checkpoint may hold only the optimizer inside the wrapper.
        self._zero = Zero.around(driven_by(self.target))
        if self._zero:
            self._zero.copy_options_inwards()
        return self._driving(super().describe())

    def read(self) -> Any:
        return _opened(self.target.state_dict())

    def write(self, state: Any) -> None:
        self.target.load_state_dict(_closed(state, self.target.state_dict()))

    def apply(self, state: Any, attributes: StateDict) -> None:
        super().apply(_opened(state), attributes)

    def finish(self) -> None:
        super().finish()
        if self._zero:
            self._zero.copy_options_outwards(is_collective=False)


class _SchedulersEntry(StatefulEntry):
    """A pipeline's stages have one for each optimizer. Those that agree are saved once, by their
    optimizers' class, and so load on any number of stages.
    """

    def __init__(self, schedulers: list[Any]) -> None:
        super().__init__(schedulers)
        self._by_class: dict[str, list[_SchedulerEntry]] = {}
        for each in schedulers:
            name = type(unwrapped(driven_by(each))).__name__
            self._by_class.setdefault(name, []).append(_SchedulerEntry(each))
        self._all = [part for parts in self._by_class.values() for part in parts]

    def glance(self) -> Description:
        return Description(drives=[each for part in self._all for each in part.glance().drives])

    def describe(self) -> Description:
        self.loaders = []
        return Description(drives=[each for part in self._all for each in part.describe().drives])

    def read(self) -> Any:
        state = {name: [part.read() for part in parts] for name, parts in self._by_class.items()}
        for states in state.values():
            if all(_core.is_kept(states[0], each) for each in states):
                del states[1:]
        return state

    def write(self, state: Any) -> None:
        for name, parts in self._by_class.items():
            states = state[name] * len(parts) if len(state[name]) == 1 else state[name]
            if len(states) != len(parts):
                raise ValueError(f"{len(states)} different schedulers of {name} were saved")
            for part, own in zip(parts, states, strict=True):
                if own.keys() != part.read().keys():
                    raise ValueError(f"another class of scheduler was saved for {name}")
                part.write(copy.deepcopy(own))

    def finish(self) -> None:
        super().finish()
        for part in self._all:
            part.finish()
