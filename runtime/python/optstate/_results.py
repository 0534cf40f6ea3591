"""Errors, reports and rename rules."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn


@dataclass(frozen=True)
class Problem:
    """One fault that a call found. `expected` and `found` are empty if nothing was compared."""

    code: str
    """One of the codes in docs/errors.md, such as "wrong_shape"."""
    path: tuple[str | int, ...]
    message: str
    expected: str = ""
    found: str = ""
    entry: str = ""


def _in_python_spelling(text: str) -> str:
    text = re.sub(r"\{\.renames = \{(.*)\}\}", r"renames=[\1]", text)
    text = text.replace("Rename::", "Rename.").replace("Ranks::", "Ranks.")
    text = text.replace("optstate::", "optstate.")
    return text.replace("LoadOptions::", "").replace("DirectoryOptions", "CheckpointDirectory()")


class Error(Exception):
    """Every failure of a save or a load. Its text lists all problems."""

    def __init__(self, text: str, problems: Sequence[Problem], hint: str = "") -> None:
        super().__init__(_in_python_spelling(text))
        self.problems = list(problems)
        self.hint = _in_python_spelling(hint)

    @property
    def code(self) -> str:
        """The code of the first problem."""
        return self.problems[0].code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.problems, self.hint)


def refuse(code: str, where: str, message: str) -> NoReturn:
    raise Error(f"{where}: {message}", [Problem(code, (where,), message)])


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

    _old: str
    _new: str
    _anywhere: bool
    _has_wildcards: bool = False

    @staticmethod
    def prefix(old: str, new: str) -> "Rename":
        """Replaces whole leading segments. Either side may be empty."""
        return Rename(old, new, False)

    @staticmethod
    def drop(segment: str) -> "Rename":
        """Removes a wrapper's segment, such as "module", wherever it is not the last segment."""
        return Rename(segment, "", True)

    @staticmethod
    def pattern(old: str, new: str) -> "Rename":
        """As prefix(), but `*` matches any one segment, and a leading `**` any number of them.

        Both sides need the same wildcards, and each keeps what it matched:
        pattern("h.*.attn", "b.*.attn") turns "h.3.attn.weight" into "b.3.attn.weight".
        """
        return Rename(old, new, False, True)
