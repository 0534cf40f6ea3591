"""Standing in for some methods of one framework object. Its class is never changed."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

from .._results import refuse


def refuse_attach(why: str) -> NoReturn:
    refuse("unsupported", "cannot attach", why)


def warn(message: str) -> None:
    warnings.warn(f"optstate: {message}", stacklevel=2)


class Takeover:
    """Each method named in `methods` answers for the target's method of that name.

    They are bound methods and no closures, so a trainer can still be pickled to spawn processes.
    """

    methods: ClassVar[tuple[str, ...]]
    replaces: ClassVar[tuple[str, ...]] = ()
    """Those of `methods` that never call the target's, so that a subclass's would be lost."""
    borrows: ClassVar[tuple[str, ...]] = ()
    """The target's other private attributes that it relies on."""

    def __init__(self, target: Any) -> None:
        """Only checks, so that a refusal changes nothing."""
        self.target = target
        for name in (*self.methods, *self.borrows):
            if not hasattr(target, name):
                refuse_attach(f"this version of {type(target).__name__} has no {name}")
        for name in vars(target).keys() & set(self.methods):
            if isinstance(getattr(vars(target)[name], "__self__", None), Takeover):
                refuse_attach("it is attached already")
            refuse_attach(f"other code has replaced its method {name}")
        for name in self.replaces:
            *overriders, _ = (cls for cls in type(target).__mro__ if name in vars(cls))
            if overriders:
                refuse_attach(f"{overriders[0].__name__} has a {name} of its own")

    def install(self) -> None:
        vars(self.target).update({name: getattr(self, name) for name in self.methods})

    def stock(self, name: str, /, *arguments: object, **keywords: object) -> object:
        return getattr(type(self.target), name)(self.target, *arguments, **keywords)


@contextmanager
def replaced(target: object, **attributes: object) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
