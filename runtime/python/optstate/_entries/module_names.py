"""A module's names without the segments that wrappers put into them."""

from torch import nn

from .._torch import submodules_of
from .wrappers import wrapped_module_in


class PlainNames:
    def __init__(self, module: nn.Module) -> None:
        self.parts: dict[str, nn.Module] = {}
        """By plain name. Of a wrapper and what it wraps, the latter."""
        self._plain: dict[str, str] = {}
        self._loaded_as: dict[str, str] = {}
        self._add(module, "", "", "")

    def _add(self, module: nn.Module, own: str, plain: str, loaded_as: str) -> None:
        """The three are prefixes: in named_modules(), here, and for load_state_dict()."""
        self.parts[plain[:-1]] = module
        self._plain[own] = self._plain[loaded_as] = plain
        self._loaded_as[plain] = loaded_as
        inner, hides_itself = wrapped_module_in(type(module))
        for name, child in submodules_of(module).items():
            if child is not None:
                step = f"{name}."
                is_wrapped = name == inner
                self._add(
                    child,
                    own + step,
                    plain + ("" if is_wrapped else step),
                    loaded_as + ("" if is_wrapped and hides_itself else step),
                )

    def plain(self, name: str) -> str:
        return _with_prefix_replaced(name, self._plain)

    def plain_part(self, name: str) -> str:
        return self.plain(f"{name}." if name else "")[:-1]

    def for_loading(self, name: str) -> str:
        return _with_prefix_replaced(name, self._loaded_as)


def _with_prefix_replaced(name: str, prefixes: dict[str, str]) -> str:
    end = name.rfind(".") + 1
    while name[:end] not in prefixes:
        end = name.rfind(".", 0, end - 1) + 1
    return prefixes[name[:end]] + name[end:]
