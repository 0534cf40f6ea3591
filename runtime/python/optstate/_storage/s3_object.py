"""Requests about one key in S3. They go to s3fs's client, and so past its listing cache."""

import asyncio
import contextlib
import importlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from .connection import Connection
from .s3_body import Body

Answer = dict[str, Any]

# What a conditional write gets once the object is not the one that it expects.
CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
# After a connection drops under TLS, aiohttp sends only the rest of the body again.
_SPOILED_BODY = ("IncompleteBody", "BadDigest", "InvalidDigest", "XAmzContentSHA256Mismatch")
_THROTTLED = ("SlowDown", "reduce your request rate")


def code_of(error: BaseException) -> str:
    """S3's own, from the error that s3fs translated."""
    response = getattr(error.__cause__, "response", None) or {}
    return str(response.get("Error", {}).get("Code", ""))


async def _sent(method: Callable[..., Awaitable[Answer]], given: Answer, tries: int) -> Answer:
    """It is repeated, and fails, as s3fs's own requests do."""
    s3fs = importlib.import_module("s3fs")
    for attempt in itertools.count(1):
        if isinstance(given.get("Body"), Body):
            given["Body"].seek(0)
        try:
            return await method(**given)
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


class S3Object:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.bucket, key, self.version = connection.filesystem.split_path(connection.path_of(name))
        self.key: str = key.rstrip("/")
        self.prefix = self.key and self.key + "/"

    async def request(self, operation: str, **parameters: object) -> Answer:
        """Leaves out the parameters, s3fs's included, that the operation does not take."""
        filesystem = self.connection.filesystem
        await filesystem.set_session()
        client = await filesystem.get_s3(self.bucket)
        name = client.meta.method_to_api_mapping[operation]
        taken = client.meta.service_model.operation_model(name).input_shape.members
        given = {**filesystem.s3_additional_kwargs, **filesystem.req_kw}
        given |= {"Bucket": self.bucket, "Key": self.key, **parameters}
        given = {key: value for key, value in given.items() if key in taken and value is not None}
        return await _sent(getattr(client, operation), given, filesystem.retries)

    async def request_if(self, etag: str | None, operation: str, **parameters: object) -> Answer:
        """Only if the object has this ETag, or for None is absent, where the store can tell."""
        condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": etag}
        try:
            return await self.request(operation, **parameters, **condition)
        except OSError as error:
            if code_of(error) != "NotImplemented":
                raise
        return await self.request(operation, **parameters)

    async def head(self) -> Answer | None:
        try:
            if self.key:
                return await self.request("head_object", VersionId=self.version)
        except FileNotFoundError:
            pass
        # An answer to HEAD has no body, so it is the same for a missing bucket.
        await self.request("list_objects_v2", Prefix=self.key, MaxKeys=1)
        return None

    async def pages(self, operation: str, **parameters: object) -> AsyncIterator[Answer]:
        while True:
            page = await self.request(operation, **parameters)
            yield page
            if not page.get("IsTruncated"):
                return
            markers = ("ContinuationToken", "KeyMarker", "UploadIdMarker")
            following = {**parameters, **{name: page.get("Next" + name) for name in markers}}
            if following == parameters:
                raise OSError("the store cuts a listing short, and does not say where it goes on")
            parameters = following

    async def uploads(self, prefix: str) -> list[Answer]:
        """Those that are unfinished. Nothing if they cannot be listed, which takes a permission."""
        try:
            pages = self.pages("list_multipart_uploads", Prefix=prefix)
            return [upload async for page in pages for upload in page.get("Uploads", ())]
        except OSError:
            return []

    async def abort(self, uploads: list[Answer]) -> None:
        for upload in uploads:
            with contextlib.suppress(OSError):  # It may have ended meanwhile.
                await self.request(
                    "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"]
                )
