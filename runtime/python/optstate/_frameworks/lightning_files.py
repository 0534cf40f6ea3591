"""Lightning's checkpoint files: an ordinary torch.save zip, on a disk or at a URL."""

import copy
import os
import tempfile
import zipfile
from functools import partial
from typing import IO, Any

import torch

from .. import _core
from .._api.paths import Path, StorageOptions, is_url
from .._api.read_write import read, write
from .._results import Error, refuse
from .lightning_urls import fsspec, opened

_COPIED_BY_THEIR_LOADS = ("state_dict", "optimizer_states")


class CheckpointFiles:
    """A CheckpointIO. It derives from none, since each of Lightning's packages has its own."""

    def __init__(self, storage_options: StorageOptions) -> None:
        self._storage_options = storage_options

    def _options_for(self, path: Path) -> StorageOptions:
        return self._storage_options if is_url(path) else None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: StorageOptions = None
    ) -> None:
        options = storage_options or self._options_for(path)
        filesystem, name = opened(path, options)
        if isinstance(filesystem, type(fsspec().filesystem("file"))):
            # Lightning would take a temporary file in that folder for one of its hpc_ckpt_ files.
            _core.publish_file(name, partial(_write_on_disk, checkpoint))
            return
        filesystem.makedirs(os.path.dirname(name), exist_ok=True)
        try:
            write(path, checkpoint, format="torch", storage_options=options)
        except Error as error:
            _require_object_refused(error)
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
        try:
            if is_url(path):
                return read(path, storage_options=options)
            checkpoint = read(path, mode="map")
        except Error as error:
            _require_object_refused(error)
            if weights_only is not False:
                hint = "if you trust the file to run code, pass weights_only=False"
                raise Error(f"{error}\nhint: {hint}", error.problems, hint) from None
            with filesystem.open(name, "rb") as file:
                return _unpickled(file, str(path))
        # Callbacks keep what they are given, and a view would keep the whole file mapped.
        rest = {key: v for key, v in checkpoint.items() if key not in _COPIED_BY_THEIR_LOADS}
        checkpoint.update(copy.deepcopy(rest))
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        filesystem, name = opened(path, self._options_for(path))
        if filesystem.exists(name):
            filesystem.rm_file(name)

    def teardown(self) -> None:
        pass


def _require_object_refused(error: Error) -> None:
    """Hyperparameters may be any object, such as Hydra's, which only pickle itself can handle."""
    if error.code != "unsupported":
        raise error


def _write_on_disk(checkpoint: dict[str, Any], path: Path) -> None:
    try:
        write(path, checkpoint, format="torch")
    except Error as error:
        _require_object_refused(error)
        torch.save(checkpoint, path)


def _unpickled(file: IO[bytes], path: str) -> Any:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if damaged := archive.testzip():
                refuse("damaged", path, f"is damaged: the CRC of {damaged} differs")
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=False)
