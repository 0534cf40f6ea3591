"""A dict, a namespace or a dataclass, whose values a load replaces."""

import dataclasses
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .._results import refuse
from .._torch import holders_of_memory, is_sole_owner, is_state_dict, local_of, storage_of
from .._values.classes import (
    NAMESPACES,
    attributes_in,
    declare_classes_of,
    is_dataclass_object,
    values_within,
)
from .._values.subclasses import attributes_of_tensor, has_parts, parts_of
from .attributes import Attributes
from .protocol import Description, Entry, MakeEntry, Saved, StateDict, StatePlan
from .registry import Added, kind
from .shards import dtensors_within, with_shards_of


@kind(turn=50)
def _accept(added: Added) -> MakeEntry | None:
    name, target = added.name, added.target
    if isinstance(target, (MutableMapping, *NAMESPACES)):
        cls = _MappingEntry
    elif is_dataclass_object(target):
        cls = _DataclassEntry
    else:
        return None
    cls(name, target).describe()
    # With these habits from torch.save(), a load would succeed and restore nothing.
    if any(map(is_state_dict, values_within(target))):
        raise TypeError(
            f"{name} holds the result of a state_dict(), which is a copy, so a load would not "
            "reach its owner; add the module, optimizer or scheduler itself"
        )
    if any(isinstance(item, Module | Optimizer) for item in values_within(target)):
        raise TypeError(f"{name} holds a module or an optimizer; add each as an entry of its own")
    # Only now: a class that arrives later may be unknown to the fresh build that resumes.
    declare_classes_of(target)
    return lambda: cls(name, target)


def _shared_parts(tensor: Tensor) -> Iterator[Tensor]:
    """A detached subclass has the very parts of the original."""
    for name in list(parts_of(tensor)):
        if sys.getrefcount(getattr(tensor, name)) > 2:
            yield from _plain_parts(getattr(tensor, name))
        else:
            yield from _shared_tensors([getattr(tensor, name)])


def _plain_parts(tensor: Tensor) -> list[Tensor]:
    parts = parts_of(tensor).values() if has_parts(tensor) else None
    return [tensor] if parts is None else [each for part in parts for each in _plain_parts(part)]


def _shared_tensors(state: object) -> list[Tensor]:
    tensors = [item for item in values_within(state) if isinstance(item, Tensor)]
    plain = [t for t in tensors if type(t) is Tensor and t.layout == torch.strided]
    own = Counter(map(storage_of, plain))
    shared = [t for t in plain if holders_of_memory(t) > own[storage_of(t)]]
    return shared + [part for t in filter(has_parts, tensors) for part in _shared_parts(t)]


def _unshared_tensors(container: Any) -> list[Tensor]:
    """Those that can be reached only through it."""
    if type(container) not in (dict, OrderedDict, list, tuple):
        return []
    items = container.values() if isinstance(container, dict) else container
    counts = list(map(sys.getrefcount, items))  # Each includes that call's own reference.
    own = [item for item, count in zip(items, counts, strict=True) if count == 2]
    tensors = [item for item in own if type(item) is Tensor and is_sole_owner(item)]
    return tensors + [tensor for item in own for tensor in _unshared_tensors(item)]


def _settings_by_parts(state: object) -> dict[tuple[int, ...], str]:
    return {
        tuple(map(id, _plain_parts(t))): repr(
            {k: v for k, v in attributes_of_tensor(t).items() if not isinstance(v, Tensor)}
        )
        for t in filter(has_parts, values_within(state))
    }


class _MappingEntry(Entry):
    def __init__(self, name: str, target: Any) -> None:
        self._name = name
        self._target = target

    def _items(self) -> MutableMapping[Any, Any]:
        return vars(self._target) if isinstance(self._target, NAMESPACES) else self._target

    def _replace(self, state: Mapping[Any, Any]) -> None:
        self._items().clear()
        self._items().update(state)

    def describe(self) -> Description:
        for item in values_within(dict(self._items())):
            if isinstance(item, Tensor) and item.requires_grad and item.is_leaf:
                why = "holds a parameter, which a load would replace and not fill"
                refuse("unsupported", self._name, f"{why}; use a ParameterDict")
        return with_shards_of(dict(self._items()), Description())

    def glance(self) -> Description:
        return Description(is_partial=bool(dtensors_within(self._target)))

    def capture(self) -> object:
        return dict(self._items())

    def plan(self, saved: Saved) -> StatePlan:
        unshared = _unshared_tensors(self._items())
        self._before = dict(self._items())  # Its values are replaced, so they need no copy.
        return StatePlan(
            self.capture(),
            takes_new_keys=not is_dataclass_object(self._target),
            class_name="" if isinstance(self._target, Mapping) else type(self._target).__qualname__,
            replaces_tensors=True,
            shared=_shared_tensors(self._before),
            kept=list(map(local_of, dtensors_within(self._before))),
            unshared=unshared,
        )

    def apply(self, state: Any, attributes: StateDict) -> None:
        before = _settings_by_parts(self._before)
        for parts, settings in _settings_by_parts(state).items():
            if before.get(parts, settings) != settings:
                raise ValueError(f"a model's tensor has {before[parts]}, and the file's {settings}")
        self._replace(state)

    def undo(self) -> None:
        self._replace(self._before)


class _DataclassEntry(_MappingEntry):
    """Its fields are its state. Its other attributes are watched like an optimizer's."""

    def _items(self) -> StateDict:
        return attributes_in(self._target)

    def _replace(self, state: Mapping[Any, Any]) -> None:
        for name, value in state.items():
            setattr(self._target, name, value)

    def describe(self) -> Description:
        name = self._name
        if self._target.__dataclass_params__.frozen:
            raise TypeError(f"{name} is a frozen dataclass, which cannot change; put it in a dict")
        for field in dataclasses.fields(self._target):
            if not hasattr(self._target, field.name):
                raise TypeError(f"{name}.{field.name} has no value; give the field a default")
        self._attributes = Attributes(self._target, {}, self._items().keys())
        return super().describe()

    def attributes(self) -> StateDict:
        return self._attributes.described()

    def apply(self, state: Any, attributes: StateDict) -> None:
        super().apply(state, attributes)
        self._attributes.restore(attributes)

    def undo(self) -> None:
        self._attributes.undo()
        super().undo()
