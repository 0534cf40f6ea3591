"""Giving a module's own loading code its part of the state, reading that back, and undoing it."""

import copy
from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._torch import (
    is_dtensor,
    load_hooks_of,
    local_of,
    parameter_slots_of,
    versions_of,
    with_versions,
)
from .._values.subclasses import has_parts, snapshot
from .module_names import PlainNames
from .module_quantized import QuantizedFill
from .protocol import Evidence, Remarks, StateDict
from .shards import distributed_like


def is_under(name: str, part: str) -> bool:
    return not part or name.startswith(f"{part}.")


class ModuleTrial:
    """load_state_dict() gets the live tensors back for all but `own`, and none of `apart`."""

    def __init__(
        self,
        module: nn.Module,
        names: PlainNames,
        live: StateDict,
        own: set[str],
        apart: set[str],
        statistics: Mapping[str, list[str]],
        older_versions: StateDict,
    ) -> None:
        self._module = module
        self._names = names
        self._live = live
        self._apart = apart
        self._statistics = statistics
        self._older = older_versions
        self._lazy = {name: (t, type(t)) for name, t in live.items() if is_lazy(t)}
        self._before = snapshot({name: live[name] for name in own - apart - self._lazy.keys()})
        self._quantized = QuantizedFill()
        self._given: StateDict = {}

    def _is_migrating(self, name: str) -> bool:
        return any(is_under(name, part) for part in self._older)

    def apply(self, state: StateDict, remarks: Remarks) -> None:
        for name, keys in self._statistics.items():
            self._quantized.statistics(name, keys, self._live, state)
        loaded = {
            name: t
            for name, t in self._live.items()
            if name not in self._apart and not self._is_migrating(name)
        }
        for name, value in state.items():
            live = self._live.get(name)
            is_in_parts = name in self._apart and has_parts(local_of(live))
            if is_in_parts and has_parts(value):
                self._quantized.parts(name, local_of(live), value, remarks)
            elif is_in_parts or name not in self._apart:
                loaded[name] = distributed_like(live, value, None) if is_dtensor(live) else value
            if not self._is_migrating(name) and is_in_parts == has_parts(value):
                self._given[name] = value
        missing, unexpected = self._load(loaded, self._older, is_strict=not self._older)
        remarks.missing += [
            name for name in map(self._names.plain, missing) if name not in self._apart
        ]
        remarks.unexpected += map(self._names.plain, unexpected)

    def _load(
        self, state: StateDict, older: StateDict, is_strict: bool
    ) -> tuple[list[str], list[str]]:
        slots = [parameter_slots_of(part) for part in self._module.modules()]
        held = [(own, name, param) for own in slots for name, param in own.items()]
        versions = {
            k: older.get(self._names.plain_part(k), v) for k, v in versions_of(self._live).items()
        }
        state = {self._names.for_loading(name): value for name, value in state.items()}
        state = with_versions(state, copy.deepcopy(versions))
        try:
            if is_strict and not self._apart:
                self._module.load_state_dict(state)
                return [], []
            return self._module.load_state_dict(state, strict=False) or ([], [])
        finally:
            # An optimizer holds the old parameter, so one that loading code replaced is put back.
            for own, name, param in held:
                new = own.get(name)
                if param is not None and new is not None and new is not param:
                    param.data = new.data
                    own[name] = param

    def evidence(self) -> Evidence:
        found = {self._names.plain(k): v for k, v in self._module.state_dict().items()}
        has_hooks = any(map(load_hooks_of, self._module.modules()))
        return Evidence(self._given, {k: found[k] for k in self._given if k in found}, has_hooks)

    def undo(self) -> None:
        kept = self._live.keys() - self._apart - self._lazy.keys()
        state = {name: self._before.get(name, t) for name, t in self._live.items() if name in kept}
        self._load(state, {}, is_strict=not self._lazy)
        self._quantized.undo()
        for tensor, cls in self._lazy.values():
            tensor.__class__ = cls


class AttributeTrial:
    """Sets the plain attributes that are counts, or that C++ saved from a TorchScript module."""

    def __init__(self, parts: Mapping[str, nn.Module]) -> None:
        self._parts = parts
        self._before: list[tuple[nn.Module, str, object]] = []

    def apply(self, attributes: StateDict, remarks: Remarks) -> None:
        for path, value in attributes.items():
            owner, _, name = path.rpartition(".")
            part = self._parts.get(owner)
            old = getattr(part, name, self)
            if part is None or name.startswith("__") or old is self or callable(old):
                remarks.warnings.append(f"it has no attribute {path}, which the file has")
                continue
            if isinstance(old, Tensor) and isinstance(value, int | float):
                local_of(old).fill_(value)
                continue
            self._before.append((part, name, old))
            if isinstance(old, Tensor) and isinstance(value, Tensor):
                value = value.to(old.device)
            setattr(part, name, value)

    def undo(self) -> None:
        for part, name, old in reversed(self._before):
            setattr(part, name, old)
