"""What holds in every store: real ones, and stand-ins. conformance_test.cpp has C++'s own."""

import gc
import sys
from dataclasses import dataclass

import optstate
import pytest
import torch
from optstate import _core
from optstate._api.paths import located
from store_fixtures import LARGE, MIB, Run, failure

fsspec = pytest.importorskip("fsspec")
from stand_ins import FILESYSTEMS, GATEWAYS, Bucket  # noqa: E402

pytest_plugins = ["store_fixtures"]

S3 = ["SeaweedFS", "MinIO", *GATEWAYS]
ALL = ["disk", "memory", "dir", *FILESYSTEMS, *S3]
NEVER_REPLACE = ["Hdfs", "Smb"]
REPLACE = [name for name in ALL if name not in NEVER_REPLACE]


def among(names):
    return pytest.mark.parametrize("place", names, indirect=True)


@dataclass
class Place:
    """An empty folder."""

    url: str
    options: dict | None = None
    store: object = None

    def save(self, run, **options):
        run.checkpoint.save(f"{self.url}/run", storage_options=self.options, **options)

    def assert_holds(self, expected, name="run"):
        target = Run(99, size=len(expected.model["w"]))
        target.checkpoint.load(f"{self.url}/{name}", storage_options=self.options)
        target.assert_equals(expected)

    def directory(self, **options):
        return optstate.CheckpointDirectory(self.url, storage_options=self.options, **options)

    def names(self, inside=""):
        """Hidden ones too, as another client sees them."""
        options = self.store.client.storage_options if self.store else {}
        client, path = fsspec.core.url_to_fs(self.url + inside, **options)
        client.invalidate_cache()
        return sorted(each["name"].rpartition("/")[2] for each in client.ls(path, detail=True))

    def steps(self):
        return [name for name in self.names() if "step-" in name and name.endswith(".optstate")]


@pytest.fixture(params=ALL)
def place(request, tmp_path, monkeypatch):
    kind = request.param
    if kind in S3:
        store = request.getfixturevalue("store" if kind == "SeaweedFS" else "minio_store")
        store.proxy.quirk = GATEWAYS.get(kind)
        return Place(store.url, store.options, store)
    if kind == "disk":
        return Place(str(tmp_path))
    if kind in FILESYSTEMS:
        backend, kind = FILESYSTEMS[kind], FILESYSTEMS[kind].protocol
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, kind, backend)
        monkeypatch.setattr(Bucket, "objects", {"bucket/other": b""})
        backend.clear_instance_cache()
    monkeypatch.setitem(fsspec.config.conf, "dir", {"path": tmp_path, "target_protocol": "file"})
    return Place(f"{kind}://bucket/{tmp_path.name}[1]")  # Brackets are no pattern.


@among([name for name in REPLACE if name != "disk"])
def test_a_storage_keeps_each_contract(place):
    name, storage = located(place.url, place.options)
    _core.check_storage(storage, name)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_directory_rotates_and_resumes(place, ranks, is_sharded):
    source, target = Run(1), Run(2)
    with place.directory(keep_last=1, ranks=ranks if is_sharded else None) as directory:
        assert not directory.resume(source.checkpoint)
        for step in (1, 2, 3):
            directory.save_async(step, source.train(1).checkpoint)
    with place.directory() as directory:
        assert directory.steps() == [3]
        assert directory.resume(target.checkpoint).step == 3
    target.train(2).assert_equals(source.train(2))
    if place.store is None:  # SeaweedFS goes on listing an emptied folder.
        assert place.steps() == ["step-000000003.optstate"]


@among(REPLACE)
def test_a_sharded_checkpoint_is_replaced_but_never_hidden_by_one_file(place, ranks):
    for seed in (1, 2):
        place.save(Run(seed), ranks=ranks)
    assert len(place.names("/run")) == 2
    assert "it is a directory" in str(failure("io", place.save, Run(3)))
    place.assert_holds(Run(2))


