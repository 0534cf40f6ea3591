"""torchdata's loaders and Hugging Face's datasets as entries. ./dev frameworks runs it."""

import copy
import functools
import itertools
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import datasets
import optstate
import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

ROWS, SHARDS, EPOCHS = 48, 6, 3
SAVED_EPOCH, SAVED_BATCH = 1, 5
PLACES = ["middle", "last_batch", "after_epoch"]

pytestmark = [
    pytest.mark.filterwarnings("error:optstate. "),
    pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total|use of fork)"),
]


def distributed(sampler_class, workers):
    rows = list(range(ROWS))
    sampler = sampler_class(rows, num_replicas=2, rank=1)
    return StatefulDataLoader(rows, 2, sampler=sampler, num_workers=workers), sampler.set_epoch


def shuffled(workers):
    torch.manual_seed(0)
    loader = StatefulDataLoader(list(range(ROWS)), 2, shuffle=True, num_workers=workers)
    return loader, lambda epoch: None


def iterable():
    return datasets.Dataset.from_dict({"row": range(ROWS)}).to_iterable_dataset(SHARDS)


def streaming():
    files = [f"{shard}.jsonl" for shard in range(SHARDS)]
    for shard, file in enumerate(files):
        lines = (json.dumps({"row": row}) + "\n" for row in range(shard, ROWS, SHARDS))
        Path(file).write_text("".join(lines))
    return datasets.load_dataset(
        "json", data_files=files, split="train", streaming=True, cache_dir="cache"
    )


def buffered():
    return iterable().shuffle(seed=0, buffer_size=4, max_buffer_input_shards=1)


def hugging_face(source, workers):
    dataset = source()
    data = dataset if workers is None else StatefulDataLoader(dataset, 2, num_workers=workers)
    return data, dataset.set_epoch


SAMPLERS = {
    "distributed": functools.partial(distributed, DistributedSampler),
    "stateful_distributed": functools.partial(distributed, StatefulDistributedSampler),
    "shuffled": shuffled,
}
DATASETS = {
    source.__name__: functools.partial(hugging_face, source)
    for source in (iterable, buffered, streaming)
}
# With None for its workers, a dataset is added directly.
KINDS = [*itertools.product(SAMPLERS, [0, 1, 2]), *itertools.product(DATASETS, [None, 0, 1, 2])]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: f"{kind[0]}-{kind[1]}")
each_place = pytest.mark.parametrize("place", PLACES)


