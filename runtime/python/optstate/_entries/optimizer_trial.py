"""Giving a torch.optim.Optimizer its checked state, reading that back, and undoing it."""

import copy
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._values.subclasses import deep_copy, has_parts, on_device
from .compare import differences, outline_of, same_tensor
from .optimizer_envelope import PARTS_KEY, envelope_of
from .optimizer_parts import Parts
from .wrappers import MEMBER_KEYS, inner_optimizers, nested_state, options_of


def _updated(live: Any, saved: Any, restore: list[tuple[Tensor, Tensor]]) -> Any:
    """An option's new value. A tensor is filled, since a scheduler or a graph may hold it."""
    is_number = isinstance(saved, int | float) or (isinstance(saved, Tensor) and saved.numel() == 1)
    if isinstance(live, Tensor) and is_number and saved is not live:
        value = torch.full_like(live, saved.item() if isinstance(saved, Tensor) else saved)
        if any(tensor is live for tensor, _ in restore) and not live.equal(value):
            return value  # Groups share the tensor here, and did not when they were saved.
        restore.append((live, live.clone()))
        return live.copy_(value)
    if isinstance(live, tuple) and isinstance(saved, tuple) and len(live) == len(saved):
        return tuple(_updated(a, b, restore) for a, b in zip(live, saved, strict=True))
    return live if type(live) is int and type(saved) is float and live == saved else saved


def _put_back(loaded: Any, given: Any) -> Any:
    """Optimizer.load_state_dict() casts tensors to their owner's dtype, and ruins strings.

    A mere copy gives way too, since the load may not have filled the original yet.
    """
    if has_parts(given) and isinstance(loaded, Tensor):
        return on_device(given, loaded.device)
    if isinstance(loaded, Tensor) and isinstance(given, Tensor):
        is_copy = (
            loaded is not given
            and type(loaded) is type(given)
            and same_tensor(given.to(loaded.dtype), loaded)
        )
        return given.to(loaded.device) if is_copy else loaded
    if isinstance(loaded, dict) and isinstance(given, dict):
        loaded.update(
            {key: _put_back(item, given[key]) for key, item in loaded.items() if key in given}
        )
        return loaded
    if (
        type(loaded) in (list, tuple)
        and isinstance(given, list | tuple)
        and len(loaded) == len(given)
    ):
        return type(loaded)(map(_put_back, loaded, given))
    return (
        given
        if isinstance(loaded, str) and isinstance(given, str) and loaded.startswith("<generator")
        else loaded
    )


