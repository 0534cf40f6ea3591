"""What a framework holds, and the record of all that its own files leave out.

The record has a part that the ranks share and a part for each rank. The engine finds the gradients,
the parameters outside the models, and what the models depend on and do not save.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.nn import Module
from torch.optim import Optimizer

from .. import _core
from .._api.run import Member, Run
from .._entries.module_names import PlainNames
from .._entries.module_unsaved import Unsaved
from .._entries.protocol import StateDict
from .._results import warn
from .._values.classes import values_within
from .held_entries import HeldModel, HeldOptimizer
from .optimizers import NamedOptimizer
from .options import Options
from .settings import Settings, options_now, schedule_code, schedule_now, warn_of_changes
from .trees import Trust, write_tree

_SHARED_FILE = "optstate_run.pt"

# As each object was before it trained or loaded.
_models_at_first: "WeakKeyDictionary[Module, Unsaved]" = WeakKeyDictionary()
_settings_at_first: "WeakKeyDictionary[object, Settings]" = WeakKeyDictionary()


def _place() -> tuple[int, int]:
    return Run([]).place()


class Record(NamedTuple):
    shared: StateDict
    own: StateDict
    """Empty for a rank that did not save, and on another number of ranks."""
    where: str = ""

    def write(self, folder: Path, is_leader: bool) -> None:
        write_tree(folder / f"optstate_rank_{_place()[0]}.pt", self.own)
        if is_leader:
            write_tree(folder / _SHARED_FILE, self.shared)

    @staticmethod
    def read(folder: Path, trust: Trust) -> "Record | None":
        if not (folder / _SHARED_FILE).exists():
            return None
        shared, (rank, size) = trust.read(folder / _SHARED_FILE), _place()
        path = folder / f"optstate_rank_{rank}.pt"
        is_there = shared["ranks"] == size and path.exists()
        return Record(shared, trust.read(path) if is_there else {}, str(folder))


@contextmanager
def never_fatal() -> Iterator[None]:
    """A save can do without its record. Losing the checkpoint would be worse."""
    try:
        yield
    except Exception as error:
        if _core.is_from_signal(error) or isinstance(error, Warning):
            raise
        warn(f"this checkpoint lacks some of what an exact resume needs: {error!r}")


def numbered(name: str, index: int, extension: str = "") -> str:
    """As Accelerate names its files: the first has no number."""
    return f"{name}_{index}{extension}" if index else name + extension


def _by_name(name: str, items: Sequence[Any]) -> dict[str, Any]:
    return {numbered(name, i): item for i, item in enumerate(items)}


class Holdings:
    """Made anew for each use. Make one as soon as the objects exist, which notes their settings.

    `settings` are the framework's, whose live values win. `replicas` are DDP's wrappers.
    """

    def __init__(
        self,
        models: Sequence[Module],
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        settings: Settings,
        replicas: Sequence[Module] = (),
    ) -> None:
        self._models = _by_name("model", models)
        self._schedulers = _by_name("scheduler", schedulers)
        self._optimizers = _by_name("optimizer", optimizers)
        self._settings = settings
        self._replicas = replicas
        for model in (model for model in models if model not in _models_at_first):
            _models_at_first[model] = Unsaved(PlainNames(model).parts)
        for each in (each for each in optimizers if each not in _settings_at_first):
            _settings_at_first[each] = options_now(each)
        for each in (each for each in schedulers if each not in _settings_at_first):
            _settings_at_first[each] = schedule_now(each) | {
                f"_{name}": text for name, text in schedule_code(each).items()
            }

    def named(self, optimizer: Optimizer) -> NamedOptimizer:
        by_prefix = {f"{n}." if n != "model" else "": m for n, m in self._models.items()}
        return NamedOptimizer(optimizer, by_prefix, self._schedulers.values())

    def warn_of_unshared_parameters(self) -> None:
        count = sum(self.named(each).unnamed for each in self._optimizers.values())
        if count and _place()[1] > 1:
            warn(
                f"the optimizer has {count} parameters outside the model. Nothing keeps those "
                "equal on all ranks, and a resume gives each rank the first one's; to resume "
                "exactly, make them parameters of the model"
            )

    def _run(self, options: Options | None, are_all_here: bool) -> Run:
        def model_entry(model: Module) -> HeldModel:
            around = (each for each in self._replicas if getattr(each, "module", None) is model)
            return HeldModel(model, _models_at_first[model], next(around, None), are_all_here)

        members = [Member(name, partial(model_entry, each)) for name, each in self._models.items()]
        if options is None or "optimizer" not in options.skipped:
            named = {name: self.named(each) for name, each in self._optimizers.items()}
            members += [Member(name, partial(HeldOptimizer, each)) for name, each in named.items()]
        # Each rank has a record of its own, so the engine sees one process.
        return Run(members, is_checkpoint=True, is_whole=True, place=lambda: (0, 1))

    def _all_settings(self) -> tuple[Settings, Settings]:
        """Those that a load replaces, and those that stay."""
        loaded: Settings = {}
        kept = {"the number of processes": str(_place()[1]), **self._settings}
        for name, each in (self._optimizers | self._schedulers).items():
            for key, text in _settings_at_first[each].items():
                (kept if key.startswith("_") else loaded)[f"{name}'s {key.lstrip('_')}"] = text
        for name, model in self._models.items():
            dtypes = sorted({str(param.dtype) for param in model.parameters()})
            kept[f"{name}'s dtype"] = " and ".join(dtypes)
        return loaded, kept

    def record(self, *, has_gradients: bool, are_all_here: bool) -> Record:
        loaded, kept = self._all_settings()
        record = Record({"ranks": _place()[1], "loaded": loaded, "kept": kept}, {})
        with never_fatal():
            entries = _core.capture_tree(self._run(None, are_all_here))
            names = [name for name in entries if name.startswith("optstate_gradients.")]
            gradients = {name: entries.pop(name) for name in names}
            record.shared["entries"] = entries
            record.own["gradients"] = gradients if has_gradients else {}
        return record

    def restore(self, record: Record, options: Options, *, dry_run: bool = False) -> None:
        if "entries" in record.shared:
            entries = record.shared["entries"] | record.own.get("gradients", {})
            keywords = options.for_record() | {"dry_run": dry_run}
            run = self._run(options, are_all_here=True)
            _core.load_tree(record.where, entries, run, keywords, _core.Selection.some_entries)
        if not dry_run:
            self._compare_settings(record, options)

    def _compare_settings(self, record: Record, options: Options) -> None:
        saved, (rank, size) = record.shared, _place()
        if not record.own and saved["ranks"] == size:
            warn(f"{record.where} has no random state for rank {rank}")
        loaded, kept = self._all_settings()
        loaded = {
            name: text
            for name, text in loaded.items()
            if not name.startswith(tuple(options.skipped))
            and not options.decide(name.rpartition(".")[2])
        }
        warn_of_changes(record.where, saved["loaded"], loaded, "the saved values win")
        winner = "the new values win"
        if saved["ranks"] != size:
            winner += ", and the ranks' generators, loaders and unused gradients are not restored"
        warn_of_changes(record.where, saved["kept"], kept, winner)
        # The run goes on with these, so the next checkpoint must say so.
        for name, each in (self._optimizers | self._schedulers).items():
            for key in _settings_at_first[each]:
                if (full := f"{name}'s {key}") in loaded and full in saved["loaded"]:
                    _settings_at_first[each][key] = saved["loaded"][full]


def is_small(state: object) -> bool:
    """Whether each rank may save a copy of its own. Larger state, as an average, is shared."""
    sizes = (getattr(item, "nbytes", 8) for item in values_within(state))
    return sum(sizes) < 1 << 20
