"""File objects, and the backends of fsspec that are only read."""

import functools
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
from conftest import run
from optstate._storage.credentials import without_credentials
from store_fixtures import LARGE, Run, failure

pytest.importorskip("fsspec")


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
        assert torch.load("run.pt").keys() == {"model", "optimizer", "optstate_random"}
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


@pytest.mark.parametrize("query", ["sig=dummy-expired", "dummy-token"])
def test_a_signed_link_loads_and_a_refused_one_shows_no_secret(query):
    pytest.importorskip("aiohttp")
    file = io.BytesIO()
    Run(1).checkpoint.save(file)
    handler = functools.partial(Ranges, file.getvalue())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            address = f"127.0.0.1:{server.server_port}/run"
            assert_holds(f"http://{address}?sig=dummy-signature", Run(1))
            url = f"http://me:dummy-password@{address}?{query}"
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
        ("http://host/run?token", "http://host/run"),
        ("s3://bucket/why?.pt", "s3://bucket/why?.pt"),
        ("ftp://me:pass @word@host:21/run", "ftp://me@host:21/run"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        ("zip://run::sftp://me:word@host/runs.zip", "zip://run::sftp://me@host/runs.zip"),
    ],
)
def test_a_name_is_its_url_without_credentials(url, name):
    assert without_credentials(url) == name
