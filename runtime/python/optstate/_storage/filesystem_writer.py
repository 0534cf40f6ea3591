"""Writes a file through fsspec so that it becomes visible whole."""

import contextlib
import errno
import posixpath
import re
import secrets
from typing import Any

from .._results import Error
from .backend import Backend, implements
from .interface import fail, fail_as_overtaken

TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{16}\.upload")

# The default mv() copies and removes, and like gcsfs's takes brackets in a name for a pattern.
_MOVES = ("mv_file", "mv")
_CANNOT_REPLACE = "this kind of store cannot replace a file in one step"


def _moved(filesystem: Any, old: str, new: str) -> bool:
    """False if the store declines, as SMB does with an error and HDFS in silence."""
    move = next((name for name in _MOVES if implements(filesystem, name)), None)
    try:
        getattr(filesystem, move or "cp_file")(old, new)
    except OSError as error:
        if error.errno != errno.EEXIST:
            raise
        return False
    filesystem.invalidate_cache()
    return move is None or not filesystem.exists(old)


class Writer:
    """A store that shows a file while it is being written gets it under another name first."""

    part_size = 8 << 20
    is_sequential = True
    confirms_itself = False

    def __init__(self, backend: Backend, path: str, size: int) -> None:
        self._backend = backend
        self._path = path
        self._size = size
        self._folder, self._name = posixpath.split(path)
        self._written = posixpath.join(self._folder, f".{self._name}.{secrets.token_hex(8)}.upload")
        self._replaces = backend.version_of(path)
        self._file = backend.call(self._open)

    def write(self, offset: int, data: memoryview) -> None:
        self._backend.call(lambda _: self._file.write(bytes(data)))

    def publish(self) -> None:
        if self._backend.version_of(self._path) != self._replaces:
            fail_as_overtaken()
        self._backend.call(lambda _: self._file.close())
        written = self._backend.version_of(self._written) or {}
        if written.get("size") != self._size:
            fail("io", f"the store took its {self._size} bytes, but does not hold them")
        if self._written == self._path:
            self.confirms_itself = written != self._replaces  # Else the bytes must tell.
            return
        if not self._backend.call(lambda fs: _moved(fs, self._written, self._path)):
            if self._replaces is None:
                fail("io", "the store did not give the new file its name")
            fail(
                "unsupported", f"{_CANNOT_REPLACE}; save to a new name, as CheckpointDirectory does"
            )
        with contextlib.suppress(Error):
            self._remove_temporaries()

    def discard(self) -> None:
        if self._written == self._path:
            with contextlib.suppress(Error):
                self._backend.call(lambda _: self._file.discard())
            self._file.closed = True  # Or collecting it would close it, and so publish a part.
            return
        with contextlib.suppress(Error):
            self._backend.call(lambda _: self._file.close())
        with contextlib.suppress(Error):
            self._remove(self._written)

    def _open(self, filesystem: Any) -> Any:
        if not self._backend.is_object_store:
            if not implements(filesystem, *_MOVES, "cp_file", "_cp_file"):
                fail("unsupported", _CANNOT_REPLACE)
            if filesystem.isdir(self._path):
                fail("io", "it is a directory")
            filesystem.makedirs(self._folder, exist_ok=True)
            return filesystem.open(self._written, "wb")
        if "gs" in self._backend.protocols:
            # A zonal bucket replaces an object as it is opened. Only the file's class tells, and an
            # ordinary one has sent nothing yet.
            file = filesystem.open(self._written, "wb", finalize_on_close=True)
            if any(cls.__name__ == "ZonalFile" for cls in type(file).__mro__):
                return file
            file.closed = True
        self._written = self._path
        return filesystem.open(self._path, "wb")

    def _remove_temporaries(self) -> None:
        """Its own after a copy, and those of writers that were killed or will be refused."""
        for name in self._backend.children_of(self._folder):
            if (match := TEMPORARY.fullmatch(name)) and match[1] == self._name:
                self._remove(posixpath.join(self._folder, name))

    def _remove(self, path: str) -> None:
        self._backend.look(path, lambda fs: fs.rm_file(path))
