"""The keyword arguments of saves and loads. They mean what they do in C++."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from .._results import Rename
from .paths import StorageOptions
from .progress_bar import ProgressBar
from .ranks import Ranks

_Policy = Literal["take_saved", "keep_live", "require_equal"]


class _Shared(TypedDict, total=False):
    max_threads: int
    progress: bool | Callable[[int, int], bool | None] | None
    """True draws a bar. A function gets the bytes done and in all. Returning False cancels."""
    storage_options: StorageOptions
    """For a URL: the arguments of its fsspec file system, such as credentials."""


class _Collective(TypedDict, total=False):
    ranks: Ranks | None
    """Makes the call collective. With DTensors it defaults to the default process group."""


class WriteOptions(_Shared, total=False):
    """The keyword arguments of write(). Each means what it does in a save."""

    format: Literal["automatic", "optstate", "torch", "safetensors", "dcp", "libtorch"]
    compress: bool
    """Compresses the tensors without loss. Only for optstate's own format."""


class _Reading(_Shared, total=False):
    mode: Literal["automatic", "direct", "map", "in_place"]
    verify_payload: bool


class ReadOptions(_Reading, total=False):
    """The keyword arguments of read(). Each means what it does in a load."""

    key: str


class SaveOptions(WriteOptions, _Collective, total=False):
    """The keyword arguments of a save. docs/reference/options.md describes each."""

    groups: bool
    allow_replica_drift: bool
    overlap: bool
    """For a background save: copies weights and optimizer state while training goes on."""
    score: float | Tensor | None
    """What a CheckpointDirectory's `keep_best` goes by. Lower is better, and NaN counts as none."""


class ExportOptions(_Shared, _Collective, total=False):
    """The keyword arguments of export(). docs/reference/interop.md describes each."""

    dtype: torch.dtype | None
    max_shard_size: int | str
    """In bytes, or as text such as "5GB"."""
    config: str
    """The text of config.json, in place of the model's own. If it is empty, none is written."""
    allow_replica_drift: bool


class EntryOptions(TypedDict, total=False):
    """The load options that Checkpoint.add() also takes, for one entry."""

    key: str
    allow_missing: bool
    allow_unexpected: bool
    allow_regrouping: bool
    allow_casts: bool
    allow_first_rank_values: bool
    require_same_fields: bool
    policies: Mapping[str, _Policy]
    default_policy: _Policy
    shape_policies: Mapping[str, _Policy]
    """By parameter name, for one that was saved with another shape."""
    default_shape_policy: _Policy
    renames: Sequence[Rename]
    names: Sequence[str]
    by_position: bool
    allow_changes: Sequence[str]


class LoadOptions(_Reading, EntryOptions, _Collective, total=False):
    """The keyword arguments of a load. docs/reference/options.md describes each."""

    dry_run: bool
    skip: Sequence[str]
    step: int | None
    """Only for CheckpointDirectory.resume(): the step to load, in place of the newest."""


def for_core(options: Mapping[str, Any], bar_label: str = "optstate") -> dict[str, object]:
    """With this package's classes in the forms that the engine takes. It checks all the rest."""
    result = dict(options)
    if isinstance(wants_bar := options.get("progress"), bool):
        result["progress"] = ProgressBar(bar_label) if wants_bar else None
    if isinstance(ranks := options.get("ranks"), Ranks):
        result["ranks"] = ranks._core
    if isinstance(score := options.get("score"), Tensor):
        result["score"] = score.item()
    if isinstance(renames := options.get("renames"), Rename):
        raise TypeError("renames takes a list of rules; put this one in brackets")
    if renames is not None:
        result["renames"] = list(map(_rule_for_core, renames))
    return result


def _rule_for_core(rule: object) -> tuple[str, str, str]:
    if not isinstance(rule, Rename):
        raise TypeError(f"renames holds {rule!r}, expected Rename.prefix(), drop() or pattern()")
    return rule._how, rule._old, rule._new
