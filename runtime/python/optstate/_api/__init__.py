"""The public classes and functions. They hand entries and options to the engine."""

from .. import _core
from .._entries.protocol import Saved
from .._results import Error, LoadReport, Problem, SaveReport, warn
from .._values.registry import describe, rebuild

_core.connect(Error, Problem, LoadReport, SaveReport, Saved, warn, describe, rebuild)
