"""Schemas that are read at run time, and the kinds that name them."""

import difflib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import _core
from .paths import Path, expanded

StateDict = dict[str, Any]


class Schema:
    """An optimizer's layout and rules. Get one from load_schema(), and pass it as `kind`."""

    def __init__(self, core: _core.Schema) -> None:
        self._core = core

    @property
    def kind(self) -> str:
        """The name that files record."""
        return self._core.kind

    @property
    def version(self) -> int:
        return self._core.version

    def __repr__(self) -> str:
        return f"<optstate.Schema {self.kind}, version {self.version}>"


Kind = str | Schema | None


def load_schema(
    path: Path,
    *,
    kind: str | None = None,
    include_directories: Sequence[Path] = (),
    migrate: Callable[[StateDict, int], StateDict | None] | None = None,
    predicate: Callable[[Tensor, dict[str, Any], dict[str, Any]], str | None] | None = None,
) -> Schema:
    """Reads a .fbs file as optstatec does, or raises an Error with its diagnostics.

    `kind` picks one of several optimizers in the file. `migrate(state_dict, version)` gets the
    state of an older version, and edits it or returns a new one. `predicate(param, group, state)`
    returns what is wrong with a parameter's state, or None.
    """

    def migrated(state_dict: StateDict, version: int) -> StateDict:
        assert migrate is not None
        state_dict.pop("optstate_schema", None)
        result = migrate(state_dict, version)
        return state_dict if result is None else result

    def fault_of(param: Tensor, group: dict[str, Any], state: dict[str, Any]) -> str | None:
        assert predicate is not None
        fault: object = predicate(param, group, state)
        if fault is not None and not isinstance(fault, str):
            raise TypeError(f"a predicate returns None or what is wrong, not {fault!r}")
        return fault

    folders = [expanded(folder) for folder in include_directories]
    core, warned = _core.load_schema(
        expanded(path), kind or "", folders, migrate and migrated, predicate and fault_of
    )
    if warned:
        warnings.warn(f"optstate: {warned.decode(errors='replace')}", stacklevel=2)
    return Schema(core)


def check_kind(kind: Kind) -> None:
    """A name that has no schema here turns the checks off, which a slip must not do in silence."""
    kinds = _core.schema_kinds()
    if kind is None or isinstance(kind, Schema) or kind in kinds:
        return
    if not isinstance(kind, str):
        raise TypeError(f"kind is {kind!r}, expected a name or the result of load_schema()")
    if not kind or kind.lower() in kinds:
        raise ValueError(f"kind is {kind!r}; the shipped kinds are {', '.join(kinds)}")
    close = difflib.get_close_matches(kind.lower(), kinds, n=1, cutoff=0.8)
    if kind.endswith(".fbs") or close:
        cure = f"did you mean {close[0]!r}?" if close else f"pass optstate.load_schema({kind!r})"
        warnings.warn(
            f"optstate: the kind {kind!r} has no schema here, so no rules are checked; {cure}",
            stacklevel=4,
        )
