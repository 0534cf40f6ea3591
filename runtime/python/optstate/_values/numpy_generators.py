"""NumPy's generators as entries, with their state in the form that NumPy's own setters take."""

import sys
from typing import Any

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


def is_numpy_generator(entry: object) -> bool:
    random = sys.modules.get("numpy.random")
    return random is not None and (
        entry is random
        or isinstance(entry, random.RandomState | random.Generator | random.BitGenerator)
    )


class NumpyGenerator:
    def __init__(self, entry: Any) -> None:
        self._old = entry if hasattr(entry, "get_state") else None
        self._bits = getattr(entry, "bit_generator", entry)

    def get_state(self) -> Any:
        if self._old is None:
            return _with_lists(self._bits.state)
        state = self._old.get_state(legacy=False)
        is_usual = state["bit_generator"] == "MT19937"
        return _with_lists(self._old.get_state() if is_usual else state)

    def set_state(self, state: Any) -> None:
        _require_positions_in_range(state)
        if self._old is None:
            self._bits.state = state
        else:
            self._old.set_state(state)

    def get_seeds(self) -> dict[str, Any]:
        """What spawn() draws from, which is no part of the state. NumPy 1 cannot set it."""
        pickled = self._bits.__getstate__() if self._old is None else None
        seeds = pickled[1] if isinstance(pickled, tuple) else None
        is_stock = type(seeds) is sys.modules["numpy.random"].SeedSequence
        return _with_lists(seeds.state) if seeds and is_stock else {}

    def set_seeds(self, seeds: dict[str, Any]) -> None:
        if seeds and self._old is None and seeds != self.get_seeds():
            sequence = sys.modules["numpy.random"].SeedSequence(**seeds)
            self._bits.__setstate__((self._bits.state, sequence))
