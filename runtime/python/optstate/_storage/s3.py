"""S3 and the stores that speak its protocol."""

import re

from .connection import Connection
from .interface import fail
from .s3_download import Download
from .s3_lease import LOCK_NAME, Lease
from .s3_object import S3Object
from .s3_upload import Upload

# What a directory's writer puts there. Any other upload below it is someone else's.
_OWN_NAME = re.compile(
    r"step-[\d.]+optstate|__\d+_\d+\.distcp|\.metadata"
    r"|(step-[\d.]+optstate/)?(manifest|rank-\d+\.\w+)\.optstate"
)


class S3Storage:
    objects_may_end_early = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._leases: dict[str, Lease] = {}

    def open(self, name: str) -> Download | None:
        target = S3Object(self._connection, name)
        head = self._connection.run(target.head())
        return None if head is None else Download(target, head)

    def create(self, name: str, size: int) -> Upload:
        target = S3Object(self._connection, name)
        if not target.key or target.version:
            fail("usage", "it names a version" if target.version else "it names only a bucket")
        return Upload(target, size, self._lease_over(name))

    def list(self, directory: str) -> list[str]:
        folder = S3Object(self._connection, directory)

        async def children() -> set[str]:
            keys = set()
            async for page in folder.pages("list_objects_v2", Prefix=folder.prefix, Delimiter="/"):
                keys |= {entry["Key"] for entry in page.get("Contents", ())}
                keys |= {entry["Prefix"] for entry in page.get("CommonPrefixes", ())}
            return {key.removeprefix(folder.prefix) for key in keys}

        # Consoles mark a folder with an object that has the folder's own name.
        return sorted(self._connection.run(children()) - {"", LOCK_NAME})

    def remove(self, name: str) -> None:
        if name.endswith("/"):  # S3 has no real folders.
            return
        if lease := self._lease_over(name):
            self._connection.run(lease.confirm())
        self._connection.run(S3Object(self._connection, name).request("delete_object"))

    def lock(self, directory: str) -> Lease | None:
        if self._lease_over(directory):
            return None
        folder = S3Object(self._connection, directory)
        self._connection.run(folder.head())  # Some stores would create a missing bucket.
        lease = Lease(S3Object(self._connection, f"{directory}/{LOCK_NAME}"))

        async def take_over() -> None:
            await lease.acquire()
            uploads = await folder.uploads(folder.prefix)
            await folder.abort(
                [u for u in uploads if _OWN_NAME.fullmatch(u["Key"].removeprefix(folder.prefix))]
            )

        try:
            self._connection.run(take_over())
        except BaseException:
            lease.release()
            raise
        self._leases[directory] = lease
        return lease

    def _lease_over(self, name: str) -> Lease | None:
        for directory, lease in self._leases.copy().items():
            if name.startswith(directory + "/") and not lease.is_released:
                return lease
        return None
