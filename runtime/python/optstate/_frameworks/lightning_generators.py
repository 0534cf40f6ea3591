"""Each rank's random generators, which Lightning does not save. Dropout and shuffling use them."""

import pickle
from collections.abc import Iterable
from typing import Any

from .. import _core
from .._entries.global_generators import generator_states, set_generator_states
from .ranks import joined_ranks
from .takeover import Takeover, warn


def _plain_states() -> dict[str, Any]:
    """Without NumPy's array, which stock code would refuse to load."""
    states = generator_states()
    numpy = states.get("numpy.random", {}).get("state", {})
    numpy.update({key: value.tolist() for key, value in numpy.items() if hasattr(value, "tolist")})
    return states


class Generators(Takeover):
    methods = ("on_run_start",)

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.fit_loop.epoch_loop)
        self._loaded: dict[str, Any] | None = None
        self._is_restored = False

    def gather(self) -> list[dict[str, Any] | None]:
        """By rank, on rank 0."""
        meeting = _core.Meeting(
            joined_ranks(self.target.trainer.world_size), "generators", 0, False
        )
        notes = meeting.gather(pickle.dumps(_plain_states()))
        return [None if note is None else pickle.loads(note) for note in notes]

    def expect(self, by_rank: list[dict[str, Any] | None] | None, path: str) -> None:
        trainer = self.target.trainer
        self._loaded = None
        if by_rank is None:
            return
        if len(by_rank) == trainer.world_size:
            self._loaded = by_rank[trainer.global_rank]
        if self._loaded is None:
            warn(
                f"{path} has no random state for rank {trainer.global_rank} of {trainer.world_size}"
            )

    def restore(self) -> None:
        """Only when training starts, since setting it up draws numbers too."""
        self._is_restored = self._loaded is not None
        if self._loaded is not None:
            set_generator_states(self._loaded)
        self._loaded = None

    def on_run_start(self, data_fetcher: Iterable[object]) -> None:
        loop = self.target
        starts_epoch = loop.trainer.current_epoch > 0 and loop.batch_progress.current.ready == 0
        if self._is_restored and starts_epoch:
            # An unbroken run starts its loader here, which draws a seed. A resumed one did earlier.
            iter(data_fetcher)
        self._is_restored = False
        self.stock("on_run_start", data_fetcher)
