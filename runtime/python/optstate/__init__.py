"""Saves and restores optimizer state by parameter name."""

import gc as _gc

from ._build_info import BUILD as _BUILD

__path__.append(str(_BUILD))  # It has `_core`, which the imports below need.

# These leave no garbage, but can set off a walk of PyTorch's whole heap that takes far longer.
_collects = _gc.isenabled()
_gc.disable()
try:
    from ._api.checkpoint import Checkpoint, load, save, save_async
    from ._api.directory import CheckpointDirectory
    from ._api.export import export
    from ._api.handle import SaveHandle
    from ._api.options import ExportOptions, LoadOptions, ReadOptions, SaveOptions, WriteOptions
    from ._api.ranks import Ranks
    from ._api.read_write import read, write
    from ._api.schema import load_schema
    from ._build_info import VERSION as __version__
    from ._core import release_snapshot_memory
    from ._entries.schema import Schema
    from ._frameworks import attach
    from ._results import Error, LoadReport, Problem, Rename, Resumed, SaveReport, SaveTotals
    from ._tools.flat import flatten, unflatten
    from ._tools.history import history
    from ._tools.infer import infer_schema
    from ._tools.rehearse import rehearse
    from ._tools.replace import replace
finally:
    if _collects:
        _gc.enable()

__all__ = [
    "Checkpoint",
    "CheckpointDirectory",
    "Error",
    "ExportOptions",
    "LoadOptions",
    "LoadReport",
    "Problem",
    "Ranks",
    "ReadOptions",
    "Rename",
    "Resumed",
    "SaveHandle",
    "SaveOptions",
    "SaveReport",
    "SaveTotals",
    "Schema",
    "WriteOptions",
    "__version__",
    "attach",
    "export",
    "flatten",
    "history",
    "infer_schema",
    "load",
    "load_schema",
    "read",
    "rehearse",
    "release_snapshot_memory",
    "replace",
    "save",
    "save_async",
    "unflatten",
    "write",
]
