"""The thread on which asynchronous clients run, and the waits for it."""

import asyncio
import concurrent.futures
import functools
import os
import selectors
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from .. import _core
from .interface import fail

T = TypeVar("T")


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Python stops all thread pools before its exit handlers, where a save may still run."""
        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:

            async def here() -> Any:
                return func(*args)

            return self.create_task(here())


@functools.cache
def _loop_of(process: int) -> _Loop:
    # A forked child would share an epoll object with its parent.
    loop = _Loop(selectors.PollSelector())
    threading.Thread(target=loop.run_forever, name="optstate storage", daemon=True).start()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    return loop


def event_loop() -> asyncio.AbstractEventLoop:
    return _loop_of(os.getpid())


def wait_for(
    work: Coroutine[object, None, T], loop: asyncio.AbstractEventLoop, can_stop: bool
) -> T:
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        while not concurrent.futures.wait([future], timeout=0.05).done:
            if can_stop and _core.should_stop():
                fail("cancelled", "it was cancelled")
        return future.result()
    finally:
        future.cancel()
