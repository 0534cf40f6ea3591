"""What `progress=True` stands for."""

import importlib
from typing import Any


class ProgressBar:
    """A progress callback for one call. If the call fails, tqdm closes the bar as it is dropped."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._tqdm = importlib.import_module("tqdm.auto").tqdm  # Too slow for `import optstate`.
        self._bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        if self._bar is None:
            if done == 0:  # The call is still waiting, and does not know its size.
                return
            self._bar = self._tqdm(desc=self._label, total=total, unit="B", unit_scale=True)
        self._bar.update(done - self._bar.n)
        if done >= total:
            self._bar.close()
