"""Where checkpoints lie when not on the local disk. Importing this does not import fsspec."""

from collections.abc import Mapping

from .connection import Connection
from .file_object import FileObjectStorage
from .filesystem import FilesystemStorage
from .interface import Storage
from .s3 import S3Storage

__all__ = ["FileObjectStorage", "Storage", "storage_at"]


def storage_at(url: str, options: Mapping[str, object]) -> tuple[str, Storage]:
    """The name is the URL without its credentials."""
    connection = Connection(url, options)
    is_s3 = hasattr(connection.filesystem, "call_s3")
    return connection.name, S3Storage(connection) if is_s3 else FilesystemStorage(connection)