class _Held:
    """The containers of one optimizer, which others may share."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.state = optimizer.state
        self.entries = copy.copy(optimizer.state)
        self.groups = optimizer.param_groups
        self.options = [(group, dict(group)) for group in self.groups]

    def take_back(self) -> None:
        """load_state_dict() makes new ones, whose contents move into these."""
        for (group, _), new in zip(self.options, self.optimizer.param_groups, strict=True):
            if new is not group:
                kept = {key: _put_back(new[key], group[key]) for key in new if key in group}
                members = {key: group[key] for key in MEMBER_KEYS if key in group}
                group.clear()
                group.update({**options_of(new), **kept, **members})
        if self.optimizer.state is not self.state:
            self.state.clear()
            self.state.update(self.optimizer.state)
        self._attach()

    def restore(self) -> None:
        self.state.clear()
        self.state.update(self.entries)
        for group, before in self.options:
            group.clear()
            group.update(before)
        self._attach()

    def _attach(self) -> None:
        self.groups[:] = [group for group, _ in self.options]
        for name, container in (("state", self.state), ("param_groups", self.groups)):
            if getattr(self.optimizer, name) is not container:
                with suppress(AttributeError):  # A property that forwards to another of them.
                    setattr(self.optimizer, name, container)


class OptimizerTrial:
    def __init__(
        self,
        optimizer: Optimizer,
        params: list[Tensor],
        members: list[list[int]],
        loads_itself: bool,
    ) -> None:
        self._optimizer = optimizer
        self._params = params
        self._members = members
        self._loads_itself = loads_itself
        self._inner = inner_optimizers(optimizer)
        self._held = [_Held(each) for each in (optimizer, *self._inner.values())]
        self._old_tensors: list[tuple[Tensor, Tensor]] = []
        self._old_state_dict = None
        self._given: dict[str, Any] | None = None
        if loads_itself:
            with nested_state():
                self._old_state_dict = deep_copy(optimizer.state_dict(), {id(p): p for p in params})

    def _parts(self) -> Parts:
        return Parts(self._params, self._optimizer.param_groups, self._members)

    def _envelope(self) -> dict[str, Any]:
        return envelope_of(self._optimizer, self._parts(), self._members)

    def apply(
        self,
        options: list[dict[str, Any]],
        states: list[Any],
        wide: dict[Any, Any],
        extras: dict[str, Any],
    ) -> None:
        optimizer = self._optimizer
        for (group, old), saved in zip(self._held[0].options, options, strict=True):
            group.clear()
            group.update({key: old[key] for key in MEMBER_KEYS if key in old})
            group.update({k: _updated(old.get(k), v, self._old_tensors) for k, v in saved.items()})
        parts = self._parts()
        is_foreign = (
            self._loads_itself
            or PARTS_KEY in extras
            or not type(optimizer).__setstate__.__module__.startswith("torch.optim.")
        )
        if is_foreign:
            numbered = {i: fields for i, fields in enumerate(states) if fields}
            self._given = outline_of(
                {
                    "state": numbered | wide,
                    "param_groups": [options_of(g) for g in optimizer.param_groups],
                    **extras,
                }
            )
        if PARTS_KEY in extras:
            parts.rows = {
                i: {k: fields.pop(k) for k in list(fields or ()) if str(k).startswith("@")}
                for i, fields in enumerate(states)
            }
        hidden = parts.join(extras.pop(PARTS_KEY, {}))
        with nested_state():
            if "tree" in hidden:
                optimizer.load_state_dict(hidden["tree"])
            elif self._loads_itself:
                self._load_through_class(
                    states, wide | hidden.get("keys", {}), extras | hidden.get("extras", {})
                )
            else:
                state = (
                    optimizer.state
                    if isinstance(optimizer.state, defaultdict)
                    else defaultdict(dict)
                )
                state.clear()
                state.update(
                    {p: fields for p, fields in zip(self._params, states, strict=True) if fields}
                )
                state.update(wide | hidden.get("keys", {}))
                optimizer.__setstate__({"state": state, "param_groups": optimizer.param_groups})
            for path, state_dict in hidden.get("inner", {}).items():
                if path not in self._inner:
                    raise TypeError(f"it was saved with an optimizer in {path}, and has none there")
                self._inner[path].load_state_dict(state_dict)
        if self._given is not None:
            self._settle(self._given["state"])

    def _load_through_class(
        self, states: list[Any], wide: dict[Any, Any], extras: dict[str, Any]
    ) -> None:
        pairs = zip(self._optimizer.param_groups, self._members, strict=True)
        self._optimizer.load_state_dict(
            {
                **extras,
                "state": {i: dict(fields) for i, fields in enumerate(states) if fields} | wide,
                "param_groups": [{**group, "params": members} for group, members in pairs],
            }
        )

    def _settle(self, given: dict[Any, Any]) -> None:
        for held in reversed(self._held):
            held.take_back()
        for i, param in enumerate(self._params):
            _put_back(self._optimizer.state.get(param), given.get(i))
        # A state_dict() shares each parameter's dict with its optimizer, inner ones too.
        if self._inner:
            _put_back(self._envelope()["state"], given)

    def confirm(self, names: list[str]) -> list[str]:
        """The paths that read back differently. Only foreign code is doubted."""
        if self._given is None:
            return []
        found = self._envelope()
        given = dict(self._given)
        states = given.pop("state")
        paths = list(differences({k: v for k, v in given.items() if k in found}, found))
        for key in {**states, **found["state"]}:
            label = names[key] if isinstance(key, int) and key < len(names) else str(key)
            before = self._held[0].entries.get(self._params[key]) if label != str(key) else None
            paths += differences(states.get(key, {}), found["state"].get(key, {}), label, before)
        return paths

    def inner_without_state(self) -> list[str]:
        own = self._optimizer.state
        return [
            path
            for path, inner in self._inner.items()
            if not inner.state and inner.state is not own
        ]

    def undo(self) -> None:
        if self._old_state_dict is not None:
            with nested_state():
                self._optimizer.load_state_dict(self._old_state_dict)
        for tensor, before in reversed(self._old_tensors):
            tensor.copy_(before)
        for held in self._held:
            held.restore()
