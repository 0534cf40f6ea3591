"""A checkpoint's other entries as the runtime sees them, for the length of one save or load."""

import dataclasses
import random
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from .._results import refuse
from .._values.classes import (
    NAMESPACES,
    attributes_in,
    declare_classes_of,
    is_dataclass_object,
    values_within,
)
from .._values.dtensor import is_dtensor
from .._values.numpy_generators import NumpyGenerator, is_numpy_generator
from .._values.subclasses import deep_copy
from .attributes import ATTRIBUTES_KEY, attributes_of, digest_of, left_behind, not_restored
from .compare import described, differences, outline_of
from .global_generators import generators_kept
from .mapping_views import fill_views
from .protocol import Adapter
from .wrappers import inner_optimizers, layers_of

_UNTOUCHED = object()


def _holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return any(map(is_wanted, values_within(value)))


class StatefulAdapter(Adapter):
    """Anything that gives its state and takes it back. A copy of the old state undoes a load."""

    role = "stateful"
    takes_new_keys = False
    is_generator = False
    class_name = ""
    """Of an object whose attributes are the state."""
    schedules: object = None
    """The optimizer, if this is a scheduler."""

    def __init__(self, name: str, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        super().__init__()
        self._name = name
        self._get = get
        self._put = put
        self._before: Any = _UNTOUCHED
        self._given: Any = None

    def _read(self) -> Any:
        # A data loader's state_dict() may start an epoch, and draw its seed.
        with generators_kept():
            return self._get()

    def state(self) -> Any:
        state = self._read()
        if _holds(state, is_dtensor):
            refuse("unsupported", self._name, "holds a DTensor, which belongs in a module")
        return state

    def apply(self, state: Any) -> None:
        self._before = deep_copy(self._read())
        self._given = outline_of(state)
        self._put(state)

    def confirm(self) -> list[str]:
        if self.is_generator:
            return []
        found = outline_of(self._read())
        paths = list(differences(self._given, found))
        # What differs from one reading to the next, such as a clock, says nothing.
        unsteady = set(differences(found, self._read())) if paths else set()
        return described([path for path in paths if path not in unsteady])

    def undo(self) -> None:
        if self._before is not _UNTOUCHED:
            self._put(self._before)


class _RecordingAdapter(StatefulAdapter):
    """Saves a record beside the state. A file need not have one."""

    saved_attributes: Mapping[str, Any] = {}

    def _record(self) -> Mapping[str, Any]:
        return {}

    def state(self) -> Any:
        state = super().state()
        record = not self.is_loading and isinstance(state, dict) and self._record()
        return {**state, ATTRIBUTES_KEY: record} if record else state


class _WrapperAdapter(_RecordingAdapter):
    """Steps like an optimizer but is none, so its attributes are watched like an optimizer's."""

    def __init__(self, name: str, wrapper: Any) -> None:
        super().__init__(name, wrapper.state_dict, wrapper.load_state_dict)
        self._wrapper = wrapper
        self.notes.append("its state is matched by position, not by name")

    def _names(self) -> dict[int, str]:
        holders = (self._wrapper, *inner_optimizers(self._wrapper).values())
        groups = (group for holder in holders for group in getattr(holder, "param_groups", ()))
        params = (param for group in groups for param in group["params"])
        return {id(param): f"parameter {i}" for i, param in enumerate(params)}

    def _record(self) -> Mapping[str, Any]:
        return attributes_of(self._wrapper, self._names())

    def confirm(self) -> list[str]:
        self.warnings += left_behind(self.saved_attributes, self._wrapper, self._names())
        return super().confirm()


class _NumpyAdapter(_RecordingAdapter):
    is_generator = True

    def __init__(self, name: str, entry: Any) -> None:
        self._generator = NumpyGenerator(entry)
        super().__init__(name, self._generator.get_state, self._generator.set_state)
        self._seeds = self._generator.get_seeds()

    def _record(self) -> Mapping[str, Any]:
        return self._seeds

    def apply(self, state: Any) -> None:
        super().apply(state)
        self._generator.set_seeds(dict(self.saved_attributes))

    def undo(self) -> None:
        super().undo()
        self._generator.set_seeds(self._seeds)


class _DictAdapter(_RecordingAdapter):
    takes_new_keys = True

    def __init__(self, name: str, items: MutableMapping[Any, Any]) -> None:
        super().__init__(name, lambda: dict(items), self._replace)
        self._items = items
        self._filled: list[tuple[torch.Tensor, torch.Tensor]] = []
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
        self._replace(fill_views(self._before, state, self._filled))

    def confirm(self) -> list[str]:
        return []

    def undo(self) -> None:
        for tensor, before in reversed(self._filled):
            tensor.detach().copy_(before)
        super().undo()

    def _replace(self, state: dict[Any, Any]) -> None:
        self._items.clear()
        self._items.update(state)


class _DataclassAdapter(_DictAdapter):
    """Its fields are its state. Its other attributes are watched like an optimizer's."""

    takes_new_keys = False

    def __init__(self, name: str, entry: Any) -> None:
        super().__init__(name, attributes_in(entry))
        self._entry = entry
        self.class_name = type(entry).__qualname__
        if entry.__dataclass_params__.frozen:
            raise TypeError(f"{name} is a frozen dataclass, which cannot change; put it in a dict")
        for field in dataclasses.fields(entry):
            if field.name not in self._items:
                raise TypeError(f"{name}.{field.name} has no value; give the field a default")

    def _record(self) -> Mapping[str, Any]:
        attributes = getattr(self._entry, "__dict__", {})
        return {k: digest_of(v, {}) for k, v in attributes.items() if k not in self._items}

    def confirm(self) -> list[str]:
        self.warnings += not_restored(self.saved_attributes, self._record(), "is no field")
        return []

    def _replace(self, state: dict[Any, Any]) -> None:
        for name, value in state.items():
            setattr(self._entry, name, value)


def stateful_adapter(name: str, entry: Any) -> StatefulAdapter:
    if hasattr(entry, "state_dict") and hasattr(entry, "load_state_dict"):
        if hasattr(entry, "zero_grad") and hasattr(entry, "step"):
            return _WrapperAdapter(name, entry)
        adapter = StatefulAdapter(name, entry.state_dict, entry.load_state_dict)
        adapter.schedules = layers_of(getattr(layers_of(entry)[-1], "optimizer", None))[-1]
        return adapter
    if isinstance(entry, torch.Generator | random.Random) or entry is random:
        if isinstance(entry, torch.Generator):
            adapter = StatefulAdapter(name, entry.get_state, entry.set_state)
        else:
            adapter = StatefulAdapter(name, entry.getstate, entry.setstate)
        adapter.is_generator = True
        return adapter
    if is_numpy_generator(entry):
        return _NumpyAdapter(name, entry)
    if isinstance(entry, MutableMapping):
        return _DictAdapter(name, entry)
    if isinstance(entry, NAMESPACES):
        adapter = _DictAdapter(name, vars(entry))
        adapter.class_name = type(entry).__qualname__
        return adapter
    if is_dataclass_object(entry):
        return _DataclassAdapter(name, entry)
    raise TypeError(
        f"a checkpoint cannot load into {name}, of type {type(entry).__name__}; it takes what has "
        "state_dict() and load_state_dict(), a random generator, a dict, a dataclass or a Namespace"
    )


def _is_state_dict(value: object) -> bool:
    """Of a module, an optimizer, a scheduler or a GradScaler."""
    marks = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"_growth_tracker"})
    return isinstance(value, dict) and (
        hasattr(value, "_metadata") or any(keys <= value.keys() for keys in marks)
    )


def check_new_entry(name: str, entry: object) -> None:
    """Catches torch.save's habits, with which a load would succeed and restore nothing."""
    if not isinstance(stateful_adapter(name, entry), _DictAdapter):
        return
    if _holds(entry, _is_state_dict):
        raise TypeError(
            f"{name} holds the result of a state_dict(), which is a copy, so a load would not "
            "reach its owner; add the module, optimizer or scheduler itself"
        )
    if _holds(entry, lambda item: isinstance(item, Module | Optimizer)):
        raise TypeError(f"{name} holds a module or an optimizer; add each as an entry of its own")
    # Only now: a class that arrives later may be unknown to the fresh build that resumes.
    declare_classes_of(entry)
