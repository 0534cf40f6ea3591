"""Random training runs, each with a checkpoint to resume from. The oracle is stock code's run.

usage: ./dev frameworks draws [COUNT [FRAMEWORK...]]   the figures of docs/tasks/frameworks.md
"""

import contextlib
import io
import logging
import random
import sys
import tempfile
import warnings
from dataclasses import dataclass

import numpy
import optstate
import torch
from common import assert_same
from processes import on_ranks
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


@dataclass
class Draw:
    """What every framework's runs choose. A subclass adds its own choices, and trains."""

    seed: int

    def __post_init__(self):
        self.choose(random.Random(self.seed).choice)

    def choose(self, pick):
        self.processes = pick([1, 1, 2])
        self.shuffles = pick([False, True, True])
        self.augments = pick([None, "torch", "random", "numpy"])
        self.dropout = pick([0, 0.3])
        self.accumulation = pick([1, 1, 2, 3])
        self.batches = pick([4, 5, 6])
        self.loader = pick(self.loaders)
        self.workers = pick([0, 0, 0, 2])
        self.keeps_workers = bool(self.workers) and not self.augments and pick([False, True])
        if self.workers and self.loader == "stateful stream":
            self.augments = None  # attach() says that it cannot resume those.
        self.moments = [pick(range(1000)) for _ in range(pick([1, 2]))]

    def __repr__(self):
        return f"{type(self).__name__}{vars(self)}"

    def make_model(self):
        for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
            seed_with(self.seed)
        layers = [torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Dropout(self.dropout)]
        return torch.nn.Sequential(*layers, torch.nn.Linear(8, 4))

    def make_rows(self):
        cls = {"stream": Stream, "stateful stream": StatefulStream}.get(self.loader, Rows)
        return cls(self.batches * self.processes * 2, self.augments)

    def make_loader(self, rows, cls=None):
        cls = cls or (StatefulDataLoader if self.loader.startswith("stateful") else DataLoader)
        generator = torch.Generator().manual_seed(1) if self.loader == "own generator" else None
        shuffles = self.shuffles and isinstance(rows, Rows)
        options = {"num_workers": self.workers, "persistent_workers": self.keeps_workers}
        if cls is StatefulDataLoader and self.processes > 1 and isinstance(rows, Rows):
            options["sampler"], shuffles = StatefulDistributedSampler(rows, shuffle=shuffles), None
        return cls(rows, batch_size=2, shuffle=shuffles, generator=generator, **options)


class _Points:
    def __init__(self, count, augments=None):
        self.points = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.augments, self.scale = augments, 1

    def point(self, i):
        noises = {"torch": lambda: torch.rand(()), "random": random.random}
        noise = (noises | {"numpy": numpy.random.rand, None: float})[self.augments]()
        return {"x": self.points[i] * self.scale + noise}


class Rows(_Points, Dataset):
    __getitem__ = _Points.point

    def __len__(self):
        return len(self.points)


class Stream(_Points, IterableDataset):
    start = done = 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        self.done, self.start = self.start, 0
        return self._points(range(first, len(self.points), step)[self.done :])

    def _points(self, numbers):
        for i in numbers:
            self.done += 1
            yield self.point(i)


class StatefulStream(Stream):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


def loss_of(model, x):
    return (model(x) - 1).square().mean()


def outcome(model, optimizer, **more):
    # Adding gives one sign to the zeros of pruning.
    weights = {name: tensor + 0 for name, tensor in model.state_dict().items()}
    rates = [group["lr"] for group in optimizer.param_groups]
    return {"weights": weights, "rates": rates, "next": torch.rand(1), **more}


def _run(draw, is_attached, folder, resume=None):
    """Each rank's outcome, and the checkpoints in the order of their saves."""

    def train():
        warnings.filterwarnings("ignore", "(?!optstate: )|.*stopped early|.*If its order depends")
        logging.disable(logging.WARNING)
        with contextlib.redirect_stdout(io.StringIO()):
            return draw.train(optstate.attach if is_attached else lambda x: x, folder, resume)

    results = on_ranks(draw.processes, train, timeout=60)
    return [end for end, _ in results], results[0][1]


def resume_and_compare(draw, is_attached=True, unbroken=None):
    """It resumes once or twice in a row. Raises if the run then ends otherwise."""
    expected, saves = unbroken or _run(draw, False, "stock")
    if is_attached:
        found, saves = _run(draw, True, "attached")
        assert_same(found, expected)
    for number, moment in enumerate(draw.moments):
        if saves:
            resume = saves[moment % len(saves)]
            found, saves = _run(draw, is_attached, f"resumed-{is_attached}-{number}", resume)
            try:
                assert_same(found, expected)
            except AssertionError as error:
                raise AssertionError(f"from {resume}: {error}") from None


def _is_exact(draw, is_attached, unbroken):
    try:
        resume_and_compare(draw, is_attached, unbroken)
    except Exception as error:
        if is_attached:
            print(f"{draw}: {error!r}", flush=True)
        return False
    return True


def main(count="100", *names):
    from drawn_accelerate import AccelerateDraw
    from drawn_lightning import LightningDraw
    from drawn_trainer import TrainerDraw

    classes = {"Lightning": LightningDraw, "Trainer": TrainerDraw, "Accelerate": AccelerateDraw}
    first, _, last = count.rpartition(":")
    seeds, are_all_exact = range(int(first or 0), int(last)), True
    for name in names or classes:
        exact = {False: 0, True: 0}
        for draw in map(classes[name], seeds):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                unbroken = _run(draw, False, "stock")
                for is_attached in exact:
                    exact[is_attached] += _is_exact(draw, is_attached, unbroken)
        print(f"| {name} | {len(seeds)} | {exact[False]} | {exact[True]} |", flush=True)
        are_all_exact &= exact[True] == len(seeds)
    return not are_all_exact


if __name__ == "__main__":
    import draws

    sys.exit(draws.main(*sys.argv[1:]))