@pytest.fixture(autouse=True)
def no_download_counts(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


class Run:
    def __init__(self, kind):
        name, workers = kind
        self.data, self.set_epoch = (SAMPLERS | DATASETS)[name](workers)
        self.checkpoint = optstate.Checkpoint().add("data", self.data)

    def epoch(self, number):
        self.set_epoch(number)
        for batch in self.data:
            yield torch.as_tensor(batch["row"] if isinstance(batch, dict) else batch).tolist()

    def epochs(self, first):
        return [list(self.epoch(number)) for number in range(first, EPOCHS)]

    def resume(self, place):
        """As the usual loop does: the load comes first, and set_epoch() after it."""
        return self.epochs(SAVED_EPOCH + (place == "after_epoch"))


@functools.cache
def unbroken(kind):
    epochs = Run(kind).epochs(0)
    assert epochs[0] != epochs[SAVED_EPOCH] != epochs[-1]  # Or a wrong epoch would go unnoticed.
    return epochs


@functools.cache
def saving_run(kind):
    """Saves at each place of one run, and keeps the object's own state there too."""
    run = Run(kind)
    saved = SimpleNamespace(epochs=[], paths={}, states={})

    def save(place):
        saved.paths[place] = Path(f"{place}.optstate").resolve()
        run.checkpoint.save(saved.paths[place])
        saved.states[place] = copy.deepcopy(run.data.state_dict())

    places = {SAVED_BATCH: "middle", len(unbroken(kind)[SAVED_EPOCH]): "last_batch"}
    for number in range(EPOCHS):
        saved.epochs.append([])
        for count, batch in enumerate(run.epoch(number), 1):
            saved.epochs[-1].append(batch)
            if number == SAVED_EPOCH and count in places:
                save(places[count])
        if number == SAVED_EPOCH:
            save("after_epoch")
    return saved


@functools.cache
def right_resumes(kind, place):
    """The rest of the unbroken run. A dataset saves no shuffle buffer, so there what its own
    load_state_dict() gives is right too."""
    rest = {"middle": [unbroken(kind)[SAVED_EPOCH][SAVED_BATCH:]], "last_batch": [[]]}
    exact = rest.get(place, []) + unbroken(kind)[SAVED_EPOCH + 1 :]
    if (kind[0], place) != ("buffered", "middle"):
        return [exact]
    plain = Run(kind)
    plain.data.load_state_dict(copy.deepcopy(saving_run(kind).states[place]))
    return [exact, plain.resume(place)]


@each_kind
def test_saves_leave_the_order_of_a_run_alone(kind):
    assert saving_run(kind).epochs == unbroken(kind)


@each_kind
@each_place
def test_a_new_process_resumes_in_a_later_epoch(kind, place):
    run = Run(kind)
    run.checkpoint.load(saving_run(kind).paths[place])
    assert run.resume(place) in right_resumes(kind, place)


@each_kind
@each_place
def test_a_run_in_the_middle_of_another_epoch_goes_back(kind, place):
    run = Run(kind)
    batches = run.epoch(EPOCHS - 1)
    next(batches)
    run.checkpoint.load(saving_run(kind).paths[place])
    assert run.resume(place) in right_resumes(kind, place)


@each_kind
def test_a_save_right_after_a_load_holds_what_was_loaded_and_changes_nothing(kind):
    first, second = Run(kind), Run(kind)
    first.checkpoint.load(saving_run(kind).paths["middle"])
    first.checkpoint.save("again.optstate")
    assert first.resume("middle") in right_resumes(kind, "middle")
    second.checkpoint.load("again.optstate")
    assert second.resume("middle") in right_resumes(kind, "middle")


class Unwilling:
    """Takes only the state that it has."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        if state != self.state_dict():
            raise ValueError("not that value")


@each_kind
@pytest.mark.parametrize("taken", [0, 3], ids=["unstarted", "mid_epoch"])
def test_a_failed_load_leaves_the_data_as_it_was(kind, taken):
    other, run = Run(kind), Run(kind)
    other_batches = other.epoch(0)
    next(other_batches)
    other.checkpoint.add("unwilling", Unwilling(1)).save("other.optstate")

    first = 0 if kind[0] == "shuffled" else SAVED_EPOCH  # Its order follows from earlier epochs.
    batches = run.epoch(first)
    seen = list(itertools.islice(batches, taken))
    with pytest.raises((ValueError, optstate.Error), match="not that value"):
        run.checkpoint.add("unwilling", Unwilling(2)).load("other.optstate")
    assert [seen + list(batches), *run.epochs(first + 1)] == unbroken(kind)[first:]


class Packing:
    """Holds a loader, and keeps its state in a form of its own."""

    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"packed": pickle.dumps(self.loader.state_dict())}

    def load_state_dict(self, state):
        self.loader.load_state_dict(pickle.loads(state["packed"]))


@pytest.mark.parametrize("kind", [("distributed", 1), ("stateful_distributed", 0), ("iterable", 0)])
def test_a_loader_inside_another_object_is_never_started(kind):
    source, target = Run(kind), Run(kind)
    batches = source.epoch(SAVED_EPOCH)
    next(batches)
    optstate.Checkpoint().add("app", Packing(source.data)).save("run")
    checkpoint = optstate.Checkpoint().add("app", Packing(target.data))
    checkpoint.save("unstarted")
    checkpoint.load("run", dry_run=True)
    assert list(target.epoch(2)) == unbroken(kind)[2]
    checkpoint.load("run")
    assert list(target.epoch(SAVED_EPOCH)) == unbroken(kind)[SAVED_EPOCH][1:]


def test_another_number_of_workers_is_refused_by_the_load():
    Run(("distributed", 2)).checkpoint.save("run")
    with pytest.raises(
        optstate.Error, match="data: was saved with num_workers=2, and cannot go on"
    ):
        Run(("distributed", 0)).checkpoint.load("run")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("generator", [None, "own", "seeded for each epoch"])
@pytest.mark.parametrize("batches", [0, 3, 4, 6])
def test_starting_a_resumed_epoch_draws_from_no_generator(batches, generator, workers):
    def build():
        torch.manual_seed(0)
        own = generator and torch.Generator().manual_seed(1)
        loader = StatefulDataLoader(range(8), 2, True, num_workers=workers, generator=own)
        model, progress = torch.nn.Linear(1, 1), {"epoch": 0, "seen": []}
        entries = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        return loader, progress, optstate.Checkpoint(**entries, loader=loader, progress=progress)

    def train(loader, progress, after_batch):
        for epoch in range(progress["epoch"], 3):
            progress["epoch"] = epoch
            if generator == "seeded for each epoch":
                loader.generator.manual_seed(epoch)
            for batch in loader:
                progress["seen"].append((batch.tolist(), torch.rand(()).item()))
                after_batch()
        return list(progress["seen"])

    loader, progress, checkpoint = build()
    save_if_due = lambda: len(progress["seen"]) == batches and checkpoint.save("run")  # noqa: E731
    save_if_due()
    expected = train(loader, progress, save_if_due)
    for loader, progress, checkpoint in ((loader, progress, checkpoint), build()):  # noqa: B020
        checkpoint.load("run")
        assert train(loader, progress, lambda: None) == expected
