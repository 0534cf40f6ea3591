"""Any optimizer's state in PyTorch's usual form, {"state": ..., "param_groups": ...}.

What that form has no place for goes through Parts, as one dict with these keys:

    tree    a state_dict() of another form
    extras  top-level keys that mention parameters
    keys    state under keys that are neither parameters nor text
    inner   the state_dict() of each optimizer inside it that its own leaves out, by path, and then
            by parameter where the path has one
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .optimizer_inner import inner_optimizers, is_stock, nested_state, options_of
from .optimizer_parts import Parts

PARTS_KEY = "optstate_parts"
ORDER_KEY = "optstate_order"


def has_stock_state_dict(optimizer: Optimizer) -> bool:
    return getattr(optimizer.state_dict, "__func__", None) is Optimizer.state_dict


def ids_within(value: Any, depth: int = 0) -> Iterator[int]:
    yield id(value)
    if isinstance(value, Mapping | list | tuple) and depth < 8:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from ids_within(item, depth + 1)


def _left_out(optimizer: Optimizer, tree: Any) -> dict[str, Any]:
    states: dict[str, Any] = {}
    if is_stock(optimizer):
        return states
    covered = {id(optimizer.state)}
    seen = set(ids_within(tree))
    for inner, path, param in inner_optimizers(optimizer):
        if id(inner.state) in covered:
            continue
        covered.add(id(inner.state))
        tensors = [
            t
            for fields in inner.state.values()
            if isinstance(fields, dict)
            for t in fields.values()
            if isinstance(t, Tensor)
        ]
        if not tensors or not seen.issuperset(map(id, tensors)):
            state = inner.state_dict()
            seen.update(ids_within(state))
            if param is None:
                states[path] = state
            else:
                states.setdefault(path, {})[param] = state
    return states


def envelope_of(optimizer: Optimizer, parts: Parts, members: list[list[int]]) -> dict[str, Any]:
    """Its parameters are numbered by their positions. `parts` is new, and gets the rows."""
    with nested_state():
        tree = optimizer.state_dict()
        hidden: dict[str, Any] = {"inner": _left_out(optimizer, tree)}
    is_usual = isinstance(tree, Mapping) and isinstance(tree.get("state"), Mapping)
    numbering = parts.numbering(tree.get("param_groups")) if is_usual else None
    if not numbering and any(members):
        hidden["tree"] = tree
        groups, state, extras = optimizer.param_groups, {}, {}
    else:
        assert numbering is not None
        groups = tree["param_groups"]
        odd = {k: v for k, v in optimizer.state.items() if not isinstance(k, Tensor | str)}
        hidden["keys"] = (
            odd
            if has_stock_state_dict(optimizer)
            else {
                k: v
                for k, v in tree["state"].items()
                if k not in numbering and not isinstance(k, str)
            }
        )
        state = {
            numbering.get(k, k): v for k, v in tree["state"].items() if k not in hidden["keys"]
        }
        if odd and has_stock_state_dict(optimizer):  # An integer key may have hidden a parameter's.
            state |= {
                parts.position_of(k): v for k, v in optimizer.state.items() if isinstance(k, Tensor)
            }
        extras = {k: v for k, v in tree.items() if k not in ("state", "param_groups")}
        hidden["extras"] = {
            k: extras.pop(k) for k in list(extras) if parts.mentions_params(extras[k])
        }
        parts.mentions_params([v for k, v in state.items() if isinstance(k, str)])
    if any(hidden.values()):
        extras[PARTS_KEY] = parts.split({key: part for key, part in hidden.items() if part}, "@")
        state |= {i: {**state.get(i, {}), **row} for i, row in sorted(parts.rows.items())}
    numbered = [{**options_of(g), "params": m} for g, m in zip(groups, members, strict=True)]
    return {"state": state, "param_groups": numbered, **extras}
