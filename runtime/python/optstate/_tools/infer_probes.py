"""Stepping an optimizer on made-up parameters, and noting the state that it keeps."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core
from .._entries.optimizer import OptimizerEntry
from .._entries.schema import Schema

Factory = Callable[[list[nn.Parameter]], Optimizer]
Shape = tuple[int, ...]

HINTS = ("foreach", "fused", "capturable", "differentiable")


@dataclass
class Sample:
    """One parameter's state after some step."""

    param: Tensor
    options: dict[str, Any]
    state: dict[Any, Any]
    everyone: Sequence[Tensor]
    """All the optimizer's parameters."""
    position: int


class Probe:
    """One optimizer over parameters of the given shapes, with some options changed."""

    def __init__(
        self, factory: Factory, shapes: Sequence[Shape], dtype: torch.dtype, changes: dict[str, Any]
    ) -> None:
        self.params = [nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
        self.optimizer = factory(list(self.params))
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(
                f"the factory returned {type(self.optimizer).__name__}, not an optimizer"
            )
        if changes and self.optimizer.state:  # Its constructor has made state by the old options.
            self._rebuild(changes)
        for options in (self.optimizer.defaults, *self.optimizer.param_groups):
            options.update(changes)
        self.first_options = self._envelope()["param_groups"]
        self.samples: list[Sample] = []

    def _rebuild(self, changes: dict[str, Any]) -> None:
        cls = type(self.optimizer)
        taken = inspect.signature(cls.__init__).parameters
        options = {key: value for key, value in self.optimizer.defaults.items() if key in taken}
        self.optimizer = cls(self.params, **(options | changes))

    def _entry(self, schema: Schema | None = None) -> OptimizerEntry:
        entry = OptimizerEntry(
            self.optimizer, [(str(i), p) for i, p in enumerate(self.params)], schema
        )
        entry.describe()
        return entry

    def _envelope(self) -> dict[str, Any]:
        envelope: dict[str, Any] = _as_it_is_now(self._entry().state_dict())
        return envelope

    def validate(self, schema: Schema) -> None:
        _core.validate(lambda: self._entry(schema))

    def _note_state(self) -> None:
        envelope = self._envelope()
        params = self._entry().params
        for group in envelope["param_groups"]:
            options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            for i in group["params"]:
                self.samples.append(
                    Sample(params[i], options, envelope["state"].get(i, {}), params, i)
                )

    def run(self, steps: int, gradients: str) -> None:
        """`gradients` is "dense", "sparse", or "graph" if the optimizer differentiates them."""

        def closure() -> Any:
            with torch.enable_grad():
                loss = torch.stack([(p - 1).abs().float().pow(3).mean() for p in self.params]).sum()
                grads = torch.autograd.grad(loss, self.params, create_graph=gradients == "graph")
            for param, grad in zip(self.params, grads, strict=True):
                param.grad = grad.to_sparse() if gradients == "sparse" else grad
            return loss

        self._note_state()
        getattr(self.optimizer, "train", lambda: None)()
        for step in range(1, steps + 1):
            closure()
            self.optimizer.step(closure)
            if step in (1, 2, steps):
                self._note_state()


def _as_it_is_now(value: Any) -> Any:
    """A later step may resize a tensor, or give it another dtype."""
    if isinstance(value, Tensor):
        return value.detach()
    if type(value) is list:
        return [_as_it_is_now(item) for item in value]
    return (
        {key: _as_it_is_now(item) for key, item in value.items()}
        if isinstance(value, dict)
        else value
    )


def changed_options(
    options: dict[str, Any], annotations: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """Each option alone, set to a value that may switch state on or off, or change its size."""
    for key, value in options.items():
        if isinstance(value, bool) and key not in HINTS:
            yield {key: not value}
        elif isinstance(value, int | float) and key not in (*HINTS, "lr", "eps"):
            others = [0.5] if value == 0 else ([0, 4] if isinstance(value, int) else [0.0])
            yield from ({key: other} for other in others)
        elif isinstance(value, torch.dtype) or (
            value is None and "dtype" in annotations.get(key, "")
        ):
            may_be_none = "None" in annotations.get(key, "")
            yield from (
                {key: other} for other in (torch.float64, torch.bfloat16, *[None] * may_be_none)
            )
        elif isinstance(value, tuple) and value and isinstance(value[0], float):
            yield {key: (0.0 if value[0] else 0.5, *value[1:])}


class Prober:
    """Runs probes, and keeps those that the optimizer can step."""

    def __init__(self, factory: Factory) -> None:
        self._factory = factory
        self._gradients = ["dense", "graph", "sparse"]
        self.failure: Exception | None = None

    def probe(
        self,
        shapes: Sequence[Shape],
        steps: int,
        dtype: torch.dtype = torch.float32,
        changes: dict[str, Any] | None = None,
    ) -> list[Probe]:
        for gradients in self._gradients:
            try:
                probe = Probe(self._factory, shapes, dtype, changes or {})
                probe.run(steps, gradients)
            except Exception as error:
                if _core.is_from_signal(error):
                    raise
                self.failure = self.failure or error
                continue
            self._gradients = [gradients]
            return [probe]
        return []
