"""File objects, and fsspec's backends other than S3."""

import functools
import gc
import gzip
import io
import os
import sys
import threading
import traceback
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import optstate
import pytest
import torch
import torch.distributed as dist
from conftest import run
from optstate import _core
from optstate._api.paths import located
from optstate._storage.credentials import without_credentials
from store_fixtures import LARGE, Run, failure

fsspec = pytest.importorskip("fsspec")


def assert_holds(location, expected, **options):
    target = Run(99, size=len(expected.model["w"]))
    target.checkpoint.load(location, **options)
    target.assert_equals(expected)


@pytest.mark.parametrize("size", [10, LARGE])
@pytest.mark.parametrize("format", ["optstate", "torch", "safetensors"])
def test_a_file_object_is_used_from_its_position_on(format, size):
    file = io.BytesIO()
    file.write(b"prefix")
    Run(1, size=size).checkpoint.save_async(file, format=format).wait()
    assert "seek(0)" in str(failure("usage", Run(2).checkpoint.load, file))
    assert file.getvalue().startswith(b"prefix")
    file.seek(6)
    assert_holds(file, Run(1, size=size))
    assert_holds(file, Run(1, size=size), mode="in_place")
    failure("unsupported", Run(2, size=size).checkpoint.load, file, mode="map")


def test_an_open_file_s_name_picks_the_format():
    with open("run.pt", "wb") as file:
        Run(1).checkpoint.save(file)
        assert torch.load("run.pt").keys() == {"model", "optimizer"}
    with gzip.open("run.gz", "wb") as file:
        Run(1).checkpoint.save(file)
    with gzip.open("run.gz") as file:
        assert_holds(file, Run(1))


def test_a_stream_that_takes_little_at_a_time_gets_every_byte():
    class Trickle(io.RawIOBase):
        received = b""

        def write(self, data):
            self.received += data[:100]
            return min(len(data), 100)

    stream = Trickle()
    Run(1).checkpoint.save(stream)
    assert_holds(io.BytesIO(stream.received), Run(1))
    assert "seek" in str(failure("unsupported", Run(2).checkpoint.load, stream))


def test_files_that_cannot_serve_are_refused():
    checkpoint = Run(1).checkpoint
    with pytest.raises(TypeError, match="open as text"):
        checkpoint.save(io.StringIO())
    with pytest.raises(TypeError, match="got int"):
        checkpoint.save(3)
    with pytest.raises(TypeError):
        optstate.CheckpointDirectory(io.BytesIO())
    failure("unsupported", checkpoint.save, io.BytesIO(), format="dcp")
    with open("/dev/full", "wb", buffering=0) as file:
        assert "No space left" in str(failure("io", checkpoint.save, file))
    assert "closed file" in str(failure("io", checkpoint.save, file))


def test_a_file_url_is_the_local_disk_and_a_path_takes_no_storage_options():
    url = f"file://{Path.cwd()}"
    with optstate.CheckpointDirectory(url) as directory:
        directory.save(1, Run(1).checkpoint)
        assert directory.path_of(1) == Path.cwd() / "step-000000001.optstate"
    assert Run(2).checkpoint.load(f"{url}/step-000000001.optstate", mode="map").bytes_mapped
    with pytest.raises(ValueError, match="storage_options"):
        Run(1).checkpoint.save("bucket/run.optstate", storage_options={"anon": True})


def test_local_paths_and_file_objects_need_no_fsspec():
    program = """
import io, sys, torch
sys.modules["fsspec"] = None
import optstate
checkpoint = optstate.Checkpoint().add("values", {"a": torch.ones(2)})
checkpoint.save("run.optstate")
checkpoint.save(io.BytesIO())
checkpoint.save("s3://bucket/run.optstate")
"""
    assert "pip install 'optstate[s3]'" in run(sys.executable, "-c", program, status=1)
    assert os.listdir() == ["run.optstate"]


class Bucket(fsspec.AbstractFileSystem):
    """As gcsfs and adlfs: a file appears when it is closed, and listings are cached."""

    protocol = "gs"
    objects = {}

    class File(fsspec.spec.AbstractBufferedFile):
        sent = b""

        def _upload_chunk(self, final=False):
            self.sent += self.buffer.getvalue()
            if final:
                self.fs.objects[self.path] = self.sent

        def _fetch_range(self, start, end):
            return self.fs.objects[self.path][start:end]

    def _open(self, path, mode, **options):
        return self.File(self, path, mode)

    def rm_file(self, path):
        del self.objects[path]

    def invalidate_cache(self, path=None):
        self.dircache.clear() if path is None else self.dircache.pop(path, None)

    def ls(self, path, detail=True):
        if path not in self.dircache:
            found = {}
            for name, data in list(self.objects.items()):
                if f"{name}/".startswith(path and f"{path}/"):
                    child = "/".join(name.split("/")[: path.count("/") + 1 + bool(path)])
                    details = {"type": "file", "size": len(data), "etag": hash(data)}
                    folder = {"type": "directory", "size": 0}
                    found[child] = {"name": child, **(details if child == name else folder)}
            if not found:
                raise FileNotFoundError(path)
            self.dircache[path] = list(found.values())
        return self.dircache[path]


