"""What trainable_only=True leaves out of one save or load.

A file describes each such parameter in the state_dict()'s `_metadata`, under the parameter's own
name. Stock code passes over that, and renames apply to it.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._results import Problem
from .._torch import local_of
from .._values.subclasses import has_parts
from .module_base import Base, values_of, warn_of_changes
from .module_quantized import is_four_bit
from .module_unsaved import has_other_values
from .protocol import Remarks, Saved

_KEY = "optstate_frozen"


def _outline(param: Any) -> dict[str, Any]:
    dtype = str(param.dtype).removeprefix("torch.")
    if is_four_bit(param):
        return {"shape": list(param.quant_state.shape), "dtype": param.quant_state.quant_type}
    local = local_of(param)
    kind = f"{type(local).__name__} of {dtype}" if has_parts(local) else dtype
    return {"shape": list(param.shape), "dtype": kind}


class Frozen:
    """With no `base` it leaves nothing out, and still checks what a file says of one."""

    def __init__(
        self,
        base: Base | None,
        state: Mapping[str, Any],
        statistics: Mapping[str, list[str]],
        remarks: Remarks,
    ) -> None:
        self._base = base
        self._state = state
        self._statistics = statistics
        self._loaded: dict[str, Tensor] = {}
        self._fingerprints: dict[str, object] = {}
        self._refilled: set[str] = set()
        self._is_adapter = False
        self.hint = ""
        self._leave_out(base.names_in(state, remarks) if base else set())

    def _leave_out(self, names: set[str]) -> None:
        self._names = names
        self.left_out = names.union(*(self._statistics.get(name, ()) for name in names))

    def _parameters(self) -> dict[str, Tensor]:
        items = self._state.items()
        return {k: t for k, t in items if k in self._names or isinstance(t, nn.Parameter)}

    def record(self, remarks: Remarks) -> dict[str, Any]:
        """For a save, which must call it first: it may find that less can be left out."""
        if self._base is None:
            return {}
        # Some optimizers change a parameter and leave its version as it was.
        self._base.exclude(param for param in self._parameters().values() if param.requires_grad)
        values = {name: values_of(t) for name, t in self._state.items() if name in self._names}
        changed = [k for k, own in values.items() if not self._base.has_kept(self._state[k], own)]
        self._base.exclude(self._state[name] for name in changed)
        self._leave_out(self._names.difference(changed))
        warn_of_changes(changed, remarks)
        return {
            k: {_KEY: _outline(self._state[k]) | own}
            for k, own in values.items()
            if k in self._names
        }

    def match(self, saved: Saved, remarks: Remarks) -> tuple[list[Problem], list[str]]:
        """Returns how the saved run's base differs, and the names that only that has."""
        recorded = {
            name: item[_KEY]
            for name, item in (saved.versions or {}).items()
            if isinstance(item, dict) and _KEY in item
        }
        if self._base is not None:
            params = self._parameters()
            self._loaded = {name: params[name] for name in params.keys() & saved.keys}
            self._refilled = self._names & self._loaded.keys()
            self._is_adapter = bool(recorded)
            # A whole model's file may well hold the very base that is here.
            for name in () if recorded else self._refilled:
                if not params[name].is_meta:
                    self._fingerprints[name] = values_of(self._state[name])
            kept = {id(params[name]) for name in self._names & recorded.keys()}
            kept -= set(map(id, self._loaded.values()))
            self._leave_out({name for name in self._names if id(params[name]) in kept})
            if kept:
                remarks.notes.append(f"its base model was not saved: {len(kept)} frozen parameters")
        if (self._state.keys() & recorded.keys()) - self._names:
            self.hint = "it was saved with trainable_only=True, " + (
                "and leaves out parameters that train here, or have changed since add()"
                if self._base
                else "so add the module with that too, over the same base model"
            )
        differences = [
            Problem(
                f"wrong_{key}",
                (name,),
                f"had {key} {was.get(key)} in the saved run's base model, and has {own}",
            )
            for name, was in recorded.items()
            if isinstance(param := self._state.get(name), Tensor) and not is_lazy(param)
            for key, own in _outline(param).items()
            if was.get(key) != own
        ]
        unlike = {difference.path[0] for difference in differences}
        for name in sorted(self._names & recorded.keys() - unlike):
            if has_other_values(recorded[name], values_of(self._state[name])):
                why = "is frozen and not saved, and differs from the saved run's base model"
                remarks.changes.append(Problem("bad_value", (name,), why))
        return differences, [name for name in recorded if name not in self._state]

    def after_load(self) -> None:
        """A new build would not have what the load has changed, so later saves must hold it."""
        if self._base is None:
            return
        if self._is_adapter:
            self._base.exclude(self._loaded.values())
            return
        self._base.count_as_changed(self._loaded.values())
        self._base.accept(
            self._loaded[name]
            for name, before in self._fingerprints.items()
            if before == values_of(self._state[name])
        )

    def after_undo(self) -> None:
        if self._base is not None:
            self._base.accept(self._loaded[name] for name in self._refilled)
