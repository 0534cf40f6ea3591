"""What an Accelerator holds, noted as it prepares each thing."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .._entries.lazy_loaders import is_torchdata_loader
from .._results import refuse, warn
from .accelerator_loaders import follow, is_prepared
from .accelerator_shards import is_sharded
from .draws import Draws, NoticingDraws
from .holdings import Holdings, numbered
from .loaders import has_workers
from .takeover import Takeover, replaced

_replicas: "WeakSet[Module]" = WeakSet()
_unclaimed: "WeakKeyDictionary[object, tuple[Path, dict[str, int]]]" = WeakKeyDictionary()
_FILES = {
    "model": ("model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp.bin"),
    "optimizer": ("optimizer.bin",),
    "scheduler": ("scheduler.bin",),
}
_SHARDS = {"model": "pytorch_model_fsdp_{}", "optimizer": "optimizer_{}"}


def holdings_of(accelerator: Any) -> Holdings:
    settings = {
        "gradient_accumulation_steps": str(accelerator.gradient_accumulation_steps),
        "mixed_precision": str(accelerator.mixed_precision),
    }
    held = (accelerator._models, accelerator._optimizers, accelerator._schedulers)
    return Holdings(*held, settings, list(_replicas))


def loaders_of(accelerator: Any) -> dict[int, Any]:
    return {i: follow(x) for i, x in enumerate(accelerator._dataloaders) if is_prepared(x)}


def _has_file(folder: Path, kind: str, index: int) -> bool:
    names = [numbered(file.stem, index, file.suffix) for file in map(Path, _FILES[kind])]
    names += [_SHARDS[kind].format(index)] if kind in _SHARDS else []
    return any((folder / name).exists() for name in names)


def _refuse_unloaded(folder: Path, kind: str) -> None:
    cure = "" if kind == "model" else f', or attach with skip=["{kind}"] to start it afresh'
    why = f"has a {kind} that was not prepared when load_state() ran, so it would not be loaded"
    refuse("missing", str(folder), f"{why}; call prepare() first{cure}")


def note_load(accelerator: Any, folder: Path, skipped: list[str]) -> None:
    """Leaving a part unloaded is a mistake only if the script prepares that part afterwards."""
    counts = {kind: len(getattr(accelerator, f"_{kind}s")) for kind in _FILES}
    takes_any = accelerator._custom_objects or accelerator._load_model_state_pre_hook
    if not any(counts.values()) and not takes_any and _has_file(folder, "model", 0):
        _refuse_unloaded(folder, "model")
    left = {k: n for k, n in counts.items() if k not in skipped and _has_file(folder, k, n)}
    _unclaimed[accelerator] = folder, left


class Preparing(Takeover):
    methods = ("prepare", "prepare_model", "prepare_data_loader", "backward")

    def __init__(self, accelerator: Any) -> None:
        super().__init__(accelerator)
        self._has_trained = False

    def prepare(self, *arguments: object, **keywords: object) -> Any:
        prepared = self.stock("prepare", *arguments, **keywords)
        folder, left = _unclaimed.get(self.target, (Path(), {}))
        for kind, count in left.items():
            if len(getattr(self.target, f"_{kind}s")) > count:
                _refuse_unloaded(folder, kind)
        holdings_of(self.target)
        return prepared

    def prepare_model(self, *arguments: object, **keywords: object) -> Any:
        model = self.stock("prepare_model", *arguments, **keywords)
        inner = getattr(model, "_orig_mod", model)
        if isinstance(inner, DistributedDataParallel):
            _replicas.add(inner)
        return model

    def prepare_data_loader(self, data_loader: Any, *arguments: object, **keywords: object) -> Any:
        """torchdata's starts its workers here, for the first pass."""
        if is_prepared(data_loader) or not has_workers(data_loader):
            loader = self.stock("prepare_data_loader", data_loader, *arguments, **keywords)
            loaders_of(self.target)
            return loader
        begun, noticing = Draws(data_loader).now(), NoticingDraws(data_loader.collate_fn)
        with replaced(data_loader, collate_fn=noticing):
            loader = self.stock("prepare_data_loader", data_loader, *arguments, **keywords)
        loader.base_dataloader.collate_fn = noticing.collate
        followed = follow(loader).followed
        followed.noticing = noticing
        if is_torchdata_loader(followed.loader):
            # Accelerate may have given the sampler a new generator.
            seeded = getattr(loader, "synchronized_generator", None)
            if seeded is not None and not begun["own"]:
                begun["own"] = [torch.Generator().manual_seed(seeded.initial_seed()).get_state()]
            followed.begun_early = begun
        return loader

    def backward(self, *arguments: object, **keywords: object) -> None:
        if not self._has_trained:
            self._has_trained = True
            self._warn_at_start()
        for each in loaders_of(self.target).values():
            each.warn_if_it_repeats()
        self.stock("backward", *arguments, **keywords)

    def _warn_at_start(self) -> None:
        accelerator = self.target
        if not is_sharded(accelerator):  # Its modules have other parameters during a pass.
            holdings_of(accelerator).warn_of_unshared_parameters()
        syncs = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        if is_sharded(accelerator) and accelerator.gradient_accumulation_steps > 1 and not syncs:
            warn(
                "FSDP keeps the gradients of an unfinished accumulation to itself, so only a save "
                "after a step can be resumed; to save at any batch, set sync_each_batch=True"
            )
