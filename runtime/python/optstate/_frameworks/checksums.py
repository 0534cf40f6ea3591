"""The list of a checkpoint folder's files, with checksums, since safetensors and JSON have none."""

import json
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .. import _core
from .._results import refuse

LIST_NAME = "optstate.json"
_VERSION = 1
_BLOCK_BYTES = 32 << 20
_READ_BYTES = 512 << 10


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _block_crc(path: Path, start: int) -> int:
    crc = 0
    buffer = memoryview(bytearray(_READ_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_BLOCK_BYTES // _READ_BYTES):
            if not (size := file.readinto(buffer)):
                break
            crc = _core.crc32(buffer[:size], crc)
    return crc


def _crcs(path: Path) -> list[int]:
    starts = range(0, path.stat().st_size, _BLOCK_BYTES)
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(partial(_block_crc, path), starts))


def write_list(folder: Path, self_checked: Collection[str]) -> None:
    """The files in `self_checked` hold checksums, which their load verifies."""
    files: dict[str, Any] = {}
    for name in files_in(folder):
        files[name] = {"bytes": (folder / name).stat().st_size}
        if name not in self_checked:
            files[name]["crc32"] = _crcs(folder / name)
    (folder / LIST_NAME).write_text(json.dumps({"version": _VERSION, "files": files}) + "\n")


def _damaged(folder: Path, name: str, how: str) -> NoReturn:
    cure = f"resume from an older checkpoint, or delete {LIST_NAME} if you changed this one"
    refuse("damaged", str(folder / name), f"{how}; {cure}")


def read_list(folder: Path) -> dict[str, tuple[int, list[int] | None]]:
    """Each file's size and checksums. It is empty for a folder that stock code wrote."""
    try:
        listed = json.loads((folder / LIST_NAME).read_bytes())
        if listed["version"] != _VERSION:
            refuse("wrong_version", str(folder / LIST_NAME), "is from another version of optstate")
        files = {name: (file["bytes"], file.get("crc32")) for name, file in listed["files"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError, AttributeError):
        _damaged(folder, LIST_NAME, "is damaged: it is no list of files")
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
        _damaged(folder, LIST_NAME, "is damaged: it lists a file outside its folder")
    return files


def verify(folder: Path, unneeded: Collection[str] = ()) -> None:
    for name, (size, crcs) in read_list(folder).items():
        path = folder / name
        if name in unneeded:
            continue
        if not path.is_file():
            _damaged(folder, name, "was saved, but is missing")
        if path.stat().st_size != size:
            _damaged(folder, name, f"is damaged: it has {path.stat().st_size} bytes, not {size}")
        if crcs is not None and _crcs(path) != crcs:
            _damaged(folder, name, "is damaged: its CRC differs")
