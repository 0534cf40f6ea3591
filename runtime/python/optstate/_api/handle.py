"""Background saves, and the process's wait for them when it exits."""

import atexit
import functools
import multiprocessing.util
import os
import threading
from abc import ABC, abstractmethod
from weakref import WeakSet

from .. import _core
from .._results import SaveReport


class Closable(ABC):
    """Holds an object of the engine whose destructor waits for other threads."""

    def __init__(self) -> None:
        self._maker = threading.get_ident()

    @abstractmethod
    def _close(self) -> None: ...

    def __del__(self) -> None:
        # The garbage collector runs on any thread, also on one that the destructor would wait for.
        # Those are all daemons.
        here = threading.current_thread()
        if here.daemon and here.ident != getattr(self, "_maker", here.ident):
            _dropped.append(self)


_closed_at_exit: "WeakSet[Closable]" = WeakSet()
_dropped: list[Closable] = []
exiting = threading.Event()
os.register_at_fork(after_in_child=exiting.clear)


@atexit.register
def _close_all() -> None:
    """A background save must end while its thread can still take the GIL."""
    exiting.set()
    try:
        _core.finish_background_saves()
    finally:
        for owner in [*_closed_at_exit, *_dropped]:
            owner._close()


@functools.cache
def _register_with_multiprocessing(process: int) -> None:
    """Its children leave through os._exit(), and forget what their parent registered."""
    multiprocessing.util.Finalize(None, _finish_saves, exitpriority=0)
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _close_all, exitpriority=-999)
        multiprocessing.util.Finalize(None, _fail_for_a_lost_save, exitpriority=-1000)


def _fail_for_a_lost_save() -> None:
    if _core.has_unreported_failures():
        os._exit(1)


def _finish_saves() -> None:
    exiting.set()
    _core.finish_background_saves()


def close_dropped() -> None:
    """Those that were dropped on a thread which could not wait for them."""
    _dropped.clear()


def close_at_exit(owner: Closable) -> None:
    _register_with_multiprocessing(os.getpid())
    _closed_at_exit.add(owner)
    close_dropped()


class SaveHandle(Closable):
    """A save that is being written in the background.

    Dropping it waits for the save, so keep it. A failure that wait() never raised is printed, and
    raised by the process's next save once that has been written. Any thread may wait for it. In
    a forked child, wait() and cancel() raise an Error with the code "usage".
    """

    def __init__(self, core: _core.SaveHandle) -> None:
        super().__init__()
        self._core = core
        close_at_exit(self)
        if exiting.is_set():
            core.wait()

    def wait(self) -> SaveReport:
        """Returns once the checkpoint is durable, or raises the save's Error."""
        return self._core.wait()

    def done(self) -> bool:
        """Whether wait() would return or raise at once."""
        return self._core.done()

    def cancel(self) -> None:
        """Asks the save to stop and leave the old checkpoint; wait() says whether it did."""
        self._core.cancel()

    def _close(self) -> None:
        self._core = _core.SaveHandle()
