"""An adapter's base model: the parameters that are frozen, and still as they were built."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._torch import address_of, version_of
from .._values.subclasses import is_only_data
from .module_quantized import is_four_bit
from .module_unsaved import fingerprint_of, has_other_values
from .protocol import Remarks, StateDict


def _version_of(param: Tensor) -> int:
    return 0 if is_lazy(param) or param.is_inference() else version_of(param)


def _identity_of(param: Tensor) -> object:
    """A reference would keep a replaced parameter alive, and a weak one makes Module.to() fail."""
    return id(param), type(param), address_of(param)


def _form_of(param: Tensor) -> object:
    """Module.to() may give it another dtype, or quantize it."""
    return _identity_of(param), param.dtype, param.shape


def values_of(param: Any) -> StateDict:
    """A fingerprint of them."""
    statistics = param.quant_state.as_dict() if is_four_bit(param) else None
    return fingerprint_of(param, [param.detach() if is_only_data(param) else param, statistics])


class Base:
    """Knows which parameters are still as they were built, so that a new build restores them."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._versions: dict[object, int | None] = {}
        """None for a parameter that has left the base."""
        self._values: dict[object, StateDict] = {}
        """A write through `.data` leaves the version alone."""
        self.accept(module.parameters())

    def accept(self, params: Iterable[Tensor]) -> None:
        """Their present values are the base's, unless they have left it."""
        for param in params:
            if self._versions.get(_identity_of(param), 0) is not None:
                self._versions[_identity_of(param)] = _version_of(param)
                if not (param.requires_grad or is_lazy(param)):
                    self._values[_form_of(param)] = values_of(param)

    def has_kept(self, param: Tensor, values: StateDict) -> bool:
        first = self._values.setdefault(_form_of(param), values)
        return not has_other_values(first, values)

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
        warn_of_changes(changed, remarks)
        return {name for name, tensor in state.items() if id(tensor) in frozen}


def warn_of_changes(names: list[str], remarks: Remarks) -> None:
    if names:
        listed = ", ".join(names[:3]) + (", ..." if names[3:] else "")
        why = "frozen parameters that changed after add() are not left out"
        remarks.warnings.append(f"{why}: {listed}")
