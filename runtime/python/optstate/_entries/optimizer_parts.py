"""Per-parameter state in a state_dict() of any form, such as a wrapper's.

split() moves what belongs to each parameter into that parameter's row, under a key that starts
with "@", so that it is matched by name like any other state. join() is its inverse, for the live
order. What remains is a skeleton of plain values, in which a dict with the key "@" is a gap.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import _core
from .._results import refuse
from .optimizer_inner import options_of


class Parts:
    def __init__(
        self, params: Sequence[Tensor], groups: list[dict[str, Any]], members: list[list[int]]
    ) -> None:
        self._params = params
        self._groups = groups
        self._members = members
        self._positions = {id(param): i for i, param in enumerate(params)}
        self.rows: dict[int, dict[str, Any]] = {}
        """By position, for the parameters that have any."""
        self.is_positional = False
        """Whether the skeleton has something that may depend on the parameters' order."""

    def position_of(self, key: Any) -> int | None:
        """Of a parameter, or of its id()."""
        return self._positions.get(key if type(key) is int else id(key))

    def numbering(self, groups: Any) -> dict[Any, int] | None:
        """Each parameter's position by its id in `groups`, if they are the optimizer's own."""
        if not isinstance(groups, list) or not all(
            isinstance(g, Mapping) and "params" in g for g in groups
        ):
            return None
        if [len(group["params"]) for group in groups] != [
            len(members) for members in self._members
        ]:
            return None
        pairs = [
            pair
            for group, members in zip(groups, self._members, strict=True)
            for pair in zip(group["params"], members, strict=True)
        ]
        if any(isinstance(key, Tensor) and key is not self._params[i] for key, i in pairs):
            return None
        return {key: i for key, i in pairs if type(key) is int}

    def mentions_params(self, value: Any) -> bool:
        trial = Parts(self._params, self._groups, self._members)
        trial.split(value, "@")
        self.is_positional = self.is_positional or trial.is_positional
        return bool(trial.rows)

    def split(self, value: Any, label: str, numbering: Mapping[Any, int] | None = None) -> Any:
        if isinstance(value, Tensor):
            position = self._positions.get(id(value))
            self.is_positional = self.is_positional or position is not None or value.numel() > 1
            return value if position is None else {"@": "parameter", "position": position}
        if self._groups and self.numbering(value) is not None:
            return self._split_groups(value, label)
        if type(value) in (list, tuple):
            return type(value)(self.split(item, f"{label}.{i}") for i, item in enumerate(value))
        if not isinstance(value, dict):
            return value
        own = self.numbering(value.get("param_groups"))
        forms = set()
        rest: list[Any] = []
        for key, item in value.items():
            position = self.position_of(key)
            form = "id" if type(key) is int else "parameter"
            if position is None and numbering and type(key) is int:
                position, form = numbering.get(key), "number"
            if position is not None:
                self.rows.setdefault(position, {})[label] = item
                forms.add(form)
            elif isinstance(key, Tensor):
                refuse("unsupported", "state", "has a tensor that is in no group; delete its state")
            else:
                rest.append(
                    [
                        self.split(key, label),
                        self.split(
                            item, f"{label}.{key if isinstance(key, str) else len(rest)}", own
                        ),
                    ]
                )
        if (
            not forms
            and all(isinstance(key, str) and key != "@" for key, _ in rest)
            and type(value) is dict
        ):
            return dict(rest)
        return {
            "@": "dict",
            "label": label,
            "keys": min(forms, default=""),
            "rest": rest,
            "has_default": isinstance(value, defaultdict),
        }

    def _split_groups(self, groups: list[dict[str, Any]], label: str) -> dict[str, Any]:
        options = [options_of(group) for group in groups]
        outer = [options_of(group) for group in self._groups]
        are_outer = list(map(set, options)) == list(map(set, outer)) and _core.is_kept(
            options, outer
        )
        self.is_positional = self.is_positional or (not are_outer and len(groups) > 1)
        return {
            "@": "groups",
            "are_tensors": any(
                isinstance(param, Tensor) for group in groups for param in group["params"]
            ),
            "options": None if are_outer else self.split(options, label),
        }

    def join(self, skeleton: Any) -> Any:
        """From `rows`, and the groups' options as they are now."""
        if type(skeleton) in (list, tuple):
            return type(skeleton)(map(self.join, skeleton))
        if not isinstance(skeleton, dict):
            return skeleton
        if "@" not in skeleton:
            return {key: self.join(item) for key, item in skeleton.items()}
        if skeleton["@"] == "parameter":
            return self._params[skeleton["position"]]
        if skeleton["@"] == "groups":
            options = self.join(skeleton["options"]) or map(options_of, self._groups)
            return [
                {
                    **own,
                    "params": [self._params[i] if skeleton["are_tensors"] else i for i in members],
                }
                for own, members in zip(options, self._members, strict=True)
            ]
        result: dict[Any, Any] = defaultdict(dict) if skeleton["has_default"] else {}
        for i, row in sorted(self.rows.items()):
            if skeleton["label"] in row:
                keys = {"parameter": self._params[i], "id": id(self._params[i]), "number": i}
                result[keys[skeleton["keys"]]] = row[skeleton["label"]]
        result.update((self.join(key), self.join(item)) for key, item in skeleton["rest"])
        return result
