"""slow:// is a folder behind one link of 100 MB/s, which all forked processes share."""

import io
import os
import struct
import tempfile
import time
from fcntl import LOCK_EX, LOCK_UN, lockf

import fsspec
from fsspec.implementations.local import LocalFileSystem

RATE = 100e6
# A lock on a file ends with a killed process.
_free_at = tempfile.TemporaryFile()  # noqa: SIM115


def reset():
    os.pwrite(_free_at.fileno(), struct.pack("d", 0), 0)


def carry(size):
    lockf(_free_at, LOCK_EX)
    (free_at,) = struct.unpack("d", os.pread(_free_at.fileno(), 8, 0))
    done_at = max(free_at, time.monotonic()) + size / RATE
    os.pwrite(_free_at.fileno(), struct.pack("d", done_at), 0)
    lockf(_free_at, LOCK_UN)
    time.sleep(max(0, done_at - time.monotonic()))


class SlowFile(io.FileIO):
    def write(self, data):
        carry(memoryview(data).nbytes)
        return super().write(data)

    def read(self, size=-1):
        data = super().read(size)
        carry(len(data))
        return data

    def readinto(self, buffer):
        size = super().readinto(buffer)
        carry(size)
        return size


class SlowFileSystem(LocalFileSystem):
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("slow://"))

    def _open(self, path, mode="rb", **_):
        return SlowFile(self._strip_protocol(path), mode)

    def cat_file(self, path, start=None, end=None, **_):
        with self._open(path) as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))


reset()
fsspec.register_implementation("slow", SlowFileSystem)
