"""When a save is due."""

import os
import signal
import time
from pathlib import Path

import optstate
import pytest
import torch.distributed as dist
from processes import alone, on_ranks
from tiers.job import Job, directory, rank


def on_all(**options):
    return optstate.CheckpointDirectory("run", ranks=optstate.Ranks(), **options)


def test_steps_and_seconds_make_a_save_due_and_a_save_restarts_the_clock():
    with optstate.CheckpointDirectory("run", every_steps=4) as run:
        assert [step for step in range(1, 10) if run.due(step)] == [4, 8]
    with optstate.CheckpointDirectory("run", every_seconds=0.5) as run:
        time.sleep(0.5)
        assert [run.due(1), run.due(1), run.due(2), run.preempted] == [True, True, False, False]
        time.sleep(0.5)
        run.save(2, Job().checkpoint)
        assert not run.due(3)
    with optstate.CheckpointDirectory("run") as run, pytest.raises(optstate.Error, match="none of"):
        run.due(1)


def test_a_signal_is_kept_for_the_next_step_and_its_old_handler_runs_and_returns():
    def train():
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
        with optstate.CheckpointDirectory("run", on_signals=[signal.SIGUSR1, signal.SIGINT]) as run:
            assert not run.due(1)
            signal.raise_signal(signal.SIGUSR1)
            assert heard == [True]
            assert not run.preempted  # Or a loop would end here, without its save.
            assert [run.due(2), run.preempted, run.due(3)] == [True, True, False]
            signal.raise_signal(signal.SIGINT)
            assert run.due(4)
        assert run.preempted
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    alone(train)


def test_one_ranks_signal_stops_all_at_one_step_which_becomes_durable():
    def train():
        job, run = Job(), directory("abc", durable_every=0, on_signals=[signal.SIGTERM])
        while not run.preempted:
            job.train()
            if (job.step, rank()) == (3, 2):
                os.kill(os.getpid(), signal.SIGTERM)
            if run.due(job.step):
                run.save(job.step, job.checkpoint)
        run.wait()
        return job.step, run.steps()

    (step, steps), *others = on_ranks(3, train)
    assert step in (3, 4)
    assert [(step, steps)] * 2 == others == [(step, [step])] * 2


def test_ranks_at_their_own_pace_get_the_same_answers_also_after_going_back():
    def ask():
        with on_all(every_seconds=0.03, every_steps=50) as run:
            answers = []
            for step in [*range(1, 101), *range(1, 101)]:
                time.sleep(0.001 * (1 + rank()))
                answers.append(run.due(step))
                if answers[-1]:
                    dist.barrier()  # As a save would.
            return answers

    first, *others = on_ranks(3, ask)
    assert others == [first] * 2
    assert min(sum(first[:100]), sum(first[100:])) > 2


def test_an_ordinary_step_waits_for_no_rank():
    def ask():
        with on_all(every_seconds=3600, every_steps=500, on_signals=[signal.SIGTERM]) as run:
            while rank() == 1 and not Path("done").exists():
                time.sleep(0.01)
            due = [step for step in range(1, 1001) if run.due(step)]
            Path("done").touch()
            return due

    assert on_ranks(2, ask, timeout=60) == [[500, 1000]] * 2
