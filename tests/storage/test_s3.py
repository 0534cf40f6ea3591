"""Checkpoints in a real S3 server, whose requests a proxy spoils."""

import io
import itertools
import json
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

import optstate
import pytest
import torch
from common import assert_same, train, trained
from conftest import ROOT, run
from optstate._storage import s3_lease
from optstate._storage.s3_upload import part_size_for
from store_fixtures import LARGE, MIB, Run, failure

pytest_plugins = ["store_fixtures"]

RECORD = "optstate-record"
DENIED = (403, "AccessDenied", "Access Denied")
SIZES = pytest.mark.parametrize(("size", "commit"), [(10, "put"), (LARGE, "complete")])


@pytest.mark.parametrize("suffix", ["optstate", "pt", "safetensors"])
def test_training_continues_exactly_from_each_format(store, suffix):
    url = f"{store.url}/a b+ü%20[1]*.{suffix}"
    params, optimizer = trained()
    optstate.save(url, optimizer, storage_options=store.options)
    assert store.objects() == [f"a b+ü%20[1]*.{suffix}"]
    other_params, other = trained(steps=1, lr=0.5)
    optstate.load(url, other, storage_options=store.options)
    for name, param in params.items():
        other_params[name].data.copy_(param)
    train(optimizer, params, 2)
    train(other, other_params, 2)
    assert_same(other_params, params)
    assert os.listdir() == []


def test_pytorch_reads_what_is_saved_and_the_reverse(store):
    source = Run(1, size=LARGE)
    source.checkpoint.save(f"{store.url}/ours.pt", storage_options=store.options)
    theirs = torch.load(io.BytesIO(store.client.cat_file(f"{store.folder}/ours.pt")))
    assert_same(theirs["model"]["w"], source.model["w"].detach())
    with store.client.open(store.file, "wb") as file:
        torch.save(theirs, file)
    store.assert_holds(source)


def test_dcp_is_written_and_read(store):
    store.save(Run(1), format="dcp")
    assert "run.optstate/.metadata" in store.objects()
    store.assert_holds(Run(1))


@pytest.mark.parametrize("mode", ["automatic", "direct", "in_place"])
def test_a_background_save_of_many_parts_loads_in_each_mode(store, mode):
    source, target = Run(1, size=LARGE), Run(2, size=LARGE)
    pending = source.checkpoint.save_async(store.file, storage_options=store.options)
    source.train(2)
    pending.wait()
    assert len(store.proxy.seen("part")) == 4
    store.load(target, mode=mode)
    target.train(2).assert_equals(source)


def test_map_is_refused(store):
    store.save(Run(1))
    assert "map" in str(failure("unsupported", store.load, Run(2), mode="map"))


