"""Ranged reads of one version of an object in S3."""

from typing import Any

from .interface import fail_as_replaced
from .s3_object import S3Object
from .s3_request import Answer, code_of


class Download:
    def __init__(self, target: S3Object, head: Answer) -> None:
        self.size: int = head["ContentLength"]
        self._target = target
        self._etag = head.get("ETag")
        # Asking for a version takes a permission of its own, so only those who opted in do.
        is_pinned = target.connection.filesystem.version_aware
        self._version = head.get("VersionId") if is_pinned else None

    def read(self, offset: int, into: memoryview) -> None:
        # A request that was cancelled may run a moment longer, and then finds this view released.
        with into[:] as view:
            self._target.connection.run(self._fill(offset, view))

    def require_unchanged(self) -> None:
        """Each answer has shown its version."""

    async def _fill(self, offset: int, view: memoryview) -> None:
        size, done, failures = len(view), 0, 0
        while done < size:
            body = await self._body(offset + done, offset + size - 1)
            try:
                while chunk := await body.read(1 << 20):
                    view[done : done + len(chunk)] = chunk
                    done += len(chunk)
                if done < size:
                    raise OSError("the store's answer ended early")
            except Exception:  # A request is retried, but not the reading of its answer.
                failures += 1
                if failures >= self._target.connection.filesystem.retries:
                    raise
            finally:
                body.close()

    async def _body(self, first: int, last: int) -> Any:
        try:
            answer = await self._target.request(
                "get_object", Range=f"bytes={first}-{last}", VersionId=self._version
            )
        except OSError as error:
            if code_of(error) in ("NoSuchKey", "NoSuchVersion", "InvalidRange"):
                fail_as_replaced()
            raise
        # Compared here, since not every store heeds If-Match.
        if answer.get("ETag") != self._etag:
            answer["Body"].close()
            fail_as_replaced()
        if answer["ContentLength"] != last - first + 1:
            answer["Body"].close()
            raise OSError("the store did not answer with the range that was asked for")
        return answer["Body"]
