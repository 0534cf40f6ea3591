"""Drives a directory through random mishaps, beside a model of what it must hold."""

import math
import os
import random
import resource
import shutil
import signal
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import optstate
import pytest
import torch

pytest_plugins = ["store_fixtures"]

FACTOR = int(os.environ.get("OPTSTATE_SOAK", "1"))


class Disk:
    url, options, local = "run", None, None
    takes_empty_files_when_full = True

    def __init__(self):
        shutil.rmtree(self.url, ignore_errors=True)

    def names(self):
        return set(os.listdir(self.url))

    def spoil(self, name):
        Path(self.url, name).write_bytes(b"OPTSTATE and no more")

    @contextmanager
    def full(self):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Tiered(Disk):
    """Each save goes through a node that is lost before any resume, so only the copies count."""

    local = "node"


class Bucket:
    local = None
    takes_empty_files_when_full = False

    def __init__(self, store):
        self.store, self.url, self.options = store, store.url, store.options

    def names(self):
        return set(self.store.objects())

    def spoil(self, name):
        self.store.client.pipe_file(f"{self.store.folder}/{name}", b"OPTSTATE and no more")

    @contextmanager
    def full(self):
        self.store.proxy.spoil("put", (403, "QuotaExceeded", "Full"), key="step-", times=100)
        yield
        self.store.proxy.heal()


@dataclass
class Saved:
    step: int
    mark: float
    run: int
    name: str
    is_healthy: bool
    score: float
    is_damaged: bool = False
    is_aside: bool = False
    is_for_good: bool = False
    best_of: int = 0


