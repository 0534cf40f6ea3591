"""What a directory keeps, what it passes over, and when it may start afresh."""

import json
import math
import os
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import optstate
import pytest
import torch
from conftest import optstate as command
from conftest import run as execute
from conftest import torchrun
from optstate import CheckpointDirectory

pytestmark = pytest.mark.filterwarnings("error:optstate")


class Run:
    def __init__(self, dtype=torch.float32):
        self.model = torch.nn.Linear(70, 70, dtype=dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.model(torch.ones(70, dtype=dtype)).abs().sum().backward()
        self.optimizer.step()
        self.checkpoint = optstate.Checkpoint(model=self.model, optimizer=self.optimizer)

    def save(self, steps, **options):
        with CheckpointDirectory("run", **options) as directory:
            for step in steps:
                directory.save(step, self.checkpoint, score=abs(step - 35))
            return directory.steps()

    def resume(self, **options):
        with CheckpointDirectory("run") as directory:
            return directory.resume(self.checkpoint, **options)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double, torch.complex64])
@pytest.mark.parametrize("in_state", [False, True])
def test_a_run_that_went_bad_keeps_and_resumes_its_last_healthy_steps(dtype, value, in_state):
    run = Run(dtype)
    run.model.weight.data.zero_()
    run.model.bias.data.fill_(torch.finfo(dtype).max)
    run.save([1, 2, 3])
    bad = run.optimizer.state[run.model.bias]["exp_avg"] if in_state else run.model.bias.data
    bad[-1] = value
    assert run.save(range(4, 12), keep_every=5) == [1, 2, 3, 4, 10, 11]
    with pytest.warns(match="resumed step 3, and passed over step .*not finite"):
        resumed = run.resume()
    assert (resumed.step, list(resumed.skipped)) == (3, [11, 10, 4])
    assert run.model.bias.isfinite().all()
    assert run.resume(step=10).step == 10


@pytest.mark.parametrize("options", [{}, {"overlap": True}])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_background_and_sharded_saves_have_a_health(ranks, is_sharded, options):
    run = Run()
    with CheckpointDirectory("run", keep_last=1, ranks=ranks if is_sharded else None) as directory:
        directory.save_async(1, run.checkpoint, **options)
        directory.wait()
        run.model.weight.data[3, 3] = math.nan
        directory.save_async(2, run.checkpoint, **options)
        with pytest.warns(match="not finite"):
            assert directory.resume(run.checkpoint).step == 1


def test_one_rank_s_shard_spoils_the_health_for_all():
    assert torchrun(2, Path(__file__).with_name("keeping_worker.py")).count("rank passed") == 2


def test_masks_and_best_losses_are_healthy():
    run = Run()
    run.model.bias.data[:5] = -math.inf
    run.model.register_buffer("mask", torch.full((9,), -math.inf))
    run.model.limit = torch.nn.Parameter(torch.full((9,), math.inf), requires_grad=False)
    run.model.weight.grad = torch.full((70, 70), math.inf)
    run.checkpoint.add("progress", {"best": math.inf, "losses": torch.full((9,), math.nan)})
    assert run.save(range(6)) == [3, 4, 5]
    assert run.resume().step == 5


def test_naming_a_step_accepts_its_infinities():
    run = Run()
    run.model.bias.data[0] = math.inf
    run.save([1])
    with pytest.raises(optstate.Error, match="(?s)no checkpoint is healthy.*name a step"):
        run.resume()
    with CheckpointDirectory("run") as directory:
        directory.resume(run.checkpoint, step=1)
        directory.save(2, run.checkpoint)
    assert run.resume().step == 2


def test_a_step_that_is_saved_again_with_nan_hides_nothing():
    run = Run()
    run.save([1])
    run.model.bias.data[0] = math.nan
    assert run.save([1, 1, 1]) == [1]
    assert len(list(Path("run").glob("*.optstate"))) == 2
    assert optstate.read("run/step-000000001.2.optstate")["model"]["bias"][0].isnan()
    assert run.resume().step == 1
    assert run.model.bias.isfinite().all()


