"""One save of a checkpoint folder, to which every rank may add files."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._results import refuse
from .checksums import files_in, read_list
from .meeting import Meeting
from .publishing import move_files, publish, publish_files, staging_folder


def leader_of(accelerator: Any, on_each_node: bool) -> int:
    """The rank that writes the model for this one."""
    first_of_node: int = accelerator.process_index - accelerator.local_process_index
    return first_of_node if on_each_node else 0


class FolderSave:
    """Each rank fills a folder of its own. Its leader gathers those, and publishes the whole."""

    def __init__(
        self, folder: Path, staged: Path, rank: int, leader: int, meeting: Meeting | None
    ) -> None:
        self.folder = folder
        self.staged = staged
        self.is_leader = rank == leader
        self.is_finished = False
        self._leader = leader
        self._meeting = meeting

    def finish(self, self_checked: Collection[str]) -> None:
        """Returns, on every rank, once the checkpoint is durable."""
        if self.is_finished:
            return
        if self._meeting is None:
            publish(self.staged, self.folder, self_checked)
        elif self.is_leader:
            self._lead(self._meeting, self_checked)
        else:
            self._follow(self._meeting)
        self.is_finished = True

    def _lead(self, meeting: Meeting, self_checked: Collection[str]) -> None:
        meeting.post((None, self.staged))
        for leader, staged in filter(None, meeting.collect()):
            if leader == self._leader:
                names = [name for name in files_in(staged) if not (self.staged / name).exists()]
                move_files(names, staged, self.staged)
        publish(self.staged, self.folder, self_checked)
        meeting.announce(has_succeeded=True)

    def _follow(self, meeting: Meeting) -> None:
        meeting.post((self._leader, self.staged.absolute()))
        if not meeting.has_succeeded(self._leader):
            refuse("io", str(self.folder), f"was not saved, since rank {self._leader} failed")
        # These are left if this rank came late, or does not share its leader's disk.
        left = set(files_in(self.staged)) - read_list(self.folder).keys()
        publish_files(left, self.staged, self.folder)


@contextmanager
def saving(
    folder: Path, home: Path, purpose: str, rank: int, leader: int, meeting: Meeting | None
) -> Iterator[FolderSave]:
    """`folder` is staged in `home`, under a name that `purpose` decides."""
    save = None
    try:
        with staging_folder(home, f"{purpose}/{rank}") as staged:
            save = FolderSave(folder, staged, rank, leader, meeting)
            yield save
    finally:
        if meeting is not None and rank == leader and not (save and save.is_finished):
            meeting.announce(has_succeeded=False)
