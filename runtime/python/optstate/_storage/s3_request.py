"""One request to S3: its deadline, its further tries, and whether its answer is one."""

import asyncio
import importlib
import itertools
import time
from collections.abc import Awaitable
from typing import Any

from .s3_body import Body

Answer = dict[str, Any]

# After a connection drops under TLS, aiohttp sends only the rest of the body again.
_SPOILED_BODY = (
    "IncompleteBody",
    "BadDigest",
    "InvalidDigest",
    "XAmzContentSHA256Mismatch",
    "XAmzContentChecksumMismatch",
)
_THROTTLED = ("SlowDown", "reduce your request rate")


def code_of(error: BaseException) -> str:
    """S3's own, from the error that s3fs translated."""
    response = getattr(error.__cause__, "response", None) or {}
    return str(response.get("Error", {}).get("Code", ""))


async def _require_listing(http_response: Any, **_: object) -> None:
    """botocore reads an empty body, or a gateway's page, as a listing with nothing in it."""
    if http_response.status_code < 300 and b"ListBucket" not in (await http_response.content)[:512]:
        raise OSError("the store's answer is no listing; a gateway may have answered in its place")


async def _in_time(request: Awaitable[Answer], body: object, read_timeout: float | None) -> Answer:
    """The client's own timeout starts only once the body is sent. A body that moves gains time."""
    if read_timeout is None:
        return await request
    # The client may try several times, and a store may take minutes to join an upload's parts.
    patience = read_timeout * (40 if body is None else 2)
    started = time.monotonic()
    task = asyncio.ensure_future(request)
    try:
        while not task.done():
            moved = body.moved_at if isinstance(body, Body) else started
            if (left := moved + patience - time.monotonic()) <= 0:
                raise TimeoutError(f"the store was silent for {patience:g} seconds")
            await asyncio.wait([task], timeout=left)
        return task.result()
    finally:
        task.cancel()


async def send(client: Any, operation: str, given: Answer, tries: int) -> Answer:
    """It is repeated, and fails, as s3fs's own requests do."""
    s3fs = importlib.import_module("s3fs")
    client.meta.events.register("after-call.s3.ListObjectsV2", _require_listing, __name__)
    method, body = getattr(client, operation), given.get("Body")
    for attempt in itertools.count(1):
        if isinstance(body, Body):
            body.seek(0)
        try:
            return await _in_time(method(**given), body, client.meta.config.read_timeout)
        except Exception as cause:
            error = s3fs.errors.translate_boto_error(cause)
            may_pass = (
                isinstance(cause, s3fs.core.S3_RETRYABLE_ERRORS)
                or code_of(error) in _SPOILED_BODY
                or any(sign in str(cause) for sign in _THROTTLED)
            )
        if not may_pass or attempt >= tries:
            break
        await asyncio.sleep(min(0.1 * 1.7 ** (attempt - 1), 15))
    raise error
