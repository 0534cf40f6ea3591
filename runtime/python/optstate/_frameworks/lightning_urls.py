"""Lightning lists a checkpoint folder by itself, with no storage options and through a cache."""

import importlib
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from .._api.paths import Path, StorageOptions, is_url
from .takeover import Takeover, replaced


def fsspec() -> ModuleType:
    return importlib.import_module("fsspec")


def opened(path: Path, options: StorageOptions = None) -> tuple[Any, str]:
    """Its file system, and its name there."""
    filesystem, name = fsspec().url_to_fs(str(path), **(options or {}))
    filesystem.invalidate_cache()  # The callbacks share it, and it misses what optstate writes.
    return filesystem, name


def listing_callbacks(trainer: Any) -> list[Any]:
    """Its ModelCheckpoints."""
    return [each for each in trainer.checkpoint_callbacks if hasattr(each, "_fs")]


def _root_of(callback: Any, trainer: Any) -> str:
    """The callback's folder, or one above it. Asking a logger for the rest can start a run."""
    logged = trainer.loggers[0].save_dir if trainer.loggers else None
    return str(callback.dirpath or logged or trainer.default_root_dir)


@contextmanager
def _configured(path: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Lightning takes options only from fsspec's configuration."""
    config, protocol = fsspec().config.conf, fsspec().utils.get_protocol(path)
    before = config.get(protocol, {})
    config[protocol] = before if protocol == "file" else {**before, **options}
    try:
        yield
    finally:
        config[protocol] = before


def _last_urls(callback: Any, trainer: Any) -> set[str]:
    """Stock code drops the protocol, and then looks for them on the local disk."""
    folder = str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer)).rstrip("/")
    callback._fs = opened(folder)[0]
    paths = type(callback)._find_last_checkpoints(callback, trainer)
    return {f"{folder}/{posixpath.basename(path)}" for path in paths}


class FindsLastAtUrl(Takeover):
    methods = ("_parse_ckpt_path",)

    def __init__(self, trainer: Any, storage_options: Mapping[str, Any]) -> None:
        super().__init__(trainer._checkpoint_connector)
        self._storage_options = storage_options

    def _parse_ckpt_path(self, *arguments: object, **keywords: object) -> object:
        trainer = self.target.trainer
        with ExitStack() as stack:
            for callback in listing_callbacks(trainer):
                if is_url(root := _root_of(callback, trainer)):
                    find = partial(_last_urls, callback)
                    stack.enter_context(_configured(root, self._storage_options))
                    stack.enter_context(replaced(callback, _find_last_checkpoints=find))
            return self.stock("_parse_ckpt_path", *arguments, **keywords)


class ListsWithOptions(Takeover):
    methods = ("setup",)

    def __init__(self, callback: Any, storage_options: Mapping[str, Any]) -> None:
        super().__init__(callback)
        self._storage_options = storage_options

    def setup(self, trainer: object, *arguments: object, **keywords: object) -> None:
        with _configured(_root_of(self.target, trainer), self._storage_options):
            self.stock("setup", trainer, *arguments, **keywords)
