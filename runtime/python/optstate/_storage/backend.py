"""The calls that all fsspec backends share, made safe for threads and past their caches."""

import contextlib
import os
import posixpath
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from .connection import Connection
from .interface import fail

T = TypeVar("T")

# These have buckets, and show a new object only once its file is closed.
_OBJECT_STORES = {"abfs", "az", "gcs", "gs"}
# What backends call the details that change with a file's content. Others change as it is read.
_VERSION = re.compile(
    r"(?i)size|etag|generation|version_id|ino|unique|mtime|created|modify|last.?modified"
    r"|blob_id|xet_hash|fileId|modificationTime"
)
_STATUS = ("status", "status_code", "code")

_turns: WeakKeyDictionary[object, threading.Lock] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_turns.clear)


def _is_absence(error: BaseException) -> bool:
    """The HTTP backend raises FileNotFoundError for every failure, from the real one."""
    cause = error.__cause__
    if cause is None or isinstance(cause, FileNotFoundError | LookupError | StopIteration):
        return True
    statuses = (getattr(cause, name) for name in _STATUS if hasattr(cause, name))
    return next(statuses, None) == 404


def implements(filesystem: object, *methods: str) -> bool:
    """Itself, and not through fsspec's base classes."""
    own = [
        c for c in type(filesystem).__mro__ if c.__module__ not in ("fsspec.spec", "fsspec.asyn")
    ]
    return any(method in vars(cls) for cls in own for method in methods)


def _lacks_bucket(filesystem: Any, bucket: str) -> bool:
    """Only a clear no counts. A job may use a bucket whose properties or top it may not read."""
    with contextlib.suppress(Exception):
        filesystem.info(bucket)
        return False
    try:
        filesystem.ls(bucket)
    except Exception as error:
        return isinstance(error, FileNotFoundError)
    return False


class Backend:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        protocol = connection.filesystem.protocol
        self.protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self.is_object_store = bool(self.protocols & _OBJECT_STORES)

    def call(self, action: Callable[[Any], T]) -> T:
        def in_turn() -> T:
            filesystem = self._connection.filesystem
            if filesystem.async_impl:
                return action(filesystem)
            # The others, such as FTP's, may have one connection for all threads.
            with _turns.setdefault(filesystem, threading.Lock()):
                return action(filesystem)

        return self._connection.call(in_turn)

    def look(self, path: str, action: Callable[[Any], T]) -> T | None:
        """Past the listing cache. None if the store says that the path is not there."""

        def afresh(filesystem: Any) -> T | None:
            filesystem.invalidate_cache()  # All of it, since backends spell its keys their own way.
            try:
                return action(filesystem)
            except FileNotFoundError as error:
                if not _is_absence(error):
                    raise
            bucket = path.partition("/")[0]
            if self.is_object_store and bucket not in self._connection.known_buckets:
                if _lacks_bucket(filesystem, bucket):
                    fail("io", f"the bucket {bucket} does not exist")
                self._connection.known_buckets.add(bucket)
            return None

        return self.call(afresh)

    def version_of(self, path: str) -> dict[str, Any] | None:
        details = self.look(path, lambda filesystem: filesystem.info(path))
        if details is None or details["type"] == "directory":
            return None
        return {name: value for name, value in details.items() if _VERSION.fullmatch(name)}

    def children_of(self, path: str) -> list[str]:
        entries = self.look(path, lambda filesystem: filesystem.ls(path, detail=True)) or ()
        return sorted(
            posixpath.basename(entry["name"].rstrip("/")) + "/" * (entry["type"] == "directory")
            for entry in entries
            if entry["name"].strip("/") != path.strip("/")  # A file lists itself.
        )
