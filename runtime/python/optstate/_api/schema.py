"""Schemas that are read at run time."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import _core
from .._entries.protocol import StateDict
from .._entries.schema import Schema
from .._results import warn
from .paths import Path, expanded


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
        warn(warned.decode(errors="replace"))
    return Schema(core)
