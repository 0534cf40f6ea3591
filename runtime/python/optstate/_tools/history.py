"""The statistics of a run's tensors, from step to step."""

from collections.abc import Callable
from typing import Any

from .. import _core
from .._api.options import for_core
from .._api.paths import Path, StorageOptions, located


def history(
    path: Path,
    *,
    field: str | None = None,
    key: str | None = None,
    progress: bool | Callable[[int, int], bool | None] = False,
    storage_options: StorageOptions = None,
) -> list[dict[str, Any]]:
    """Returns a row for each floating-point tensor at each step of a CheckpointDirectory.

    A row has `step`, `entry`, `name`, `field`, `norm`, `min`, `max` and `non_finite`, and
    pandas.DataFrame() takes the list. The norm and the range are those of the finite elements. The
    field is "value" for all but an optimizer's state. `field` keeps only one, and `key` only the
    tensors under a path such as "model.layers.0". A damaged step is left out, with a warning.
    """
    options = for_core({"key": key or "", "progress": progress}, "reading")
    return _core.history(*located(path, storage_options), field or "", options)
