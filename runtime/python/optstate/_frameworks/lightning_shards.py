"""ModelParallelStrategy. Stock code writes the shards, and the engine loads them."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from torch.nn import Module

from .. import _core
from .._entries.protocol import StateDict
from .holdings import Holdings, Record
from .lightning_files import trust_of
from .optimizers import NamedOptimizer
from .options import Options
from .ranks import joined_ranks
from .weights import load_parts, shard_again, shard_files

_REST = "meta.pt"


def save_folder(
    strategy: Any, path: Path, record: Record | None, write: Callable[[Path], None]
) -> None:
    meeting = _core.Meeting(joined_ranks(strategy.world_size), path.name, 0, True)
    with closing(_core.FolderSave(path, path.parent, path.name, meeting)) as save:
        write(save.staged)  # It has all ranks write into the first one's.
        if record:
            record.write(save.staged, save.is_leader)
        if save.is_leader and (path.is_symlink() or path.is_file()):
            path.unlink()
        save.finish(shard_files("", strategy.world_size))


def with_names(state: StateDict, module: Module) -> StateDict:
    """For one whole file, in which stock code numbers the parameters as the module lists them."""
    names = [name for name, _ in module.named_parameters()]
    groups = state.get("param_groups", ())
    named = [{**group, "param_names": [names[i] for i in group["params"]]} for group in groups]
    return {**state, "param_groups": named} if named else state


def load(
    strategy: Any, path: Path, holdings: Holdings, options: Options, weights_only: bool | None
) -> tuple[StateDict, Record | None]:
    """Loads the model and the optimizers, and returns the rest."""
    trust, module = trust_of(weights_only), strategy.lightning_module
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    _core.require_intact(path, set())
    is_folder = path.is_dir()
    rest = (
        trust.read(path / _REST)
        if is_folder
        else trust.read(path, mode="map", verify_payload=False)
    )
    shard_again(module)
    parts: dict[str, Module | NamedOptimizer] = {"state_dict": module}
    if "lr_schedulers" in rest and "optimizer" not in options.skipped:
        key = "optimizer_{}" if is_folder else "optimizer_states.{}"
        parts |= {key.format(i): holdings.named(x) for i, x in enumerate(strategy.optimizers)}
    lenient = {"allow_missing": True, "allow_unexpected": True}
    load_parts(path, parts, options, **{} if module.strict_loading else lenient)
    rest.pop("state_dict", None)
    return rest, Record.read(path, trust) if is_folder else None
