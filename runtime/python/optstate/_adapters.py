"""A checkpoint's other entries as the runtime sees them, for the length of one save or load."""

import copy
import itertools
import random
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from ._dtensor import is_dtensor
from ._objects import local_tensor
from ._types import refuse

_UNTOUCHED = object()


class ModuleAdapter:
    """Parameters and buffers, which are filled in place."""

    role = "module"

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.dtensors = {id(t): (name, t) for name, t in tensors.items() if is_dtensor(t)}
        self.tensors = {
            name: local_tensor(t) if is_dtensor(t) else t for name, t in tensors.items()
        }


class StatefulAdapter:
    """Anything that gives its state and takes it back. A copy of the old state undoes a load."""

    role = "stateful"

    def __init__(
        self,
        name: str,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        has_fixed_keys: bool = True,
    ) -> None:
        self.dtensors: dict[int, tuple[str, Any]] = {}
        self.has_fixed_keys = has_fixed_keys
        self._name = name
        self._get = get
        self._put = put
        self._before: Any = _UNTOUCHED

    def state(self) -> Any:
        state = self._get()
        if _holds_dtensor(state):
            refuse(
                "unsupported",
                self._name,
                "holds a DTensor, which only an optimizer or a plain module may",
            )
        return state

    def apply(self, state: Any) -> None:
        self._before = copy.deepcopy(self._get())
        self._put(state)

    def undo(self) -> None:
        if self._before is not _UNTOUCHED:
            self._put(self._before)


def _holds_dtensor(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list | tuple) and depth < 64:
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_dtensor(item, depth + 1) for item in items)
    return is_dtensor(value)


def _module_adapter(name: str, module: torch.nn.Module) -> ModuleAdapter | StatefulAdapter:
    state = module.state_dict(keep_vars=True)
    own = {id(t) for t in itertools.chain(module.parameters(), module.buffers())}
    plain = (torch.Tensor, torch.nn.Parameter)
    if all(id(t) in own and (type(t) in plain or is_dtensor(t)) for t in state.values()):
        return ModuleAdapter(state)
    # Extra state, or tensors that a hook computed: only the module knows where they go.
    return StatefulAdapter(name, module.state_dict, module.load_state_dict)


def _replace_items(mapping: MutableMapping[Any, Any], items: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(items)


def adapter_for(name: str, entry: Any) -> ModuleAdapter | StatefulAdapter:
    if isinstance(entry, torch.nn.Module):
        return _module_adapter(name, entry)
    if hasattr(entry, "state_dict") and hasattr(entry, "load_state_dict"):
        return StatefulAdapter(name, entry.state_dict, entry.load_state_dict)
    if isinstance(entry, torch.Generator):
        return StatefulAdapter(name, entry.get_state, entry.set_state)
    if isinstance(entry, random.Random) or entry is random:
        return StatefulAdapter(name, entry.getstate, entry.setstate)
    if isinstance(entry, MutableMapping):
        return StatefulAdapter(
            name, lambda: dict(entry), lambda items: _replace_items(entry, items), False
        )
    raise TypeError(
        f"a checkpoint cannot load into {name}, a {type(entry).__name__}; it takes what has "
        "state_dict() and load_state_dict(), a generator, or a dict"
    )
