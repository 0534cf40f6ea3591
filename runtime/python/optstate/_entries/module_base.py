"""An adapter's base model: the parameters that are frozen, and still as they were built."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._torch import address_of, version_of
from .protocol import Remarks


def _version_of(param: Tensor) -> int:
    return 0 if is_lazy(param) or param.is_inference() else version_of(param)


def _identity_of(param: Tensor) -> object:
    """A reference would keep a replaced parameter alive, and a weak one makes Module.to() fail."""
    return id(param), type(param), address_of(param)


class Base:
    """Knows which parameters are still as they were built, so that a new build restores them."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._versions: dict[object, int | None] = {}
        """None for a parameter that has left the base."""
        self.accept(module.parameters())

    def accept(self, params: Iterable[Tensor]) -> None:
        """Their present values are the base's, unless they have left it."""
        for param in params:
            if self._versions.get(_identity_of(param), 0) is not None:
                self._versions[_identity_of(param)] = _version_of(param)

    def count_as_changed(self, params: Iterable[Tensor]) -> None:
        """Unlike exclude(), this warns if they are left frozen."""
        for identity in map(_identity_of, params):
            if self._versions.get(identity, 0) is not None:
                self._versions[identity] = -1

    def exclude(self, params: Iterable[Tensor]) -> None:
        self._versions |= dict.fromkeys(map(_identity_of, params))

    def names_in(self, state: Mapping[str, object], remarks: Remarks) -> set[str]:
        """Its frozen ones in a state_dict() that holds the parameters themselves."""
        before, self._versions = self._versions, {}
        frozen, changed = set(), []
        for name, param in self._module.named_parameters():
            seen = before.get(_identity_of(param), _version_of(param))
            self._versions[_identity_of(param)] = seen
            if param.requires_grad or is_lazy(param):
                continue
            if seen == _version_of(param):
                frozen.add(id(param))
            elif seen is not None:
                changed.append(name)
                self.exclude([param])
        if changed:
            listed = ", ".join(changed[:3]) + (", ..." if changed[3:] else "")
            why = "frozen parameters that changed after add() are not left out"
            remarks.warnings.append(f"{why}: {listed}")
        return {name for name, tensor in state.items() if id(tensor) in frozen}
