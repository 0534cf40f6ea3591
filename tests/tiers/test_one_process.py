"""The local tier of one process, and its way to a store that may be slow or gone."""

import math
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import fsspec
import optstate
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from processes import Killed, alone, die
from tiers.job import Job, directory, local_files, local_steps, spoil, wipe

pytestmark = pytest.mark.filterwarnings("error:optstate")


@pytest.fixture(params=["disk", "tmpfs"])
def node(request):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if request.param == "tmpfs" else ".") as name:
        yield name


class Store(MemoryFileSystem):
    protocol = "moody"
    is_open, is_broken = threading.Event(), False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("moody://"))

    def __getattribute__(self, name):
        if name in ("ls", "info", "_open", "pipe_file"):
            assert Store.is_open.wait(60)
            if Store.is_broken:
                raise ConnectionError("the store is down")
        return super().__getattribute__(name)


@pytest.fixture
def url(tmp_path):
    fsspec.register_implementation("moody", Store, clobber=True)
    Store.is_open.set()
    Store.is_broken = False
    return f"moody://{tmp_path.name}"


def crash_after(action, **options):
    def train():
        job, run = Job(), directory(**{"durable_every": 0, **options})
        action(job, run)
        run.wait()
        die()

    with pytest.raises(Killed):
        alone(train)


def resumed(**options):
    job = Job()
    with directory(**options) as run:
        return run.resume(job.checkpoint).step, job.digest()


def test_two_files_serve_a_whole_run_and_close_makes_the_last_step_durable(node):
    job, files = Job(), set()
    with directory([node], durable_every=0) as run:
        for _ in range(9):
            digests = job.train(run, save=("save", "save_async")[job.step % 2])
            run.wait()
            # An open file keeps its number from being given to a new one.
            files |= {os.open(file, os.O_RDONLY) for file in local_files(node)}
        assert (local_steps(node), run.steps()) == ([8, 9], [])
    assert len({os.fstat(file).st_ino for file in files}) == 2
    for file in files:
        os.close(file)
    fresh = Job()
    fresh.checkpoint.load("run/step-000000009.optstate")
    assert fresh.digest() == digests[9]


def test_a_state_that_grows_and_shrinks_fits_its_reused_files(node):
    state = {}
    checkpoint = optstate.Checkpoint(state=state)
    with directory([node], durable_every=0) as run:
        for step, size in enumerate([10, 3_000_000, 700_000, 10, 3_000_001, 5, 10]):
            state["values"] = saved = torch.arange(size) + step
            run.save(step, checkpoint)
            state["values"] = None
            assert run.resume(checkpoint).step == step
            assert state["values"].equal(saved)


def test_later_saves_change_neither_mapped_tensors_nor_a_hard_link(node):
    job, other = Job(), Job()
    with directory([node], durable_every=0) as run:
        job.train(run)
        os.link(*local_files(node, 1), f"{node}/linked")
        run.resume(other.checkpoint, mode="map")
        before = other.digest()
        job.train(run, 5)
        run.resume(other.checkpoint, mode="map")
        weights = other.optimizer.state_dict()["state"][0]["exp_avg"]
        expected = weights.clone()
        job.train(run, 9)
    assert weights.equal(expected)
    other.checkpoint.load(f"{node}/linked")
    assert other.digest() == before


def test_a_full_folder_says_so_and_keeps_the_older_step(node):
    def train():
        job = Job()
        with directory([node], durable_every=0) as run:
            digests = job.train(run)
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
            with pytest.raises(optstate.Error, match="local folder is too full for another"):
                job.train(run)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert (run.resume(job.checkpoint).step, job.digest()) == (1, digests[1])

    alone(train)


def test_a_slow_store_stalls_no_save_and_the_tier_stays_bounded(url):
    job = Job()
    with directory(path=url, keep_last=1, keep_every=7) as run:
        run.resume(job.checkpoint)
        job.train(run)
        Store.is_open.clear()
        with pytest.warns(UserWarning, match="have fallen behind"):
            job.train(run, 20)
        assert len(local_steps("a")) <= 6
        Store.is_open.set()
        run.wait()
        assert run.steps() == [7, 14, 20]


