"""Saving and loading one optimizer, or a whole run."""

from typing import Any, Self, Unpack

from torch.nn import Module
from torch.optim import Optimizer

from .. import _core
from .._entries.optimizer_names import NamedParameters, list_names
from .._entries.registry import Added, entry_for
from .._entries.schema import Kind
from .._results import LoadReport, SaveReport
from .._storage import FileObjectStorage
from .handle import SaveHandle
from .options import EntryOptions, LoadOptions, SaveOptions, for_core
from .paths import Location, place_of
from .ranks import OnOtherRanks, Per, rank_options
from .run import Member, Run


class Checkpoint:
    """A whole training run in one atomic checkpoint. It reads its entries anew on each save.

    Each keyword argument is an entry, as for add(). With an optimizer, it also saves the global
    generators, gradients that no step has used yet, and parameters that no module holds.
    """

    def __init__(self, /, **entries: object) -> None:
        self.global_generators = True
        """If false, saves leave the global generators out, and loads leave them alone."""
        self._run_id = bytearray()  # A directory fills it in.
        self._kept_plan = _core.KeptPlan()
        self._members: dict[str, Member] = {}
        self._objects: dict[str, object] = {}
        for name, entry in entries.items():
            self.add(name, entry)

    def add(
        self,
        name: str,
        entry: object,
        named_parameters: NamedParameters | None = None,
        *,
        kind: Kind = None,
        trainable_only: bool = False,
        per: Per = None,
        on_other_ranks: OnOtherRanks = None,
        **options: Unpack[EntryOptions],
    ) -> Self:
        """Adds an optimizer, a module, a generator, a dict, a dataclass, or what has state_dict().

        A list of modules, or of optimizers, is one entry, merged by name. With `per`, the entry has
        one value for each rank of that mesh. `on_other_ranks` says what it gets when that mesh has
        another size or, without `per`, on any other ranks than those that saved it.

        `named_parameters` and `kind` are for an optimizer, as in save(). `trainable_only` leaves a
        module's frozen parameters out, so a load needs them to be there already. The
        `options` apply to this entry in every load.
        """
        if not name or name in self._members:
            raise ValueError(f"cannot add {name!r}: each entry needs a name of its own")
        if trainable_only and not isinstance(entry, Module):
            raise TypeError(f"{name} is no module, so it takes no trainable_only")
        parts = _parts_of(entry)
        if not isinstance(parts[0] if parts else entry, Optimizer) and (
            named_parameters is not None or kind is not None
        ):
            raise TypeError(f"{name} is no optimizer, so it takes no named_parameters or kind")
        own = for_core(options) | rank_options(per, on_other_ranks)
        _core.check_entry_options(name, own)
        names = list_names(named_parameters)
        makes = [entry_for(Added(name, x, names, kind, trainable_only)) for x in parts or [entry]]
        is_list = type(entry) in (list, tuple)
        self._members[name] = Member(name, tuple(makes) if is_list else makes[0], options=own)
        self._objects[name] = entry
        return self

    def save(self, path: Location, **options: Unpack[SaveOptions]) -> SaveReport:
        """Saves all entries durably and atomically, or raises Error."""
        return _save(path, self._run(), options, in_background=False).wait()

    def save_async(self, path: Location, **options: Unpack[SaveOptions]) -> SaveHandle:
        """As save(), but returns once the state has been copied."""
        return SaveHandle(_save(path, self._run(), options, in_background=True))

    def load(self, path: Location, **options: Unpack[LoadOptions]) -> LoadReport:
        """Loads all entries, or none."""
        return _load(path, self._run(), options, _core.Selection.all_entries)

    def load_entry(self, path: Location, name: str, **options: Unpack[LoadOptions]) -> LoadReport:
        """Loads one entry, and reads no tensor of the others."""
        if name not in self._members:
            raise ValueError(f"the checkpoint has no entry {name!r}")
        return _load(path, self._run(only=name), options, _core.Selection.some_entries)

    def _run(self, only: str | None = None) -> Run:
        members = [m._replace(loads=only in (None, m.name)) for m in self._members.values()]
        return Run(
            members,
            True,
            only is None,
            bool(self.global_generators),
            id=self._run_id,
            kept_plan=self._kept_plan,
        )


def _parts_of(entry: Any) -> list[object]:
    items = list(entry) if type(entry) in (list, tuple) else []
    are_parts = any(all(isinstance(x, cls) for x in items) for cls in (Module, Optimizer))
    return items if are_parts else []


def _save(path: Location, run: Run, options: SaveOptions, in_background: bool) -> _core.SaveHandle:
    place = place_of(path, options.get("storage_options"), for_writing=True)
    if not isinstance(place[1], FileObjectStorage):
        run = run.with_job_store()
    return _core.save(*place, run, for_core(options, "saving"), in_background)


def _load(path: Location, run: Run, options: LoadOptions, selection: _core.Selection) -> LoadReport:
    place = place_of(path, options.get("storage_options"), for_writing=False)
    return _core.load(*place, run, for_core(options, "loading"), selection)


def _lone(optimizer: Optimizer, named_parameters: NamedParameters | None, kind: Kind) -> Run:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, got {type(optimizer).__name__}")
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"{type(optimizer).__name__} has no param_groups; use a Checkpoint")
    return Run([Member("", entry_for(Added("", optimizer, named_parameters, kind)))])


def save(
    path: Location,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: Kind = None,
    **options: Unpack[SaveOptions],
) -> SaveReport:
    """Saves durably and atomically, or raises Error.

    `named_parameters` may be left out if the optimizer was built from them. `kind` describes a
    class from outside torch.optim. It is the result of load_schema(), a shipped kind such as
    "lion", or the qualified name that a class with no schema had when it saved.
    """
    return _save(
        path, _lone(optimizer, named_parameters, kind), options, in_background=False
    ).wait()


def save_async(
    path: Location,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: Kind = None,
    **options: Unpack[SaveOptions],
) -> SaveHandle:
    """As save(), but returns once the state has been copied."""
    run = _lone(optimizer, named_parameters, kind)
    return SaveHandle(_save(path, run, options, in_background=True))


def load(
    path: Location,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    *,
    kind: Kind = None,
    **options: Unpack[LoadOptions],
) -> LoadReport:
    """Applies the whole checkpoint, of any format, or raises Error and changes nothing.

    The exceptions are an Error with the code "partly_loaded", and whatever a post-hook raises.
    """
    run = _lone(optimizer, named_parameters, kind)
    return _load(path, run, options, _core.Selection.lone_optimizer)
