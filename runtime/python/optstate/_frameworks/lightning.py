"""Lightning, under both its names. A CheckpointIO plugin and the strategy's methods serve."""

import copy
import pathlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from .. import _core
from .._api.paths import Path, is_url
from .._results import refuse
from .._values.classes import is_a
from . import lightning_shards as shards
from .holdings import Record
from .lightning_files import CheckpointFiles
from .lightning_fit import Fit
from .lightning_ranks import RECORD_KEY, gathered, own_part
from .lightning_urls import FindsLastAtUrl, ListsWithOptions, listing_callbacks
from .optimizers import SavedState
from .options import Options
from .ranks import joined_ranks
from .takeover import Takeover, refuse_attach
from .weights import run_of

_SUPPORTED = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_OTHERS = ("DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy")  # Their subclasses.


class _Strategy(Takeover):
    replaces = ("optimizer_state", "load_optimizer_state_dict")
    methods = (
        *replaces,
        *("save_checkpoint", "load_checkpoint", "load_model_state_dict"),
        *("connect", "setup_environment", "setup"),
    )

    def __init__(self, strategy: Any, fit: Fit, options: Options) -> None:
        super().__init__(strategy)
        self._fit = fit
        self._options = options
        self._is_sharded = is_a(strategy, "ModelParallelStrategy")
        self._path = ""

    def connect(self, model: Module) -> None:
        self._fit.expect(None, None, {}, None)
        self.stock("connect", model)

    def setup_environment(self) -> None:
        self.stock("setup_environment")
        # Now, since a signal's or an exception's handler may save on one rank alone.
        joined_ranks(getattr(self.target, "world_size", 1))

    def setup(self, trainer: object) -> None:
        self.stock("setup", trainer)
        self._fit.held.note()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._is_sharded:
            state: dict[str, Any] = self.stock("optimizer_state", optimizer)
            is_whole = not self.target._save_distributed_checkpoint
            return shards.with_names(state, self.target.model) if is_whole else state
        if hasattr(optimizer, "consolidate_state_dict"):
            optimizer.consolidate_state_dict()
            if not self.target.is_global_zero:
                return {}
        return self._fit.held.holdings().named(optimizer).state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, *arguments: object, **keywords: object
    ) -> None:
        strategy = self.target
        record = self._fit.record(checkpoint, str(filepath))
        if self._is_sharded and strategy._save_distributed_checkpoint:
            path = pathlib.Path(strategy.broadcast(filepath)).absolute()
            write = partial(self.stock, "save_checkpoint", checkpoint)
            shards.save_folder(strategy, path, record, write)
            return
        if record:
            size = getattr(strategy, "world_size", 1)
            checkpoint = {**checkpoint, RECORD_KEY: gathered(record, size, self._is_sharded)}
        self.stock("save_checkpoint", checkpoint, filepath, *arguments, **keywords)

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> object:
        strategy, held, record = self.target, self._fit.held, None
        self._path = str(checkpoint_path)
        if self._is_sharded:
            path = pathlib.Path(strategy.broadcast(checkpoint_path))
            load = partial(shards.load, strategy, path, held.holdings(), self._options)
            checkpoint, record = load(weights_only)
        else:
            checkpoint = self.stock("load_checkpoint", checkpoint_path, weights_only=weights_only)
        if RECORD_KEY in checkpoint:
            place = getattr(strategy, "global_rank", 0), getattr(strategy, "world_size", 1)
            record = own_part(checkpoint.pop(RECORD_KEY), *place, self._path)
            record = Record(*copy.deepcopy(record))  # Views would keep the file mapped.
        if "scheduler" in self._options.skipped and "lr_schedulers" in checkpoint:
            checkpoint["lr_schedulers"] = []
        self._fit.expect(checkpoint_path, weights_only, checkpoint, record)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._is_sharded or not self._options.concern_weights:
            self.stock("load_model_state_dict", checkpoint, strict)
            return
        lenient = {} if strict else {"allow_missing": True, "allow_unexpected": True}
        run = run_of({"state_dict": self.target.lightning_module})
        tree, some = {"state_dict": checkpoint["state_dict"]}, _core.Selection.some_entries
        _core.load_tree(self._path, tree, run, self._options.for_load(**lenient), some)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states, optimizers = checkpoint["optimizer_states"], self.target.optimizers
        if "optimizer" in self._options.skipped:
            return
        # A module's hook may empty the list, to start its optimizers afresh.
        if states and len(states) != len(optimizers):
            counts = f"has {len(states)} optimizers, and the trainer has {len(optimizers)}"
            refuse("wrong_optimizer", self._path, counts)
        holdings = self._fit.held.holdings()
        for i, (optimizer, state) in enumerate(zip(optimizers, states, strict=False)):
            saved = SavedState(state, f"{self._path}: optimizer_states.{i}", is_url(self._path))
            holdings.named(optimizer).load(saved, self._options)


def _with_files(plugin: Any, files: CheckpointFiles) -> Any:
    name = type(plugin).__name__
    if name == "AsyncCheckpointIO":
        return type(plugin)(_with_files(plugin.checkpoint_io, files))
    if name != "TorchCheckpointIO":
        refuse_attach(f"the plugin {name} already saves and loads the checkpoints")
    return files


def attach_lightning(trainer: Any, options: Options) -> None:
    strategy = trainer.strategy
    if not any(is_a(strategy, x) for x in _SUPPORTED) or any(is_a(strategy, x) for x in _OTHERS):
        cure = "use one process, DDP or ModelParallelStrategy"
        refuse_attach(f"{type(strategy).__name__} is not supported; {cure}")
    fit, storage = Fit(trainer, options), options.storage or {}
    takeovers = [
        _Strategy(strategy, fit, options),
        *fit.takeovers,
        FindsLastAtUrl(trainer, storage),
    ]
    if storage:
        takeovers += [ListsWithOptions(each, storage) for each in listing_callbacks(trainer)]
    strategy.checkpoint_io = _with_files(strategy.checkpoint_io, CheckpointFiles(options))
    for takeover in takeovers:
        takeover.install()
