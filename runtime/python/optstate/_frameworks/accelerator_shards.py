"""FSDP2 in Accelerate and the Trainer. Stock code writes the shards, and the engine loads them."""

from pathlib import Path
from typing import Any

from torch.nn import Module

from .holdings import numbered
from .optimizers import NamedOptimizer
from .options import Options
from .takeover import refuse_attach
from .weights import load_parts, shard_files

_SUPPORTED = "use one process, DDP or FSDP2"


def is_sharded(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type.value == "FSDP")


def require_supported(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if is_sharded(accelerator) and not accelerator.is_fsdp2:
        refuse_attach(f"FSDP of version 1 is not supported; {_SUPPORTED}")
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        refuse_attach(f"{kind} is not supported; {_SUPPORTED}")
    sizes = getattr(accelerator, "parallelism_config", None)
    if sizes is not None and sizes.total_size != sizes.dp_replicate_size:
        refuse_attach(f"a parallelism_config that shards is not supported; {_SUPPORTED}")


def self_checked(accelerator: Any) -> set[str]:
    """Each item in them has a checksum, so no rank needs to read them whole."""
    if not is_sharded(accelerator):
        return set()
    names = set()
    for i in range(len(accelerator._models)):
        for name in ("pytorch_model_fsdp", "optimizer"):
            names.add(numbered(name, i, ".bin"))
            names |= shard_files(f"{name}_{i}/", accelerator.num_processes)
    return names


def path_of(folder: Path, name: str, index: int) -> Path:
    """A directory of shards, or else one whole file."""
    shards = folder / f"{name}_{index}"
    return shards if shards.is_dir() else folder / numbered(name, index, ".bin")


def load_model(path: Path, model: Module, options: Options) -> None:
    load_parts(path, {"model" if path.is_dir() else "": model}, options)


def load_optimizer(
    path: Path, named: NamedOptimizer, options: Options, dry_run: bool = False
) -> None:
    load_parts(path, {"optimizer" if path.is_dir() else "": named}, options, dry_run=dry_run)
