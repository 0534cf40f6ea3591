"""Lightning's loaders: when each was built, and where it is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._entries.global_generators import generators_kept, load_generators, saved_generators
from .._entries.protocol import StateDict
from .._entries.stateful import is_stateful
from .._results import warn
from .draws import Draws
from .loaders import keeps_workers, length_of
from .passes import Followed
from .takeover import Takeover, replaced


@contextmanager
def _in_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    with replaced(trainer.fit_loop.epoch_progress.current, completed=epoch), generators_kept():
        yield


class Data(Takeover):
    methods = ("setup_data", "_load_combined_loader_states")

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.fit_loop)
        self._followed: list[Followed] = []
        self._built: StateDict = {}
        self._is_rebuilding = False

    def setup_data(self) -> None:
        self._building = {"epoch": self.target.trainer.current_epoch, "draws": saved_generators()}
        with ExitStack() as self._while_building:
            self.stock("setup_data")
        del self._while_building

    def _load_combined_loader_states(self) -> None:
        """Stock code has just made the loaders, and starts them next."""
        self.stock("_load_combined_loader_states")
        combined = self.target._combined_loader
        known = {id(each.loader): each for each in self._followed}
        lengths = list(map(length_of, combined.flattened))
        self._built = self._building
        self._warn_of_endless(combined.flattened)
        self._followed = [
            known.get(id(each)) or Followed(each, depth=2, looks_ahead=None in lengths)
            for each in combined.flattened
        ]
        # A resumed run first wants only their lengths.
        stand_ins = [iter(()) if length is None else range(length) for length in lengths]
        iterables = stand_ins if self._is_rebuilding else self._followed
        self._while_building.enter_context(replaced(combined, _flattened=iterables))

    def _warn_of_endless(self, loaders: list[object]) -> None:
        trainer = self.target.trainer
        spans_epochs = isinstance(trainer.limit_train_batches, int) and trainer.max_epochs != 1
        is_endless = any(isinstance(x, Iterator) and not is_stateful(x) for x in loaders)
        if is_endless and spans_epochs and trainer.reload_dataloaders_every_n_epochs != 1:
            warn(
                "a loader is an iterator that goes on from epoch to epoch, so a resume will not be "
                "exact; give it a state_dict(), or pass an iterable that starts each epoch anew"
            )

    @contextmanager
    def following(self) -> Iterator[None]:
        """Iterators that are made within it."""
        with replaced(self.target._combined_loader, _flattened=self._followed):
            yield

    def state(self, untrained: int, is_over: bool) -> StateDict:
        """`untrained` batches have been handed to the loop, which has not yet trained on them."""
        fetcher = self.target._data_fetcher
        is_for_step = hasattr(fetcher, "iterator_wrapper")  # The step takes what batches it wants.
        ahead = 0 if is_over or is_for_step else untrained + self._ahead
        validation = self.target.epoch_loop.val_loop
        held_out = getattr(validation._combined_loader, "flattened", ())
        return {
            "built": self._built,
            "fetched": fetcher.fetched if is_for_step else None,
            "training": [each.state(ahead, is_over) for each in self._followed],
            "validation_epoch": validation._last_val_dl_reload_epoch,
            "validation": [(keeps_workers(x), Draws(x).own_states()) for x in held_out],
        }

    @property
    def _ahead(self) -> int:
        fetcher = self.target._data_fetcher
        if fetcher is None:  # The fit has ended, and dropped the batch that it had fetched early.
            return int(any(each.looks_ahead for each in self._followed))
        return len(getattr(fetcher, "batches", ()))

    def rebuild(self, state: StateDict | None) -> None:
        """As the saved run last built them. Without a state, they are as new."""
        loop, trainer = self.target, self.target.trainer
        stock_states, loop._combined_loader_states_to_load = (
            loop._combined_loader_states_to_load,
            [],
        )
        loop._combined_loader, self._is_rebuilding = None, True
        with _in_epoch(trainer, state["built"]["epoch"] if state else trainer.current_epoch):
            load_generators(state["built"]["draws"] if state else {})
            self.setup_data()
        self._is_rebuilding = False
        if state is None:
            loop._combined_loader._load_state_dicts(stock_states)
        elif state["validation"]:
            epoch = state["validation_epoch"]
            with _in_epoch(trainer, max(epoch, 0)):
                trainer.validating = True
                loop.epoch_loop.val_loop.setup_data()
                trainer.training = True
            loop.epoch_loop.val_loop._last_val_dl_reload_epoch = epoch

    def load(self, state: StateDict, where: str) -> None:
        validation = self.target.epoch_loop.val_loop._combined_loader
        pairs = zip(getattr(validation, "flattened", ()), state["validation"], strict=False)
        for loader, (had_workers, own) in pairs:
            if had_workers and not keeps_workers(loader):
                with generators_kept():
                    iter(loader)
            Draws(loader).set_own(own)
        if len(state["training"]) != len(self._followed):
            counts = f"{len(state['training'])} loaders, and now has {len(self._followed)}"
            warn(f"{where}: the run had {counts}; the new ones win, and start afresh")
            return
        for followed, position in zip(self._followed, state["training"], strict=True):
            followed.load(position, where)
