"""What a module depends on and its state_dict() leaves out.

A file describes each such thing in the state_dict()'s `_metadata`, under the thing's own name.
Stock code passes over that, and renames apply to it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._results import Problem
from .._torch import chunks_of, has_unsynced_gradients, is_dtensor, local_of, unsaved_buffers_of
from .habits import habits_of
from .protocol import Remarks, StateDict

_KEY = "optstate_unsaved"
_UNSYNCED = "unsynced_gradients"
_Parts = Mapping[str, nn.Module]


def fingerprint_of(tensor: Tensor, value: object) -> StateDict:
    """Only a shard of the same place can be compared."""
    boxes = (
        [[*offsets, *sizes] for offsets, sizes in chunks_of(tensor)] if is_dtensor(tensor) else []
    )
    return {
        "fingerprint": None if local_of(tensor).is_meta else _core.fingerprint(value),
        "part": boxes,
    }


def has_other_values(saved: Mapping[str, Any], live: Mapping[str, Any]) -> bool:
    is_comparable = saved.get("fingerprint") is not None and saved["part"] == live["part"]
    return is_comparable and saved["fingerprint"] != live["fingerprint"]


def _buffers(parts: _Parts) -> Iterator[tuple[str, Tensor]]:
    for path, part in parts.items():
        for name, buffer in unsaved_buffers_of(part).items():
            if (
                type(local_of(buffer)) is Tensor
                and buffer.layout == torch.strided
                and not buffer.is_quantized
            ):
                yield f"{path}.{name}".lstrip("."), buffer


def _mark_of(buffer: Tensor) -> StateDict:
    return {
        "shape": list(buffer.shape),
        "dtype": str(buffer.dtype),
        **fingerprint_of(buffer, buffer),
    }


def _numbers(parts: _Parts) -> Iterator[tuple[str, str, object]]:
    """Each plain attribute that is a "count" of forward passes, or a "mode" of the weights."""
    for path, part in parts.items():
        cls, prefix = type(part), f"{path}." if path else ""
        for name in habits_of(cls, "forward").counted:
            if type(vars(part).get(name)) in (int, float):
                yield prefix + name, "count", vars(part)[name]
        # As when train() takes an adapter out of the weights, and eval() folds it in.
        switch = habits_of(cls, "train")
        writes = any(name in ("data", "weight") or "merge" in name for name in switch.used)
        is_mergeable = hasattr(cls, "merged") or "merged" in vars(part)
        for name in (switch.assigned - {"training"} if writes else set()) | (
            {"merged"} if is_mergeable else set()
        ):
            if type(value := getattr(part, name, None)) is bool:
                yield prefix + name, "mode", value


class Unsaved:
    """A buffer that has changed since add() is a cache, but one number is restored."""

    def __init__(self, parts: _Parts) -> None:
        self._at_first = {name: _mark_of(buffer) for name, buffer in _buffers(parts)}

    def _has_changed(self, name: str, mark: StateDict) -> bool:
        first = self._at_first.get(name)
        if first is None or first["shape"] != mark["shape"]:
            return True
        return first["dtype"] == mark["dtype"] and has_other_values(first, mark)

    def record(self, parts: _Parts) -> StateDict:
        record: StateDict = {name: {kind: value} for name, kind, value in _numbers(parts)}
        for name, buffer in _buffers(parts):
            if not self._has_changed(name, mark := _mark_of(buffer)):
                record[name] = mark
            elif buffer.numel() == 1 and name in self._at_first and not buffer.is_complex():
                record[name] = {"count": local_of(buffer).item()}
        if any(map(has_unsynced_gradients, parts.values())):
            record[_UNSYNCED] = {}
        return {name: {_KEY: item} for name, item in record.items()}

    def compare(self, parts: _Parts, versions: StateDict, remarks: Remarks) -> StateDict:
        """Remarks on what differs from the file's record. Returns the counts to restore."""
        saved = {k: v[_KEY] for k, v in versions.items() if isinstance(v, dict) and _KEY in v}
        counts = {name: item["count"] for name, item in saved.items() if "count" in item}
        known = set()
        if _UNSYNCED in saved:
            why = "were in FSDP, and are not in the file; save after a step, or with the sync on"
            remarks.changes.append(Problem("missing", (_UNSYNCED,), why))
        for name, kind, value in _numbers(parts) if saved else ():
            known.add(name)
            if kind == "mode" and saved.get(name, {}).get("mode", value) != value:
                why = f"is {value}, and was {not value} when the weights were saved"
                cure = (
                    "first call eval(), train() or the adapter's unmerge, to match the saving run"
                )
                remarks.changes.append(Problem("bad_value", (name,), f"{why}; {cure}"))
        for name, buffer in _buffers(parts) if saved else ():
            known.update([name] if buffer.numel() == 1 else [])
            # One of another shape is a cache or a mask for another length.
            if saved.get(name, {}).get("shape") != list(buffer.shape):
                continue
            mark = _mark_of(buffer)
            is_cache = "cache" in name and self._has_changed(name, mark)
            if has_other_values(saved[name], mark) and not is_cache:
                why = "is a buffer that is not saved, and differs from the saved run's"
                code = "bad_value" if saved[name]["dtype"] == mark["dtype"] else "wrong_dtype"
                remarks.changes.append(Problem(code, (name,), why))
        return {name: count for name, count in counts.items() if name in known}


def shows_state(entry: object) -> bool:
    """For one whose state_dict() is empty. torchmetrics lists a metric's state in `_defaults`."""
    attributes = getattr(entry, "__dict__", {})
    changing = frozenset() if isinstance(entry, nn.Module) else habits_of(type(entry)).assigned
    return bool(attributes.get("_defaults")) or any(
        isinstance(value, Tensor) or name in changing for name, value in attributes.items()
    )


EMPTY_STATE = Problem(
    "unsupported",
    (),
    "has state in its attributes, but its state_dict() is empty, so nothing would be restored; "
    "for a metric, call persistent(True)",
)