def test_parts_and_ranges_travel_at_the_same_time(store):
    def meeting():
        barrier = threading.Barrier(2, timeout=10)

        def wait(request):
            barrier.wait()

        return barrier, wait

    parts, wait = meeting()
    store.proxy.spoil("part", wait, times=2)
    store.save(Run(1, size=LARGE))
    ranges, wait = meeting()

    def wait_if_large(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if last - first > 4 * MIB and next(large, False):
            wait(request)

    large = iter([True, True])
    store.proxy.spoil("get", wait_if_large, times=100)
    store.load(Run(2, size=LARGE))
    assert not parts.broken and not ranges.broken and not next(large, False)


def test_many_small_tensors_take_as_few_requests_as_their_bytes_need(store):
    params = {f"p{i}": torch.randn(256, requires_grad=True) for i in range(5000)}
    optimizer = torch.optim.AdamW(params.items())
    train(optimizer, params, 1)
    optstate.save(store.file, optimizer, storage_options=store.options)
    parts = math.ceil(store.client.size(store.file) / (8 * MIB))
    assert len(store.proxy.seen("part")) == parts == 2
    other = torch.optim.AdamW(params.items())
    optstate.load(store.file, other, storage_options=store.options)
    assert_same(other.state_dict(), optimizer.state_dict())
    assert len(store.proxy.seen("get")) <= parts + 4


def test_parts_keep_within_the_limits_of_s3():
    for size in (0, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40):
        assert 5 * MIB <= part_size_for(size) <= 5 << 30
        assert size <= 10_000 * part_size_for(size)
    failure("limit", part_size_for, 50 << 40)


@pytest.mark.parametrize(
    "fault", ["drop", "lose answer", (500, "InternalError", "again"), (503, "SlowDown", "wait")]
)
def test_requests_that_fail_once_are_tried_again(store, fault):
    store.configure(retries=4)
    for operation in ("head", "begin", "part", "complete", "get"):
        store.proxy.spoil(operation, fault)
    source, target = Run(1, size=LARGE), Run(2, size=LARGE)
    store.save(source)
    store.load(target)
    target.assert_equals(source)
    assert store.uploads() == []


@pytest.mark.parametrize("has_tls", [False, True])
@pytest.mark.parametrize("fault", ["hang up", (503, "SlowDown", ""), (400, "IncompleteBody", "")])
def test_a_part_is_sent_whole_when_it_is_sent_again(store, fault, has_tls, tmp_path):
    if has_tls:  # The client then reads and frames a body in another way.
        store.options |= store.proxy.use_tls(tmp_path)
    store.configure(retries=3 if fault == "hang up" else 0)
    store.proxy.spoil("part", fault, times=3)
    store.save(Run(1, size=LARGE))
    store.assert_holds(Run(1, size=LARGE))


def test_answers_that_break_off_are_resumed_but_not_for_ever(store):
    store.save(Run(1, size=LARGE))
    target = Run(2, size=LARGE)
    store.proxy.spoil("get", "cut answer", times=1000)
    failure("io", store.load, target)
    target.assert_equals(Run(2, size=LARGE))
    store.proxy.heal()
    store.proxy.spoil("get", "cut answer", times=2)
    store.proxy.spoil("get", "cut answer", after=2, times=3)
    store.load(target)
    target.assert_equals(Run(1, size=LARGE))


@SIZES
def test_a_save_knows_its_own_object_after_a_lost_answer(store, size, commit):
    store.save(Run(1, size=size))
    store.configure(retries=4, read_timeout=2)
    store.proxy.spoil(commit, "lose answer")
    store.save(Run(2, size=size))
    store.assert_holds(Run(2, size=size))


@pytest.mark.parametrize("operation", ["begin", "part", "complete"])
def test_a_failed_upload_leaves_the_old_checkpoint_and_no_parts(store, operation):
    store.save(Run(1))
    store.proxy.spoil(operation, DENIED, after=operation == "part", times=100)
    error = failure("io", store.save, Run(2, size=LARGE))
    assert store.file in str(error)
    assert "AccessDenied" in str(error)
    assert "check the key" in str(error)
    assert store.uploads() == []
    store.assert_holds(Run(1))


def test_a_killed_upload_leaves_the_old_checkpoint_and_the_next_save_removes_its_parts(store):
    store.save(Run(1))
    store.begin_upload("run.optstate.copy")
    new = Run(2, size=LARGE)
    child = multiprocessing.get_context("fork").Process(target=store.save, args=[new])
    store.proxy.spoil("part", lambda request: child.kill(), after=2)
    child.start()
    child.join()
    assert store.uploads() == ["run.optstate", "run.optstate.copy"]
    store.assert_holds(Run(1))
    store.save(Run(3))
    assert store.uploads() == ["run.optstate.copy"]


@pytest.mark.parametrize("how", ["cancel", "Ctrl-C"])
def test_a_save_stops_while_the_store_is_silent(store, how):
    store.save(Run(1))
    arrived, over = threading.Event(), threading.Event()
    answered = []

    def stall(request):
        if how == "Ctrl-C" and next(first, False):
            os.kill(os.getpid(), signal.SIGINT)
        arrived.set()
        answered.append(over.wait(10))
        return "drop"

    first = iter([True])
    store.proxy.spoil("part", stall, times=100)
    new = Run(2, size=LARGE)
    if how == "cancel":
        pending = new.checkpoint.save_async(store.file, storage_options=store.options)
        arrived.wait()
        pending.cancel()
        failure("cancelled", pending.wait)
    else:
        with pytest.raises(KeyboardInterrupt):
            store.save(new)
    assert answered == []
    over.set()
    assert store.uploads() == []
    store.assert_holds(Run(1))


@pytest.mark.parametrize("exists", [False, True])
@SIZES
def test_the_slower_of_two_writers_is_refused(store, size, commit, exists):
    if exists:
        store.save(Run(1))
    store.proxy.spoil(commit, lambda request: store.save_elsewhere(Run(2)))
    failure("busy", store.save, Run(3, size=size))
    assert store.uploads() == []
    store.assert_holds(Run(2))


@pytest.mark.parametrize(
    ("headers", "refusal"),
    [
        ({"If-Match", "If-None-Match"}, (501, "NotImplemented", "no conditions")),
        ({"If-Match"}, (412, "PreconditionFailed", "no ETag ever matches")),
    ],
)
def test_a_store_without_conditional_writes_still_takes_checkpoints(store, headers, refusal):
    store.proxy.quirk = lambda request: headers & request.headers.keys() and refusal
    store.directory().close()
    for seed in (1, 2):
        store.save(Run(seed))
    assert ".optstate-lock" not in store.objects()
    store.assert_holds(Run(2))


@SIZES
def test_a_save_that_a_gateway_swallows_fails_and_removes_no_older_step(store, size, commit):
    with store.directory(keep_last=1) as directory:
        directory.save(1, Run(1).checkpoint)
        store.proxy.spoil(commit, b"<Done/>", key="step-000000002.optstate")
        error = failure("io", directory.save, 2, Run(2, size=size).checkpoint)
        assert "does not hold it" in str(error)
        assert directory.steps() == [1] and store.uploads() == []


@pytest.mark.parametrize("page", [b"", b"<html><body>Back soon</body></html>"])
def test_an_answer_that_is_no_listing_is_no_empty_directory(store, page):
    with store.directory() as directory:
        directory.save(1, Run(1).checkpoint)
        store.proxy.spoil("list", page, times=100)
        assert "no listing" in str(failure("io", directory.resume, Run(2).checkpoint))


def test_an_upload_that_meets_silence_is_sent_again_but_not_for_ever(store, monkeypatch):
    store.configure(retries=0, read_timeout=2)
    store.proxy.silences = iter([True])
    store.save(Run(1))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    store.proxy.silences = itertools.repeat(True)
    assert "silent for 4 seconds" in str(failure("io", store.save, Run(2)))
    store.configure(retries=0)
    store.assert_holds(Run(1))


def test_a_save_makes_a_fixed_number_of_requests_besides_its_parts(store):
    for most in (7, 5):  # A new name takes a look for the bucket, and one for a folder.
        store.proxy.requests.clear()
        store.save(Run(1))
        assert len(store.proxy.requests) == most


@pytest.mark.parametrize("change", ["replace", "shorten", "remove"])
def test_an_object_that_changes_during_a_load_is_never_mixed(store, change):
    def save(run):
        store.save_elsewhere(run, format="safetensors")

    def interfere(request):
        if change == "remove":
            store.client.rm_file(store.file)
        else:
            save(Run(2, size=LARGE if change == "replace" else 10))

    save(Run(1, size=LARGE))
    store.proxy.spoil("get", interfere, after=2)
    target = Run(3, size=LARGE)
    failure("busy", store.load, target)
    target.assert_equals(Run(3, size=LARGE))


def test_a_bucket_with_versions_gives_the_version_that_was_opened_or_named(store):
    store.client.mkdir("versions")
    store.client.make_bucket_versioned("versions")
    store.file = "s3://versions/run.optstate"
    store.save(Run(1))
    first = store.client.call_s3("head_object", Bucket="versions", Key="run.optstate")["VersionId"]
    store.proxy.spoil("get", lambda request: store.save(Run(2)))
    target = Run(3)
    store.load(target, storage_options={**store.options, "version_aware": True})
    target.assert_equals(Run(1))
    store.assert_holds(Run(2))
    store.file += f"?versionId={first}"
    store.assert_holds(Run(1))
    failure("usage", store.save, Run(3))


@pytest.mark.parametrize("trouble", ["unreachable", "wrong secret", "no bucket", "failing"])
def test_a_store_in_trouble_never_looks_empty(store, trouble):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if trouble == "unreachable":
            store.options["endpoint_url"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        elif trouble == "wrong secret":
            store.options["secret"] = "another-dummy"
        elif trouble == "no bucket":
            store.url = store.file = "s3://absent/run"
        else:
            store.proxy.spoil("any", (500, "InternalError", "broken"), times=1000)
        for read_only in (False, True):
            assert store.url in str(failure("io", store.directory, read_only=read_only))
        failure("io", store.save, Run(1))
        assert "it does not exist" not in str(failure("io", store.load, Run(1)))
    assert not store.client.exists("absent")


def test_a_resume_does_not_fall_back_to_an_older_step_when_reads_fail(store):
    with store.directory() as directory:
        for step in (1, 2):
            directory.save(step, Run(step).checkpoint)
        for operation, key in (("get", "step-000000002"), ("head", "step-000000002"), ("list", "")):
            store.proxy.spoil(operation, DENIED, key=key, times=100)
            failure("io", directory.resume, Run(3).checkpoint)
            store.proxy.heal()


def test_credentials_appear_in_no_message_and_no_object(store):
    store.options["token"] = "dummy/session+token"
    hidden = [store.options[name] for name in ("key", "secret", "token")]
    store.proxy.spoil("any", lambda r: (403, "InvalidToken", f"{hidden} {r.headers}"), times=100)
    errors = [failure("io", store.directory, read_only=True), failure("io", store.save, Run(1))]
    assert "InvalidToken" in str(errors[0])
    store.file = f"s3://{hidden[0]}:{hidden[1]}/more@bucket/run.optstate"
    errors.append(failure("usage", store.save, Run(1)))
    texts = [repr(e.problems) + "".join(traceback.format_exception(e)) for e in errors]
    assert all(e.__context__ is None or hidden[1] not in str(e.__context__) for e in errors)
    store.proxy.heal()
    del store.options["token"]
    with store.directory() as directory:
        directory.save(1, Run(1).checkpoint)
        texts += [str(store.client.cat_file(f"{store.folder}/{key}")) for key in store.objects()]
    assert len(texts) == 6
    assert not [secret for secret in hidden for text in texts if secret in text]


def test_a_directory_rotates_and_resumes_past_damage(store):
    source = Run(1)
    with store.directory(keep_last=2) as directory:
        assert not directory.resume(source.checkpoint)
        reader = store.directory(read_only=True)
        for step in range(2, 6):
            directory.save_async(step, source.train(1).checkpoint)
        directory.wait()
        assert reader.steps() == [4, 5]
        assert directory.path_of(5) == f"{store.url}/step-000000005.optstate"
    assert store.objects() == [RECORD, "step-000000004.optstate", "step-000000005.optstate"]
    store.client.pipe_file(reader.path_of(5), store.client.cat_file(reader.path_of(5))[:-9])
    target = Run(2)
    resumed = reader.resume(target.checkpoint)
    assert (resumed.step, list(resumed.skipped)) == (4, [5])
    target.train(1).assert_equals(source)


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(s3_lease, "BEAT_SECONDS", 1)


def test_a_directory_takes_one_writer_until_that_is_killed(store, quick_beats):
    context = multiprocessing.get_context("fork")
    opened = context.Event()

    def write():
        with store.directory():
            opened.set()
            signal.pause()

    child = context.Process(target=write)
    child.start()
    try:
        assert opened.wait(60)
        assert f"process {child.pid}" in str(failure("busy", store.directory))
    finally:
        child.kill()
        child.join()
    store.proxy.requests.clear()
    with store.directory():
        assert len(store.proxy.seen("get")) == 1  # It did not wait for the lease to run out.
        failure("busy", store.directory)
    assert store.objects() == []


def test_a_writer_that_was_cut_off_loses_its_directory_and_changes_nothing(
    store, quick_beats, monkeypatch
):
    old = store.directory(keep_last=1)
    old.save(1, Run(1).checkpoint)
    store.proxy.spoil("any", DENIED, times=1000)
    # The second writer is on another host, and reaches the store.
    monkeypatch.setattr(s3_lease, "_process_space", lambda: "elsewhere")
    monkeypatch.setattr(s3_lease, "_held_here", set())
    options = store.client.storage_options
    with optstate.CheckpointDirectory(store.url, storage_options=options) as new:
        store.proxy.heal()
        failure("busy", old.save, 2, Run(2).checkpoint)
        old.close()
        assert store.objects() == [".optstate-lock", RECORD, "step-000000001.optstate"]
        new.save(2, Run(3).checkpoint)


def test_a_lease_survives_a_lost_answer(store):
    store.proxy.spoil("put", "lose answer", key=".optstate-lock")
    with store.directory() as directory:
        directory.save(1, Run(1).checkpoint)
    assert store.objects() == [RECORD, "step-000000001.optstate"]


def test_a_forked_child_leaves_its_parent_s_lease_and_connections_alone(store):
    with store.directory() as directory:
        directory.save(1, Run(1).checkpoint)

        def use():
            assert directory.steps() == [1]
            directory.close()

        child = multiprocessing.get_context("fork").Process(target=use)
        child.start()
        child.join()
        assert child.exitcode == 0 and ".optstate-lock" in store.objects()
        directory.save(2, Run(2).checkpoint)


def run_program(program):
    tests = Path(__file__).parent
    path = os.pathsep.join([str(tests), str(tests.parent), *sys.path])
    return run(sys.executable, "-c", program, env={**os.environ, "PYTHONPATH": path}, timeout=120)


@pytest.mark.parametrize("owner", ["directory", "handle"])
def test_garbage_that_the_client_s_thread_collects_does_not_hang_it(store, owner):
    program = f"""
import gc, threading, optstate
from optstate._storage.loop import event_loop
from store_fixtures import LARGE, Run
run, options = Run(1, size=LARGE), {store.options}
def open_directory():
    return optstate.CheckpointDirectory({store.url!r}, storage_options=options)
gc.disable()
may_save = threading.Event()
wait = lambda *_: may_save.wait()
if {owner == "directory"}:
    cycle = [open_directory()]
else:
    cycle = [run.checkpoint.save_async({store.file!r}, storage_options=options, progress=wait)]
cycle.append(cycle)
del cycle
event_loop().call_soon_threadsafe(lambda: (gc.collect(), may_save.set()))
may_save.wait()
open_directory().save(1, run.checkpoint)
"""
    run_program(program)
    saved = ["run.optstate"] * (owner == "handle")
    assert store.objects() == [RECORD, *saved, "step-000000001.optstate"]


def test_saves_finish_while_the_interpreter_exits(store):
    # A host name makes the client use a thread pool, and Python stops those early.
    store.options["endpoint_url"] = f"http://localhost:{store.proxy.server_port}"
    program = f"""
import atexit, optstate
from store_fixtures import LARGE, Run
run, options = Run(1, size=LARGE), {store.options}
directory = optstate.CheckpointDirectory({store.url!r}, storage_options=options)
other = {{**options, "config_kwargs": {{}}}}
atexit.register(run.checkpoint.save_async, {store.file!r}, storage_options=other)
directory.save_async(1, run.checkpoint)
"""
    assert run_program(program) == ""
    assert store.objects() == [RECORD, "run.optstate", "step-000000001.optstate"]
    store.assert_holds(Run(1, size=LARGE))


def test_trees_are_written_and_read(store):
    tree = {"step": 3, "model": {"w": torch.randn(5)}}
    optstate.write(store.file, tree, storage_options=store.options)
    assert_same(optstate.read(store.file, storage_options=store.options), tree)
    assert optstate.read(store.file, key="step", storage_options=store.options) == 3


def test_scores_and_going_back_a_step_outlast_the_writer(store):
    with store.directory(keep_last=1, keep_best=1) as directory:
        for step, score in enumerate([3.0, 1.0, 2.0, 4.0]):
            directory.save(step, Run(step + 1).checkpoint, score=score)
    with store.directory() as directory:
        assert directory.scores() == {1: 1.0, 3: 4.0}
        directory.resume(Run(9).checkpoint, step=1)
        directory.save(3, Run(7).checkpoint)
        with pytest.raises(TypeError, match="storage_options"):
            directory.save(4, Run(7).checkpoint, storage_options=store.options)
    target = Run(9)
    assert store.directory(read_only=True).resume(target.checkpoint).step == 3
    target.assert_equals(Run(7))


def test_the_commands_take_urls(store):
    Run(1).checkpoint.save("local.pt")
    script = [sys.executable, "-c", "import _optstate_commands as c; c.optstate()"]
    path = os.pathsep.join([*sys.path, str(ROOT / "runtime/python")])
    environment = {**os.environ, "FSSPEC_S3": json.dumps(store.options), "PYTHONPATH": path}
    run(*script, "convert", "local.pt", store.file, env=environment)
    store.assert_holds(Run(1))
    output = run(sys.executable, "-m", "optstate", "verify", store.file, env=environment)
    assert "all checksums match" in output
