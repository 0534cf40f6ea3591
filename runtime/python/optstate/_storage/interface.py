"""What the C++ runtime calls, from several threads at once. optstate/storage.hpp has the rules."""

from typing import NoReturn, Protocol

from .._results import Error, Problem


class Source(Protocol):
    size: int

    def read(self, offset: int, into: memoryview, /) -> None: ...
    def require_unchanged(self) -> None: ...


class Sink(Protocol):
    part_size: int
    is_sequential: bool
    confirms_itself: bool  # Read after publish().

    def write(self, offset: int, data: memoryview, /) -> None: ...
    def publish(self) -> None: ...
    def discard(self) -> None: ...


class Lock(Protocol):
    def release(self) -> None: ...


class Storage(Protocol):
    """If it has a true `objects_may_end_early`, its create() also serves as create_up_to()."""

    def open(self, name: str, /) -> Source | None: ...
    def create(self, name: str, size: int, /) -> Sink: ...
    def list(self, directory: str, /) -> list[str]: ...
    def remove(self, name: str, /) -> None: ...
    def lock(self, directory: str, /) -> Lock | None: ...


def fail(code: str, message: str) -> NoReturn:
    """The runtime adds what it was doing, and to which file."""
    raise Error(message, [Problem(code, (), message)]) from None


def fail_as_replaced() -> NoReturn:
    fail("busy", "it was replaced or removed while it was being read")


def fail_as_overtaken() -> NoReturn:
    fail("busy", "another writer changed it during this save")
