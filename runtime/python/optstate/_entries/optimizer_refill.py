"""Brings state to the device for an optimizer that loads itself, over the state that it has.

Such state arrives on the host. It is copied into the live tensors, whose old values the engine
keeps on the host, so the device never holds both and the addresses stay.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .._torch import local_of, storage_of
from .._values.classes import values_within


def _is_plain(value: object) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized


def _form_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.stride(), tensor.requires_grad


class Refill:
    def __init__(self, old_state_dict: Any, params: list[Tensor]) -> None:
        state = old_state_dict.get("state") if isinstance(old_state_dict, dict) else None
        self._old = state if isinstance(state, dict) else {}
        gradients = [param.grad for param in params if param.is_leaf]
        held = map(local_of, [*values_within(old_state_dict), *params, *gradients])
        self._users = Counter(
            storage_of(t) for t in held if isinstance(t, Tensor) and t.layout == torch.strided
        )
        self._brought: dict[int, tuple[Tensor, Tensor]] = {}

    def state_of(self, position: int, state: object, device: torch.device) -> Any:
        return self._bring(state, self._old.get(position), device)

    def _bring(self, value: Any, old: Any, device: torch.device) -> Any:
        if type(value) is dict:
            olds = old if isinstance(old, dict) else {}
            return {key: self._bring(item, olds.get(key), device) for key, item in value.items()}
        if type(value) in (list, tuple):
            fits = isinstance(old, list | tuple) and len(old) == len(value)
            pairs = zip(value, old if fits else [None] * len(value), strict=True)
            return type(value)(self._bring(item, was, device) for item, was in pairs)
        # The engine has put a number where it belongs, and with some modes all else too.
        if type(value) is not Tensor or value.is_cpu != bool(value.ndim):
            return value
        if id(value) not in self._brought:  # Tied ones stay one.
            self._brought[id(value)] = value, self._filled(local_of(old), value, device)
        return self._brought[id(value)][1]

    def _filled(self, old: Any, value: Tensor, device: torch.device) -> Tensor:
        if not (_is_plain(old) and _is_plain(value)):
            return value.to(device)
        live: Tensor = old
        if (
            not live.is_cpu
            and self._users[storage_of(live)] == 1
            and _form_of(live) == _form_of(value)
        ):
            return live.copy_(value)
        return value.to(live.device) if value.ndim else value
