"""Stores that cannot be run here, each with the quirks in its manual or its client."""

import errno

import fsspec
from fsspec.spec import AbstractBufferedFile


class Bucket(fsspec.AbstractFileSystem):
    """As gcsfs and adlfs: a file appears when it is closed, and listings are cached."""

    protocol = "gs"
    objects = {}
    requests = []

    class File(AbstractBufferedFile):
        sent = b""

        def _upload_chunk(self, final=False):
            self.sent += self.buffer.getvalue()
            if final:
                self.fs.objects[self.path] = self.sent

        def _fetch_range(self, start, end):
            self.fs.requests.append(("get", min(end, self.size) - start))
            return self.fs.objects[self.path][start:end]

    def _open(self, path, mode, **options):
        return self.File(self, path, mode)

    def rm_file(self, path):
        del self.objects[path]

    def invalidate_cache(self, path=None):
        self.dircache.clear() if path is None else self.dircache.pop(path, None)

    def details_of(self, data):
        return {"type": "file", "size": len(data), "etag": hash(data)}

    def ls(self, path, detail=True):
        if path not in self.dircache:
            self.requests.append(("list", path))
            found = {}
            for name, data in list(self.objects.items()):
                if f"{name}/".startswith(path and f"{path}/"):
                    child = "/".join(name.split("/")[: path.count("/") + 1 + bool(path)])
                    folder = {"type": "directory", "size": 0}
                    details = self.details_of(data) if child == name else folder
                    found[child] = {"name": child, **details}
            if not found:
                raise FileNotFoundError(path)
            self.dircache[path] = list(found.values())
        return self.dircache[path]


class ZonalFile(Bucket.File):
    """The object is replaced at once, and grows with each write."""

    def __init__(self, fs, path, mode):
        super().__init__(fs, path, mode)
        if mode == "wb":
            fs.objects[path] = b""

    def _upload_chunk(self, final=False):
        self.fs.objects[self.path] += self.buffer.getvalue()


class Zonal(Bucket):
    File = ZonalFile

    def mv_file(self, old, new):
        self.objects[new] = self.objects.pop(old)


class AzureWithToken(Bucket):
    """A container's SAS token reaches its blobs, and not its properties."""

    protocol = "az"

    def info(self, path, **options):
        if "/" not in path:
            raise PermissionError("AuthorizationFailure")
        return super().info(path)


class Hub(Bucket):
    """It has no ETags, and counts each listing against a small allowance."""

    protocol = "hf"

    def details_of(self, data):
        return {"type": "file", "size": len(data), "blob_id": hash(data)}

    def cp_file(self, old, new):
        self.objects[new] = self.objects[old]


class Hdfs(Bucket):
    """A rename onto a file answers false, which fsspec does not pass on."""

    protocol = "webhdfs"
    File = ZonalFile

    def mv(self, old, new):
        if new not in self.objects:
            self.objects[new] = self.objects.pop(old)


class Smb(Hdfs):
    protocol = "smb"

    def mv(self, old, new):
        if new in self.objects:
            raise OSError(errno.EEXIST, "STATUS_OBJECT_NAME_COLLISION")
        super().mv(old, new)


def ceph(request):
    if '"' in request.headers.get("If-Match", ""):
        return 412, "PreconditionFailed", "a quoted ETag matches nothing"


def express(request):
    if request.prefix and not request.prefix.endswith("/"):
        return 400, "InvalidRequest", "a directory bucket takes only a prefix that ends in a slash"


FILESYSTEMS = {each.__name__: each for each in (Bucket, Zonal, AzureWithToken, Hub, Hdfs, Smb)}
GATEWAYS = {"Ceph": ceph, "S3 Express": express}
