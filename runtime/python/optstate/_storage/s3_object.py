"""Requests about one key in S3. They go to s3fs's client, and so past its listing cache."""

import contextlib
from collections.abc import AsyncIterator

from .connection import Connection
from .s3_request import Answer, code_of, send

# What a conditional write gets once the object is not the one that it expects.
CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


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
        return await send(client, operation, given, filesystem.retries)

    async def request_if(self, etag: str | None, operation: str, **parameters: object) -> Answer:
        """Only if the object has this ETag, or for None is absent, where the store can tell."""
        conditions = [{"IfNoneMatch": "*"}]
        if etag is not None:  # Ceph's gateway knows an ETag only without its quotes.
            conditions = [{"IfMatch": etag}, {"IfMatch": etag.strip('"')}]
        for condition in conditions:
            try:
                return await self.request(operation, **parameters, **condition)
            except OSError as error:
                if code_of(error) == "NotImplemented":
                    break
                is_disputed = etag is not None and code_of(error) == "PreconditionFailed"
                if not is_disputed or (await self.head() or {}).get("ETag") != etag:
                    raise
        return await self.request(operation, **parameters)

    async def head(self) -> Answer | None:
        try:
            if self.key:
                return await self.request("head_object", VersionId=self.version)
        except FileNotFoundError:
            pass
        # An answer to HEAD has no body, so it is the same for a missing bucket.
        if self.bucket not in self.connection.known_buckets:
            await self.request("list_objects_v2", Prefix=self.prefix, MaxKeys=1)
            self.connection.known_buckets.add(self.bucket)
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
        with contextlib.suppress(OSError):
            pages = self.pages("list_multipart_uploads", Prefix=prefix)
            found = [upload async for page in pages for upload in page.get("Uploads", ())]
            if found or not prefix.endswith("/"):
                return found
        # MinIO knows no folder as a prefix, and S3 Express nothing else. Both know the bucket, of
        # which one page must do, since others may share it.
        with contextlib.suppress(OSError):
            page = await self.request("list_multipart_uploads")
            return [each for each in page.get("Uploads", ()) if each["Key"].startswith(prefix)]
        return []

    async def abort(self, uploads: list[Answer]) -> None:
        for upload in uploads:
            with contextlib.suppress(OSError):  # It may have ended meanwhile.
                await self.request(
                    "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"]
                )
