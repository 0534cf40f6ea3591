"""An upload to S3, which becomes visible whole, and only over the version that it set out from."""

import secrets

from .interface import fail, fail_as_overtaken
from .s3_body import Body
from .s3_lease import Lease
from .s3_object import CONFLICTS, S3Object
from .s3_request import Answer, code_of

_MIB = 1 << 20
_MOST_PARTS = 10_000
_LARGEST_PART = 5 << 30
_TOKEN = "optstate-save"


def part_size_for(size: int) -> int:
    part_size = max(8, -(-size // (_MOST_PARTS * _MIB))) * _MIB
    if part_size > _LARGEST_PART:
        fail("limit", f"{size} bytes do not fit in S3's {_MOST_PARTS} parts")
    return part_size


class Upload:
    is_sequential = False
    confirms_itself = True

    def __init__(self, target: S3Object, size: int, lease: Lease | None) -> None:
        self.part_size = part_size_for(size)
        self._target = target
        self._connection = target.connection
        self._lease = lease
        self._token = secrets.token_hex(16)
        extras = self._connection.filesystem.s3_additional_kwargs
        self._metadata = {**extras.get("Metadata", {}), _TOKEN: self._token}
        self._part_fields = ("ETag", "Checksum" + extras.get("ChecksumAlgorithm", "").upper())
        self._parts: dict[int, Answer] = {}
        self._only_part = b""
        self._id: str | None = None
        head = self._connection.run(target.head())
        self._replaces: str | None = None if head is None else head["ETag"]
        if size > self.part_size:
            begin = target.request("create_multipart_upload", Metadata=self._metadata)
            self._id = self._connection.run(begin)["UploadId"]

    def write(self, offset: int, data: memoryview) -> None:
        if self._id is None:
            self._only_part = bytes(data)
            return
        body = Body(data)
        try:
            self._connection.run(self._send(offset // self.part_size + 1, body))
        finally:
            body.release()

    def publish(self) -> None:
        # Any other upload of this key was killed, or will be refused once this one is in place.
        uploads = self._connection.run(self._target.uploads(self._target.key))
        others = [u for u in uploads if u["Key"] == self._target.key and u["UploadId"] != self._id]
        if self._lease is not None:
            self._connection.run(self._lease.confirm())
        # Nobody would know the outcome if this were cancelled.
        self._connection.run(self._commit(), can_stop=False)
        self._id = None
        self._connection.clean_up(self._target.abort(others))

    def discard(self) -> None:
        if self._id is not None:
            own = {"Key": self._target.key, "UploadId": self._id}
            self._connection.clean_up(self._target.abort([own]))

    async def _send(self, number: int, body: Body) -> None:
        try:
            answer = await self._target.request(
                "upload_part", UploadId=self._id, PartNumber=number, Body=body
            )
        except OSError as error:
            if code_of(error) == "NoSuchUpload":
                fail_as_overtaken()
            raise
        fields = {name: answer[name] for name in self._part_fields if name in answer}
        self._parts[number] = {"PartNumber": number, **fields}

    async def _commit(self) -> None:
        parameters: dict[str, object]
        if self._id is None:
            operation = "put_object"
            body = Body(memoryview(self._only_part)) if self._only_part else b""
            parameters = {"Body": body, "Metadata": self._metadata}
        else:
            operation = "complete_multipart_upload"
            parts = [self._parts[number] for number in sorted(self._parts)]
            parameters = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        try:
            answer = await self._target.request_if(self._replaces, operation, **parameters)
        except Exception as error:
            # If an answer was lost, the client's next try conflicts with its own first one.
            if await self._is_in_place(error):
                return
            if code_of(error) in (*CONFLICTS, "NoSuchUpload"):
                fail_as_overtaken()
            raise
        if not await self._is_in_place(None, answer.get("ETag")):
            fail(
                "io", "the store took it, but does not hold it; it was dropped, or replaced at once"
            )

    async def _is_in_place(self, failure: Exception | None, etag: str | None = None) -> bool:
        """A store that drops an object's metadata still shows the ETag that it answered with."""
        try:
            head = await self._target.head()
        except Exception as error:
            raise OSError("the store holds the old checkpoint or the new one") from failure or error
        return head is not None and (
            self._token in head.get("Metadata", {}).values()
            or head["ETag"].strip('"') == (etag and etag.strip('"'))
        )
