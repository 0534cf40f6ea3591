"""torchdata's StatefulDataLoader, which a load never starts."""

from typing import Any

from .._results import Problem
from .lazy_loaders import is_torchdata_loader, loaders_in, pending_state_of, remember, settle
from .protocol import Description, Evidence, MakeEntry, Saved, StateDict, StatePlan
from .registry import Added, kind
from .stateful import StatefulEntry


@kind(turn=20)
def _accept(added: Added) -> MakeEntry | None:
    loader = added.target
    if not is_torchdata_loader(loader):
        return None
    # A subclass with a state of its own form is an object with a loader in it, like any other.
    methods = (type(loader).state_dict, type(loader).load_state_dict)
    is_stock = all(method.__module__.startswith("torchdata.") for method in methods)
    return (lambda: _LoaderEntry(loader)) if is_stock else None


def _saved_workers(saved: Saved) -> int | None:
    if "_snapshot" in saved.keys:
        return len(saved.outline("_snapshot")["_worker_snapshots"])
    return 0 if "_num_yielded" in saved.keys else None


class _LoaderEntry(StatefulEntry):
    def describe(self) -> Description:
        self.loaders = loaders_in(self.target)
        return Description(is_per_process=True, is_opaque=True)

    def plan(self, saved: Saved) -> StatePlan:
        # The loader itself would notice only at its next batch.
        workers, own = _saved_workers(saved), self.target.num_workers
        if workers is None:
            self.remarks.problems.append(Problem("wrong_type", (), "is no loader in the file"))
        elif workers != own:
            why = f"was saved with num_workers={workers}, and cannot go on with {own}"
            self.remarks.problems.append(Problem("bad_value", (), why))
        self._as_it_was = remember(self.target)
        return StatePlan(is_readable=False)

    def apply(self, state: Any, attributes: StateDict) -> None:
        self._given = state
        self.write(state)
        settle(self.target)
        self._taken = pending_state_of(self.target)
        self.restore_draws(attributes)

    def confirm(self) -> Evidence:
        return Evidence(self._given, self._taken)

    def undo(self) -> None:
        self._as_it_was()