@pytest.fixture(params=["memory", "dir", "gs"])
def place(request, tmp_path, monkeypatch):
    """A folder's URL, with brackets that are no pattern, and what lists all of its files."""
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Bucket)
    monkeypatch.setattr(Bucket, "objects", {"bucket/other": b""})
    monkeypatch.setitem(fsspec.config.conf, "dir", {"path": tmp_path, "target_protocol": "file"})
    Bucket.clear_instance_cache()
    url = f"{request.param}://bucket/{tmp_path.name}[1]"
    filesystem, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)

    def names():
        filesystem.invalidate_cache(path)
        return sorted(name.rpartition("/")[2] for name in filesystem.ls(path, detail=False))

    def bucket_names():
        return sorted(n.removeprefix(f"{path}/") for n in Bucket.objects if n.startswith(path))

    return url, bucket_names if request.param == "gs" else names


def test_a_backend_passes_the_conformance_test(place):
    name, storage = located(place[0])
    _core.check_storage(storage, name)


def test_a_directory_rotates_and_resumes(place):
    url, names = place
    source, target = Run(1), Run(2)
    with optstate.CheckpointDirectory(url, keep_last=1) as directory:
        assert not directory.resume(source.checkpoint)
        for step in (1, 2, 3):
            directory.save_async(step, source.train(1).checkpoint)
    assert names() == ["step-000000003.optstate"]
    assert optstate.CheckpointDirectory(url).resume(target.checkpoint).step == 3
    target.train(2).assert_equals(source.train(2))


def test_a_sharded_step_s_folder_goes_with_its_last_file(place, monkeypatch):
    url, names = place
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with optstate.CheckpointDirectory(url, keep_last=1, ranks=optstate.Ranks()) as directory:
            for step in (1, 2):
                directory.save(step, Run(step).checkpoint)
    finally:
        dist.destroy_process_group()
    assert {name.split("/")[0] for name in names()} == {"step-000000002.optstate"}
    assert_holds(f"{url}/step-000000002.optstate", Run(2))


def test_a_save_is_invisible_until_it_is_whole_and_a_failed_one_leaves_nothing(place):
    url, names = place
    Run(1).checkpoint.save(f"{url}/run")
    name, storage = located(f"{url}/run")
    sink = storage.create(name, 2 * (8 << 20))
    sink.write(0, memoryview(bytes(sink.part_size)))
    assert_holds(name, Run(1))
    sink.discard()
    del sink
    gc.collect()
    failure("cancelled", Run(2, size=LARGE).checkpoint.save, name, progress=lambda *_: False)
    assert_holds(name, Run(1))
    assert names() == ["run"]


def test_the_slower_of_two_writers_is_refused_and_its_bytes_are_removed(place):
    url, names = place
    name, storage = located(f"{url}/run")
    sink = storage.create(name, 1)
    sink.write(0, memoryview(b"x"))
    Run(1).checkpoint.save(name)
    assert names() == ["run"]
    failure("busy", sink.publish)
    sink.discard()
    assert_holds(name, Run(1))


def test_a_file_that_is_replaced_by_one_of_its_size_is_not_read_on(place):
    name, storage = located(f"{place[0]}/run")
    Run(1).checkpoint.save(name)
    source = storage.open(name)
    Run(2).checkpoint.save(name)
    assert storage.open(name).size == source.size
    failure("busy", source.read, 0, memoryview(bytearray(8)))


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_a_missing_bucket_is_no_empty_directory(place):
    assert "bucket absent" in str(failure("io", optstate.CheckpointDirectory, "gs://absent/run"))


def test_an_archive_is_read_but_not_written_and_caches_are_refused():
    Run(1).checkpoint.save("run.optstate")
    with zipfile.ZipFile("runs.zip", "w") as archive:
        archive.write("run.optstate")
    assert_holds("zip://run.optstate::runs.zip", Run(1))
    failure("unsupported", Run(2).checkpoint.save, "zip://run.optstate::runs.zip")
    failure("unsupported", Run(2).checkpoint.load, "simplecache::memory://run.optstate")
    assert "s4" in str(failure("unsupported", Run(2).checkpoint.load, "s4://bucket/run"))


class Ranges(BaseHTTPRequestHandler):
    def __init__(self, data, *arguments):
        self.data = data
        super().__init__(*arguments)

    def do_GET(self):
        if not self.path.endswith("?sig=dummy-signature"):
            return self.send_error(403)
        first, last = self.headers.get("Range", f"=0-{len(self.data)}").split("=")[1].split("-")
        body = self.data[int(first) : int(last) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def test_a_signed_link_loads_and_a_refused_one_shows_no_secret():
    pytest.importorskip("aiohttp")
    file = io.BytesIO()
    Run(1).checkpoint.save(file)
    handler = functools.partial(Ranges, file.getvalue())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            address = f"127.0.0.1:{server.server_port}/run"
            assert_holds(f"http://{address}?sig=dummy-signature", Run(1))
            url = f"http://me:dummy-password@{address}?sig=dummy-expired"
            error = failure("io", Run(2).checkpoint.load, url)
        finally:
            server.shutdown()
    text = "".join(traceback.format_exception(error))
    assert "403" in text and f"http://{address}" in text and "dummy" not in text


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("s3://id:12/cr+et@bucket/run", "s3://bucket/run"),
        ("s3://bucket/me@home/run?versionId=3", "s3://bucket/me@home/run?versionId=3"),
        ("https://token@host:8/a@b?sig=x&y=z", "https://host:8/a@b"),
        ("ftp://me:pass @word@host:21/run", "ftp://me@host:21/run"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        ("zip://run::sftp://me:word@host/runs.zip", "zip://run::sftp://me@host/runs.zip"),
    ],
)
def test_a_name_is_its_url_without_credentials(url, name):
    assert without_credentials(url) == name
