"""What Hugging Face's Trainer holds."""

import copy
import dataclasses
from collections import defaultdict
from typing import Any

from .._entries.optimizer_inner import params_of
from .._entries.protocol import StateDict
from .._values.classes import is_a
from .holdings import Holdings
from .settings import Settings, numbers_among

_ARGUMENTS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm"),
    *("seed", "data_seed", "fp16", "bf16", "label_smoothing_factor", "neftune_noise_alpha"),
    *("train_sampling_strategy", "group_by_length", "dataloader_num_workers"),
)


def _settings_of(trainer: Any) -> Settings:
    settings = {name: str(getattr(trainer.args, name, None)) for name in _ARGUMENTS}
    for name, config in getattr(trainer.model, "peft_config", {}).items():
        fields = {each.name: getattr(config, each.name) for each in dataclasses.fields(config)}
        fields.pop("inference_mode", None)
        settings |= numbers_among(fields, f"the adapter {name}'s ")
    for name, states in callback_states(trainer).items():
        settings |= numbers_among(states[0].get("args", {}), f"{name}'s ")
    return settings


def holdings_of(trainer: Any) -> Holdings:
    held = ([trainer.model], [trainer.optimizer], [trainer.lr_scheduler])
    wrapped = trainer.model_wrapped
    return Holdings(*held, _settings_of(trainer), [getattr(wrapped, "_orig_mod", wrapped)])


def uncleared_parameters(trainer: Any) -> list[Any]:
    """The Trainer clears only the model's gradients. Those of other parameters add up for ever."""
    own = set(map(id, trainer.model.parameters()))
    return [param for param in params_of(trainer.optimizer) if id(param) not in own]


def _callbacks_with_state(trainer: Any) -> dict[str, list[Any]]:
    by_class = defaultdict(list)
    for each in trainer.callback_handler.callbacks:
        if is_a(each, "ExportableState"):
            by_class[type(each).__name__].append(each)
    return by_class


def callback_states(trainer: Any) -> dict[str, list[StateDict]]:
    callbacks = _callbacks_with_state(trainer).items()
    return {name: [copy.deepcopy(each.state()) for each in alike] for name, alike in callbacks}


def restore_callbacks(trainer: Any, states: StateDict) -> None:
    """Stock code does so only on request, and by making new ones."""
    for name, alike in _callbacks_with_state(trainer).items():
        saved = states.get(name, [])
        latest = saved[-len(alike) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(alike, latest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, copy.deepcopy(value))


def has_lost_patience(trainer: Any) -> bool:
    return any(
        getattr(each, "early_stopping_patience_counter", -1) >= each.early_stopping_patience
        for each in trainer.callback_handler.callbacks
        if hasattr(each, "early_stopping_patience")
    )
