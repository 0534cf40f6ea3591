"""Any fsspec backend but S3."""

import contextlib
import importlib
from typing import Any

from .._results import Error
from .backend import Backend, implements
from .connection import Connection
from .filesystem_writer import TEMPORARY, Writer
from .interface import fail, fail_as_replaced


def _range_of(filesystem: Any, path: str, start: int, end: int) -> Any:
    if implements(filesystem, "cat_file", "_cat_file"):
        return filesystem.cat_file(path, start=start, end=end)
    fsspec = importlib.import_module("fsspec")
    with filesystem.open(path, "rb") as file:
        # It would read megabytes ahead. Not every backend's open() takes a cache_type.
        if isinstance(getattr(file, "cache", None), fsspec.caching.ReadAheadCache):
            file.cache = fsspec.caching.BaseCache(0, file.cache.fetcher, file.cache.size)
        file.seek(start)
        return file.read(end - start)


class _Reader:
    def __init__(self, backend: Backend, path: str, version: dict[str, Any]) -> None:
        if version.get("size") is None:
            fail("unsupported", "the store does not tell its size")
        self.size = int(version["size"])
        self._backend = backend
        self._path = path
        self._version = version

    def read(self, offset: int, into: memoryview) -> None:
        data = self._backend.call(lambda fs: _range_of(fs, self._path, offset, offset + len(into)))
        if len(data) != len(into):
            fail("io", "the store did not answer with the range that was asked for")
        into[:] = data

    def require_unchanged(self) -> None:
        if self._backend.version_of(self._path) != self._version:
            fail_as_replaced()


class FilesystemStorage:
    def __init__(self, connection: Connection) -> None:
        self._path_of = connection.path_of
        self._backend = Backend(connection)

    def open(self, name: str) -> _Reader | None:
        path = self._path_of(name)
        version = self._backend.version_of(path)
        return None if version is None else _Reader(self._backend, path, version)

    def create(self, name: str, size: int) -> Writer:
        return Writer(self._backend, self._path_of(name), size)

    def list(self, directory: str) -> list[str]:
        children = self._backend.children_of(self._path_of(directory))
        return [name for name in children if not TEMPORARY.fullmatch(name)]

    def remove(self, name: str) -> None:
        path = self._path_of(name)
        if not name.endswith("/"):
            if self._backend.version_of(path) is not None:
                self._backend.look(path, lambda filesystem: filesystem.rm_file(path))
        elif not self._backend.is_object_store:
            self._remove_folder_if_empty(path.rstrip("/"))

    def _remove_folder_if_empty(self, folder: str) -> None:
        with contextlib.suppress(Error):  # It is only untidy, and may have gone by itself.
            if not self._backend.children_of(folder) and self._backend.version_of(folder) is None:
                self._backend.call(lambda filesystem: filesystem.rmdir(folder))

    def lock(self, directory: str) -> None:
        return None
