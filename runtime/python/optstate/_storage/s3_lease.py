"""A directory's lock in S3: a small object that its holder keeps rewriting."""

import asyncio
import email.utils
import json
import os
import secrets
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from .interface import fail
from .s3_object import CONFLICTS, S3Object
from .s3_request import Answer, code_of

LOCK_NAME = ".optstate-lock"
BEAT_SECONDS = 5.0
"""A lease runs out after three beats are missed."""

_MOST_TRIES = 5
_REFUSES = f"the store refuses each conditional write of {LOCK_NAME}"

_held_here: set[str] = set()


def _now() -> float:
    """It also counts the time for which the machine was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _process_space() -> str:
    """Equal where a process id means the same. Containers can share a host name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return secrets.token_hex(16)


@dataclass
class _Seen:
    etag: str
    holder: dict[str, object]
    age: float
    """At least this many seconds, by the store's clock alone."""

    @staticmethod
    async def of(answer: Answer) -> "_Seen":
        try:
            holder = dict(json.loads(await answer["Body"].read()))
        except (ValueError, TypeError):
            holder = {}
        date = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        written = answer["LastModified"]
        now = email.utils.parsedate_to_datetime(date) if date else written
        return _Seen(answer["ETag"], holder, max(0, (now - written).total_seconds() - 1))

    def has_left(self) -> bool:
        process = self.holder.get("process")
        if self.holder.get("space") != _process_space() or not isinstance(process, int):
            return False
        if process == os.getpid():
            return self.holder.get("token") not in _held_here
        try:
            os.getpgid(process)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def refuse(self) -> NoReturn:
        who = f"process {self.holder.get('process')} on {self.holder.get('host')}"
        why = "a directory takes one writer at a time, so the processes of one job must pass ranks"
        fail("busy", f"{who} is writing checkpoints there; {why}")


class Lease:
    def __init__(self, target: S3Object) -> None:
        self.is_released = False
        self._target = target
        self._token = secrets.token_hex(16)
        self._holder = {
            "token": self._token,
            "host": socket.gethostname(),
            "process": os.getpid(),
            "space": _process_space(),
        }
        self._etag: str | None = None
        self._renewed = -float("inf")
        self._heartbeat: asyncio.Task[None] | None = None

    async def acquire(self) -> None:
        _held_here.add(self._token)
        for _ in range(_MOST_TRIES):
            seen = await self._read()
            if seen is not None and not seen.has_left():
                seen = await self._outwait(seen)
            self._etag = None if seen is None else seen.etag
            if await self._renew():
                self._heartbeat = asyncio.create_task(self._beat())
                return
        raise OSError(_REFUSES)

    async def confirm(self) -> None:
        """Makes sure that nobody can take the lease over for some time yet."""
        if _now() - self._renewed > 1.5 * BEAT_SECONDS and not await self._renew():
            fail("busy", "another writer took the directory over while this one was silent")

    def release(self) -> None:
        if not self.is_released and self._holder["process"] == os.getpid():
            self.is_released = True
            _held_here.discard(self._token)
            self._target.connection.clean_up(self._remove())

    async def _read(self) -> _Seen | None:
        try:
            return await _Seen.of(await self._target.request("get_object"))
        except OSError as error:
            if code_of(error) != "NoSuchKey":
                raise
            return None

    async def _outwait(self, seen: _Seen) -> _Seen | None:
        """Returns once the lease has run out or is given up. A beat shows that it will not."""
        if seen.holder.get("token") in _held_here:
            seen.refuse()
        deadline = _now() + 3 * BEAT_SECONDS - seen.age
        while _now() < deadline:
            await asyncio.sleep(BEAT_SECONDS / 10)
            latest = await self._read()
            if latest is None:
                return None
            if latest.etag != seen.etag:
                latest.refuse()
        return seen

    async def _renew(self) -> bool:
        """False if someone else has written the lease since."""
        for _ in range(_MOST_TRIES):
            started = _now()
            # An ETag is a hash of the content, so each beat must differ.
            text = json.dumps({**self._holder, "beat": secrets.token_hex(8)})
            body = bytearray(text.encode())  # With bytes, a dropped connection costs a timeout.
            try:
                answer = await self._target.request_if(self._etag, "put_object", Body=body)
                self._etag, self._renewed = answer["ETag"], started
                return True
            except OSError as error:
                if code_of(error) not in CONFLICTS:
                    raise
            seen = await self._read()
            if seen is None or seen.holder.get("token") != self._token:
                self._renewed = -float("inf")
                return False
            self._etag = seen.etag  # The write was ours, and its answer was lost.
        raise OSError(_REFUSES)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            try:
                if not await asyncio.wait_for(self._renew(), BEAT_SECONDS):
                    return
            except Exception:  # If the store stays away, confirm() says so.
                continue

    async def _remove(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        seen = await self._read()
        if seen is not None and seen.holder.get("token") == self._token:
            await self._target.request_if(seen.etag, "delete_object")
