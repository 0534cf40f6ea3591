"""Giving a torch.optim.Optimizer its checked state, reading that back, and undoing it."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._torch import hooks_of
from .._values.subclasses import has_parts, on_device, snapshot
from .optimizer_envelope import PARTS_KEY, envelope_of
from .optimizer_inner import MEMBER_KEYS, Inner, inner_optimizers, nested_state, options_of
from .optimizer_parts import Parts
from .protocol import Evidence, StateDict
from .stateful import outline_of


def _updated(live: Any, saved: Any, filled: set[int]) -> Any:
    """An option's new value. A tensor is filled, since a scheduler or a graph may hold it."""
    is_number = isinstance(saved, int | float) or (isinstance(saved, Tensor) and saved.numel() == 1)
    if isinstance(live, Tensor) and is_number and saved is not live:
        value = torch.full_like(live, saved.item() if isinstance(saved, Tensor) else saved)
        if id(live) in filled and not live.equal(value):
            return value  # Groups share the tensor here, and did not when they were saved.
        filled.add(id(live))
        return live.copy_(value)
    if isinstance(live, tuple) and isinstance(saved, tuple) and len(live) == len(saved):
        return tuple(_updated(a, b, filled) for a, b in zip(live, saved, strict=True))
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
            and _core.is_kept(given.to(loaded.dtype), loaded)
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


def _by_inner(saved: StateDict, held: list[Inner]) -> Iterator[tuple[Optimizer, StateDict]]:
    # optstate 0.2.0 named one that is kept by a tensor after how the tensor printed.
    by_tensor = [each for each in held if each.param is not None or "[#" in each.path]
    printed = [state for path, state in saved.items() if "tensor(" in path]
    if printed and len(printed) != len(by_tensor):
        raise ValueError(
            f"it has {len(by_tensor)} optimizers by parameter, and the file {len(printed)}"
        )
    yield from zip((each.optimizer for each in by_tensor), printed, strict=False)
    by_key = {(each.path, id(each.param)): each.optimizer for each in held}
    for path, value in saved.items():
        for param, state in value.items() if "[]" in path else [(None, value)]:
            if (path, id(param)) in by_key:
                yield by_key[path, id(param)], state
            elif "tensor(" not in path:
                raise TypeError(f"it was saved with an optimizer in {path}, and has none there")


class OptimizerTrial:
    def __init__(
        self, optimizer: Optimizer, params: list[Tensor], members: list[list[int]]
    ) -> None:
        self._optimizer = optimizer
        self._params = params
        self._members = members
        self.loads_itself = (
            getattr(optimizer.load_state_dict, "__func__", None) is not Optimizer.load_state_dict
        )
        self._inner = inner_optimizers(optimizer)
        self._held = [_Held(each) for each in (optimizer, *(i.optimizer for i in self._inner))]
        self.old_state_dict = None
        self._given: StateDict | None = None
        if self.loads_itself:
            with nested_state():
                self.old_state_dict = snapshot(optimizer.state_dict(), {id(p): p for p in params})

    def _parts(self) -> Parts:
        return Parts(self._params, self._optimizer.param_groups, self._members)

    def _envelope(self) -> StateDict:
        return envelope_of(self._optimizer, self._parts(), self._members)

    def apply(
        self,
        options: list[StateDict],
        states: list[Any],
        wide: dict[Any, Any],
        extras: StateDict,
    ) -> None:
        optimizer = self._optimizer
        filled: set[int] = set()
        for (group, old), saved in zip(self._held[0].options, options, strict=True):
            group.clear()
            group.update({key: old[key] for key in MEMBER_KEYS if key in old})
            group.update({k: _updated(old.get(k), v, filled) for k, v in saved.items()})
        parts = self._parts()
        is_foreign = (
            self.loads_itself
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
            elif self.loads_itself:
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
            for inner, state_dict in _by_inner(hidden.get("inner", {}), self._inner):
                inner.load_state_dict(state_dict)
        if self._given is not None:
            self._settle(self._given["state"])

    def _load_through_class(
        self, states: list[Any], wide: dict[Any, Any], extras: StateDict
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

    def evidence(self, names: list[Sequence[str]]) -> Evidence | None:
        """Only foreign code is doubted."""
        if self._given is None:
            return None
        found = self._envelope()
        states = found.pop("state")
        given = {key: value for key, value in self._given.items() if key in found}
        for key in {**self._given["state"], **states}:
            is_param = isinstance(key, int) and key < len(names)
            label = names[key][0] if is_param else str(key)
            given[label], found[label] = self._given["state"].get(key, {}), states.get(key, {})
            before = self._held[0].entries.get(self._params[key], {}) if is_param else {}
            # A tensor that was not given and is still there is a leftover.
            for field, old in before.items() if isinstance(given[label], dict) else ():
                if isinstance(old, Tensor) and found[label].get(field) is old:
                    given[label] = {field: None, **given[label]}
        hooks = (hooks_of(self._optimizer, f"load_state_dict_{when}") for when in ("pre", "post"))
        return Evidence(given, found, self.loads_itself and any(hooks))

    def inner_without_state(self) -> list[Inner]:
        own = self._optimizer.state
        return [i for i in self._inner if not i.optimizer.state and i.optimizer.state is not own]

    def undo(self) -> None:
        if self.old_state_dict is not None:
            with nested_state():
                self._optimizer.load_state_dict(self.old_state_dict)
        for held in self._held:
            held.restore()
