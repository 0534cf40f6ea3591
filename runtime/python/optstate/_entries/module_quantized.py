"""Filling a module's quantized weights, which load_state_dict() fills inexactly or not at all."""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._values.classes import is_a, set_attributes
from .._values.subclasses import attributes_of_tensor, has_parts, misfits
from .protocol import Remarks

_SETTINGS = "quant_state.bitsandbytes__"


def is_four_bit(tensor: object) -> bool:
    return (
        is_a(tensor, "Params4bit", "bitsandbytes")
        and getattr(tensor, "quant_state", None) is not None
    )


def statistics_by_weight(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each weight that bitsandbytes has quantized, the keys that say what its bits mean."""
    if "bitsandbytes" not in sys.modules:
        return {}
    found: dict[str, list[str]] = {name: [] for name, t in state.items() if is_four_bit(t)}
    for key in state:
        owner = key.partition(f".{_SETTINGS}")[0] if is_settings(key) else key.rpartition(".")[0]
        if owner in found:
            found[owner].append(key)
    for name, tensor in state.items():
        keys = [name.removesuffix("weight") + key for key in ("SCB", "weight_format")]
        if is_a(tensor, "Int8Params", "bitsandbytes") and state.keys() >= set(keys):
            found[name] = keys
    return found


def is_settings(key: str) -> bool:
    """Such a tensor is JSON text, of any length."""
    return f".{_SETTINGS}" in key


def _settings_in(text: Tensor) -> dict[str, Any]:
    return dict(json.loads(bytes(text.tolist())))


class QuantizedFill:
    """It can undo the attributes that it sets, and the engine restores the tensors."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def _set(self, owner: Any, name: str, value: Any) -> None:
        before = getattr(owner, name, None)
        self._undo.append(lambda: set_attributes(owner, {name: before}))
        set_attributes(owner, {name: value})

    def parts(self, path: str, live: Tensor, saved: Tensor, remarks: Remarks) -> None:
        """The two have no misfits."""
        if not has_parts(live):
            live.detach().copy_(saved)
            return
        own = attributes_of_tensor(live)
        for name, item in attributes_of_tensor(saved).items():
            if isinstance(item, Tensor):
                self.parts(f"{path}.{name}", own[name], item, remarks)
                continue
            if repr(own.get(name)) != repr(item):
                remarks.notes.append(f"{path}.{name} was {own.get(name)!r}, and is now {item!r}")
            self._set(live, name, item)

    def statistics(
        self, name: str, keys: list[str], live: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> None:
        """Of the weight `name`, whose own bits load like any tensor."""
        needed = [key for key in (name, *keys) if not key.endswith("weight_format")]
        if absent := [key for key in needed if key not in saved]:
            if absent != needed:
                raise KeyError(f"{name} is quantized, and cannot load without {', '.join(absent)}")
        elif is_four_bit(live[name]):
            self._four_bit(name, keys, live, saved)
        else:  # Linear8bitLt's own code refuses its scales once it has run.
            scales, layout = keys
            if int(saved.get(layout, 0)) != 0:
                raise ValueError(f"{name} was saved in a layout other than rows")
            for problem in misfits(saved[scales], live[scales], scales):
                raise ValueError(f"{scales} {problem.message}")
            live[scales].detach().copy_(saved[scales])

    def _four_bit(
        self, name: str, keys: list[str], live: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> None:
        """The runtime has checked the shapes and dtypes."""
        text = next(filter(is_settings, keys))
        settings, own = _settings_in(saved[text]), _settings_in(live[text])
        offset, _ = (each.pop("nested_offset", None) for each in (settings, own))
        if settings != own:
            raise ValueError(f"{name} was quantized with {settings}, and here with {own}")
        state = live[name].quant_state
        for prefix, owner in {"": state, "nested_": state.nested and state.state2}.items():
            for key, attribute in (
                {"absmax": "absmax", "quant_map": "code"}.items() if owner else ()
            ):
                device = getattr(owner, attribute).device
                self._set(owner, attribute, saved[f"{name}.{prefix}{key}"].to(device))
        if state.nested:
            self._set(state, "offset", torch.full_like(state.offset, float(offset)))

    def undo(self) -> None:
        for step in reversed(self._undo):
            step()
