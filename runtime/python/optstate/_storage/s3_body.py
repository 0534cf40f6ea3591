"""A part's bytes as a request's body. Given `bytes`, the client would hold two more copies."""

import os
import threading
import time
from collections.abc import AsyncIterator

_CHUNK = 1 << 20


class Body:
    """botocore reads it as a file, for checksums and under TLS. Otherwise aiohttp iterates it."""

    def __init__(self, data: memoryview) -> None:
        self._data = data[:]
        self._size = len(data)
        self._position = 0
        self._guard = threading.Lock()
        self.moved_at = time.monotonic()

    def __len__(self) -> int:
        return self._size

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for start in range(0, self._size, _CHUNK):
            yield self._copy(start, start + _CHUNK)

    def read(self, size: int = -1) -> bytes:
        chunk = self._copy(self._position, self._size if size < 0 else self._position + size)
        self._position += len(chunk)
        return chunk

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.moved_at = time.monotonic()
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def release(self) -> None:
        """A request that was cancelled may run a moment longer than the memory lasts."""
        with self._guard:
            self._data.release()

    def _copy(self, start: int, end: int) -> bytes:
        self.moved_at = time.monotonic()
        with self._guard:
            return self._data[start:end].tobytes()
