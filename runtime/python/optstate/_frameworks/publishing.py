"""Checkpoints that a framework writes file by file, and that must appear all at once.

The files go to a staging folder, which one rename puts in place. Where the checkpoint's folder
exists, and may hold other files, that rename makes the staging folder its READY subfolder. The
files then move up, and if the process is killed meanwhile, the next save or load moves the rest.
"""

import os
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .._results import Error
from .checksums import LIST_NAME, read_list, verify, write_list

PREFIX = "_optstate-"
"""No framework takes such a name for a checkpoint, and Hugging Face does not upload it."""
_READY = f"{PREFIX}ready"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_durable_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_durable_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


@contextmanager
def staging_folder(parent: Path, purpose: str) -> Iterator[Path]:
    """It is empty, so the next one of the same purpose clears what a killed save left."""
    # Accelerate takes the name whose first number is highest for the newest checkpoint.
    folder = parent / f"{PREFIX}saving-0-{zlib.crc32(os.fsencode(purpose)):08x}"
    _make_durable_folder(parent)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move_files(names: Iterable[str], source: Path, folder: Path) -> None:
    """Durably. Another process may be moving the same files."""
    parents = set()
    for name in names:
        parents.add((folder / name).parent)
        _make_durable_folder((folder / name).parent)
        with suppress(FileNotFoundError):
            (source / name).replace(folder / name)
    for parent in parents:
        _sync(parent)


def publish_files(names: Collection[str], staged: Path, folder: Path) -> None:
    """Each file is replaced atomically, but on its own."""
    for name in names:
        _sync(staged / name)
    move_files(names, staged, folder)


def publish(staged: Path, folder: Path, self_checked: Collection[str]) -> None:
    """Lists the checksums of `staged`, and makes it the durable contents of `folder`."""
    with ThreadPoolExecutor(4) as pool:  # The disk works while the checksums are computed.
        synced = pool.map(_sync, list(staged.rglob("*")))
        write_list(staged, self_checked)
        list(synced)
    _sync(staged / LIST_NAME)
    _sync(staged)
    if folder.exists():
        _finish_publishing(folder)
        staged.rename(folder / _READY)
        _sync(folder)
        _finish_publishing(folder)
    else:
        _make_durable_folder(folder.parent)
        staged.rename(folder)
        _sync(folder.parent)


def _finish_publishing(folder: Path) -> None:
    """Several processes may do this at once. The list moves last, and so marks the end."""
    ready = folder / _READY
    if not ready.exists():
        return
    if new := read_list(ready):
        old: Collection[str] = ()
        with suppress(Error):  # A damaged checkpoint can still be replaced.
            old = read_list(folder)
        with ExitStack() as held:
            # Freeing a large file is slow. Held open, it is freed after all have moved.
            for path in (folder / name for name in new):
                with suppress(FileNotFoundError):
                    if path.stat().st_size > 1 << 20:
                        held.enter_context(path.open("rb"))
            move_files(new, ready, folder)
            for name in set(old) - new.keys():
                (folder / name).unlink(missing_ok=True)
            move_files([LIST_NAME], ready, folder)
    shutil.rmtree(ready, ignore_errors=True)


def require_intact(folder: Path, unneeded: Collection[str] = ()) -> None:
    _finish_publishing(folder)
    verify(folder, unneeded)
