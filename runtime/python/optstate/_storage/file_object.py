"""An open binary file, which holds one checkpoint from its current position on."""

import io
import os
import threading
from typing import IO, NoReturn, cast

from .credentials import without_credentials
from .interface import fail


def _refuse_folder() -> NoReturn:
    fail("unsupported", "a file object holds one file, and this checkpoint is a directory")


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        if not hasattr(file, "seek") or not getattr(file, "seekable", lambda: True)():
            fail("unsupported", "a load needs a file that can seek; read it into an io.BytesIO")
        self._file = file
        self._turn = threading.Lock()
        self._start: int = file.tell()
        file.seek(0, os.SEEK_END)
        self.size: int = max(0, file.tell() - self._start)
        file.seek(self._start)
        if self.size == 0 and self._start > 0:
            fail("usage", "the file object is at its end; call seek(0) first")

    def read(self, offset: int, into: memoryview) -> None:
        with self._turn:
            self._file.seek(self._start + offset)
            done = 0
            while done < len(into):
                chunk = self._file.read(min(len(into) - done, 1 << 20))
                if not chunk:
                    fail("io", "the file became shorter while it was being read")
                into[done : done + len(chunk)] = chunk
                done += len(chunk)
            # So the same object can be loaded again, whole or entry by entry.
            self._file.seek(self._start)

    def require_unchanged(self) -> None:
        """An open file has no other version."""


class _Writer:
    part_size = 1 << 20
    is_sequential = True
    confirms_itself = True  # As far as it can be: a pipe cannot be read back.

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            # As bytes, since the object may keep what it is given.
            count = self._file.write(bytes(data[done:]))
            if count is None and not isinstance(self._file, io.RawIOBase):
                return
            if not count:
                fail("io", "the file takes no more bytes")
            done += count

    def publish(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()

    def discard(self) -> None:
        """What was written stays. No format's reader takes it for a whole file."""


class FileObjectStorage:
    def __init__(self, file: object, for_writing: bool) -> None:
        if isinstance(file, io.TextIOBase):
            raise TypeError("the file is open as text; open it with 'rb' or 'wb'")
        if not hasattr(file, "write" if for_writing else "read"):
            raise TypeError(f"expected a path, a URL or a binary file, got {type(file).__name__}")
        # Its suffix picks the format, as a path's does.
        name = getattr(file, "name", None) or getattr(file, "path", None)
        is_named = isinstance(name, str | os.PathLike)
        self.name = without_credentials(str(name)) if is_named else f"<{type(file).__name__}>"
        self._file = cast(IO[bytes], file)
        self._for_writing = for_writing
        self._reader: _Reader | None = None

    def open(self, name: str) -> _Reader | None:
        if self._reader is None and name == self.name and not self._for_writing:
            self._reader = _Reader(self._file)
        return self._reader if name == self.name else None

    def create(self, name: str, size: int) -> _Writer:
        if name != self.name:
            _refuse_folder()
        return _Writer(self._file)

    def list(self, directory: str) -> list[str]:
        return []

    def remove(self, name: str) -> None:
        pass

    def lock(self, directory: str) -> NoReturn:
        _refuse_folder()
