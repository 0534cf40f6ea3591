"""Every use of PyTorch's private names, and every difference between its versions."""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

Hook = Callable[..., Any]

# Tensors

# How torch.save() pickles a tensor subclass and a layout.
REBUILD_SUBCLASS = ("torch._tensor", "_rebuild_from_type_v2")
REBUILD_WRAPPER = ("torch._utils", "_rebuild_wrapper_subclass")
GET_LAYOUT = ("torch.serialization", "_get_layout")
PARAMETER_MARK = "_is_param"


def version_of(tensor: Tensor) -> int:
    return tensor._version


def address_of(tensor: Tensor) -> int:
    """Of the C++ object, which outlives a swap of its Python one."""
    return tensor._cdata


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def holders_of_memory(tensor: Tensor) -> int:
    """How many tensors use its storage. A tensor and all its views count as one."""
    handle = tensor.untyped_storage()  # It counts too. Older versions keep it only while we do.
    users: int = torch._C._storage_Use_Count(handle._cdata) - 1
    base: Any = tensor._base
    return users if base is None else users - int(base._use_count() - 1)


def is_sole_owner(tensor: Any) -> bool:
    """Whether it is only its values, and nothing in C++ or in another process can see those."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_inference())
    if not is_plain or tensor.requires_grad or tensor._base is not None or vars(tensor):
        return False
    storage = tensor.untyped_storage()
    is_borrowed = not storage.resizable() or (tensor.is_cpu and storage.is_shared())
    return not is_borrowed and tensor._use_count() == 1 and holders_of_memory(tensor) == 1


def is_only_a_wrapper(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.layout == torch.strided and tensor.data_ptr() == 0


def make_wrapper(cls: Any, shape: Any, strides: Any, offset: int, **options: Any) -> Tensor:
    made: Tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, **options)
    return made


def is_used(cpu_generator_state: Tensor) -> bool:
    """Whether it has given a number since it was seeded."""
    left, _, position, _ = cpu_generator_state[8:24].view(torch.int32).tolist()
    return (left, position) != (1, 0)


def device_generators() -> dict[str, torch.Generator]:
    """There are none until the accelerator is in use, and reading one touches no device."""
    kind = torch._C._get_accelerator().type
    generators = getattr(getattr(torch, kind, None), "default_generators", ())
    return {f"{kind}:{i}": each for i, each in enumerate(generators)}


# Distributed


def is_dtensor(value: object) -> bool:
    if type(value) is Tensor:
        return False
    # Importing it takes a second, and a program that has a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_of(tensor: Any) -> Tensor:
    """The same object each time, which to_local() does not give."""
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


_Chunks = list[tuple[Sequence[int], Sequence[int]]]
_known_chunks: dict[object, _Chunks] = {}


def chunks_of(dtensor: Any) -> _Chunks:
    """The offsets and sizes of the boxes that this rank holds."""
    # PyTorch takes as long for this as a load takes for a megabyte, and layers are alike.
    mesh, local = dtensor.device_mesh, dtensor._local_tensor
    key = (dtensor.shape, dtensor.placements, mesh.shape, tuple(mesh.get_coordinate() or ()))
    if type(local) is Tensor and key in _known_chunks:
        return _known_chunks[key]
    chunks: _Chunks = [(chunk.offsets, chunk.sizes) for chunk in dtensor.__create_chunk_list__()]
    if type(local) is Tensor and len(_known_chunks) < 4096:
        _known_chunks[key] = chunks
    return chunks


def dtensor_like(model: Any, local: Tensor) -> Tensor:
    """DTensor.from_local() would move it to the mesh's device, though `model` is offloaded."""
    meta = model._spec.tensor_meta._replace(dtype=local.dtype)
    spec = dataclasses.replace(model._spec, tensor_meta=meta)
    made: Tensor = sys.modules["torch.distributed.tensor"].DTensor(local, spec, requires_grad=False)
    return made


def store_of(group: "dist.ProcessGroup | None") -> "torch._C._distributed_c10d.Store":
    c10d = dist.distributed_c10d
    return c10d._get_process_group_store(group or c10d._get_default_group())


def gloo_backend(store: Any, prefix: str, rank: int, size: int, timeout: timedelta) -> object:
    """Unlike new_group(), it concerns no process outside these ranks."""
    c10d = torch._C._distributed_c10d
    return c10d.ProcessGroupGloo(c10d.PrefixStore(prefix, store), rank, size, timeout)


