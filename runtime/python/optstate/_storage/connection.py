"""A URL's fsspec file system. Every call goes through here, so that no error shows a secret."""

import asyncio
import contextlib
import importlib
import os
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar
from weakref import WeakSet

from .. import _core
from .._results import Error, refuse
from .credentials import redacted, without_credentials
from .interface import fail
from .loop import event_loop, wait_for

T = TypeVar("T")

_CLEANUP_SECONDS = 10
# More than the engine ever asks for at once. With the default of 10, the rest would queue.
_S3_POOL = {"max_pool_connections": 264}

# A forked child must not collect these, which would close its parent's connections.
_in_use: WeakSet[object] = WeakSet()
_inherited: list[object] = []
os.register_at_fork(
    before=lambda: _inherited.extend(_in_use), after_in_parent=lambda: _inherited.clear()
)


def _described(error: BaseException) -> str:
    cause = error.__cause__
    if isinstance(getattr(cause, "response", None), dict):  # It names the request and S3's code.
        cure = "; check the key, the secret and their permissions"
        return f"{cause}{cure if isinstance(error, PermissionError) else ''}"
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return text if cause is None else f"{text} ({_described(cause)})"


class Connection:
    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        self.name = without_credentials(url).rstrip("/")
        self.known_buckets: set[str] = set()
        self._url = url
        self._options = dict(options)
        self._by_process: dict[int, Any] = {}
        try:
            self.call(lambda: self.filesystem)
        except Error as error:
            refuse(error.code, self.name, str(error))

    @property
    def filesystem(self) -> Any:
        if os.getpid() not in self._by_process:
            self._by_process[os.getpid()] = self._connect()
        return self._by_process[os.getpid()]

    def path_of(self, name: str) -> str:
        """As the file system spells it, which may take a credential that the name lacks."""
        if name == self.name:
            return self._path
        if not name.startswith(self.name + "/"):
            return str(importlib.import_module("fsspec").core.strip_protocol(name))
        query = self._path.partition("?")[2] if "?" not in self.name else ""
        folder = self._path.removesuffix(f"?{query}").rstrip("/")
        return folder + name.removeprefix(self.name) + (query and f"?{query}")

    def call(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except Exception as error:
            if _core.is_from_signal(error):
                raise
            if isinstance(error, Error):
                code, text = error.code, str(error)
            else:
                code, text = "io", _described(error)
        # Outside the handler, so that the first exception is not chained to this one.
        configured = [filesystem.storage_options for filesystem in self._by_process.values()]
        fail(code, redacted(text, [self._url, self._options, configured]))

    def run(self, work: Coroutine[object, None, T], can_stop: bool = True) -> T:
        return self.call(lambda: wait_for(work, self.filesystem.loop, can_stop))

    def clean_up(self, work: Coroutine[object, None, object]) -> None:
        """For what a later writer does too, if the store does not answer now."""
        with contextlib.suppress(Error):
            self.run(asyncio.wait_for(work, _CLEANUP_SECONDS), can_stop=False)

    def _connect(self) -> Any:
        protocol = self._url.partition(":")[0]
        if protocol in ("s3", "s3a") and self.name != self._url.rstrip("/"):
            fail("usage", "an S3 URL takes no credentials or query; pass them as storage_options")
        try:
            import fsspec  # type: ignore[import-untyped]

            backend = fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            extra = "s3" if protocol in ("s3", "s3a") else "fsspec"
            package = f"optstate[{extra}]" if extra == "s3" or error.name == "fsspec" else ""
            fail("unsupported", f"{error}; pip install '{package}'" if package else str(error))
        except ValueError:
            fail("unsupported", f"fsspec knows no protocol {protocol!r}")
        if "cache" in protocol:
            fail("unsupported", f"{protocol} could give an old checkpoint; leave it out of the URL")
        options = {"loop": event_loop(), **self._options} if backend.async_impl else self._options
        filesystem, path = fsspec.core.url_to_fs(self._url, **options)
        self._path: str = path
        if protocol in ("s3", "s3a"):
            filesystem.config_kwargs = _S3_POOL | filesystem.config_kwargs
        _in_use.add(filesystem)
        return filesystem
