"""What a directory must do in a store that is slow, unreliable or very full."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from store_fixtures import Run, failure

pytest_plugins = ["store_fixtures"]


def bytes_of(run):
    file = io.BytesIO()
    run.checkpoint.save(file)
    return file.getvalue()


def test_a_save_that_arrives_after_a_takeover_never_wins(minio_store):
    store = minio_store
    with store.directory() as old:
        old.save(100, (first := Run(1)).checkpoint)
        store.proxy.spoil("put", "drop", key="step-000000900", times=100)
        failure("io", old.save, 900, first.train(1).checkpoint)
    store.proxy.heal()
    with store.directory() as new:
        assert new.resume((second := Run(2)).checkpoint).step == 100
        store.client.pipe_file(f"{store.folder}/step-000000900.optstate", bytes_of(first))
        assert new.resume(second.checkpoint).step == 100
        new.save(200, second.train(1).checkpoint)
    assert store.directory(read_only=True).resume(Run(3).checkpoint).step == 200


def test_bytes_that_were_spoiled_on_their_way_are_read_again(minio_store):
    store, run = minio_store, Run(1, size=100_000)
    with store.directory() as directory:
        for step in (100, 200):
            directory.save(step, run.train(1).checkpoint)
        name = f"{store.folder}/step-000000200.optstate"
        sound = store.client.cat_file(name)
        store.client.pipe_file(name, sound[:100] + b"?" + sound[101:])
        is_opening = lambda request: request.operation == "head" and "0200" in request.key  # noqa: E731

        def mend_after_two_looks(request):
            if is_opening(request) and sum(map(is_opening, store.proxy.requests)) == 3:
                store.client.pipe_file(name, sound)

        store.proxy.requests.clear()
        store.proxy.quirk = mend_after_two_looks
        assert directory.resume((target := Run(2, size=100_000)).checkpoint).step == 200
    target.assert_equals(run)


def test_a_reader_with_a_mistyped_path_is_refused(minio_store):
    reader = minio_store.directory(read_only=True)
    assert "no such directory" in str(failure("io", reader.resume, Run(1).checkpoint))


@pytest.mark.filterwarnings("ignore:optstate")
@pytest.mark.parametrize("ending", ["", "/manifest.optstate"])
def test_requests_do_not_grow_with_the_checkpoints_that_are_there(minio_store, ending):
    store, run, counts = minio_store, Run(1), []
    data = bytes_of(run)
    for steps in (range(20), range(20, 120)):
        names = [f"{store.folder}/step-{step:09}.optstate{ending}" for step in steps]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: store.client.pipe_file(name, data), names))
        store.proxy.requests.clear()
        with store.directory(keep_best=1) as directory:
            directory.save(1000, run.checkpoint, score=1)
            counts.append(sum(".optstate-lock" not in each.key for each in store.proxy.requests))
            assert len(directory.steps()) == steps.stop + 1
            directory.remove(1000)
    assert counts[1] <= counts[0]
