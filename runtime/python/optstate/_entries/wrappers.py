"""Seeing through the wrappers that frameworks put around an optimizer, a scheduler or a module."""

from typing import Any

from .habits import cached_by_class

# By class name, so that no package is imported: the attribute that holds the wrapped object.
# These keep no state of their own.
WRAPPERS = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "LightningOptimizer": "_optimizer",
    "_FabricOptimizer": "_optimizer",
    "ZeroRedundancyOptimizer": "optim",
}

# The same for modules, and whether the wrapper's own hooks keep it out of a state_dict().
MODULE_WRAPPERS = {
    "ActivationWrapper": ("_checkpoint_wrapped_module", True),
    "DataParallel": ("module", False),
    "DistributedDataParallel": ("module", False),
    "FullyShardedDataParallel": ("_fsdp_wrapped_module", True),
    "OptimizedModule": ("_orig_mod", False),
}


@cached_by_class
def wrapped_module_in(cls: type) -> tuple[str | None, bool]:
    known = (MODULE_WRAPPERS[c.__name__] for c in cls.__mro__ if c.__name__ in MODULE_WRAPPERS)
    return next(known, (None, False))


def layers_of(entry: object) -> list[Any]:
    """The entry, then what each known wrapper holds, down to the object that does the work."""
    layers = [entry]
    while True:
        classes = type(layers[-1]).__mro__
        known = next((cls for cls in classes if cls.__name__ in WRAPPERS), None)
        inner = known and getattr(layers[-1], WRAPPERS[known.__name__], None)
        # A subclass with a state_dict() of its own may save more than it forwards.
        if inner is None or any(
            "state_dict" in vars(cls) for cls in classes[: classes.index(known)]
        ):
            return layers
        layers.append(inner)


def unwrapped(entry: object) -> Any:
    return layers_of(entry)[-1]
