"""Paths, URLs and files as users give them."""

import io
import os
import re
from collections.abc import Mapping
from os import PathLike
from typing import IO, Any, cast

from .._results import refuse
from .._storage import FileObjectStorage, Storage, storage_at

Path = str | PathLike[str]
Location = Path | IO[bytes] | io.IOBase
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]*://")
_LOCAL_URL = re.compile(r"(file|local)://(localhost(?=/))?")


def is_url(path: object) -> bool:
    return _URL.match(str(path)) is not None


def expanded(path: Path) -> Path:
    """With a leading ~ expanded. optstate 0.1.0 took it for a folder's name."""
    result = os.path.expanduser(path)
    if result != os.fspath(path) and os.path.exists(path) and not os.path.exists(result):
        here = os.path.abspath(path)
        refuse("ambiguous", os.fspath(path), f"means {result}, but only {here} exists; move it")
    return result


def located(path: Path, options: StorageOptions = None) -> tuple[Path, Storage | None]:
    """The name for the runtime, and its storage unless that is the local disk."""
    if hasattr(path, "storage_options") and is_url(path):  # A universal_pathlib.UPath.
        options = {**path.storage_options, **(options or {})}
        path = str(path)
    if isinstance(path, str) and (local := _LOCAL_URL.match(path)):
        return expanded(path[local.end() :]), None
    if isinstance(path, str) and is_url(path):
        return storage_at(path, options or {})
    if options:
        # A URL that lost its protocol would put the run on a disk that may not outlive it.
        raise ValueError("storage_options is for a URL such as s3://bucket/run, not a local path")
    return expanded(path), None


def place_of(
    location: Location, storage_options: StorageOptions, *, for_writing: bool
) -> tuple[Path, Storage | None]:
    """As located(), and for an open file too."""
    if isinstance(location, io.IOBase) or not (
        isinstance(location, str | bytes | PathLike) or hasattr(location, "storage_options")
    ):
        storage = FileObjectStorage(location, for_writing=for_writing)
        if storage_options:
            raise ValueError("storage_options is for a URL, not an open file")
        return storage.name, storage
    return located(cast(Path, location), storage_options)
