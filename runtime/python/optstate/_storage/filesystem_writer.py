"""Writes a file through fsspec so that it becomes visible whole."""

import contextlib
import posixpath
import re
import secrets
from typing import Any

from .._results import Error
from .backend import Backend
from .interface import fail, fail_as_overtaken

TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{16}\.upload")


def _implements(filesystem: object, *methods: str) -> bool:
    """Itself, and not through fsspec's base classes."""
    own = [
        c for c in type(filesystem).__mro__ if c.__module__ not in ("fsspec.spec", "fsspec.asyn")
    ]
    return any(method in vars(cls) for cls in own for method in methods)


def _move(filesystem: Any, old: str, new: str) -> None:
    if _implements(filesystem, "mv"):
        filesystem.mv(old, new)
    else:  # The default mv() does the same, but takes brackets in a name for a pattern.
        filesystem.cp_file(old, new)


class Writer:
    """A store that shows a file while it is being written gets it under another name first."""

    part_size = 8 << 20
    is_sequential = True

    def __init__(self, backend: Backend, path: str) -> None:
        self._backend = backend
        self._path = self._written = path
        self._folder, self._name = posixpath.split(path)
        if not backend.is_object_store:
            if not backend.call(lambda fs: _implements(fs, "mv", "cp_file", "_cp_file")):
                fail("unsupported", "this kind of store cannot replace a file in one step")
            if backend.call(lambda fs: fs.isdir(path)):
                fail("io", "it is a directory")
            temporary = f".{self._name}.{secrets.token_hex(8)}.upload"
            self._written = posixpath.join(self._folder, temporary)
            backend.call(lambda fs: fs.makedirs(self._folder, exist_ok=True))
        self._replaces = backend.version_of(path)
        self._file = backend.call(lambda fs: fs.open(self._written, "wb"))

    def write(self, offset: int, data: memoryview) -> None:
        self._backend.call(lambda _: self._file.write(bytes(data)))

    def publish(self) -> None:
        if self._backend.version_of(self._path) != self._replaces:
            fail_as_overtaken()
        self._backend.call(lambda _: self._file.close())
        if not self._backend.is_object_store:
            self._backend.call(lambda fs: _move(fs, self._written, self._path))
            with contextlib.suppress(Error):
                self._remove_temporaries()

    def discard(self) -> None:
        if self._backend.is_object_store:
            with contextlib.suppress(Error):
                self._backend.call(lambda _: self._file.discard())
            self._file.closed = True  # Or collecting it would close it, and so publish a part.
            return
        with contextlib.suppress(Error):
            self._backend.call(lambda _: self._file.close())
        with contextlib.suppress(Error):
            self._remove(self._written)

    def _remove_temporaries(self) -> None:
        """Its own after a copy, and those of writers that were killed or will be refused."""
        for name in self._backend.children_of(self._folder):
            if (match := TEMPORARY.fullmatch(name)) and match[1] == self._name:
                self._remove(posixpath.join(self._folder, name))

    def _remove(self, path: str) -> None:
        self._backend.look(path, lambda fs: fs.rm_file(path))
