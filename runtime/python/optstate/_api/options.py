"""The keyword arguments of saves and loads. They mean what they do in C++."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from torch import Tensor

from .. import _core
from .._results import Rename
from .paths import StorageOptions
from .ranks import Ranks

_Choice = TypeVar("_Choice")
_Policy = Literal["take_saved", "keep_live", "require_equal"]
_CHOICES: dict[str, Mapping[str, object]] = {
    "format": _core.FileFormat.__members__,
    "mode": _core.LoadMode.__members__,
    "default_policy": _core.OptionPolicy.__members__,
    "default_shape_policy": _core.OptionPolicy.__members__,
}


class _Shared(TypedDict, total=False):
    max_threads: int
    progress: Callable[[int, int], bool | None] | None
    """Gets bytes done and in all. Returning False cancels."""
    storage_options: StorageOptions
    """For a URL: the arguments of its fsspec file system, such as credentials."""


class _Collective(TypedDict, total=False):
    ranks: Ranks | None
    """Makes the call collective. With DTensors it defaults to the default process group."""


class WriteOptions(_Shared, total=False):
    """The keyword arguments of write(). Each means what it does in a save."""

    format: Literal["automatic", "optstate", "torch", "safetensors", "dcp"]


class ReadOptions(_Shared, total=False):
    """The keyword arguments of read(). Each means what it does in a load."""

    mode: Literal["automatic", "direct", "map", "in_place"]
    verify_payload: bool
    key: str


class SaveOptions(WriteOptions, _Collective, total=False):
    """The keyword arguments of a save. docs/options.md describes each."""

    groups: bool
    allow_replica_drift: bool
    overlap: bool
    """For a background save: copies weights and optimizer state while training goes on."""
    score: float | Tensor | None
    """What a CheckpointDirectory's `keep_best` goes by. Lower is better, and NaN counts as none."""


class LoadOptions(ReadOptions, _Collective, total=False):
    """The keyword arguments of a load. docs/options.md describes each."""

    dry_run: bool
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
    step: int | None
    """Only for CheckpointDirectory.resume(): the step to load, in place of the newest."""


def _chosen(option: str, name: str, choices: Mapping[str, _Choice]) -> _Choice:
    if name not in choices:
        raise ValueError(f"{option} is {name!r}, expected one of {', '.join(choices)}")
    return choices[name]


def _fill(target: object, options: Mapping[str, Any], known: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"there is no option {name!r}; there are {', '.join(known)}")
        if name == "storage_options":  # It goes with the path.
            continue
        if name in _CHOICES:
            value = _chosen(name, value, _CHOICES[name])
        try:
            setattr(target, name, value)
        except TypeError as error:
            if _core.is_from_signal(error):
                raise
            raise TypeError(f"{name} cannot be {value!r}") from None


def core_save_options(options: SaveOptions, ranks: _core.Ranks | None) -> _core.SaveOptions:
    """The result borrows `ranks`."""
    result = _core.SaveOptions()
    rest: dict[str, Any] = {**options, "ranks": ranks}
    if isinstance(rest.get("score"), Tensor):
        rest["score"] = rest["score"].item()
    _fill(result, rest, SaveOptions.__annotations__)
    return result


def core_write_options(options: WriteOptions) -> _core.WriteOptions:
    result = _core.WriteOptions()
    _fill(result, options, WriteOptions.__annotations__)
    return result


def core_read_options(options: ReadOptions) -> _core.ReadOptions:
    result = _core.ReadOptions()
    _fill(result, options, ReadOptions.__annotations__)
    return result


def core_load_options(options: LoadOptions, ranks: _core.Ranks | None) -> _core.LoadOptions:
    """The result borrows `ranks`."""
    result = _core.LoadOptions()
    rest: dict[str, Any] = {**options, "ranks": ranks}
    policies = _core.OptionPolicy.__members__
    for key, policy in rest.pop("policies", {}).items():
        result.add_policy(key, _chosen(f"the policy for {key}", policy, policies))
    for key, policy in rest.pop("shape_policies", {}).items():
        result.add_shape_policy(key, _chosen(f"the shape policy for {key}", policy, policies))
    if isinstance(rest.get("renames"), Rename):
        raise TypeError("renames takes a list of rules; put this one in brackets")
    for rule in rest.pop("renames", ()):
        if not isinstance(rule, Rename):
            raise TypeError(
                f"renames holds {rule!r}, expected Rename.prefix(), drop() or pattern()"
            )
        result.add_rename(rule._old, rule._new, rule._anywhere, rule._has_wildcards)
    _fill(result, rest, LoadOptions.__annotations__)
    return result
