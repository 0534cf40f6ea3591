"""Lightning, under both its names. A CheckpointIO plugin and the strategy's methods serve."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from .._api.paths import Path, StorageOptions, is_url
from .._results import refuse
from .lightning_files import CheckpointFiles
from .lightning_generators import Generators
from .lightning_urls import FindsLastAtUrl, ListsWithOptions, listing_callbacks
from .optimizers import NamedOptimizer, SavedState
from .ranks import joined_ranks
from .takeover import Takeover, refuse_attach

_WHOLE_REPLICAS = ("SingleDeviceStrategy", "DDPStrategy")
_OTHERS = ("DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy")  # Their subclasses.
_GENERATORS_KEY = "optstate_generators"


class _Strategy(Takeover):
    replaces = ("optimizer_state", "load_optimizer_state_dict")
    methods = (
        *replaces,
        "save_checkpoint",
        "load_checkpoint",
        "on_train_start",
        "connect",
        "setup_environment",
    )

    def __init__(self, strategy: Any, generators: Generators) -> None:
        super().__init__(strategy)
        self._generators = generators
        self._path = ""

    def _named(self, optimizer: Optimizer) -> NamedOptimizer:
        schedulers = [config.scheduler for config in self.target.lr_scheduler_configs]
        return NamedOptimizer(optimizer, {"": self.target.lightning_module}, schedulers)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if hasattr(optimizer, "consolidate_state_dict"):
            optimizer.consolidate_state_dict()
            if not self.target.is_global_zero:
                return {}
        return self._named(optimizer).state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], *arguments: object, **keywords: object
    ) -> None:
        if "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, _GENERATORS_KEY: self._generators.gather()}
        self.stock("save_checkpoint", checkpoint, *arguments, **keywords)

    def load_checkpoint(
        self, checkpoint_path: Path, *arguments: object, **keywords: object
    ) -> object:
        self._path = str(checkpoint_path)
        return self.stock("load_checkpoint", checkpoint_path, *arguments, **keywords)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states, optimizers = checkpoint["optimizer_states"], self.target.optimizers
        # A module's hook may empty the list, to start its optimizers afresh.
        if states and len(states) != len(optimizers):
            counts = f"has {len(states)} optimizers, and the trainer has {len(optimizers)}"
            refuse("wrong_optimizer", self._path, counts)
        for i, (optimizer, state) in enumerate(zip(optimizers, states, strict=False)):
            where = f"{self._path}: optimizer_states.{i}"
            self._named(optimizer).load(SavedState(state, where, is_given_away=is_url(self._path)))
        self._generators.expect(checkpoint.get(_GENERATORS_KEY), self._path)

    def connect(self, model: Module) -> None:
        self._generators.expect(None, "")  # The Tuner ends with a load that no training follows.
        self.stock("connect", model)

    def setup_environment(self) -> None:
        self.stock("setup_environment")
        # Now, since a signal's or an exception's handler may save on one rank alone.
        joined_ranks(getattr(self.target, "world_size", 1))

    def on_train_start(self) -> None:
        self.stock("on_train_start")
        self._generators.restore()


def _with_files(plugin: Any, files: CheckpointFiles) -> Any:
    name = type(plugin).__name__
    if name == "AsyncCheckpointIO":
        return type(plugin)(_with_files(plugin.checkpoint_io, files))
    if name != "TorchCheckpointIO":
        refuse_attach(f"the plugin {name} already saves and loads the checkpoints")
    return files


def attach_lightning(trainer: Any, storage_options: StorageOptions) -> None:
    strategy = trainer.strategy
    classes = {cls.__name__ for cls in type(strategy).__mro__}
    if classes.isdisjoint(_WHOLE_REPLICAS) or not classes.isdisjoint(_OTHERS):
        refuse_attach(f"{type(strategy).__name__} is not supported; use one process or DDP")
    generators = Generators(trainer)
    options = storage_options or {}
    takeovers = [_Strategy(strategy, generators), generators, FindsLastAtUrl(trainer, options)]
    if options:
        takeovers += [ListsWithOptions(each, options) for each in listing_callbacks(trainer)]
    strategy.checkpoint_io = _with_files(strategy.checkpoint_io, CheckpointFiles(storage_options))
    for takeover in takeovers:
        takeover.install()