class Reducer:
    """A DistributedDataParallel's buckets."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp

    def can_be_sorted(self) -> bool:
        """With a communication hook, a further backward pass would change that hook's state."""
        ddp = self._ddp
        has_sparse = any(getattr(part, "sparse", None) is True for part in ddp.modules())
        is_special = ddp.static_graph or ddp.find_unused_parameters or ddp._comm_hooks
        return hasattr(ddp, "reducer") and not (
            is_special or has_sparse or ddp._delay_all_reduce_params
        )

    def is_sorted(self) -> bool:
        return bool(self._ddp._has_rebuilt_buckets)

    def sort(self) -> None:
        """As the next forward pass would. Does nothing before a backward pass."""
        if self._ddp.reducer._rebuild_buckets():
            self._ddp._has_rebuilt_buckets = True

    def parameters(self) -> list[Tensor]:
        named = self._ddp.module.named_parameters()
        return [
            p for name, p in named if p.requires_grad and name not in self._ddp.parameters_to_ignore
        ]

    def sorted_parameters(self) -> list[Tensor]:
        self.sort()
        # Asking takes as much memory as the gradients, and the answer never changes.
        if self.is_sorted() and not hasattr(self._ddp, "_optstate_order"):
            buckets = self._ddp.reducer._get_zeros_like_grad_buckets()
            self._ddp._optstate_order = [p for bucket in buckets for p in bucket.parameters()]
        return list(getattr(self._ddp, "_optstate_order", ()))

    def expect_backward(self) -> None:
        self._ddp.reducer.prepare_for_backward([])


def default_group_timeout() -> timedelta:
    store: Any = store_of(None)
    timeout: timedelta = store.timeout
    return timeout


# Modules


def has_unsynced_gradients(module: nn.Module) -> bool:
    """FSDP2 keeps them apart from `.grad` while its gradient sync is off."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return False
    state = type(module)._get_fsdp_state(module)  # type: ignore[attr-defined]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(
        param.unsharded_accumulated_grad is not None
        or getattr(getattr(param, "_unsharded_param", None), "grad", None) is not None
        for group in filter(None, groups)
        for param in group.fsdp_params
    )


def load_hooks_of(module: nn.Module) -> list[Hook]:
    return [
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]


def own_load_methods_of(module: nn.Module) -> list[Hook]:
    names = ("_load_from_state_dict", "load_state_dict")
    methods = ((getattr(type(module), name), getattr(nn.Module, name)) for name in names)
    return [own for own, stock in methods if own is not stock]


def sees_saved_version(module: nn.Module) -> bool:
    overrides = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(module._load_state_dict_pre_hooks)


def submodules_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike named_children(), with each place of one that is there twice."""
    return module._modules


def unsaved_buffers_of(module: nn.Module) -> dict[str, Tensor]:
    names = sorted(getattr(module, "_non_persistent_buffers_set", ()))
    return {name: buffer for name in names if (buffer := module._buffers.get(name)) is not None}


def parameter_slots_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def versions_of(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return getattr(state_dict, "_metadata", {})


def with_versions(items: Mapping[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    state_dict = OrderedDict(items)
    vars(state_dict)["_metadata"] = versions
    return state_dict


def is_state_dict(value: object) -> bool:
    """Of a module, an optimizer, a scheduler or a GradScaler."""
    marks = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"_growth_tracker"})
    return isinstance(value, dict) and (
        hasattr(value, "_metadata") or any(keys <= value.keys() for keys in marks)
    )


# Optimizers

# Those of every Optimizer, and those that schedulers, scalers and the profiler add.
_BOOKKEEPING = {
    *("state", "param_groups", "defaults", "_step_count", "_opt_called", "found_inf", "grad_scale"),
    *("_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured"),
}


def is_bookkeeping(attribute: str) -> bool:
    return attribute in _BOOKKEEPING or attribute.startswith("_optimizer_")


def hooks_of(optimizer: Optimizer, event: str) -> list[Hook]:
    """`event` is as in "load_state_dict_pre". A class may never have called its base's __init__."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks", {}).values())


def put_first_before_step(optimizer: Optimizer, hook: Hook) -> bool:
    """Unless it is there already. False for a class whose step runs no hooks."""
    hooks: Any = getattr(optimizer, "_optimizer_step_pre_hooks", None)
    if hooks is None or not getattr(type(optimizer).step, "hooked", False):
        return False
    if hook not in hooks.values():
        hooks.move_to_end(optimizer.register_step_pre_hook(hook).id, last=False)
    return True


def after_every_step(hook: Hook) -> None:
    """This way of keeping torch.compile out of it does not import the compiler."""
    register_optimizer_step_post_hook(torch._disable_dynamo(hook))  # type: ignore[attr-defined]


def has_scheduler(optimizer: object) -> bool:
    return hasattr(getattr(optimizer, "step", None), "_wrapped_by_lr_sched")
