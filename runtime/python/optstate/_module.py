"""A torch.nn.Module as the runtime sees it, for the length of one save or load."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ._dtensor import distributed_like, is_dtensor, local_of

# Their hooks and overrides only rename keys, fill in those of old versions, or re-pad shards.
_NEED_NO_LOAD = (
    "torch.distributed.",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
)


def _takes_part_in_loading(module: nn.Module) -> bool:
    cls = type(module)
    steps: list[Any] = [
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    steps += [
        getattr(cls, name)
        for name in ("_load_from_state_dict", "load_state_dict")
        if getattr(cls, name) is not getattr(nn.Module, name)
    ]
    return any(not str(getattr(step, "__module__", "")).startswith(_NEED_NO_LOAD) for step in steps)


def _is_plain(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter) or is_dtensor(value)


class ModuleAdapter:
    """Its tensors are filled in place, unless it `loads_itself` through load_state_dict()."""

    role = "module"

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._state = module.state_dict(keep_vars=True)
        self._before: dict[str, Any] | None = None
        own = {id(t) for t in itertools.chain(module.parameters(), module.buffers())}
        others = {name for name, t in self._state.items() if id(t) not in own or not _is_plain(t)}
        active = {name for name, part in module.named_modules() if _takes_part_in_loading(part)}
        self.loads_itself = bool(others or active)
        self.of_any_shape = {
            name
            for name, t in self._state.items()
            if not _is_plain(t)
            or name.endswith("_extra_state")
            or (name.rpartition(".")[0] in active and not isinstance(t, nn.Parameter))
        }
        self.dtensors = {id(t): (name, t) for name, t in self._state.items() if is_dtensor(t)}
        # What is no tensor has a stand-in, so that it is matched by name like the rest.
        self.tensors = {
            name: local_of(t) if _is_plain(t) else torch.empty(0) for name, t in self._state.items()
        }

    def state(self) -> dict[str, Any]:
        return dict(self._state)

    def current(self) -> dict[str, Any]:
        return {name: None if nn.parameter.is_lazy(t) else t for name, t in self._state.items()}

    def apply(self, state: dict[str, Any]) -> None:
        self._before = copy.deepcopy(self._module.state_dict())
        # A copy keeps the version numbers that state_dict() attaches.
        loaded = copy.copy(self._state)
        for name, live in self._state.items():
            loaded[name] = (
                distributed_like(live, state[name], None) if is_dtensor(live) else state[name]
            )
        self._module.load_state_dict(loaded)

    def undo(self) -> None:
        if self._before is not None:
            self._module.load_state_dict(self._before)
