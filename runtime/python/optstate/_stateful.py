"""A checkpoint's other entries as the runtime sees them, for the length of one save or load."""

import copy
import random
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from ._dtensor import is_dtensor
from ._types import refuse

_UNTOUCHED = object()


def _holds(value: Any, is_wanted: Callable[[Any], bool], depth: int = 0) -> bool:
    if isinstance(value, dict | list | tuple) and depth < 64:
        items = value.values() if isinstance(value, dict) else value
        return any(_holds(item, is_wanted, depth + 1) for item in items)
    return is_wanted(value)


class StatefulAdapter:
    """Anything that gives its state and takes it back. A copy of the old state undoes a load."""

    role = "stateful"
    has_fixed_keys = True

    def __init__(self, name: str, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.dtensors: dict[int, tuple[str, Any]] = {}
        self._name = name
        self._get = get
        self._put = put
        self._before: Any = _UNTOUCHED

    def state(self) -> Any:
        state = self._get()
        if _holds(state, is_dtensor):
            refuse("unsupported", self._name, "holds a DTensor, which belongs in a module")
        return state

    def apply(self, state: Any) -> None:
        self._before = copy.deepcopy(self._get())
        self._put(state)

    def undo(self) -> None:
        if self._before is not _UNTOUCHED:
            self._put(self._before)


class _DictAdapter(StatefulAdapter):
    has_fixed_keys = False

    def __init__(self, name: str, items: MutableMapping[Any, Any]) -> None:
        super().__init__(name, lambda: dict(items), self._replace)
        self._items = items
        if _holds(
            dict(items), lambda t: isinstance(t, torch.Tensor) and t.requires_grad and t.is_leaf
        ):
            refuse(
                "unsupported",
                name,
                "holds a parameter, which a load would replace and not fill; use a ParameterDict",
            )

    def apply(self, state: Any) -> None:
        self._before = self._get()  # Its values are replaced, never changed, so they need no copy.
        self._replace(state)

    def _replace(self, state: dict[Any, Any]) -> None:
        self._items.clear()
        self._items.update(state)


def stateful_adapter(name: str, entry: Any) -> StatefulAdapter:
    if hasattr(entry, "state_dict") and hasattr(entry, "load_state_dict"):
        return StatefulAdapter(name, entry.state_dict, entry.load_state_dict)
    if isinstance(entry, torch.Generator):
        return StatefulAdapter(name, entry.get_state, entry.set_state)
    if isinstance(entry, random.Random) or entry is random:
        return StatefulAdapter(name, entry.getstate, entry.setstate)
    if isinstance(entry, MutableMapping):
        return _DictAdapter(name, entry)
    raise TypeError(
        f"a checkpoint cannot load into {name}, a {type(entry).__name__}; it takes what has "
        "state_dict() and load_state_dict(), a generator, or a dict"
    )
