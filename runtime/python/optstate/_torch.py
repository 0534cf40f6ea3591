"""Refuses another PyTorch than the one built against, before its symbols fail to resolve."""

from datetime import timedelta

import torch

from ._build_info import TORCH_VERSION

if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
    raise ImportError(
        f"optstate was built against PyTorch {TORCH_VERSION}, but {torch.__version__} is "
        "installed. Build it again: pip install --force-reinstall --no-deps --no-cache-dir, with "
        "its source"
    )


def default_group_timeout() -> timedelta:
    store = torch.distributed.distributed_c10d._get_default_store()
    timeout: timedelta = store.timeout  # type: ignore[attr-defined]
    return timeout