class Model:
    def __init__(self, place, seed):
        self.place, self.random = place, random.Random(seed)
        self.saved, self.step, self.marks, self.runs, self.went_back = [], 0, 0, 0, None
        self.directory = None
        self.restart(resumes=True)

    def current(self):
        """By step. A later checkpoint of a step hides an earlier one."""
        return dict(sorted({each.step: each for each in self.saved if not each.is_aside}.items()))

    def sound(self):
        return [each for each in self.current().values() if each.is_healthy and not each.is_damaged]

    def open(self):
        return optstate.CheckpointDirectory(
            self.place.url, storage_options=self.place.options, local=self.place.local, **self.keep
        )

    def lose_node(self):
        for step in Path("node").glob("*/step-*"):
            shutil.rmtree(step)

    def restart(self, resumes):
        if self.directory:
            self.directory.close()
        self.lose_node()
        choice = self.random.choice
        self.keep = {
            "keep_last": choice([1, 2, 3]),
            "keep_every": choice([0, 0, 7]),
            "keep_best": choice([0, 1, 2]),
        }
        self.net = torch.nn.Linear(4000, 1, bias=False)
        self.checkpoint = optstate.Checkpoint(model=self.net)
        self.directory = self.open()
        self.runs += 1
        self.run, self.went_back, self.passed_over = self.runs, None, set()
        self.step = max(self.current(), default=0)
        if resumes:
            self.resume()

    def resume(self):
        self.lose_node()
        if self.saved and not self.sound():
            with pytest.raises(optstate.Error):
                self.directory.resume(self.checkpoint)
            return
        resumed = self.directory.resume(self.checkpoint)
        self.went_back = None
        if not self.saved:
            assert not resumed
            return
        expected = self.sound()[-1]
        assert (resumed.step, self.net.weight[0, 0].item()) == (expected.step, expected.mark)
        assert set(resumed.skipped) == {step for step in self.current() if step > expected.step}
        self.step, self.run = expected.step, expected.run
        self.passed_over |= {self.current()[step].mark for step in resumed.skipped}

    def go_back(self):
        if not self.sound():
            return
        self.lose_node()
        target = self.random.choice(self.sound())
        self.directory.resume(self.checkpoint, step=target.step)
        assert self.net.weight[0, 0].item() == target.mark
        self.step, self.run, self.went_back = target.step, target.run, target.step

    def prepare(self, is_healthy=True, sets_aside=True):
        self.marks += 1
        self.net.weight.data.fill_(self.marks)
        if not is_healthy:
            self.net.weight.data[0, self.random.randrange(1, 4000)] = math.nan
        if self.went_back is not None and sets_aside:
            for each in self.saved:
                each.is_aside |= each.step > self.went_back
            self.went_back = None
        return self.step + self.random.randint(1, 3)

    def save(self, is_healthy=True):
        self.step, score = self.prepare(is_healthy), self.random.random()
        self.random.choice([self.directory.save, self.directory.save_async])(
            self.step, self.checkpoint, score=score
        )
        self.directory.wait()
        name = os.path.basename(self.directory.path_of(self.step))
        for each in self.saved:
            assert each.name != name or each.is_damaged or not each.is_healthy
        self.saved = [each for each in self.saved if each.name != name]
        self.saved.append(Saved(self.step, self.marks, self.run, name, is_healthy, score))
        self.check_what_stays()

    def check_what_stays(self):
        # A writer knows only of the damage that its resume has met.
        own = [each for each in self.current().values() if each.run == self.run and each.is_healthy]
        own = [each for each in own if each.mark not in self.passed_over]
        best = sorted(own, key=lambda each: each.score)[: self.keep["keep_best"]]
        for each in own:
            every = self.keep["keep_every"]
            each.is_for_good |= every != 0 and each.step % every == 0
            if each.best_of <= self.keep["keep_best"]:
                each.best_of = self.keep["keep_best"] if each in best else 0
        recent = [each for each in own if each.step <= self.step][-self.keep["keep_last"] :]
        names = self.place.names()
        for each in self.saved:
            is_kept = each in recent or each.is_for_good or each.best_of or each.run != self.run
            if each.is_aside or (is_kept and not each.is_damaged) or each is self.saved[-1]:
                assert each.name in names, f"{each} was lost"
        self.saved = [each for each in self.saved if each.name in names]
        assert self.directory.steps() == list(self.current())
        own = [each for each in self.current().values() if each.run == self.run]
        assert sum(not each.is_healthy for each in own) <= 3

    def go_bad(self):
        for _ in range(self.random.randint(1, 5)):
            self.save(is_healthy=False)

    def fill_up(self):
        step = self.prepare(sets_aside=self.place.takes_empty_files_when_full)
        with self.place.full(), pytest.raises(optstate.Error):
            self.directory.save(step, self.checkpoint)

    def kill(self):
        self.directory.close()
        if not (child := os.fork()):
            with suppress(BaseException), self.open() as directory:
                step = max(directory.steps(), default=0) + 1
                die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
                directory.save(step, self.checkpoint, progress=die)
            os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        self.restart(resumes=True)

    def damage(self):
        if self.current():
            victim = self.random.choice(list(self.current().values())[-2:])
            self.place.spoil(victim.name)
            victim.is_damaged = True
            self.restart(resumes=True)

    def play(self, count):
        moves = [self.save] * 8 + [self.go_bad, self.fill_up, self.kill, self.damage, self.go_back]
        moves += [self.resume, lambda: self.restart(True), lambda: self.restart(False)]
        for _ in range(count):
            self.random.choice(moves)()
        self.restart(resumes=True)
        self.directory.close()


def play(place, seed, count):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        Model(place, seed).play(count)


@pytest.mark.parametrize("seed", range(10 * FACTOR))
def test_a_directory_on_disk_resumes_its_newest_healthy_step_and_loses_no_kept_one(seed):
    play(Disk(), seed, 60)


@pytest.mark.parametrize("seed", range(3 * FACTOR))
def test_the_durable_copies_of_a_local_tier_follow_the_same_rules(seed):
    play(Tiered(), seed, 60)


@pytest.mark.parametrize("seed", range(FACTOR))
def test_a_directory_in_s3_resumes_its_newest_healthy_step_and_loses_no_kept_one(minio_store, seed):
    play(Bucket(minio_store), seed, 40)
