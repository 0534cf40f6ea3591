"""Files in torch.save's format. Pickle itself takes over for the values that only it can store."""

import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any

import torch

from .._api.paths import Path
from .._api.read_write import read, write
from .._results import Error, refuse


def is_about_a_value(error: Error) -> bool:
    """As opposed to a failure of the storage, which pickle would meet too."""
    return error.code not in ("io", "busy", "cancelled", "damaged", "truncated")


def write_tree(path: Path, tree: object) -> None:
    """For a staged file, since the second way is neither atomic nor durable."""
    try:
        write(path, tree, format="torch")
    except Error as error:
        if not is_about_a_value(error):
            raise
        torch.save(tree, path)


class Trust:
    """A framework's own switch for files that run code, and how its users set it."""

    def __init__(self, weights_only: bool | None, switch: str) -> None:
        self._weights_only = weights_only
        self._hint = f"if you trust the file to run code, {switch}"

    def read(
        self, path: Path, open_file: Callable[[], IO[bytes]] | None = None, **options: Any
    ) -> Any:
        try:
            return read(path, **options)
        except Error as error:
            if error.code != "unsupported":
                raise
            with open_file() if open_file else open(path, "rb") as file:
                _require_intact_zip(file, str(path))
                try:
                    return torch.load(file, map_location="cpu", weights_only=self._weights_only)
                except pickle.UnpicklingError:
                    text = f"{error}\nhint: {self._hint}"
                    raise Error(text, error.problems, self._hint) from None


def _require_intact_zip(file: IO[bytes], path: str) -> None:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if damaged := archive.testzip():
                refuse("damaged", path, f"is damaged: the CRC of {damaged} differs")
    file.seek(0)
