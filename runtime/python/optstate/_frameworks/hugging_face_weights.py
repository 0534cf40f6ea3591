"""The weights in a Trainer's checkpoint. Stock code only logs those that it does not find."""

import copy
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from .._results import refuse, warn


def weights_in(folder: Path) -> Path:
    """One file, or else the folder with its index."""
    files = (folder / name for name in ("model.safetensors", "pytorch_model.bin"))
    return next(filter(Path.exists, files), folder)


def _load_converted(model: Any, folder: Path) -> tuple[list[str], list[str]]:
    """Some models are saved under older names, which only from_pretrained() translates."""
    dtypes = {t.dtype for t in model.state_dict().values() if t.is_floating_point()}
    converted, found = type(model).from_pretrained(
        folder,
        config=copy.deepcopy(model.config),
        dtype=reduce(torch.promote_types, dtypes),
        output_loading_info=True,
        use_kernels=False,  # It would fetch them from the Hub.
    )
    state = {k: v for k, v in converted.state_dict().items() if k not in found["missing_keys"]}
    missing, unexpected = model.load_state_dict(state, strict=False)
    return missing, [*unexpected, *found["unexpected_keys"]]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def complete_weights(
    model: torch.nn.Module, folder: Path, result: tuple[list[str], list[str]]
) -> None:
    """`result` is that of load_state_dict()."""
    missing, unexpected = result
    if missing and unexpected and hasattr(type(model), "config_class"):
        missing, unexpected = _load_converted(model, folder)
    state = model.state_dict(keep_vars=True)
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    loaded = {id(state[name]) for name in state.keys() - set(missing)}  # Tied ones are saved once.
    absent = [n for n in missing if id(state.get(n)) not in loaded and n not in never_saved]
    if trained := [name for name in absent if getattr(state.get(name), "requires_grad", False)]:
        refuse("missing", str(folder), f"has no weights for {_listed(trained)}")
    if absent:
        warn(f"{folder} has no {_listed(absent)}, so the model keeps its own")
    if unexpected:
        warn(f"{folder} has {_listed(unexpected)}, which the model lacks")
