"""State-dict hooks that give an optimizer one level of dotted keys."""

from typing import Any, Literal

from torch.optim import Optimizer

from .. import _core
from .._api.run import Member, Run
from .._entries.optimizer import OptimizerEntry
from .._entries.optimizer_inner import wants_nested_state
from .._entries.optimizer_names import NamedParameters, list_names
from .._entries.schema import Kind, check_kind, core_kind

_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def _described(optimizer: Optimizer, named: NamedParameters | None, kind: Kind) -> OptimizerEntry:
    check_kind(kind)
    entry = OptimizerEntry(optimizer, list_names(named), kind, is_local=True)
    entry.runs_pre_hooks = False  # They are running now.
    entry.describe()
    return entry


def _option_keys(entry: OptimizerEntry) -> list[str]:
    return sorted({key for options in entry.options() for key in options}.union(_SCHEDULER_KEYS))


def flatten(
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    named_parameters: NamedParameters | None = None,
    *,
    layout: Literal["by_param", "by_section"] = "by_param",
    kind: Kind = None,
) -> dict[str, Any]:
    """Gives a state dict flat keys, such as "fc.weight.exp_avg" and "fc.weight.lr".

    Pass it to register_state_dict_post_hook(). If the optimizer was not built from named
    parameters, use functools.partial() to give it a dict of them.
    """
    if layout not in ("by_param", "by_section"):
        raise ValueError(f"layout is {layout!r}, expected by_param or by_section")
    if wants_nested_state.get():
        return state_dict
    entry = _described(optimizer, named_parameters, kind)
    schema, by_section = core_kind(kind, entry.optimizer), layout == "by_section"
    return _core.flatten(entry.with_names(state_dict), schema, _option_keys(entry), by_section)


def unflatten(
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    named_parameters: NamedParameters | None = None,
    *,
    kind: Kind = None,
) -> dict[str, Any]:
    """Turns flat keys of either layout back into a state dict, and matches parameters by name.

    Pass it to register_load_state_dict_pre_hook(). It raises Error for state that does not fit,
    and returns a state dict that is not flat as it is.
    """
    if wants_nested_state.get() or isinstance(state_dict.get("param_groups"), list):
        return state_dict
    entry = _described(optimizer, named_parameters, kind)
    run = Run([Member("", lambda: entry)])
    saved = _core.unflatten(state_dict, run, core_kind(kind, entry.optimizer), _option_keys(entry))
    by_name = {
        name: (group, saved["state"].get(number))
        for group in saved["param_groups"]
        for name, number in zip(group["param_names"], group["params"], strict=True)
    }
    found = [next(by_name[name] for name in names if name in by_name) for names in entry.names]
    groups = [
        {
            key: value
            for key, value in (found[members[0]][0] if members else live).items()
            if key != "param_names"
        }
        | {"params": members}
        for live, members in zip(optimizer.param_groups, entry.members, strict=True)
    ]
    numbers = {number for group in saved["param_groups"] for number in group["params"]}
    wide = {key: value for key, value in saved["state"].items() if key not in numbers}
    return {
        **{key: value for key, value in saved.items() if key != "optstate_schema"},
        "state": {i: state for i, (_, state) in enumerate(found) if state} | wide,
        "param_groups": groups,
    }