@among(NEVER_REPLACE)
@pytest.mark.parametrize("form", ["one file", "sharded", "dcp"])
def test_a_store_that_cannot_replace_a_file_refuses_and_keeps_the_old(place, ranks, form):
    options = {"one file": {}, "sharded": {"ranks": ranks}, "dcp": {"format": "dcp"}}[form]
    place.save(Run(1), **options)
    error = failure("unsupported", place.save, Run(2), **options)
    assert f"{place.url}/run" in str(error) and "save to a new name" in str(error)
    place.assert_holds(Run(1))
    assert not [name for name in Bucket.objects if name.endswith(".upload")]


def test_a_cancelled_save_leaves_the_old_checkpoint_and_nothing_else(place):
    place.save(Run(1))
    failure("cancelled", place.save, Run(2, size=LARGE), progress=lambda done, _: done < 9 * MIB)
    gc.collect()  # A file that is collected closes itself, which could publish it.
    place.assert_holds(Run(1))
    assert place.names() == ["run"]
    assert place.store is None or place.store.uploads() == []


@among([name for name in ALL if name != "disk"])
def test_the_slower_of_two_writers_is_refused_and_its_bytes_are_removed(place):
    name, storage = located(f"{place.url}/run", place.options)
    sink = storage.create(name, 1)
    sink.write(0, memoryview(b"x"))
    place.save(Run(1))
    assert place.names() == ["run"]
    failure("busy", sink.publish)
    sink.discard()
    place.assert_holds(Run(1))


@among(["memory", "dir", "Bucket", "Hub"])
def test_a_file_that_is_replaced_during_a_load_by_one_of_its_size_is_refused(place):
    def replace_once(done, total):
        for seed in seeds:
            place.save(Run(seed, size=LARGE), format="safetensors")

    place.save(Run(1, size=LARGE), format="safetensors")
    seeds, target = iter([2]), Run(3, size=LARGE)
    options = {"progress": replace_once, "max_threads": 1}
    failure("busy", target.checkpoint.load, f"{place.url}/run", **options)
    target.assert_equals(Run(3, size=LARGE))


@among(["Hub"])
@pytest.mark.parametrize("format", ["optstate", "torch"])
def test_a_larger_file_takes_no_more_questions_and_only_its_own_bytes(place, format):
    def questions(count):
        tree = {str(i): torch.zeros(MIB) for i in range(count)}
        optstate.write(f"{place.url}/run", tree, format=format)
        Bucket.requests.clear()
        optstate.read(f"{place.url}/run")
        assert sum(size for kind, size in Bucket.requests if kind == "get") < count * 4.2 * MIB
        return [kind for kind, _ in Bucket.requests].count("list")

    assert questions(12) == questions(2) <= 4


@among(["Bucket", "Zonal"])
@pytest.mark.parametrize("kept", ["nothing", "half"])
def test_a_step_that_the_store_did_not_keep_removes_no_older_one(place, kept, monkeypatch):
    class Lossy(dict):
        def __setitem__(self, name, data):
            if "step-000000002" not in name:
                super().__setitem__(name, data)
            elif kept == "half" or not data:
                super().__setitem__(name, data[: len(data) // 2])

    monkeypatch.setattr(Bucket, "objects", Lossy(Bucket.objects))
    with place.directory(keep_last=1) as directory:
        directory.save(1, Run(1).checkpoint)
        assert "the store" in str(failure("io", directory.save, 2, Run(2).checkpoint))
    place.assert_holds(Run(1), "step-000000001.optstate")


@among(["Bucket", "AzureWithToken"])
def test_a_missing_bucket_is_no_empty_directory(place):
    url = place.url.replace("bucket", "absent", 1)
    assert "bucket absent" in str(failure("io", optstate.CheckpointDirectory, url))


@among(S3)
def test_the_parts_of_killed_saves_are_removed_and_no_others(place):
    others = ["best/step-000000001.optstate", "logs.tar", "run.copy"]
    ours = ["step-000000001.optstate", "step-000000002.optstate/rank-0.0123456789abcdef.optstate"]
    for name in ["run", *others, *ours]:
        place.store.begin_upload(name)
    place.directory().close()
    place.save(Run(1))
    assert place.store.uploads() == others


@among(["Ceph"])
def test_an_overwrite_stays_conditional_where_etags_have_no_quotes(place):
    store = place.store
    store.save(Run(1))
    store.proxy.spoil("put", lambda request: store.save_elsewhere(Run(2)))
    failure("busy", store.save, Run(3))
    store.assert_holds(Run(2))
