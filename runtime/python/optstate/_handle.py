import atexit
import threading
from typing import Protocol
from weakref import WeakSet

from . import _core


class _Closable(Protocol):
    def _close(self) -> None: ...


closed_at_exit: "WeakSet[_Closable]" = WeakSet()
exiting = threading.Event()


@atexit.register
def _close_all() -> None:
    """A background save must end while its thread can still take the GIL."""
    exiting.set()
    for owner in list(closed_at_exit):
        owner._close()


class SaveHandle:
    """A save that is being written in the background.

    Dropping it waits for the save, so keep it. A failure that wait() never raised is printed, and
    raised by the process's next save.
    """

    def __init__(self, core: _core.SaveHandle) -> None:
        self._core: _core.SaveHandle | None = core
        closed_at_exit.add(self)
        if exiting.is_set():
            core.wait()

    def wait(self) -> None:
        """Returns once the checkpoint is durable, or raises the save's Error."""
        if self._core is not None:
            self._core.wait()

    def done(self) -> bool:
        return self._core is None or self._core.done()

    def cancel(self) -> None:
        """Asks the save to stop and leave the old checkpoint; wait() says whether it did."""
        if self._core is not None:
            self._core.cancel()

    def _close(self) -> None:
        self._core = None
