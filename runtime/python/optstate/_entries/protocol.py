"""What the runtime asks of every entry's adapter. Each lasts for one save or load."""

from typing import Any


class Adapter:
    role: str
    needs_ranks = False
    is_collective = False
    is_loading = False
    is_loaded = False

    def __init__(self) -> None:
        self.dtensors: dict[int, tuple[str, Any]] = {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        """Each becomes a note too."""

    def excused_by_hooks(self, differences: list[str]) -> list[str]:
        """A load hook is there to change the state, so what it changed is no error."""
        if differences:
            self.warnings.append(f"after its load hooks, {differences[0]}")
        return []