def test_what_was_kept_stays_under_other_options_until_it_is_removed():
    assert Run().save(range(5, 101, 5), keep_every=50, keep_best=1) == [35, 50, 90, 95, 100]
    (run := Run()).resume()
    assert run.save(range(101, 106)) == [35, 50, 100, 103, 104, 105]
    with CheckpointDirectory("run") as directory:
        for step in (35, 105):
            directory.remove(step)
        with pytest.raises(optstate.Error, match="cannot remove step 35 .*no such step"):
            directory.remove(35)
        directory.save(104, run.checkpoint)
        assert directory.steps() == [50, 100, 103, 104]


def test_a_step_that_is_saved_again_with_no_score_keeps_its_score():
    run = Run()
    with CheckpointDirectory("run", keep_last=1, keep_best=1) as directory:
        for step, score in [(1, 0.1), (1, None), (2, 0.5), (3, 0.5)]:
            directory.save(step, run.checkpoint, score=score)
        assert directory.scores() == {1: 0.1, 3: 0.5}


def test_a_resume_warns_of_a_newer_step_that_is_gone():
    (run := Run()).save([1, 2])
    os.remove("run/step-000000002.optstate")
    with pytest.warns(match="step 2 was saved in .*, and is gone"):
        assert run.resume().step == 1


def test_a_restart_with_the_same_options_leaves_nothing_behind():
    for step in range(5, 61, 5):
        (run := Run()).resume()
        steps = run.save([step], keep_last=1, keep_best=1)
    assert steps == [35, 60]


def test_another_run_neither_removes_nor_overwrites_the_first():
    Run().save([1, 2, 3])
    before = {path: path.read_bytes() for path in Path("run").glob("step-*")}
    with pytest.warns(match="checkpoints that this run did not resume from"):
        assert Run().save(range(3, 9)) == [1, 2, 3, 6, 7, 8]
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("is_damaged", [False, True])
def test_checkpoints_that_no_record_accounts_for_stay(is_damaged):
    Run().save([1, 2, 3])
    record = Path("run/optstate-record")
    record.write_bytes(record.read_bytes()[:99]) if is_damaged else record.unlink()
    (run := Run()).resume()
    with pytest.warns(match="damaged record" if is_damaged else "did not resume"):
        assert run.save(range(4, 9)) == [1, 2, 3, 6, 7, 8]


def test_a_return_to_a_step_that_was_set_aside_survives_a_failed_save():
    run = Run()
    with CheckpointDirectory("run") as directory:
        run_to = lambda *steps: [directory.save(step, run.checkpoint) for step in steps]  # noqa: E731
        run_to(1, 2, 3)
        directory.resume(run.checkpoint, step=1)
        run_to(2, 5, 6, 7)
        directory.resume(run.checkpoint, step=3)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            with pytest.raises(optstate.Error):
                run_to(4)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.resume().step == 3
    assert run.save(range(8, 13)) == [3, 10, 11, 12]


@pytest.mark.parametrize(
    "name", ["step-000000100.pt", "model_100.pth", "epoch=3-step=100.ckpt", 'it"s 100.pt']
)
def test_the_refusal_beside_other_checkpoints_shows_the_lines_that_carry_the_run_over(name):
    old, run = Run(), Run()
    os.mkdir("run")
    torch.save({}, "run/epoch-20.pt")
    old.checkpoint.save(f"run/{name}")
    with CheckpointDirectory("run") as directory:
        with pytest.raises(optstate.Error, match="2 checkpoints") as refusal:
            directory.resume(run.checkpoint)
        for line in str(refusal.value).splitlines()[-2:]:
            exec(line.strip(), {"checkpoint": run.checkpoint, "directory": directory})
    assert (fresh := Run()).resume().step == 100
    assert fresh.model.weight.equal(old.model.weight)


