"""attach(): other packages' trainers save and resume through optstate.

Nothing here imports a framework before it has been handed one of that framework's objects.
"""

import re
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar, Unpack

from .._api.paths import StorageOptions
from .._results import warn
from .accelerator import attach_accelerator
from .hugging_face import attach_hugging_face
from .lightning import attach_lightning
from .options import AttachOptions, Options
from .private_names import require_private_names
from .takeover import refuse_attach

_Trainer = TypeVar("_Trainer")


class _Framework(NamedTuple):
    module: str
    class_name: str
    attach: Callable[[object, Options], None]
    oldest: tuple[int, int]
    newest_tested: tuple[int, int]


_FRAMEWORKS = (
    _Framework("lightning.pytorch", "Trainer", attach_lightning, (2, 6), (2, 6)),
    _Framework("pytorch_lightning", "Trainer", attach_lightning, (2, 6), (2, 6)),
    _Framework("transformers", "Trainer", attach_hugging_face, (5, 0), (5, 27)),
    _Framework("accelerate", "Accelerator", attach_accelerator, (1, 10), (1, 16)),
)


def _framework_of(trainer: object) -> _Framework:
    for cls in type(trainer).__mro__:
        for each in _FRAMEWORKS:
            if cls.__name__ == each.class_name and cls.__module__.startswith(f"{each.module}."):
                return each
    raise TypeError(
        "attach takes a Lightning Trainer, a Hugging Face Trainer or an Accelerator, not a "
        f"{type(trainer).__qualname__}; for a loop of your own, use optstate.Checkpoint"
    )


def _check_version(framework: _Framework) -> None:
    package = framework.module.partition(".")[0]
    text = sys.modules[package].__version__
    version = tuple(map(int, re.findall(r"\d+", text)[:2]))
    oldest, tested = ("{}.{}".format(*each) for each in (framework.oldest, framework.newest_tested))
    major = framework.newest_tested[0]
    if not framework.oldest <= version < (major + 1, 0):
        refuse_attach(f"{package} {text} is not supported; use one from {oldest} to {major}.x")
    if version > framework.newest_tested:
        warn(f"{package} {text} is newer than {tested}, the last that was tested")


def attach(
    trainer: _Trainer, *, storage_options: StorageOptions = None, **options: Unpack[AttachOptions]
) -> _Trainer:
    """Makes a trainer's own calls save atomically, and resume exactly and by name. Returns it.

    It takes a Lightning Trainer, a Hugging Face Trainer or an Accelerator. The `options` apply to
    each load, and `storage_options` to Lightning's saves too. `skip` takes "optimizer", "scheduler"
    and "loader". What is not supported raises Error, and changes nothing.
    """
    framework = _framework_of(trainer)
    _check_version(framework)
    require_private_names(trainer, framework.module.partition(".")[0])
    framework.attach(trainer, Options(options, storage_options))
    return trainer
