"""A torch.nn.Module. The engine fills its tensors in place, except what its own code must load."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from .._results import refuse
from .._torch import (
    is_dtensor,
    load_hooks_of,
    local_of,
    own_load_methods_of,
    sees_saved_version,
    versions_of,
    with_versions,
)
from .._values.subclasses import has_parts, is_only_data, misfits
from .module_base import Base
from .module_buckets import BUCKETS_KEY, order_of, reducer_of, sort_buckets
from .module_frozen import Frozen
from .module_names import PlainNames
from .module_quantized import is_settings, statistics_by_weight
from .module_trial import AttributeTrial, ModuleTrial, is_under
from .module_unsaved import EMPTY_STATE, Unsaved, shows_state
from .protocol import Description, Entry, Evidence, MakeEntry, ModulePlan, Role, Saved, StateDict
from .registry import Added, kind
from .shards import dtensors_among, mesh_of, shard_of

# Their hooks and overrides only rename keys, fill in those of old versions, or re-pad shards.
_NEED_NO_LOAD = (
    "torch.distributed.",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
)


@kind(turn=10)
def _accept(added: Added) -> MakeEntry | None:
    if not isinstance(added.target, nn.Module):
        return None
    base = Base(added.target) if added.trainable_only else None
    unsaved = Unsaved(PlainNames(added.target).parts)
    return lambda: ModuleEntry(added.target, base, unsaved)


def _takes_part_in_loading(module: nn.Module) -> bool:
    steps = load_hooks_of(module) + own_load_methods_of(module)
    return any(not str(getattr(step, "__module__", "")).startswith(_NEED_NO_LOAD) for step in steps)


def _is_plain(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter) or (
        is_dtensor(value) and not has_parts(local_of(value))
    )


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


class ModuleEntry(Entry):
    def __init__(self, module: nn.Module, base: Base | None, unsaved: Unsaved) -> None:
        self._module = module
        self._base = base
        self._unsaved = unsaved
        self._names = PlainNames(module)
        self._trial: ModuleTrial | None = None
        self._attributes = AttributeTrial(self._names.parts)

    def _parameters(self) -> dict[str, Tensor]:
        return {self._names.plain(k): local_of(p) for k, p in self._module.named_parameters()}

    def glance(self) -> Description:
        buffers = {self._names.plain(k): local_of(b) for k, b in self._module.named_buffers()}
        dtensors = dtensors_among(_tensors_of(self._module))
        about = Description(Role.module, self._parameters() | buffers, parameters=self._parameters)
        about.mesh, about.is_partial = mesh_of(dtensors), bool(dtensors)
        return about

    def describe(self) -> Description:
        # FSDP2 shards a module again in its state_dict() hook.
        own = self._module.state_dict(keep_vars=True)
        self._versions = versions_of(own)
        self._state = state = {self._names.plain(name): t for name, t in own.items()}
        if len(state) < len(own):
            refuse("ambiguous", "state_dict()", "has two names that differ only by a wrapper")
        self._statistics = statistics_by_weight(state)
        self._frozen = Frozen(self._base, state, self._statistics, self.remarks)
        self._own = set(map(id, _tensors_of(self._module)))
        self._with_parts = {
            name for name, t in state.items() if id(t) in self._own and has_parts(local_of(t))
        }
        shards = [shard_of(name, t) for name, t in state.items() if is_dtensor(t)]
        is_replica = isinstance(self._module, DistributedDataParallel)
        return Description(
            Role.module,
            # What is no tensor has a stand-in, so that it is matched by name like the rest.
            {k: local_of(t) if isinstance(t, Tensor) else torch.empty(0) for k, t in state.items()},
            parameters=self._parameters,
            shards=shards,
            mesh=mesh_of(shard.whole for shard in shards),
            is_partial=bool(shards),
            has_replicas=is_replica and dist.get_world_size() > 1,
        )

    def capture(self) -> StateDict:
        # An embedding with max_norm rescales its weight in the forward pass. Detached, it no longer
        # passes for the parameter, and so an overlapped save copies it at once.
        rescaled = {
            id(part.weight)
            for part in self._module.modules()
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None
        }
        frozen = self._frozen.record(self.remarks)
        state = {
            name: t.detach()
            if (id(t) in rescaled and name not in self._with_parts) or is_only_data(t)
            else t
            for name, t in self._state.items()
            if name not in self._frozen.left_out
        }
        versions = self._plain_versions()
        versions |= frozen | self._unsaved.record(self._names.parts)
        if reducer := reducer_of(self._module, self.rank_count):
            versions[BUCKETS_KEY] = {"order": order_of(reducer, self._parameters())}
        return with_versions(state, versions) if versions else state

    def _plain_versions(self) -> StateDict:
        return OrderedDict((self._names.plain_part(k), v) for k, v in self._versions.items())

    def hold_steady(self) -> Sequence[Tensor]:
        return [local_of(p) for p in self._module.parameters() if not p.requires_grad]

    def plan(self, saved: Saved) -> ModulePlan:
        state, frozen = self._state, self._frozen
        differences, only_saved = frozen.match(saved, self.remarks)
        for name in self._with_parts.intersection(saved.keys):
            self._match_parts(name, saved.outline(name))
        recorded = saved.versions or {}
        self._counts = self._unsaved.compare(self._names.parts, recorded, self.remarks)
        self._bucket_order = recorded.get(BUCKETS_KEY, {}).get("order")
        if not state and shows_state(self._module):
            self.remarks.changes.append(EMPTY_STATE)
        parts = self._module.named_modules(remove_duplicate=False)
        loading = {name: part for name, part in parts if _takes_part_in_loading(part)}
        active = set(map(self._names.plain_part, loading))
        reached = {id(t) for part in loading.values() for t in _tensors_of(part)}
        own = {
            name
            for name, t in state.items()
            if id(t) in reached or id(t) not in self._own or not _is_plain(t)
        } - frozen.left_out
        any_shape = {
            name
            for name in own
            if not (_is_plain(state[name]) or is_only_data(state[name]) or is_lazy(state[name]))
            or name.endswith("_extra_state")
            or is_settings(name)
            or (
                name.rpartition(".")[0] in active
                and not (isinstance(state[name], nn.Parameter) or is_lazy(state[name]))
            )
        }
        versions = self._older_versions(saved)
        if active or own or versions:
            apart = frozen.left_out.union(self._with_parts, *self._statistics.values())
            live = with_versions(state, self._versions)
            self._trial = ModuleTrial(
                self._module, self._names, live, own, apart, self._statistics, versions
            )
        left_out, hint = frozen.left_out, frozen.hint
        return ModulePlan(own, any_shape, list(versions), left_out, differences, only_saved, hint)

    def _match_parts(self, name: str, saved: object) -> None:
        """A plain tensor is for the subclass's copy_() to convert."""
        live = local_of(self._state[name])
        if type(saved) is Tensor and saved.shape == live.shape:
            kind = type(live).__name__
            self.remarks.notes.append(f"{name} was saved dense, and is converted to {kind}")
        else:
            self.remarks.problems += misfits(saved, live, name)

    def _older_versions(self, saved: Saved) -> StateDict:
        """The saved version of each submodule that may migrate from it."""
        unmatched = (self._state.keys() - self._frozen.left_out) ^ set(saved.keys)
        older = {}
        versions = self._plain_versions()
        for name in (name for name, part in self._names.parts.items() if sees_saved_version(part)):
            live: StateDict = versions.get(name, {})
            version: StateDict
            if saved.versions is not None:
                version = saved.versions.get(name, live)
            else:
                # optstate 0.1.0 wrote no versions, so keys that fit are taken to be of this one.
                has_changed = any(is_under(key, name) for key in unmatched)
                version = {} if live.get("version", 1) > 1 and has_changed else live
            if version != live:
                older[name] = version
                self.remarks.notes.append(
                    f"{name or 'it'} was saved as version {version.get('version')}, "
                    f"and is version {live.get('version')}"
                )
        return older

    def apply(self, state: StateDict, attributes: StateDict) -> None:
        if self._trial:
            self._trial.apply(state, self.remarks)
        self._attributes.apply(self._counts | attributes, self.remarks)

    def confirm(self) -> Evidence | None:
        return self._trial.evidence() if self._trial else None

    def undo(self) -> None:
        self._attributes.undo()
        if self._trial:
            self._trial.undo()
        self._frozen.after_undo()

    def finish(self) -> None:
        self._frozen.after_load()
        if self._bucket_order and (reducer := reducer_of(self._module, self.rank_count)):
            sort_buckets(reducer, self._parameters(), self._bucket_order)
