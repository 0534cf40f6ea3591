"""An optimizer whose schema says that it wraps another, such as Lookahead."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from .._results import refuse
from .optimizer import OptimizerEntry
from .optimizer_inner import inner_optimizers, options_of
from .optimizer_names import KeptNames
from .protocol import Description, Evidence, MakeEntry, OptimizerPlan, Saved, StateDict
from .registry import Added, kind
from .schema import check_kind, split_kind, wraps
from .shards import require_same_layout


@kind(turn=9)
def _accept(added: Added) -> MakeEntry | None:
    if not isinstance(added.target, Optimizer) or not wraps(added.kind):
        return None
    check_kind(added.kind)
    names = KeptNames(added.target, added.named_parameters)
    return lambda: WrapperEntry(
        added.target, names.pairs, added.kind, may_be_named=bool(added.name)
    )


def _optimizer_inside(wrapper: Optimizer) -> Optimizer:
    held = [each for each in inner_optimizers(wrapper) if "." not in each.path]
    if len(held) != 1:
        refuse("unsupported", "kind", f"is a wrapper's, but the optimizer holds {len(held)} others")
    if list(map(id, wrapper.param_groups)) != list(map(id, held[0].optimizer.param_groups)):
        refuse("unsupported", "param_groups", f"are not those of the optimizer in {held[0].path}")
    return held[0].optimizer


class WrapperEntry(OptimizerEntry):
    """Its schema says all that it keeps, so its own state_dict() is never called."""

    def describe(self) -> Description:
        inner_kind = split_kind(self._kind)[1]
        make = WrapperEntry if wraps(inner_kind) else OptimizerEntry
        self._inner = make(
            _optimizer_inside(self.optimizer),
            self._named,
            inner_kind,
            may_be_named=self._may_be_named,
        )
        self._shares_state = self.optimizer.state is self._inner.optimizer.state
        self._inner_layout = self._inner.describe().layout
        return super().describe()

    def take_names(self, names: list[Sequence[str]]) -> Description:
        self._inner_layout = self._inner.take_names(names).layout
        return super().take_names(names)

    def _description(self) -> Description:
        about = super()._description()
        assert about.layout is not None
        about.layout.inner, about.layout.shares_state = self._inner_layout, self._shares_state
        return about

    def capture(self) -> StateDict:
        return self.state_dict()

    def state_dict(self) -> StateDict:
        state: dict[Any, Any] = self._settings_now()
        if not self._shares_state:
            state = {i: own for i, own in enumerate(self._states()) if own} | self._wide()
        for i, param in self._dtensors.items():
            require_same_layout(self.names[i][0], param, state.get(i, {}))
        pairs = zip(self.optimizer.param_groups, self.members, strict=True)
        groups = [{**options_of(group), "params": members} for group, members in pairs]
        inner = self._inner.state_dict()
        return self.with_names({"state": state, "param_groups": groups, "optstate_inner": inner})

    def plan(self, saved: Saved) -> OptimizerPlan:
        self._old_state = dict(self.optimizer.state)
        self._old_settings = self._settings_now()
        inner = self._inner.plan(saved)
        return OptimizerPlan(self.options(), self._states(), self._wide(), [], False, None, inner)

    def apply(self, state: Any, attributes: StateDict) -> None:
        options, states, wide, (inner_options, inner_states, inner_wide, *deeper) = state
        wide.pop("__envelope__", None)
        self._take_settings(wide)
        options = [inner | own for inner, own in zip(inner_options, options, strict=True)]
        if self._shares_state:
            pairs = zip(inner_states, states, strict=True)
            inner_states = [None if inner is None else inner | own for inner, own in pairs]
            inner_wide |= wide
        else:
            self._bring_to_params(states)
            states = [
                old if new is None else new for old, new in zip(self._states(), states, strict=True)
            ]
            self._replace_state(
                {p: own for p, own in zip(self.params, states, strict=True) if own} | wide
            )
        self._inner.apply((options, inner_states, inner_wide, *deeper), {})
        self._attributes.restore(attributes)

    def _replace_state(self, state: dict[Any, Any]) -> None:
        self.optimizer.state.clear()
        self.optimizer.state.update(state)

    def confirm(self) -> Evidence | None:
        return self._inner.confirm()

    def undo(self) -> None:
        self._attributes.undo()
        self._take_settings(dict(self._old_settings))
        self._inner.undo()
        self._replace_state(self._old_state)

    def finish(self) -> None:
        self._inner.finish()
