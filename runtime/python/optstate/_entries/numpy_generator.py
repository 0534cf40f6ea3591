"""NumPy's generators as entries, with their state in the form that NumPy's own setters take."""

import sys
from typing import Any

from .._values.classes import is_numpy_generator
from .generator import GeneratorEntry
from .protocol import MakeEntry, Saved, StateDict, StatePlan
from .registry import Added, kind

# NumPy indexes its buffers with these and does not check them.
_LAST_POSITIONS = {"pos": 624, "buffer_pos": 4}


def _with_lists(state: Any) -> Any:
    """torch.load() refuses arrays by default."""
    if isinstance(state, dict):
        return {key: _with_lists(item) for key, item in state.items()}
    if isinstance(state, tuple):
        return tuple(map(_with_lists, state))
    return state.tolist() if hasattr(state, "tolist") else state


def _require_positions_in_range(state: Any) -> None:
    is_legacy = isinstance(state, tuple | list)
    found = {"pos": state[2]} if is_legacy else {**state, **state["state"]}
    for key, last in _LAST_POSITIONS.items():
        if not 0 <= found.get(key, 0) <= last:
            raise ValueError(f"{key} is {found[key]}, and must be from 0 to {last}")


@kind(turn=40)
def _accept(added: Added) -> MakeEntry | None:
    return (lambda: NumpyEntry(added.target)) if is_numpy_generator(added.target) else None


def entry_for_numpy(source: object) -> "NumpyEntry | None":
    return NumpyEntry(source) if is_numpy_generator(source) else None


class NumpyEntry(GeneratorEntry):
    def __init__(self, source: Any) -> None:
        super().__init__(self._get_state, self._set_state)
        self._old = source if hasattr(source, "get_state") else None
        self._bits = getattr(source, "bit_generator", source)

    def _get_state(self) -> object:
        if self._old is None:
            return _with_lists(self._bits.state)
        state = self._old.get_state(legacy=False)
        is_usual = state["bit_generator"] == "MT19937"
        return _with_lists(self._old.get_state() if is_usual else state)

    def _set_state(self, state: Any) -> None:
        _require_positions_in_range(state)
        if self._old is None:
            self._bits.state = state
        else:
            self._old.set_state(state)

    def attributes(self) -> StateDict:
        """What spawn() draws from, which is no part of the state. NumPy 1 cannot set it."""
        pickled = self._bits.__getstate__() if self._old is None else None
        seeds = pickled[1] if isinstance(pickled, tuple) else None
        is_stock = type(seeds) is sys.modules["numpy.random"].SeedSequence
        return _with_lists(seeds.state) if seeds and is_stock else {}

    def _set_seeds(self, seeds: StateDict) -> None:
        if seeds and self._old is None and seeds != self.attributes():
            sequence = sys.modules["numpy.random"].SeedSequence(**seeds)
            self._bits.__setstate__((self._bits.state, sequence))

    def plan(self, saved: Saved) -> StatePlan:
        self._seeds = self.attributes()
        return super().plan(saved)

    def apply(self, state: Any, attributes: StateDict) -> None:
        super().apply(state, attributes)
        self._set_seeds(attributes)

    def undo(self) -> None:
        super().undo()
        self._set_seeds(self._seeds)
