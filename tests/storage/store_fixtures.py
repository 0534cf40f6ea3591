"""Fixtures for the tests of object stores, and a small trainer. PYTEST_DONT_REWRITE"""

import io
import os
import secrets
import shutil

import optstate
import pytest
import torch
from common import assert_same

MIB = 1 << 20
# With 12 bytes of weights and state for each, so four parts.
LARGE = 2_200_000


class Run:
    def __init__(self, seed, steps=1, size=10):
        generator = torch.Generator().manual_seed(seed)
        self.model = torch.nn.ParameterDict({"w": torch.randn(size, generator=generator)})
        self.optimizer = torch.optim.AdamW(self.model.named_parameters(), lr=0.1 / seed)
        self.checkpoint = optstate.Checkpoint().add("model", self.model)
        self.checkpoint.add("optimizer", self.optimizer)
        self.train(steps)

    def train(self, steps):
        for _ in range(steps):
            self.model["w"].grad = self.model["w"].detach().square()
            self.optimizer.step()
        return self

    def state(self):
        return [dict(self.model.state_dict()), self.optimizer.state_dict()]

    def assert_equals(self, other):
        assert_same(self.state(), other.state())


def failure(code, action, *arguments, **options):
    with pytest.raises(optstate.Error) as caught:
        action(*arguments, **options)
    assert caught.value.code == code, caught.value
    return caught.value


class Store:
    """A folder of a test's own. `options` lead through the proxy, and `client` goes past it."""

    def __init__(self, proxy):
        from storage.s3_server import options_for, s3fs

        self.proxy = proxy
        self.folder = f"bucket/{secrets.token_hex(4)}"
        self.url = f"s3://{self.folder}"
        self.file = f"{self.url}/run.optstate"
        self.options = options_for(proxy.server_port)
        self.configure(retries=0)
        self.client = s3fs.S3FileSystem(**options_for(proxy.target), use_listings_cache=False)

    def configure(self, retries, **more):
        self.options["config_kwargs"] = {"retries": {"max_attempts": retries}, **more}

    def save(self, run, **options):
        run.checkpoint.save(self.file, **{"storage_options": self.options, **options})

    def save_elsewhere(self, run, **options):
        """As another process would. Saves of one process to one name wait for each other."""
        file = io.BytesIO()
        run.checkpoint.save(file, **options)
        self.client.pipe_file(self.file, file.getvalue())

    def load(self, run, **options):
        return run.checkpoint.load(self.file, **{"storage_options": self.options, **options})

    def assert_holds(self, expected):
        self.proxy.heal()
        run = Run(99, steps=0, size=len(expected.model["w"]))
        self.load(run)
        run.assert_equals(expected)

    def directory(self, **options):
        return optstate.CheckpointDirectory(self.url, storage_options=self.options, **options)

    def objects(self):
        return [key.removeprefix(self.folder + "/") for key in self.client.find(self.folder)]

    def begin_upload(self, name):
        """As a writer that is then killed."""
        key = f"{self.folder.removeprefix('bucket/')}/{name}"
        self.client.call_s3("create_multipart_upload", Bucket="bucket", Key=key)

    def uploads(self):
        prefix = self.folder.removeprefix("bucket/") + "/"
        answer = self.client.call_s3("list_multipart_uploads", Bucket="bucket")
        keys = sorted(upload["Key"] for upload in answer.get("Uploads", ()))
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    pytest.importorskip("s3fs")
    if shutil.which("minio") is None:
        pytest.skip("MinIO is not installed")
    from storage.s3_server import minio

    folder = tmp_path_factory.mktemp("minio")
    with minio(folder) as port:
        yield port
    shutil.rmtree(folder)


def _store_on(server, request):
    port = request.getfixturevalue({"SeaweedFS": "s3_port", "MinIO": "minio_port"}[server])
    from storage.s3_server import Proxy

    with Proxy(port) as proxy:
        yield Store(proxy)


@pytest.fixture
def store(request):
    """On SeaweedFS, except where `./dev stores` repeats a file's tests."""
    yield from _store_on(os.environ.get("OPTSTATE_S3_SERVER", "SeaweedFS"), request)


@pytest.fixture
def minio_store(request):
    yield from _store_on("MinIO", request)


@pytest.fixture(params=["SeaweedFS", "MinIO"])
def each_store(request):
    yield from _store_on(request.param, request)
