"""A torch.nn.Module as the runtime sees it, for the length of one save or load."""

import copy
import itertools
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._values.dtensor import distributed_like, is_dtensor, local_of
from .._values.subclasses import deep_copy, has_parts, is_only_data, misfits
from .compare import described, differences
from .module_base import Base
from .module_frozen import Frozen
from .module_quantized import QuantizedFill, is_settings, statistics_by_weight
from .protocol import Adapter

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
    return type(value) in (Tensor, nn.Parameter) or (
        is_dtensor(value) and not has_parts(local_of(value))
    )


def _is_under(name: str, part: str) -> bool:
    return not part or name.startswith(f"{part}.")


def _may_migrate(module: nn.Module) -> bool:
    overrides = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(module._load_state_dict_pre_hooks)


class ModuleAdapter(Adapter):
    """Its tensors are filled in place, unless it `loads_itself` through load_state_dict()."""

    role = "module"

    def __init__(self, module: nn.Module, base: Base | None = None) -> None:
        super().__init__()
        self._module = module
        self._state = module.state_dict(keep_vars=True)
        self._before: dict[str, Any] | None = None
        self._is_partial = False
        self.problems: list[tuple[str, str, str]] = []
        """Each one's code, name and message."""
        self._statistics = statistics_by_weight(self._state)
        self.frozen = Frozen(base, self._state, self._statistics, self.problems, self.notes)
        own = {id(t) for t in itertools.chain(module.parameters(), module.buffers())}
        self._others = {k for k, t in self._state.items() if id(t) not in own or not _is_plain(t)}
        self.with_parts = {
            k for k, t in self._state.items() if id(t) in own and has_parts(local_of(t))
        }
        active = {name for name, part in module.named_modules() if _takes_part_in_loading(part)}
        self.loads_itself = self._is_foreign = bool(active)
        self._quantized = QuantizedFill(self.notes)
        self._versions: dict[str, Any] = copy.deepcopy(getattr(self._state, "_metadata", {}))
        self._migrating: list[str] = []
        self._given: dict[str, Any] = {}
        self._lazy = {name: (t, type(t)) for name, t in self._state.items() if is_lazy(t)}
        dense = {name for name, t in self._state.items() if _is_plain(t) or is_only_data(t)}
        self.of_any_shape = {
            name
            for name, t in self._state.items()
            if name not in dense
            or name.endswith("_extra_state")
            or is_settings(name)
            or (name.rpartition(".")[0] in active and not isinstance(t, nn.Parameter))
        } - self._lazy.keys()
        self.dtensors = {id(t): (name, t) for name, t in self._state.items() if is_dtensor(t)}
        # What is no tensor has a stand-in, so that it is matched by name like the rest.
        self.tensors = {
            name: local_of(t) if isinstance(t, Tensor) else torch.empty(0)
            for name, t in self._state.items()
        }

    def state(self) -> dict[str, Any]:
        # An embedding with max_norm rescales its weight in the forward pass. Detached, it no longer
        # passes for the parameter, and so an overlapped save copies it at once.
        rescaled = {
            id(part.weight)
            for part in self._module.modules()
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None
        }
        detached = {
            name
            for name, t in self._state.items()
            if (id(t) in rescaled and name not in self.with_parts) or is_only_data(t)
        }
        state: Any = OrderedDict(
            (name, t.detach() if name in detached else t)
            for name, t in self._state.items()
            if name not in self.frozen.left_out
        )
        state._metadata = copy.copy(self._versions)
        state._metadata |= self.frozen.record()
        return state if state._metadata else dict(state)

    def frozen_parameters(self) -> list[Tensor]:
        return [local_of(p) for p in self._module.parameters() if not p.requires_grad]

    def match_parts(self, name: str, saved: Any) -> None:
        """`saved` has no data yet. A plain tensor is for the subclass's copy_() to convert."""
        live = self.tensors[name]
        if type(saved) is Tensor and saved.shape == live.shape:
            self.notes.append(f"{name} was saved dense, and is converted to {type(live).__name__}")
        else:
            self.problems += misfits(saved, live, name)

    def plan(self, versions: dict[str, Any] | None, names: list[str]) -> list[str]:
        """Takes the file's versions and names. Returns the submodules that may migrate."""
        self._is_foreign = self._is_foreign or bool(self._others - self.frozen.left_out)
        unmatched = (self._state.keys() - self.frozen.left_out) ^ set(names)
        for part, module in self._module.named_modules(remove_duplicate=False):
            if not _may_migrate(module):
                continue
            live = self._versions.get(part, {})
            if versions is not None:
                saved = versions.get(part, live)
            else:
                # optstate 0.1.0 wrote no versions, so keys that fit are taken to be of this one.
                is_older = live.get("version", 1) > 1 and any(
                    _is_under(name, part) for name in unmatched
                )
                saved = {} if is_older else live
            self._versions[part] = saved
            if saved != live:
                self._migrating.append(part)
                self.notes.append(
                    f"{part or 'it'} was saved as version {saved.get('version')}, "
                    f"and is version {live.get('version')}"
                )
        self.loads_itself = self.loads_itself or self._is_foreign or bool(self._migrating)
        return self._migrating

    def _is_migrating(self, name: str) -> bool:
        return any(_is_under(name, part) for part in self._migrating)

    def apply(self, state: dict[str, Any], allow_missing: bool, allow_unexpected: bool) -> None:
        # load_state_dict() gets none of these, nor are they copied for it.
        apart = self.frozen.left_out.union(self.with_parts, *self._statistics.values())
        before = self._module.state_dict()
        for name in apart | self._lazy.keys():
            before.pop(name, None)
        self._before = deep_copy(before)
        self._is_partial = bool(apart or self._lazy)
        self._given = {name: value for name, value in state.items() if not self._is_migrating(name)}
        loaded: Any = OrderedDict(
            (k, v) for k, v in self._state.items() if k not in apart and not self._is_migrating(k)
        )
        loaded._metadata = self._versions
        for name, keys in self._statistics.items():
            self._quantized.statistics(name, keys, self._state, state)
        for name, value in state.items():
            live = self._state.get(name)
            if name in self.with_parts:
                self._quantized.keep(self.tensors[name])
            if name in self.with_parts and has_parts(value):
                self._quantized.parts(name, self.tensors[name], value)
            elif name in self.with_parts or name not in apart:
                loaded[name] = distributed_like(live, value, None) if is_dtensor(live) else value
        held = [
            (part, name, param)
            for part in self._module.modules()
            for name, param in part._parameters.items()
        ]
        try:
            may_lack, may_add = (
                bool(self._migrating) and allowed for allowed in (allow_missing, allow_unexpected)
            )
            if not (apart or may_lack or may_add):
                self._module.load_state_dict(loaded)
                return
            missing, unexpected = self._module.load_state_dict(loaded, strict=False) or ((), ())
            missing = [name for name in missing if name not in apart]
            if (missing and not may_lack) or (unexpected and not may_add):
                when = "after its migration, " if self._migrating else ""
                raise KeyError(f"{when}it lacks {missing} and has no {unexpected}")
        finally:
            # An optimizer holds the old parameter, so one that loading code replaced is put back.
            for part, name, param in held:
                new = part._parameters.get(name)
                if param is not None and new is not None and new is not param:
                    param.data = new.data
                    part._parameters[name] = param

    def confirm(self) -> list[str]:
        if not self._is_foreign:
            return []
        found = self._module.state_dict()
        paths = described(
            differences(self._given, {k: v for k, v in found.items() if k in self._given})
        )
        has_hooks = any(
            m._load_state_dict_pre_hooks or m._load_state_dict_post_hooks
            for m in self._module.modules()
        )
        return self.excused_by_hooks(paths) if has_hooks else paths

    def undo(self) -> None:
        if self._before is not None:
            self._module.load_state_dict(self._before, strict=not self._is_partial)
        self._quantized.undo()
        self.frozen.after_undo()
        for tensor, cls in self._lazy.values():
            tensor.__class__ = cls

    def attribute_trial(self) -> "_AttributeTrial":
        return _AttributeTrial(self._module, self.warnings)


class _AttributeTrial:
    """Sets the plain attributes that a C++ trainer saved from this module's TorchScript form."""

    def __init__(self, module: nn.Module, warnings: list[str]) -> None:
        self._parts = dict(module.named_modules(remove_duplicate=False))
        self._warnings = warnings
        self._before: list[tuple[nn.Module, str, Any]] = []

    def apply(self, attributes: dict[str, Any]) -> None:
        for path, value in attributes.items():
            owner, _, name = path.rpartition(".")
            part = self._parts.get(owner)
            old = getattr(part, name, self)
            if part is None or name.startswith("__") or old is self or callable(old):
                self._warnings.append(f"it has no attribute {path}, which the file has")
                continue
            self._before.append((part, name, old))
            if isinstance(old, Tensor) and isinstance(value, Tensor):
                value = value.to(old.device)
            setattr(part, name, value)

    def confirm(self) -> list[str]:
        return []

    def undo(self) -> None:
        for part, name, old in reversed(self._before):
            setattr(part, name, old)
