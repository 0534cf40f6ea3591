"""What a Lightning Trainer holds, beyond its loop and its loaders."""

from typing import Any

from torch.nn.utils import prune

from .._entries.protocol import StateDict
from .._results import warn
from .._values.classes import is_a
from .holdings import Holdings, Record
from .lightning_hooks import split_by_labels
from .lightning_metrics import Metrics
from .options import Options

_SETTINGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "precision", "limit_train_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
)
_SWITCHES = ("requires_grad", "track_running_stats")
_SAVERS_MEMORY = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)


def _switches_of(module: Any) -> dict[tuple[str, str], Any]:
    """Fine-tuning callbacks flip them as the run goes on."""
    holders = [*module.named_parameters(), *module.named_modules()]
    plain = ((name.removesuffix("_orig"), holder) for name, holder in holders)
    return {(name, s): each for name, each in plain for s in _SWITCHES if hasattr(each, s)}


def _pruned_in(trainer: Any, point: StateDict) -> StateDict:
    """ModelPruning leaves the masks out of a checkpoint, and pruned weights would grow again."""
    pruners = [each for each in trainer.callbacks if is_a(each, "ModelPruning")]
    if not pruners:
        return {}
    has_pruned = pruners[0] in split_by_labels(trainer, point["called"])[0]
    is_due = point["is_over"] and not (has_pruned and point["stage"] == "on_train_epoch_end")
    found: StateDict = {}
    for path, part in trainer.lightning_module.named_modules():
        for name, mask in part.named_buffers(recurse=False):
            if name.endswith("_mask") and hasattr(part, f"{name[:-5]}_orig"):
                # It prunes by the weights that the last forward pass used.
                used = getattr(part, name[:-5]).detach() if is_due else None
                found.setdefault(path, {})[name[:-5]] = mask.bool(), used
    return found


def _prune_again(module: Any, pruned: StateDict) -> None:
    for path, part in module.named_modules():
        for name, (mask, used) in pruned.get(path, {}).items():
            if not hasattr(part, f"{name}_orig"):
                prune.custom_from_mask(part, name, mask.to(module.device))  # type: ignore[no-untyped-call]
            if used is not None:
                setattr(part, name, used.to(module.device))


class Held:
    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer = trainer
        self.options = options
        self.metrics = Metrics(trainer)
        self.path: object = None
        """Of the checkpoint that this fit resumes."""
        self.weights_only: bool | None = None
        self._at_first: dict[tuple[str, str], bool] = {}
        self._settings: dict[str, str] = {}

    def note(self) -> None:
        """Once it is set up, and before it loads or trains."""
        trainer = self._trainer
        self._settings = {name: str(getattr(trainer, name)) for name in _SETTINGS}
        switches = _switches_of(trainer.lightning_module).items()
        self._at_first = {key: getattr(holder, key[1]) for key, holder in switches}
        self.holdings()

    def holdings(self) -> Holdings:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        held = ([trainer.lightning_module], trainer.optimizers, schedulers)
        return Holdings(*held, self._settings, [trainer.strategy.model])

    def record(self, path: str, point: StateDict, are_all_here: bool) -> Record:
        trainer, module = self._trainer, self._trainer.lightning_module
        # Automatic optimization zeroes them, unless it is in an accumulation.
        is_accumulating = trainer.fit_loop._should_accumulate()
        if point["stage"] == "on_train_batch_start":
            is_accumulating = trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches > 0
        are_needed = is_accumulating or not module.automatic_optimization
        record = self.holdings().record(has_gradients=are_needed, are_all_here=are_all_here)
        now = {key: getattr(holder, key[1]) for key, holder in _switches_of(module).items()}
        flipped = [
            [*key, value] for key, value in now.items() if self._at_first.get(key, value) != value
        ]
        savers = {}
        for each in (x for x in trainer.callbacks if is_a(x, "ModelCheckpoint")):
            memory = {name: vars(each)[name] for name in _SAVERS_MEMORY if name in vars(each)}
            if each in split_by_labels(trainer, point["called"][-1:])[0]:
                memory = dict(zip(_SAVERS_MEMORY, (trainer.global_step, path, False), strict=True))
            savers[each.state_key] = memory | {_SAVERS_MEMORY[1]: str(memory[_SAVERS_MEMORY[1]])}
        record.shared.update(flipped=flipped, savers=savers, pruned=_pruned_in(trainer, point))
        record.shared["metrics"] = record.own["metrics"] = self.metrics.state()
        return record

    def load_again(self) -> None:
        self._trainer._checkpoint_connector.restore(self.path, self.weights_only)

    def restore(self, record: Record) -> None:
        trainer, module, saved = self._trainer, self._trainer.lightning_module, record.shared
        self.holdings().restore(record, self.options)
        switches = _switches_of(module)
        for name, switch, value in saved["flipped"]:
            if (name, switch) in switches:
                setattr(switches[name, switch], switch, value)
        _prune_again(module, saved["pruned"])
        for each in trainer.callbacks:
            vars(each).update(saved["savers"].get(each.state_key, {}))
        self.metrics.load((record.own or saved)["metrics"])
        stoppers = (each for each in trainer.callbacks if is_a(each, "EarlyStopping"))
        if saved["loop"]["should_stop"] and any(x.stopping_reason.value for x in stoppers):
            trainer.should_stop = True
            warn(f"{record.where} is from a run that stopped early; to go on, remove EarlyStopping")
