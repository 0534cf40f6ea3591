"""The entry protocol: all that the engine asks of an entry, and all that it reads from the answers.

runtime/pipeline/participant.hpp declares the same steps in C++. An entry describes itself and
carries them out. The engine decides their order, the ranks and all policy.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .. import _core
from .._results import Problem

Role = _core.Role
StateDict = dict[str, Any]


class Shard(NamedTuple):
    local: Tensor
    shape: list[int]
    offsets: list[int]
    """Empty on a rank outside its mesh."""
    whole: Tensor
    """The DTensor."""


@dataclass
class Layout:
    """An optimizer's parameters."""

    kind: str | _core.Schema
    former_kinds: list[str]
    """Under which its state may have been saved."""
    params: list[Tensor]
    names: list[Sequence[str]]
    """The engine fills those that are empty, through take_names()."""
    members: list[list[int]]
    """By group: positions in `params`."""
    inner: "Layout | None" = None
    """Of a wrapper, whose captured state_dict() has that one's under "optstate_inner"."""
    shares_state: bool = False
    """Whether the two keep their state in the same dicts."""


@dataclass
class Description:
    role: _core.Role = Role.state
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """By name, unless there is a layout. Of a DTensor, the local part."""
    layout: Layout | None = None
    parameters: Callable[[], dict[str, Tensor]] = dict
    """A module's, as its named_parameters() gives them."""
    identity: int = 0
    """The id() of the optimizer that it is."""
    drives: Sequence[int] = ()
    is_driven: bool = False
    """Whether a scheduler drives it."""
    is_scheduled: bool = False
    """Whether that is loaded by position outside this run."""
    shards: Sequence[Shard] = ()
    mesh: Sequence[tuple[str, int, int]] = ()
    """The dimensions of its DTensors' meshes: name, size, and the stride between their ranks."""
    is_partial: bool = False
    """Whether other processes hold the rest of it."""
    has_replicas: bool = False
    """Whether other processes train copies of it."""
    is_per_process: bool = False
    is_opaque: bool = False
    """Whether its state makes sense only as a whole, and a load must not capture it."""
    steps: bool = False
    """Whether it is no optimizer, and yet trains its tensors as one does."""


class Saved(NamedTuple):
    """What the file has for an entry, with no data yet. It is valid only during plan()."""

    keys: list[str]
    outline: Callable[[str], Any]
    """A key's value, with its tensors on the meta device."""
    versions: dict[str, Any] | None
    """A module's `_metadata`."""


@dataclass
class ModulePlan:
    """Tensors are filled in place, except those in `own`."""

    own: set[str]
    """What apply() is to get."""
    any_shape: set[str]
    """Of those, the ones whose shape and type the module's own code judges."""
    migrating: list[str]
    """Submodules that were saved by an older version, whose keys they may migrate."""
    left_out: set[str]
    """Its frozen base model, which the file describes and does not hold."""
    base_differences: list[Problem]
    only_in_saved_base: list[str]
    hint: str


@dataclass
class OptimizerPlan:
    """Its state now. apply() gets a tuple of the same three, with None for state that stays."""

    options: list[StateDict]
    states: list[StateDict | None]
    wide: StateDict
    required_options: list[str]
    """What any file of its class has in its groups."""
    loads_itself: bool
    edit: Callable[[StateDict], StateDict] | None
    """Sees the saved state first."""
    inner: "OptimizerPlan | None" = None
    """Of a wrapper, whose apply() gets that one's tuple as a fourth item."""


@dataclass
class StatePlan:
    live: object = None
    """Its state now, whose keys and devices the saved state must follow."""
    is_readable: bool = True
    """False if reading that would change the object."""
    takes_new_keys: bool = False
    class_name: str = ""
    """Of an object whose attributes are the state, and which torch.save() pickles whole."""
    replaces_tensors: bool = False
    shared: Sequence[Tensor] = ()
    """Those of its tensors whose memory a tensor from elsewhere shares."""
    kept: Sequence[Tensor] = ()
    """Those of its shards that are its own memory, and no copies made for its state."""
    weights: Sequence[Tensor] = ()
    """Those of its tensors that belong to a module that it holds."""
    optimizer_state: Sequence[Tensor] = ()
    """And to an optimizer that it holds."""
    unshared: Sequence[Tensor] = ()
    """Those of its tensors that nothing else refers to, nor to their memory."""


@dataclass
class Evidence:
    """What an entry was given, and what it reports now."""

    given: object
    found: object
    has_hooks: bool = False


@dataclass
class Remarks:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    changes: list[Problem] = field(default_factory=list)
    """What the run depends on, and the file does not hold, where that differs."""


class Entry(Protocol):
    """It lasts for one save or load, and making one never fails.

    A save calls describe() and capture(). A load calls describe(), plan(), apply(), confirm(), and
    then finish() or undo(). A kind derives from this class, which has the steps' defaults.
    """

    rank_count: int = 1
    """How many ranks make this call. The engine sets it before capture() and plan()."""
    _remarks: Remarks | None = None

    def describe(self) -> Description:
        return self.glance()

    def glance(self) -> Description:
        """For one that takes no part in this load, or whose describe() failed.

        It never fails, and runs none of the object's own code.
        """
        return Description()

    def take_names(self, names: list[Sequence[str]]) -> Description:
        """For each parameter of its layout. Raises for one that is left with none."""
        return self.describe()

    def capture(self) -> object:
        """Its state. An optimizer may give its options and its states in place of a dict."""

    def attributes(self) -> Mapping[str, object]:
        """Each attribute that is no part of its state, as pipeline/attributes.hpp describes."""
        return {}

    def hold_steady(self) -> Sequence[Tensor]:
        """Its parameters that change only in a step that waits for an overlapped save."""
        return ()

    def plan(self, saved: Saved) -> ModulePlan | OptimizerPlan | StatePlan:
        """The one for its role. It changes nothing, and remembers what undo() needs."""

    def apply(self, state: Any, attributes: StateDict) -> None:
        """Takes the checked state, and what the file records of its attributes.

        It is called again if it has used a tensor that the load had yet to fill.
        """

    def confirm(self) -> Evidence | None:
        """Never changes the object. None means that the entry is sure of its state."""
        return None

    def undo(self) -> None:
        """Also follows a failed apply(). Tensors that it wrote to have their old values again."""
        return None

    def finish(self) -> None:
        """The load has succeeded."""
        return None

    @property
    def remarks(self) -> Remarks:
        """The entry adds to them in any step, and the engine decides what each one means."""
        self._remarks = self._remarks or Remarks()
        return self._remarks

    def take_remarks(self) -> Remarks:
        taken, self._remarks = self.remarks, None
        return taken


MakeEntry = Callable[[], Entry]
