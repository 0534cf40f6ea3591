"""Ranks with folders of their own lose them, and resume as an unbroken run goes on."""

import functools
import shutil
from contextlib import suppress
from pathlib import Path

import optstate
import pytest
import torch
from conftest import optstate as command
from processes import Killed, die, on_ranks, with_warnings
from tiers.job import Job, directory, local_files, local_steps, rank, spoil, wipe

LAST = 8


@functools.cache
def unbroken(size, wrap):
    return on_ranks(size, lambda: Job(wrap).train(until=LAST))


def crash_at(step, nodes, wrap="fsdp", save="save", **options):
    def train():
        job, run = Job(wrap), directory(nodes, **{"durable_every": 4, **options})
        run.resume(job.checkpoint)
        job.train(run, step, save)
        run.wait()
        die()

    with pytest.raises(Killed):
        on_ranks(len(nodes), train)


def resume(nodes, wrap="fsdp", **options):
    """Checks that training goes on bit for bit. Returns the step and rank 0's warnings."""

    def train():
        job, run = Job(wrap), directory(nodes, **options)
        step = run.resume(job.checkpoint).step
        return (step, {step: job.digest(), **job.train(until=LAST)}), keep.append(run)

    keep = []  # The process ends before it would close the directory.
    results = on_ranks(len(nodes), with_warnings(train))
    for (((step, digests), _), _), expected in zip(
        results, unbroken(len(nodes), wrap), strict=True
    ):
        assert digests == {each: expected[each] for each in range(step, LAST + 1)}
    return step, results[0][1]


@pytest.mark.parametrize(("wrap", "save"), [("fsdp", "save"), ("ddp", "save_async")])
def test_nodes_are_lost_one_after_another_and_no_step_is(wrap, save):
    crash_at(6, "abcd", wrap, save)
    assert [local_steps(node)[-2:] for node in "abcd"] == [[5, 6]] * 4
    assert [len(local_files(node, 6)) for node in "abcd"] == [2] * 4
    for lost in "ba":  # Node b held the only replica of rank 0.
        wipe(lost)
        assert resume("abcd", wrap) == (6, [])


def test_ranks_that_moved_find_their_files_and_a_shared_folder_is_no_replica():
    crash_at(6, "aabb")
    assert [[file.name[5] for file in local_files(node, 6)] for node in "ab"] == [[*"0123"]] * 2
    wipe("a")
    assert resume("cbdc") == (6, [])
    crash_at(LAST, "cbdc")
    assert max(len(local_steps(node)) for node in "bcd") <= 3


def test_damage_is_mended_from_a_replica_and_else_costs_one_step():
    crash_at(6, "abc")
    spoil(*local_files("b", 6, "rank-1.*"))
    spoil(*local_files("a", 6, "manifest"), at=70)
    assert resume("abc") == (6, [])
    spoil(*local_files("c", 6, "rank-1.*"))
    wipe("b")
    step, (warning,) = resume("abc")
    assert step == 5
    assert "passed over step 6: no node has a sound file of rank 1" in warning


def test_two_replicas_outlast_two_nodes_and_the_durable_copy_all():
    crash_at(6, "abc", replicas=2)
    wipe("a", "b")
    assert resume("abc", replicas=2) == (6, [])
    wipe(*"abc")
    step, (warning,) = resume("abc")
    assert step == 4
    assert "has no step on any node, so step 4 came from its durable copy" in warning


def test_other_ranks_take_the_durable_copy_and_the_steps_that_they_left_never_return():
    crash_at(7, "abc")

    def alone():
        job = Job()
        job.checkpoint.global_generators = False
        with directory("a", durable_every=0) as run:
            resumed = run.resume(job.checkpoint)
            job.train(run)
        return resumed.step, sorted(resumed.skipped)

    (((step, skipped), warnings),) = on_ranks(1, with_warnings(alone))
    assert (step, skipped[-2:]) == (4, [6, 7])
    assert any("saved by 3 ranks, and cannot be loaded without ranks" in w for w in warnings)

    def again():
        job = Job()
        job.checkpoint.global_generators = False
        with directory("abc") as run:
            return run.resume(job.checkpoint).step

    assert local_steps("b")[-1] == local_steps("c")[-1] == 7  # Between them they have all of it.
    assert [step for step, _ in on_ranks(3, with_warnings(again))] == [5] * 3


def test_a_run_whose_local_steps_are_out_of_reach_does_not_start_afresh():
    crash_at(3, "abc")
    wipe("a", "b")
    with pytest.raises(optstate.Error, match="no node has a sound file of rank 0(.|\n)*delete"):
        resume("abc")


def test_durable_copies_are_ordinary_checkpoints_and_one_rank_can_ask_for_the_last():
    def train():
        job = Job()
        plain = optstate.CheckpointDirectory("plain", ranks=optstate.Ranks())
        run = directory("ab", durable_every=2, keep_last=2)
        job.train(run, 5)
        plain.save(5, job.checkpoint)
        run.wait()
        assert run.steps() == [2, 4]
        torch.distributed.barrier()
        if rank() == 1:
            run.close()
        torch.distributed.barrier()
        assert optstate.CheckpointDirectory("run", read_only=True).steps() == [4, 5]
        run.close()

    on_ranks(2, train)
    name = "step-000000005.optstate"
    assert command("diff", f"plain/{name}", f"run/{name}") == "no differences\n"


def test_a_file_that_rots_before_its_durable_copy_is_taken_from_the_replica():
    def train():
        job = Job()
        with directory("ab", durable_every=0) as run:
            job.train(run, 3)
            if rank() == 1:
                spoil(*local_files("b", 3, "rank-1.*"))

    on_ranks(2, train)
    wipe("a", "b")
    assert resume("ab")[0] == 3


def test_a_save_that_fails_on_one_node_fails_on_all_and_later_ones_work():
    def train():
        job = Job()
        with directory("ab", durable_every=0) as run:
            job.train(run, 2)
            if rank() == 1:
                shutil.move("b", "away")
            with pytest.raises(optstate.Error, match=r"local folder \S+ is missing.*on rank 1"):
                job.train(run)
            if rank() == 1:
                shutil.move("away", "b")
            assert run.resume(job.checkpoint).step == 2
            job.train(run, 4)

    on_ranks(2, train)
    assert resume("ab") == (4, [])


def test_a_rank_that_fails_leaves_at_once_and_its_step_stays_on_the_nodes():
    def train():
        job = Job()
        with suppress(ZeroDivisionError), directory("ab", durable_every=0) as run:
            job.train(run, 2)
            raise ZeroDivisionError

    on_ranks(2, train)
    assert not list(Path("run").glob("step-*"))
    assert resume("ab") == (2, [])


def test_too_few_nodes_for_the_replicas_warn_and_ranks_must_agree_on_the_options():
    def train():
        with pytest.raises(optstate.Error, match="different options.*durable_every=1.*=2"):
            directory("ab", durable_every=1 + rank())
        with directory("aa", replicas=1) as run:
            Job().train(run)

    ((_, (warning,)), _) = on_ranks(2, with_warnings(train))
    assert "1 local folder, so a save gets 0 replicas and not 1" in warning
