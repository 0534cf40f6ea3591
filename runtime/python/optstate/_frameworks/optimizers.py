"""An optimizer's state in the form that stock code loads, with names that optstate loads by."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from .. import _core
from .._api.options import LoadOptions
from .._api.read_write import read
from .._api.run import Member, Run
from .._entries.optimizer import OptimizerEntry
from .._entries.optimizer_envelope import PARTS_KEY
from .._entries.scheduler import driven_by
from .._entries.wrappers import unwrapped
from .._entries.zero import Zero
from .._results import Error, refuse, warn

_OWN_FORM = "optstate"
"""Where a state of unusual form has its by-name form too. The two share their tensors."""


class SavedState(NamedTuple):
    state: Any
    where: str
    is_given_away: bool = False
    """Whether the optimizer may keep its tensors. Otherwise they may be views of a mapped file."""


def read_state(path: Path, device: torch.device, optimizer: Optimizer | None) -> SavedState:
    """Verifies it, with no second copy. Only a fresh optimizer on the CPU needs new host memory."""
    is_kept = device.type == "cpu" and (optimizer is None or not optimizer.state)
    return SavedState(read(path, mode="direct" if is_kept else "map"), str(path), is_kept)


class NamedOptimizer:
    """`modules` are by the prefix of their parameters' names."""

    def __init__(
        self, optimizer: Optimizer, modules: Mapping[str, Module], schedulers: Iterable[Any]
    ) -> None:
        self.optimizer = optimizer
        self._named = [
            (prefix + name, param)
            for prefix, module in modules.items()
            for name, param in module.named_parameters(remove_duplicate=False)
        ]
        known = {id(param) for _, param in self._named}
        others = [p for g in optimizer.param_groups for p in g["params"] if id(p) not in known]
        self._unnamed = len(others)
        self._named += [(f"(unnamed).{i}", param) for i, param in enumerate(others)]
        self._zero = Zero.around(optimizer)
        self._is_scheduled = any(
            unwrapped(driven_by(s)) is unwrapped(optimizer) for s in schedulers
        )

    def _entry(self) -> OptimizerEntry:
        entry = OptimizerEntry(self.optimizer, list(self._named), is_local=True)
        entry.is_scheduled = self._is_scheduled
        return entry

    def state_dict(self) -> dict[str, Any]:
        if self._zero:  # The caller has consolidated it.
            return self._zero.with_names(self._zero.wrapper.state_dict(), self._named)
        entry = self._entry()
        attributes = _core.validate(lambda: entry)
        state = entry.state_dict()
        if attributes:
            state[_core.ATTRIBUTES_KEY] = attributes
        return {**self.optimizer.state_dict(), _OWN_FORM: state} if PARTS_KEY in state else state

    def load(self, saved: SavedState, *, dry_run: bool = False) -> None:
        state, where = saved.state, saved.where
        if not isinstance(state, Mapping):
            refuse("wrong_type", where, f"is a {type(state).__name__}, not an optimizer's state")
        state = state.get(_OWN_FORM, state)
        if "state" in state and "param_groups" in state:
            mode: Any = "map" if saved.is_given_away else "automatic"
            self._load(state, where, {"by_position": True, "dry_run": dry_run, "mode": mode})
        elif not dry_run:  # Stock code saved a form that only its class understands.
            self.optimizer.load_state_dict(copy.deepcopy(state))
        if dry_run:
            return
        if not any("param_names" in group for group in state.get("param_groups", ())):
            warn(f"{where} has no parameter names, so it was matched by position")
        elif self._unnamed > 1:
            count = self._unnamed
            warn(f"{where}: {count} parameters are in no model, so they were matched by position")

    def _load(self, state: Mapping[str, Any], where: str, options: LoadOptions) -> None:
        if self._zero:
            state = self._zero.local_part(state, self._named, where)
        try:
            report = _core.load_tree(where, state, Run([Member("", self._entry)]), dict(options))
        except Error as error:
            if "renames=" not in error.hint:
                raise
            more = ", through optstate.load(), since attach() takes no load options"
            raise Error(f"{error}{more}", error.problems, error.hint + more) from None
        if self._zero and not report.dry_run:
            self._zero.restore_empty_groups(state)
