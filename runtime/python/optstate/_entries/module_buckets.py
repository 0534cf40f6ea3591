"""DDP's buckets, which decide the order in which three or more ranks sum a gradient.

DDP sorts them anew after its first step, by when each gradient was ready. A resumed run would take
one step with the unsorted ones, and round differently. Each function is collective.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._torch import Reducer

BUCKETS_KEY = "optstate_buckets"


def reducer_of(module: nn.Module, rank_count: int) -> Reducer | None:
    """Only in a call that all of DDP's ranks make."""
    if not isinstance(module, DistributedDataParallel):
        return None
    is_everyone = rank_count == dist.get_world_size() and module.process_group.size() > 2
    return Reducer(module) if is_everyone and Reducer(module).can_be_sorted() else None


def order_of(reducer: Reducer, params: Mapping[str, Tensor]) -> list[str]:
    """Empty before the first step."""
    names = {id(param): name for name, param in params.items()}
    return [names[id(param)] for param in reducer.sorted_parameters()]


def sort_buckets(reducer: Reducer, params: Mapping[str, Tensor], names: list[str]) -> None:
    """By a backward pass of zeros, which reaches the parameters in that order."""
    order = [params[name] for name in names if name in params]
    if reducer.is_sorted() or set(map(id, order)) != set(map(id, reducer.parameters())):
        return
    gradients = [param.grad for param in order]
    for param in order:
        param.grad = None
    with torch.enable_grad():
        reducer.expect_backward()
        # Autograd starts with what was computed last.
        torch.stack([param.sum().float().cpu() * 0 for param in reversed(order)]).sum().backward()  # type: ignore[no-untyped-call]
    reducer.sort()
    for param, gradient in zip(order, gradients, strict=True):
        param.grad = gradient
