"""An optimizer's state in the form that stock code loads, with names that optstate loads by."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .. import _core
from .._api.run import Member, Run
from .._entries.module_names import PlainNames
from .._entries.optimizer import OptimizerEntry
from .._entries.optimizer_envelope import PARTS_KEY
from .._entries.optimizer_inner import params_of
from .._entries.scheduler import driven_by
from .._entries.wrappers import unwrapped
from .._entries.zero import Zero
from .._results import Error, refuse, warn
from .options import Options
from .trees import Trust

_OWN_FORM = "optstate"
"""Where a state of unusual form has its by-name form too. The two share their tensors."""
_UNCHECKED = "optstate_unchecked"
"""Marks a state that the engine would not save, and so would not load."""


class SavedState(NamedTuple):
    state: Any
    where: str
    is_given_away: bool = False
    """Whether the optimizer may keep its tensors. Otherwise they may be views of a mapped file."""


def read_state(
    path: Path, device: torch.device, optimizer: Optimizer | None, trust: Trust, options: Options
) -> SavedState:
    """Verifies it, with no second copy. Only a fresh optimizer on the CPU needs new host memory."""
    is_kept = device.type == "cpu" and (optimizer is None or not optimizer.state)
    state = trust.read(path, mode="direct" if is_kept else "map", **options.reading)
    return SavedState(state, str(path), is_kept)


def _names_in(prefix: str, module: Module) -> Iterator[tuple[str, Tensor]]:
    """The first is for saving. Wrappers and pruning leave no trace in that one."""
    names = PlainNames(module)
    pruned = {name.removesuffix("_mask") + "_orig" for name, _ in module.named_buffers()}
    for name, param in module.named_parameters(remove_duplicate=False):
        plain = names.plain(name)
        for each in dict.fromkeys([plain[:-5] if name in pruned else plain, name]):
            yield prefix + each, param


class NamedOptimizer:
    """`modules` are by the prefix of their parameters' names."""

    def __init__(
        self, optimizer: Optimizer, modules: Mapping[str, Module], schedulers: Iterable[Any]
    ) -> None:
        self.optimizer = optimizer
        self.named = [pair for each in modules.items() for pair in _names_in(*each)]
        known = {id(param) for _, param in self.named}
        others = [param for param in params_of(optimizer) if id(param) not in known]
        self.unnamed = len(others)
        self.named += [(f"(unnamed).{i}", param) for i, param in enumerate(others)]
        self._zero = Zero.around(optimizer)
        self._is_scheduled = any(
            unwrapped(driven_by(s)) is unwrapped(optimizer) for s in schedulers
        )

    def entry(self, is_local: bool = True) -> OptimizerEntry:
        entry = OptimizerEntry(self.optimizer, list(self.named), is_local=is_local)
        entry.is_scheduled = self._is_scheduled
        return entry

    def names_by_group(self) -> list[list[str]]:
        names = {id(param): name for name, param in reversed(self.named)}
        return [[names[id(p)] for p in group["params"]] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        if self._zero:  # The caller has consolidated it.
            return self._zero.with_names(self._zero.wrapper.state_dict(), self.named)
        entry = self.entry()
        try:
            attributes = _core.validate(lambda: entry)
            state = entry.state_dict()
        except Error as error:
            warn(f"the optimizer is saved as stock code saves it, and without checks: {error}")
            return self._unchecked_state()
        if attributes:
            state[_core.ATTRIBUTES_KEY] = attributes
        return {**self.optimizer.state_dict(), _OWN_FORM: state} if PARTS_KEY in state else state

    def _unchecked_state(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        with suppress(KeyError, ValueError):  # It has a form of its own, and gets no names.
            pairs = zip(state["param_groups"], self.names_by_group(), strict=True)
            state = {**state, "param_groups": [{**g, "param_names": names} for g, names in pairs]}
        return {**state, _UNCHECKED: True}

    def load(self, saved: SavedState, options: Options, *, dry_run: bool = False) -> None:
        state, where = saved.state, saved.where
        if not isinstance(state, Mapping):
            refuse("wrong_type", where, f"is a {type(state).__name__}, not an optimizer's state")
        state = state.get(_OWN_FORM, state)
        has_names = any("param_names" in group for group in state.get("param_groups", ()))
        if not self._load_checked(saved._replace(state=state), options, dry_run):
            own = self._in_live_order(state, where) if has_names else dict(state)
            own.pop(_UNCHECKED, None)
            if not dry_run:
                self.optimizer.load_state_dict(copy.deepcopy(own))
        if dry_run:
            return
        if not has_names:
            warn(f"{where} has no parameter names, so it was matched by position")
        elif self.unnamed > 1:
            count = self.unnamed
            warn(f"{where}: {count} parameters are in no model, so they were matched by position")

    def _load_checked(self, saved: SavedState, options: Options, dry_run: bool) -> bool:
        """False for a state that only its own class understands."""
        state, where = saved.state, saved.where
        if _UNCHECKED in state or not {"state", "param_groups"} <= state.keys():
            return False
        if self._zero:
            state = self._zero.local_part(state, self.named, where)
        mode = "map" if saved.is_given_away else "automatic"
        keywords = options.for_load() | {"dry_run": dry_run, "mode": mode}
        run = Run([Member("", self.entry)])
        try:
            _core.load_tree(where, state, run, keywords, _core.Selection.lone_optimizer)
        except Error as error:
            if error.code != "unsupported":
                raise
            return False  # Stock code saved an object, and the user has let pickle load it.
        if self._zero and not dry_run:
            self._zero.restore_empty_groups(state)
        return True

    def _in_live_order(self, state: Mapping[str, Any], where: str) -> dict[str, Any]:
        saved, live = state["param_groups"], self.names_by_group()
        if [sorted(group["param_names"]) for group in saved] != list(map(sorted, live)):
            why = "has other parameters or groups, and a state without checks takes no load options"
            refuse("wrong_groups", where, why)
        groups = []
        for group, names in zip(saved, live, strict=True):
            numbers = dict(zip(group["param_names"], group["params"], strict=True))
            options = {key: value for key, value in group.items() if key != "param_names"}
            groups.append({**options, "params": [numbers[name] for name in names]})
        return {**state, "param_groups": groups}
