"""What an object keeps in plain attributes, where state_dict() does not look.

Each is progress, a setting or unknown. runtime/pipeline/attributes.hpp says what follows from that.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from enum import Enum
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._torch import is_bookkeeping
from .._values.classes import is_dataclass_object, qualified_name, set_attributes
from .digests import digest_of
from .habits import habits_of
from .optimizer_inner import inner_optimizers, is_stock
from .progress import Progress, Unsavable, generator_entry_for
from .protocol import StateDict

# Flags for one-time set-up and warnings, which a fresh optimizer must not inherit.
_NOT_STATE_IN = {"bitsandbytes": {"initialized", "_cpu_paged_warned"}}


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_scalar(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_scalar, value))
    return value is None or isinstance(value, int | float | str | bytes | Enum | torch.dtype)


def _kind_of(holder: object, name: str, value: object) -> str:
    is_record = is_dataclass_object(holder) or type(holder) is SimpleNamespace
    if is_record and not isinstance(value, str):
        return "progress"  # Any code may have set it.
    cls = type(holder)
    training, built = habits_of(cls), habits_of(cls, "__init__")
    if name in habits_of(cls, "step").assigned:
        return "progress"
    if name not in training.used or isinstance(value, str):
        return "setting"
    if _is_scalar(value):
        if name in built.computed_from_arguments and name not in training.counted:
            return "setting"
        return "progress" if name in training.assigned else "unknown"
    if name not in built.copied_from_arguments or generator_entry_for(value):
        return "progress"  # It may change in place.
    return "unknown" if isinstance(value, Tensor) else "setting"


class Attributes:
    """Of an object, the optimizers inside it, and its package's helpers, such as a loss scaler."""

    def __init__(
        self, target: object, params: Mapping[str, Tensor], fields: Container[str] = ()
    ) -> None:
        self._target = target
        self._names = {id(param): name for name, param in params.items()}
        self._fields = fields
        self._progress = Progress(target, params)
        self._undo: list[Callable[[], object]] = []

    def _holders(self) -> Iterator[tuple[str, object]]:
        inner = [(f"{i.label(self._names)}.", i.optimizer) for i in inner_optimizers(self._target)]
        for path, holder in [("", self._target), *inner]:
            yield path, holder
            for name, value in self._own(holder):
                if self._is_helper(holder, name, value):
                    yield f"{path}{name}.", value

    def _is_helper(self, holder: object, name: str, value: object) -> bool:
        is_object = hasattr(value, "__dict__") and not isinstance(value, Enum | dict | Tensor)
        is_built_here = name not in habits_of(type(holder), "__init__").copied_from_arguments
        is_related = _package_of(value) == _package_of(holder) or type(value) is SimpleNamespace
        is_optimizer_s = hasattr(holder, "zero_grad") and is_related
        return is_object and is_built_here and is_optimizer_s

    def _own(self, holder: object) -> Iterator[tuple[str, object]]:
        ignored = _NOT_STATE_IN.get(_package_of(holder), ()), self._fields
        for name, value in {} if is_stock(holder) else getattr(holder, "__dict__", {}).items():
            is_code = callable(value) or isinstance(value, Optimizer)
            if not (is_code or is_bookkeeping(name) or any(name in each for each in ignored)):
                yield name, value

    def described(self) -> StateDict:
        found: StateDict = {}
        for path, holder in self._holders():
            if path and isinstance(holder, Optimizer):
                found[f"{path}__class__"] = qualified_name(holder)
            for name, value in self._own(holder):
                kind = (
                    "holder"
                    if self._is_helper(holder, name, value)
                    else _kind_of(holder, name, value)
                )
                text = digest_of(value, self._names)
                found[path + name] = one = {
                    "kind": kind,
                    "text": text,
                    "is_scalar": _is_scalar(value),
                }
                if kind == "progress":
                    may_have_text = name in habits_of(type(holder), "step").assigned
                    try:
                        one["value"] = self._progress.encoded(value, may_have_text)
                    except Unsavable:
                        one["kind"] = "unknown"
        return found

    def restore(self, record: StateDict) -> None:
        holders = dict(self._holders()) if record else {}
        for key, saved in record.items():
            path, dot, name = key.rpartition(".")
            holder = holders.get(path + dot)
            is_progress = isinstance(saved, dict) and saved["kind"] == "progress"
            if not is_progress or holder is None or name.startswith("__"):
                continue
            live = vars(holder).get(name)
            try:
                if name in vars(holder) and _core.is_kept(
                    saved["value"], self._progress.encoded(live, True)
                ):
                    continue
            except Unsavable:
                pass
            self._undo.append(partial(_put_back, holder, name, dict(vars(holder))))
            set_attributes(holder, {name: self._progress.decoded(saved["value"], live, self._undo)})

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _put_back(holder: object, name: str, before: StateDict) -> None:
    vars(holder).pop(name, None)
    vars(holder).update({name: before[name]} if name in before else {})
