"""A checkpoint's other entries as the runtime sees them, for the length of one save or load."""

import copy
import random
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ._dtensor import is_dtensor
from ._types import refuse

_UNTOUCHED = object()


def _holds(value: Any, is_wanted: Callable[[Any], bool], depth: int = 0) -> bool:
    if is_wanted(value):
        return True
    if isinstance(value, dict | list | tuple) and depth < 64:
        items = value.values() if isinstance(value, dict) else value
        return any(_holds(item, is_wanted, depth + 1) for item in items)
    return False


class StatefulAdapter:
    """Anything that gives its state and takes it back. A copy of the old state undoes a load."""

    role = "stateful"
    takes_new_keys = False
    schedules: object = None
    """The optimizer, if this is a scheduler."""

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
    takes_new_keys = True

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
        adapter = StatefulAdapter(name, entry.state_dict, entry.load_state_dict)
        adapter.schedules = getattr(entry, "optimizer", None)
        return adapter
    if isinstance(entry, torch.Generator):
        return StatefulAdapter(name, entry.get_state, entry.set_state)
    if isinstance(entry, random.Random) or entry is random:
        return StatefulAdapter(name, entry.getstate, entry.setstate)
    if isinstance(entry, MutableMapping):
        return _DictAdapter(name, entry)
    raise TypeError(
        f"a checkpoint cannot load into {name}, a {type(entry).__name__}; it takes what has "
        "state_dict() and load_state_dict(), a torch.Generator, a random.Random, or a dict"
    )


def _is_state_dict(value: object) -> bool:
    """Of a module, an optimizer, a scheduler or a GradScaler."""
    marks = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"_growth_tracker"})
    return isinstance(value, dict) and (
        hasattr(value, "_metadata") or any(keys <= value.keys() for keys in marks)
    )


def check_new_entry(name: str, entry: object) -> None:
    """Catches torch.save's habits, with which a load would succeed and restore nothing."""
    stateful_adapter(name, entry)
    if _holds(entry, _is_state_dict):
        raise TypeError(
            f"{name} holds the result of a state_dict(), which is a copy that a load would fill "
            "in vain; add the module, optimizer or scheduler itself"
        )
    if _holds(entry, lambda item: isinstance(item, Module | Optimizer)):
        raise TypeError(f"{name} holds a module or an optimizer; add each as an entry of its own")
