"""Files as plain trees, with no live objects."""

from typing import Any, Unpack

from .. import _core
from .options import ReadOptions, WriteOptions, for_core
from .paths import Location, place_of


def read(path: Location, **options: Unpack[ReadOptions]) -> Any:
    """Returns a checkpoint of any format as torch.load would, with all tensors on the CPU.

    `key` is a dotted path that selects one part, and no other part's tensors are read. Shards are
    joined. None of the file's code is run.
    """
    place = place_of(path, options.get("storage_options"), for_writing=False)
    return _core.read(*place, for_core(options, "reading"))


def write(path: Location, tree: object, **options: Unpack[WriteOptions]) -> None:
    """The inverse of read(). It writes durably and atomically, or raises Error."""
    place = place_of(path, options.get("storage_options"), for_writing=True)
    _core.write(*place, tree, for_core(options, "writing"))
