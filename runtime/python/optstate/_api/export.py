"""A model's weights as a Hugging Face folder."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from torch import Tensor, nn

from .. import _core
from .._entries.module_names import PlainNames
from .._entries.registry import Added, entry_for
from .._entries.weights import WeightsEntry
from .options import ExportOptions, for_core
from .paths import Path, located
from .run import Member, Run


def export(
    folder: Path,
    model: nn.Module | Sequence[nn.Module] | Mapping[str, Tensor],
    **options: Unpack[ExportOptions],
) -> None:
    """Writes weights that from_pretrained() opens, and the config of a model from transformers.

    The folder holds its old weights or the new ones whatever happens, and its other files stay. If
    the model is sharded, the call is collective, and no rank holds more than its own shards.
    """
    modules = model if isinstance(model, list | tuple) else [model]
    if isinstance(model, Mapping):
        member, facts = Member("model", lambda: WeightsEntry(model)), {}
    elif modules and all(isinstance(module, nn.Module) for module in modules):
        parts = tuple(entry_for(Added("model", module)) for module in modules)
        member, facts = Member("model", parts), _facts_of(modules[0])
    else:
        raise TypeError(f"expected modules or a dict of tensors, got {type(model).__name__}")
    place = located(folder, options.get("storage_options"))
    _core.export(*place, Run([member]).with_job_store(), facts | for_core(options, "exporting"))


def _facts_of(module: Any) -> dict[str, object]:
    """What save_pretrained() would write beside the weights, and what from_pretrained() ties."""
    model: Any = PlainNames(module).parts[""]
    if not hasattr(type(model), "config_class") or not hasattr(model, "all_tied_weights_keys"):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    generation = model.generation_config if model.can_generate() else None
    return {
        "config": config.to_json_string(),
        "generation_config": generation.to_json_string() if generation else "",
        "tied_on_loading": list(model.all_tied_weights_keys),
    }