def test_a_store_that_is_down_is_reported_and_tried_again_unasked(url):
    job = Job()
    with directory(path=url, durable_every=2) as run:
        job.train(run)
        Store.is_broken = True
        digests = job.train(run, 2)
        for _ in range(2):
            with pytest.raises(optstate.Error, match="cannot copy step 2 to .*store is down"):
                run.wait()
        with pytest.warns(UserWarning, match="cannot copy step 2.*tried again"):
            job.train(run)
        Store.is_broken = False
        for _ in range(600):
            if run.steps():
                break
            time.sleep(0.05)
        fresh = Job()
        fresh.checkpoint.load(run.path_of(2))
        assert fresh.digest() == digests[2]


def test_a_process_whose_last_step_got_no_copy_does_not_end_well(url):
    def train():
        run = directory(path=url, durable_every=0)
        Job().train(run)
        Store.is_broken = True
        del run
        return optstate._core.has_unreported_failures()

    assert alone(train)


def test_a_child_of_multiprocessing_that_never_closes_still_copies_its_last_step():
    def train():
        held.append(directory(durable_every=0))
        Job().train(held[0], 2)

    held, child = [], multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    assert optstate.CheckpointDirectory("run", read_only=True).steps() == [2]


def test_a_damaged_record_is_named_and_loses_no_local_step():
    crash_after(lambda job, run: job.train(run, 3))
    record = Path("run/optstate-record")
    sound = record.read_bytes()
    record.write_bytes(sound[:-1])
    with pytest.raises(optstate.Error, match="optstate-record is damaged"):
        resumed()
    record.write_bytes(sound)
    assert resumed()[0] == 3


def test_nodes_that_are_all_new_before_the_first_copy_get_a_warning():
    crash_after(lambda job, run: job.train(run, 3))
    shutil.rmtree("a")
    with pytest.warns(UserWarning, match="no step on any node, so the run starts afresh"):
        assert resumed()[0] is None


def test_a_restart_without_local_does_not_pass_over_the_local_steps_in_silence():
    crash_after(lambda job, run: job.train(run, 3))
    with (
        optstate.CheckpointDirectory("run") as run,
        pytest.raises(optstate.Error, match="its steps are on the nodes"),
    ):
        run.resume(Job().checkpoint)
    assert resumed()[0] == 3  # Closing makes it durable.
    with (
        optstate.CheckpointDirectory("run") as run,
        pytest.warns(UserWarning, match="resumed step 3, but the last run saved with local"),
    ):
        run.resume(Job().checkpoint)


