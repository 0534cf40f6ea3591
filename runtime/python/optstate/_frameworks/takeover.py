"""Standing in for some methods of one framework object. Its class is never changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

from .._results import refuse

_PACKAGES = ("lightning", "pytorch_lightning", "transformers", "accelerate")


def refuse_attach(why: str) -> NoReturn:
    refuse("unsupported", "cannot attach", why)


class Takeover:
    """Each method named in `methods` answers for the target's method of that name.

    They are bound methods and no closures, so a trainer can still be pickled to spawn processes.
    """

    methods: ClassVar[tuple[str, ...]]
    replaces: ClassVar[tuple[str, ...]] = ()
    """Those of `methods` that never call the target's, so that a subclass's would be lost."""

    def __init__(self, target: Any) -> None:
        """Only checks, so that a refusal changes nothing."""
        self.target = target
        self._others = {name: vars(target)[name] for name in self.methods if name in vars(target)}
        if any(isinstance(getattr(x, "__self__", None), Takeover) for x in self._others.values()):
            refuse_attach("it is attached already")
        for name in self.replaces:
            if name in self._others or is_users_own(target, name):
                refuse_attach(f"{type(target).__name__} has a {name} of its own")

    def install(self) -> None:
        vars(self.target).update({name: getattr(self, name) for name in self.methods})

    def stock(self, name: str, /, *arguments: object, **keywords: object) -> Any:
        if name in self._others:  # Other code has stood in for it before.
            return self._others[name](*arguments, **keywords)
        return getattr(type(self.target), name)(self.target, *arguments, **keywords)


def is_users_own(owner: object, method: str) -> bool:
    """Whether that method comes from outside the frameworks."""
    module = getattr(getattr(type(owner), method, None), "__module__", None)
    return module is not None and module.partition(".")[0] not in _PACKAGES


def do_nothing(*_: object, **__: object) -> None:
    pass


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
