"""The keyword arguments of attach(), and which load each of them reaches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from .. import _core
from .._api.options import EntryOptions, for_core
from .._api.paths import StorageOptions

_PARTS = ("optimizer", "scheduler", "loader")
_FOR_READING = ("verify_payload", "max_threads", "progress")
_FOR_WEIGHTS = (
    *("renames", "allow_missing", "allow_unexpected"),
    *("shape_policies", "default_shape_policy"),
)


class AttachOptions(EntryOptions, total=False):
    """Each means what it does in a load. There is no `key`, since the framework has its layout."""

    mode: Literal["automatic", "direct", "map", "in_place"]
    verify_payload: bool
    max_threads: int
    progress: Callable[[int, int], bool | None] | None
    skip: Sequence[str]


class Options:
    def __init__(self, given: Mapping[str, Any], storage: StorageOptions) -> None:
        for name in given.keys() - (AttachOptions.__annotations__.keys() - {"key"}):
            raise TypeError(f"attach() takes no option {name}")
        self._given = dict(given)
        self.storage = storage
        self.skipped = self._given.pop("skip", ())
        if not set(self.skipped) <= set(_PARTS):
            raise ValueError(f"skip is {self.skipped!r}, expected a list of some of {_PARTS}")
        self.reading: Any = self._only(*_FOR_READING)
        own = self._only(*EntryOptions.__annotations__)
        _core.check_entry_options("attach", for_core(own))

    def _only(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self._given.items() if name in names}

    @property
    def concern_weights(self) -> bool:
        """Otherwise the framework's own code loads the weights, with all its special cases."""
        return bool(self._only(*_FOR_WEIGHTS))

    def decide(self, option: str) -> bool:
        """Whether the user has said which value of an optimizer's option is to win."""
        return "default_policy" in self._given or option in self._given.get("policies", ())

    def for_load(self, **defaults: object) -> dict[str, object]:
        """Stock code casts, and follows positions where it has no names."""
        return for_core({"allow_casts": True, "by_position": True, **defaults, **self._given})

    def for_record(self) -> dict[str, object]:
        lenient = {"allow_missing": True, "allow_unexpected": True, "allow_casts": True}
        return for_core(lenient | self._only("renames", "allow_changes", "default_shape_policy"))
