"""An attribute's value as plain data, in which parameters go by their names."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .generator import GeneratorEntry, entry_for_generator
from .numpy_generator import entry_for_numpy
from .optimizer_envelope import has_stock_state_dict, ids_within
from .optimizer_inner import nested_state

_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "deque": deque, "dict": dict}
_DEEPEST = 8


class Unsavable(Exception):
    pass


def generator_entry_for(value: object) -> GeneratorEntry | None:
    return entry_for_generator(value) or entry_for_numpy(value)


class Progress:
    def __init__(self, owner: Any, params: Mapping[str, Tensor]) -> None:
        self._owner = owner
        self._params = params
        self._names = {id(param): name for name, param in params.items()}

    def _state_of(self, param: Tensor) -> Mapping[Any, object]:
        state = getattr(self._owner, "state", None)
        return state.get(param, {}) if isinstance(state, dict) else {}

    def _references(self) -> dict[int, Any]:
        """What is saved elsewhere, and must stay the very object that is there."""
        owner = self._owner
        groups = getattr(owner, "param_groups", [])
        shared = [getattr(owner, "state", {}), groups, *groups]
        found: dict[int, Any] = dict.fromkeys(map(id, shared), {"@": "live"})
        if hasattr(owner, "state_dict") and not has_stock_state_dict(owner):
            with nested_state():
                self._saved = owner.state_dict()  # Kept, so that no address is used again.
            found |= dict.fromkeys(ids_within(self._saved), {"@": "live"})
        for name, param in self._params.items():
            found[id(param)] = {"@": "parameter", "name": name}
            for key, value in self._state_of(param).items():
                found[id(value)] = {"@": "state", "name": name, "key": key}
        return found

    def encoded(self, value: object, may_have_text: bool) -> object:
        return self._encoded(value, may_have_text, functools.cache(self._references), 0)

    def _encoded(
        self, value: Any, may_have_text: bool, references: Callable[[], dict[int, Any]], depth: int
    ) -> object:
        if type(value) is int and value in self._names:
            return {"@": "address", "name": self._names[value]}
        if value is None or type(value) in (bool, int) or (type(value) is str and may_have_text):
            return value
        if isinstance(value, float):
            return float(value)
        if not isinstance(value, str | tuple) and id(value) in references():
            return references()[id(value)]
        if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
            return value.detach()
        if entry := generator_entry_for(value):
            return {"@": "generator", "state": entry.capture()}
        kind = next((name for name, cls in _CONTAINERS.items() if isinstance(value, cls)), None)
        if kind is None or depth > _DEEPEST or hasattr(value, "_fields"):
            raise Unsavable
        inner = functools.partial(self._encoded, references=references, depth=depth + 1)
        if kind == "dict":
            return {
                "@": kind,
                "items": [[inner(k, True), inner(v, may_have_text)] for k, v in value.items()],
            }
        items = [inner(item, may_have_text) for item in value]
        is_by_position = len(items) == len(self._params) > 1 and isinstance(items[0], Tensor)
        return {
            "@": kind,
            "items": items,
            **({"order": list(self._params)} if is_by_position else {}),
        }

    def decoded(self, saved: Any, live: Any, undo: list[Callable[[], object]]) -> object:
        """Tensors and generators of `live` are filled, since others may hold them."""
        if isinstance(saved, Tensor):
            if type(live) is Tensor and (live.shape, live.dtype) == (saved.shape, saved.dtype):
                return live.copy_(saved) if not live.requires_grad else saved.to(live.device)
            beside = live if isinstance(live, Tensor) else next(iter(self._params.values()), saved)
            return saved.to(beside.device)
        if not isinstance(saved, dict):
            return saved
        kind = saved["@"]
        if kind in ("parameter", "address", "state"):
            param = self._params[saved["name"]]
            if kind == "state":
                return self._state_of(param)[saved["key"]]
            return param if kind == "parameter" else id(param)
        if kind == "generator":
            if (entry := generator_entry_for(live)) is None:
                raise TypeError("an attribute was saved as a random generator, and is none")
            undo.append(functools.partial(entry.apply, entry.capture(), {}))
            entry.apply(saved["state"], {})
        return live if kind in ("generator", "live") else self._container(saved, live, undo)

    def _container(self, saved: Any, live: Any, undo: list[Callable[[], object]]) -> object:
        cls, order = _CONTAINERS[saved["@"]], saved.get("order")
        if order and order != list(self._params) and set(order) == set(self._params):
            raise ValueError(
                "an attribute keeps tensors by position, so the parameters must keep their order"
            )
        live = live if isinstance(live, cls) else cls()
        if cls is dict:
            pairs = [(self.decoded(key, None, undo), item) for key, item in saved["items"]]
            items: Any = {key: self.decoded(item, live.get(key), undo) for key, item in pairs}
        else:
            olds = list(live) if len(live) == len(saved["items"]) else [None] * len(saved["items"])
            items = [self.decoded(*pair, undo) for pair in zip(saved["items"], olds, strict=True)]
        if cls in (tuple, set):
            return cls(items)
        made = copy.copy(live)  # It keeps a deque's maxlen and a defaultdict's factory.
        made.clear()
        made.update(items) if cls is dict else made.extend(items)
        return made
