"""Lightning's checkpoint files: an ordinary torch.save zip, on a disk or at a URL."""

import copy
import os
import tempfile
from functools import partial
from typing import Any

import torch

from .. import _core
from .._api.paths import Path, StorageOptions, is_url
from .._api.read_write import write
from .._results import Error
from .lightning_urls import fsspec, opened
from .options import Options
from .trees import Trust, is_about_a_value, write_tree

_COPIED_BY_THEIR_LOADS = ("state_dict", "optimizer_states")


def trust_of(weights_only: bool | None) -> Trust:
    return Trust(weights_only, "pass weights_only=False")


class CheckpointFiles:
    """A CheckpointIO. It derives from none, since each of Lightning's packages has its own."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def _options_for(self, path: Path) -> StorageOptions:
        return self._options.storage if is_url(path) else None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: StorageOptions = None
    ) -> None:
        options = storage_options or self._options_for(path)
        filesystem, name = opened(path, options)
        if isinstance(filesystem, type(fsspec().filesystem("file"))):
            # Lightning would take a temporary file in that folder for one of its hpc_ckpt_ files.
            _core.publish_file(name, partial(write_tree, tree=checkpoint))
            return
        filesystem.makedirs(os.path.dirname(name), exist_ok=True)
        try:
            write(path, checkpoint, format="torch", storage_options=options)
        except Error as error:
            if not is_about_a_value(error):
                raise
            with tempfile.NamedTemporaryFile() as file, filesystem.transaction:
                torch.save(checkpoint, file.name)
                filesystem.put_file(file.name, name)

    def load_checkpoint(
        self, path: Path, map_location: object = None, weights_only: bool | None = None
    ) -> Any:
        options = self._options_for(path)
        filesystem, name = opened(path, options)
        if not filesystem.exists(name):
            raise FileNotFoundError(f"there is no checkpoint at {path}")
        read = partial(trust_of(weights_only).read, path, partial(filesystem.open, name, "rb"))
        if is_url(path):
            return read(storage_options=options, **self._options.reading)
        checkpoint = read(mode="map", **self._options.reading)
        # Callbacks keep what they are given, and a view would keep the whole file mapped.
        rest = {key: v for key, v in checkpoint.items() if key not in _COPIED_BY_THEIR_LOADS}
        checkpoint.update(copy.deepcopy(rest))
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        filesystem, name = opened(path, self._options_for(path))
        if not is_url(path) and os.path.isdir(path) and not os.path.islink(path):
            _core.discard_folders([path], os.path.dirname(os.path.abspath(path)))
        elif filesystem.exists(name):
            filesystem.rm_file(name)

    def teardown(self) -> None:
        pass
