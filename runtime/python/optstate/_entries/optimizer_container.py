"""An optimizer that only holds others, and names their state by itself, as torchtitan's does.

Its state_dict() is saved like any other object's, so ranks merge it by its keys.
"""

import functools
from collections.abc import Mapping

from torch.optim import Optimizer

from .optimizer import optimizer_maker
from .optimizer_envelope import has_stock_state_dict
from .optimizer_inner import inner_optimizers, nested_state, params_of
from .optimizer_names import Pairs, list_names
from .protocol import Description, Entry, MakeEntry, Saved, StateDict, StatePlan
from .registry import Added, kind
from .shards import dtensors_among, with_shards_of
from .stateful import StatefulEntry, SteppingEntry
from .trained import describe_training
from .unstepped import Unstepped
from .wrappers import unwrapped


def _names_its_state(container: Optimizer) -> bool:
    with nested_state(), Unstepped(container).reading():
        state: object = container.state_dict()
    if not isinstance(state, Mapping):
        return False
    if any(str(key).startswith(("state.", "param_groups.")) for key in state):
        return True
    listed = (param for group in state.get("param_groups", ()) for param in group["params"])
    return bool(dtensors_among(params_of(container))) and isinstance(next(listed, None), str)


@kind(turn=5)
def _accept(added: Added) -> MakeEntry | None:
    target = added.target
    if not (added.name and added.kind is None and isinstance(target, Optimizer)):
        return None
    if has_stock_state_dict(target) or unwrapped(target) is not target:
        return None
    if not inner_optimizers(target) or not (as_optimizer := optimizer_maker(added)):
        return None
    named = list_names(added.named_parameters)
    # Not yet, since such a state_dict() may create the state.
    is_container = functools.cache(lambda: _names_its_state(target))

    def make() -> Entry:
        try:
            return _ContainerEntry(target, named) if is_container() else as_optimizer()
        except Exception:  # The optimizer's own capture() fails in the same way, and says so.
            return as_optimizer()

    return make


class _ContainerEntry(SteppingEntry):
    def __init__(self, target: Optimizer, named: Pairs | None) -> None:
        super().__init__(target)
        self._named = named

    def describe(self) -> Description:
        self.loaders = []
        self._described = self._read_now()
        about = Description(identity=id(self.target))
        describe_training(self.target, about, self._named)
        return with_shards_of(self._described, about)

    def attributes(self) -> StateDict:
        """How many optimizers and stages it holds depends on the rank, and is no state."""
        return {
            name: each
            for name, each in super().attributes().items()
            if "[" not in name
            and isinstance(each, dict)
            and (each["kind"] == "progress" or each["is_scalar"])
        }

    def plan(self, saved: Saved) -> StatePlan:
        return StatefulEntry.plan(self, saved)
