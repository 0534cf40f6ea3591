"""An object that drives an optimizer, and whose state refers to its groups by position."""

from typing import Any

from torch.optim import Optimizer

from .protocol import Description, MakeEntry, StateDict
from .registry import Added, kind
from .stateful import StatefulEntry, is_stateful, steps_like_an_optimizer
from .wrappers import unwrapped
from .zero import Zero


@kind(turn=20)
def _accept(added: Added) -> MakeEntry | None:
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
        return Description(drives=[id(unwrapped(driven_by(self.target)))])

    def describe(self) -> Description:
        self.loaders = []
        # The checkpoint may hold only the optimizer inside the wrapper.
        self._zero = Zero.around(driven_by(self.target))
        if self._zero:
            self._zero.copy_options_inwards()
        return self.glance()

    def read(self) -> Any:
        return _opened(self.target.state_dict())

    def write(self, state: Any) -> None:
        self.target.load_state_dict(_closed(state, self.target.state_dict()))

    def apply(self, state: Any, attributes: StateDict) -> None:
        super().apply(_opened(state), attributes)

    def finish(self) -> None:
        if self._zero:
            self._zero.copy_options_outwards(is_collective=False)
