"""Files as plain trees, with no live objects."""

from typing import Any, Unpack

from .. import _core
from .options import ReadOptions, WriteOptions, core_read_options, core_write_options
from .paths import Location, directed


def read(path: Location, **options: Unpack[ReadOptions]) -> Any:
    """Returns a checkpoint of any format as torch.load would, with all tensors on the CPU.

    `key` is a dotted path that selects one part, and no other part's tensors are read. Shards are
    joined. None of the file's code is run.
    """
    core = core_read_options(options)
    return _core.read(directed(core, path, options), core)


def write(path: Location, tree: object, **options: Unpack[WriteOptions]) -> None:
    """The inverse of read(). It writes durably and atomically, or raises Error."""
    core = core_write_options(options)
    _core.write(directed(core, path, options), tree, core)
