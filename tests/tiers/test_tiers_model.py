"""Drives ranks through random mishaps, beside a model of which node holds which file."""

import math
import os
import random
import warnings
from dataclasses import dataclass, field

import optstate
import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from tiers.job import directory, local_files, local_steps, rank, spoil, wipe

FACTOR = int(os.environ.get("OPTSTATE_SOAK", "1"))
SIZE, NODES, EVERY = 3, "abcd", 4


@dataclass
class Saved:
    step: int
    mark: int
    is_healthy: bool
    copies: set = field(default_factory=set)  # The sound ones, each as its node and its rank.
    is_durable: bool = False
    is_left: bool = False  # Its branch was abandoned.
    is_aside: bool = False
    folder: str = ""


class Model:
    """Every rank plays the same moves."""

    def __init__(self, seed):
        self.random, self.saved, self.marks, self.run = random.Random(seed), [], 0, None
        self.nodes, self.replicas = "abc", 1
        self.own, self.shared = torch.nn.Parameter(torch.zeros(2000)), {"v": torch.zeros(2000)}
        model = torch.nn.ParameterDict({"own": self.own})
        self.checkpoint = optstate.Checkpoint(model=model, shared=self.shared)
        self.open()
        self.save()
        self.close()

    def on_first_rank(self, action):
        dist.barrier()
        if rank() == 0:
            action()
        dist.barrier()

    def open(self):
        options = {"replicas": self.replicas, "durable_every": EVERY, "keep_last": 1000}
        self.run = directory(self.nodes, **options)
        self.resume()

    def copies_of_a_save(self):
        ring = list(dict.fromkeys(self.nodes))
        return {
            (ring[(ring.index(node) + distance) % len(ring)], origin)
            for origin, node in enumerate(self.nodes)
            for distance in range(self.replicas + 1)
        }

    def is_local(self, each):
        found = {origin for node, origin in each.copies if node in self.nodes}
        return not each.is_left and len(found) == SIZE

    def loadable(self):
        usable = [each for each in self.saved if each.is_healthy and not each.is_aside]
        return [each for each in usable if each.is_durable or self.is_local(each)]

    def resume(self, wanted=None):
        resumed = self.run.resume(self.checkpoint, **({"step": wanted.step} if wanted else {}))
        self.went_back, self.standing, self.newest = wanted is not None, None, None
        if not self.saved:
            assert not resumed
            self.step, self.leaves, self.owes = 0, False, False
            return
        best = wanted or max(self.loadable(), key=lambda each: (each.step, each.mark))
        assert (resumed.step, self.shared["v"][0]) == (best.step, best.mark)
        assert self.own.equal(torch.full_like(self.own, best.mark * 10 + rank()))
        self.step, self.leaves = best.step, self.went_back or not self.is_local(best)
        self.standing = best if self.is_local(best) else None
        durable = max(each.step for each in self.saved if each.is_durable and not each.is_aside)
        self.owes = self.standing and (self.went_back or best.step // EVERY * EVERY > durable)
        # A resume makes up for missing replicas, but does not read those that are there.
        self.see_files(fresh=best if self.standing else None)

    def see_files(self, fresh=None):
        """Which older steps stay is the tier's choice."""
        dist.barrier()
        for each in self.saved:
            if each is fresh:
                each.copies |= self.copies_of_a_save() - self.rotten(each)
            each.copies = {copy for copy in each.copies if self.file_of(each, *copy)}
        dist.barrier()

    def rotten(self, each):
        places = [(node, origin) for node in NODES for origin in range(SIZE)]
        files = {place: self.file_of(each, *place) for place in places}
        return {place for place, file in files.items() if file and file.read_bytes()[:1] != b"O"}

    def file_of(self, each, node, origin):
        files = local_files(node, each.step, f"rank-{origin}.*")
        return next((file for file in files if file.parent.name == each.folder), None)

    def save(self, is_healthy=True):
        self.marks += 1
        for each in self.saved if self.leaves else ():
            each.is_left = True
            each.is_aside |= self.went_back and each.step > self.step
        if self.owes:
            self.standing.is_durable = True
        self.leaves = self.went_back = self.owes = False
        self.step += self.random.randint(1, 2)
        self.shared["v"].fill_(self.marks)
        self.own.data.fill_(self.marks * 10 + rank() if is_healthy or rank() else math.nan)
        self.random.choice([self.run.save, self.run.save_async])(self.step, self.checkpoint)
        self.run.wait()
        self.newest = Saved(self.step, self.marks, is_healthy, self.copies_of_a_save())
        folders = [file.parent.name for file in local_files(self.nodes[0], self.step)]
        self.newest.folder = max(folders, key=lambda name: int(name.split(".")[1]))
        self.saved.append(self.newest)
        self.standing = self.newest if is_healthy else self.standing
        if self.step % EVERY == 0:
            self.make_last_ones_durable()
        self.see_files()
        assert self.newest.copies == self.copies_of_a_save()
        assert self.standing is None or self.standing.is_left or self.is_local(self.standing)
        assert max(len(local_steps(node)) for node in self.nodes) <= 4
        dist.barrier()

    def make_last_ones_durable(self):
        for each in filter(None, (self.standing, self.newest)):
            each.is_durable |= not self.went_back

    def go_bad(self):
        for _ in range(self.random.randint(1, 3)):
            self.save(is_healthy=False)
        self.resume()

    def go_back(self):
        self.resume(self.random.choice(self.loadable()[-3:]))
        self.save()

    def close(self):
        self.make_last_ones_durable()
        self.run.close()
        self.restart()

    def crash(self):
        self.run.__exit__(RuntimeError, RuntimeError(), None)
        self.restart()

    def lose_nodes(self):
        lost = self.random.sample(NODES, self.random.choice([1, 1, 2, 4]))
        self.on_first_rank(lambda: wipe(*lost))

    def damage(self):
        victims = [(each, copy) for each in self.saved[-2:] for copy in sorted(each.copies)]
        for each, copy in self.random.sample(victims, min(len(victims), 2)):
            self.on_first_rank(lambda: spoil(self.file_of(each, *copy), at=0))  # noqa: B023
            each.copies.remove(copy)

    def move(self):
        self.nodes = "".join(self.random.choices(NODES, k=SIZE))
        self.replicas = self.random.randint(0, 2)

    def restart(self):
        self.random.choice([self.lose_nodes, self.damage, self.move, dist.barrier])()
        self.see_files()
        self.open()


def play(seed, count):
    warnings.simplefilter("ignore")
    model = Model(seed)
    moves = [model.save] * 6 + [model.crash] * 4 + [model.close, model.go_bad, model.go_back]
    for _ in range(count):
        model.random.choice(moves)()
    model.run.close()


@pytest.mark.parametrize("seed", range(FACTOR))
def test_ranks_resume_the_newest_step_that_their_nodes_or_the_store_still_have(seed):
    on_ranks(SIZE, lambda: play(seed, 40), timeout=120)
