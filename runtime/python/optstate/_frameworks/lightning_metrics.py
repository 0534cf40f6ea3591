"""The logged values that schedulers and callbacks monitor. Lightning saves none of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .._entries.protocol import StateDict
from .takeover import replaced

_SUMS = ("value", "cumulated_batch_size")
_FLAGS = ("prog_bar", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


def _arguments_of(meta: Any) -> StateDict:
    """For LightningModule.log()."""
    return {name: getattr(meta, name) for name in _FLAGS} | {
        "logger": None if meta.logger else False,
        "reduce_fx": meta.reduce_fx.__name__,
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
    }


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._waiting: dict[str, StateDict] = {}
        """An epoch's sums so far, until the module logs to them again."""

    def state(self) -> StateDict:
        sums = {
            key: {
                "hook": each.meta.fx,
                "name": each.meta.name,
                "arguments": _arguments_of(each.meta),
                "sums": {x: getattr(each, x).detach().cpu() for x in _SUMS if hasattr(each, x)},
            }
            for key, each in self._trainer.fit_loop.epoch_loop._results.items()
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }
        # Asking the trainer would compute an epoch's values, which may be collective.
        latest = self._trainer._logger_connector._callback_metrics | self._of_this_step()
        values = {k: v.detach().cpu() for k, v in latest.items() if isinstance(v, torch.Tensor)}
        return {"latest": values, "sums": self._waiting | sums}

    def _of_this_step(self) -> StateDict:
        results = self._trainer.fit_loop.epoch_loop._results
        is_in_batch = self._trainer.training and results.batch is not None
        return dict(results.metrics(True)["callback"]) if is_in_batch else {}

    def load(self, state: StateDict) -> None:
        device = self._trainer.lightning_module.device
        self._trainer.callback_metrics.update({k: v.to(device) for k, v in state["latest"].items()})
        self._waiting = dict(state["sums"])

    @contextmanager
    def adding_to_saved_sums(self) -> Iterator[None]:
        fit = self._trainer.fit_loop
        results = fit.epoch_loop._results
        with (
            replaced(results, update_metrics=partial(self._update, results.update_metrics)),
            replaced(fit, on_advance_end=partial(self._end_epoch, fit.on_advance_end)),
        ):
            yield

    def _put_back(self, key: str) -> None:
        metric = self._trainer.fit_loop.epoch_loop._results[key]
        for name, value in self._waiting.pop(key, {"sums": {}})["sums"].items():
            setattr(metric, name, value.to(metric.value.device))

    def _update(self, stock: Any, key: str, *arguments: object) -> None:
        self._put_back(key)
        stock(key, *arguments)

    def _end_epoch(self, stock: Any) -> None:
        module = self._trainer.lightning_module
        for key, saved in dict(self._waiting).items():
            with replaced(module, _current_fx_name=saved["hook"]):
                module.log(saved["name"], 0.0, batch_size=1, **saved["arguments"])
            self._waiting[key] = saved
            self._put_back(key)
        stock()