@pytest.mark.parametrize(
    "options", [{"local": ""}, {"durable_every": 1e3}, {"on_signals": ["SIGTERM"]}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} is"):
        optstate.CheckpointDirectory("run", **options)


def test_the_steps_of_another_run_are_not_taken():
    crash_after(lambda job, run: job.train(run, 3))
    assert resumed(path="other")[0] is None
    assert local_steps("a") == [2, 3]
    shutil.rmtree("run")
    with pytest.warns(UserWarning, match="only steps of another run.*starts afresh"):
        assert resumed()[0] is None


def test_a_branch_that_was_rolled_back_is_not_taken_from_a_node_that_returns():
    crash_after(lambda job, run: job.train(run, 5), durable_every=2)
    shutil.copytree("a", "before")
    crash_after(lambda job, run: (run.resume(job.checkpoint, step=2), job.train(run)))
    wipe("a")
    shutil.move("before", "a")
    with pytest.warns(UserWarning, match="abandoned branch, so step 2 came"):
        assert resumed()[0] == 2


def test_a_writer_without_the_tier_leaves_its_steps_behind():
    crash_after(lambda job, run: job.train(run, 7), durable_every=4)
    job = Job()
    with optstate.CheckpointDirectory("run") as plain:
        with pytest.warns(UserWarning, match="the next save gives them up"):
            plain.resume(job.checkpoint)
        job.train(plain)
    with pytest.warns(UserWarning, match="abandoned branch"):
        assert resumed()[0] == 5


def test_an_unhealthy_step_displaces_no_healthy_one_in_either_tier():
    job = Job()
    with directory(durable_every=0) as run:
        digests = job.train(run, 2)
        job.model[0].weight.data[0, 0] = math.nan
        job.train(run, 6)
    for _ in range(2):
        with pytest.warns(UserWarning, match="passed over step [56].*not finite|no step on any"):
            assert resumed() == (2, digests[2])
        wipe("a")


def test_damage_with_no_other_copy_is_refused_every_time():
    crash_after(lambda job, run: job.train(run))
    spoil(*local_files("a"))
    for _ in range(2):
        with pytest.raises(optstate.Error, match="no step can be loaded"):
            resumed()


def test_a_copy_that_a_crash_cut_short_is_made_up_for():
    crash_after(lambda job, run: job.train(run, 5))
    job = Job()
    with directory(durable_every=4) as run:
        run.resume(job.checkpoint)
        job.train(run)
        run.wait()
        assert run.steps() == [5]


def test_a_resume_alone_rewrites_no_durable_copy():
    with directory() as run:
        Job().train(run)
    before = Path("run/step-000000001.optstate").stat()
    assert resumed()[0] == 1
    assert Path("run/step-000000001.optstate").stat().st_mtime_ns == before.st_mtime_ns


def test_scored_steps_become_durable_and_remove_clears_both_tiers():
    job = Job()
    with directory(durable_every=0, keep_last=1, keep_best=1) as run:
        for score in (0.9, None, 0.2, None, 0.5, None):
            job.train()
            run.save(job.step, job.checkpoint, score=score)
            run.wait()
        assert run.scores() == {3: 0.2, 5: 0.5}
        with pytest.raises(optstate.Error, match="it has the later step 6"):
            run.save(5, job.checkpoint)
        run.remove(6)
        run.remove(5)
        assert not {5, 6} & {*local_steps("a"), *run.steps()}


def test_a_handler_that_saves_inside_a_save_loses_neither():
    job = Job()
    with directory(durable_every=0) as run:
        job.train(run, 2)
        calls = iter([lambda: run.save(4, job.checkpoint)])
        run.save(3, job.checkpoint, progress=lambda *_: next(calls, lambda: None)() or True)
        assert run.resume(job.checkpoint, step=3).step == 3
        assert run.resume(job.checkpoint).step == 4


def test_a_forked_child_is_refused_and_leaves_the_tier_alone():
    job, held = Job(), [directory(on_signals=[signal.SIGTERM])]
    job.train(held[0])
    held[0].wait()

    def child():
        with pytest.raises(optstate.Error, match="belongs to the parent"):
            job.train(held[0])
        held.pop().close()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(10)

    with pytest.raises(Killed, match="SIGTERM"):
        alone(child)
    job.train(held[0])
    held.pop().close()
    assert resumed()[0] == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"replicas": -1}, "0 or more"),
        ({"read_only": True}, "takes no local"),
        ({"nodes": ["s3://bucket/x"]}, "URL"),
        ({"nodes": ["/dev/null/x"]}, "local folder /dev/null/x.*not a directory"),
        ({"on_signals": [signal.SIGKILL]}, "on_signals has 9"),
        ({"every_seconds": math.nan}, "0 or more"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(optstate.Error, match=cause):
        directory(**options)


def test_compressed_steps_reuse_files_of_other_sizes_and_resume_from_either_tier(node):
    job = Job(width=300)
    with optstate.CheckpointDirectory("run", local=node) as run:
        job.train(run, until=3)
        plain = local_files(node, 3)[0].stat().st_size
    with optstate.CheckpointDirectory("run", local=node, compress=True) as run:
        run.resume(job.checkpoint)
        digests = job.train(run, until=8)
        assert local_files(node, 8)[0].stat().st_size < 0.9 * plain
    for warns in (nullcontext(), pytest.warns(UserWarning, match="came from its durable copy")):
        fresh = Job(width=300)
        with warns, optstate.CheckpointDirectory("run", local=node) as run:
            assert run.resume(fresh.checkpoint).step == 8
        assert fresh.digest() == digests[8]
        wipe(*Path(node).iterdir())
