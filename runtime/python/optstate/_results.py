"""Errors, reports and rename rules."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn


@dataclass(frozen=True)
class Problem:
    """One fault that a call found. `expected` and `found` are empty if nothing was compared."""

    code: str
    """One of the codes in docs/reference/errors.md, such as "wrong_shape"."""
    path: tuple[str | int, ...]
    message: str
    expected: str = ""
    found: str = ""
    entry: str = ""


class Error(Exception):
    """Every failure of a save or a load. Its text lists all problems."""

    def __init__(self, text: str, problems: Sequence[Problem], hint: str = "") -> None:
        super().__init__(text)
        self.problems = list(problems)
        self.hint = hint

    @property
    def code(self) -> str:
        """The code of the first problem."""
        return self.problems[0].code

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.problems, self.hint)


def refuse(code: str, where: str, message: str) -> NoReturn:
    raise Error(f"{where}: {message}", [Problem(code, (where,), message)])


def warn(message: str) -> None:
    """It points at the line that called this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"optstate: {message}", stacklevel=level)


@dataclass(frozen=True)
class SaveReport:
    """What a save cost this process."""

    bytes: int
    """Written to the checkpoint's files. Over all ranks, these add up to its size."""
    seconds: float
    """From the call until the checkpoint was durable."""
    seconds_blocked: float
    """Those for which training was held up: in the call, and in a step that waited for a copy."""
    _summary: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._summary


@dataclass(frozen=True)
class SaveTotals:
    """The sums of the SaveReports of the saves that succeeded, and their number."""

    bytes: int
    seconds: float
    seconds_blocked: float
    saves: int


@dataclass(frozen=True)
class LoadReport:
    """What a load did, or in a dry run would do. In a Checkpoint, names start with the entry."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    renamed: dict[str, str]
    changed: dict[str, tuple[Any, Any]]
    """By option, as in "param_groups[0].lr": its value before and after."""
    notes: list[str]
    bytes_mapped: int
    bytes_copied: int
    payload_verified: bool
    dry_run: bool
    seconds: float = field(compare=False)
    """Of the whole call."""
    _summary: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._summary


@dataclass(frozen=True)
class Resumed:
    """What CheckpointDirectory.resume() did. It is false if there was no checkpoint."""

    step: int | None
    """None if there was no checkpoint."""
    report: LoadReport
    skipped: dict[int, Error]
    """Newer checkpoints that are damaged or have no manifest, by step."""

    def __bool__(self) -> bool:
        """Whether a checkpoint was loaded."""
        return self.step is not None


@dataclass(frozen=True)
class Rename:
    """A rule over the dot-separated segments of saved names. Make one with a method below."""

    _how: str
    _old: str
    _new: str = ""

    @staticmethod
    def prefix(old: str, new: str) -> "Rename":
        """Replaces whole leading segments. Either side may be empty."""
        return Rename("prefix", old, new)

    @staticmethod
    def drop(segment: str) -> "Rename":
        """Removes a wrapper's segment, such as "module", wherever it is not the last segment."""
        return Rename("drop", segment)

    @staticmethod
    def pattern(old: str, new: str) -> "Rename":
        """As prefix(), but `*` matches any one segment, and a leading `**` any number of them.

        Both sides need the same wildcards, and each keeps what it matched:
        pattern("h.*.attn", "b.*.attn") turns "h.3.attn.weight" into "b.3.attn.weight".
        """
        return Rename("pattern", old, new)