def test_weights_data_and_logs_are_no_sign_of_a_run():
    os.makedirs("run/logs")
    for name in ("resnet50.pt", "train_000.bin", "model-00001-of-00002.safetensors", "step5.txt"):
        torch.save(Run().model.state_dict(), f"run/{name}")
    torch.save(torch.ones(3), "run/sample_100.pt")
    assert not Run().resume()
    Run().checkpoint.save("run/model.pt")
    with pytest.raises(optstate.Error, match=r"model\.pt"):
        Run().resume()


def test_shards_without_a_manifest_are_a_sign_unless_their_save_was_killed(ranks):
    run = Run()
    if not (child := os.fork()):
        die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        CheckpointDirectory("run", ranks=ranks).save(9, run.checkpoint, progress=die)
    os.waitpid(child, 0)
    assert list(run.resume().skipped) == [9]
    assert run.save([5], ranks=ranks) == [5]
    assert [path.name for path in Path("run").glob("step-*")] == ["step-000000005.optstate"]
    os.remove("run/step-000000005.optstate/manifest.optstate")
    with pytest.raises(optstate.Error, match=r"(?s)no manifest.*remove\(5\)"):
        run.resume()
    with CheckpointDirectory("run") as directory:
        directory.remove(5)
    assert not run.resume()


def test_checkpoints_that_are_gone_or_set_aside_are_a_sign():
    (run := Run()).save([1])
    Path("run/step-000000001.optstate.set-aside").touch()
    with pytest.raises(optstate.Error, match="(?s)set aside.*such as 1"):
        run.resume()
    for path in Path("run").glob("step-*"):
        path.unlink()
    with pytest.raises(optstate.Error, match="(?s)is gone.*optstate-record"):
        run.resume()


def test_a_step_that_one_process_saved_can_be_saved_again_with_ranks(ranks):
    run = Run()
    run.save([10], keep_every=10)
    with CheckpointDirectory("run", ranks=ranks) as directory:
        directory.save(directory.resume(run.checkpoint).step, run.checkpoint)
        assert list(Path("run").glob("step-*")) == [directory.path_of(10).relative_to(Path.cwd())]
    assert run.save(range(11, 16), ranks=ranks) == [10, 13, 14, 15]


JOB = """
import multiprocessing, optstate, resource, sys, torch

def job():
    global directory
    directory = optstate.CheckpointDirectory("run")
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    directory.save_async(1, optstate.Checkpoint(model=torch.nn.Linear(300, 300)))
"""
IN_CHILD = """
child = multiprocessing.get_context("fork").Process(target=job)
child.start()
child.join()
sys.exit(child.exitcode)
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("job()", 1), ("job(); sys.exit(7)", 7), (IN_CHILD, 1)]
)
def test_a_job_whose_last_background_save_failed_does_not_end_with_status_0(ending, status):
    assert "save failed" in execute(sys.executable, "-c", JOB + ending, status=status)


def test_the_command_shows_and_verifies_a_whole_directory():
    run = Run()
    run.save([10, 35, 40, 41], keep_last=1, keep_every=10, keep_best=1)
    assert command("verify", "run").count(": ok") == 4
    run.model.bias.data[0] = math.nan
    run.save([42], keep_last=1)
    shutil.copy("run/step-000000010.optstate", "run/step-000000005.optstate")
    os.truncate("run/step-000000040.optstate", 5000)
    rows = json.loads(command("inspect", "--json", "run"))["checkpoints"]
    assert [(row["step"], row["score"], row["health"], row["kept"]) for row in rows] == [
        (5, 25, "unknown", "until removed"),
        (10, 25, "healthy", "for good"),
        (35, 0, "healthy", "among the best"),
        (40, None, "damaged", "for good"),
        (41, 6, "healthy", "while recent"),
        (42, 7, "not finite", "while recent"),
    ]
    assert re.search(r"\n +42 +[\d.]+ kB +7 +not finite +while recent", command("inspect", "run"))
    assert re.search("(?s)0040.*truncated.*0042.*not finite", command("verify", "run", status=1))
