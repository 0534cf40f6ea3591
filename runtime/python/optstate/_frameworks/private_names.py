"""Each private name of a framework that attach() relies on, by the path from its trainer.

A framework's other names are public. A test holds this list to the code.
"""

from operator import attrgetter

from .takeover import refuse_attach

_LIGHTNING = {
    "": "_checkpoint_connector _logger_connector",
    "_logger_connector": "_callback_metrics",
    "_checkpoint_connector": """_parse_ckpt_path _loaded_checkpoint restore restore_training_state
        _restore_modules_and_callbacks""",
    "fit_loop": """run reset setup_data on_run_start on_advance_start on_advance_end on_run_end
        on_iteration_done epoch_progress _combined_loader _combined_loader_states_to_load
        _load_combined_loader_states _data_fetcher""",
    "fit_loop.epoch_loop": """run reset advance on_run_start on_advance_end batch_progress _results
        _skip_next_val _should_accumulate _should_check_val_fx _num_ready_batches_reached""",
    "fit_loop.epoch_loop.val_loop": """run setup_data _on_evaluation_end _restarting
        _combined_loader _last_val_dl_reload_epoch""",
}

PRIVATE_NAMES = {
    "lightning": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "transformers": {
        "": """_inner_training_loop _maybe_log_save_evaluate _get_output_dir _save_checkpoint
            _save_optimizer_and_scheduler _save_scaler _save_rng_state _load_from_checkpoint
            _load_optimizer_and_scheduler _load_rng_state _load_best_model
            _issue_warnings_after_load""",
        "accelerator.gradient_state": "_add_dataloader",
    },
    "accelerate": {
        "": """_models _optimizers _schedulers _dataloaders _custom_objects
            _load_model_state_pre_hook""",
        "gradient_state": "_add_dataloader",
    },
}

NOT_THERE_AT_FIRST = {
    "Lightning's CombinedLoader": "_flattened _load_state_dicts",
    "a LightningModule": "_current_fx_name",
    "ModelCheckpoint": """_fs _find_last_checkpoints _ModelCheckpoint__resolve_ckpt_dir
        _last_global_step_saved _last_checkpoint_saved _defer_save_until_validation
        _enable_version_counter""",
    "ModelParallelStrategy": "_save_distributed_checkpoint",
    "Hugging Face's Trainer": "_trial _eval_dataloaders _init_training_state",
    "a Hugging Face model": "_keys_to_ignore_on_save",
    "a compiled module": "_orig_mod",
    "a DataLoader and its iterator": """_iterator _get_iterator _index_sampler
        _initial_iter_for_state_dict _iterator_finished""",
}


def require_private_names(trainer: object, package: str) -> None:
    for path, names in PRIVATE_NAMES[package].items():
        owner = attrgetter(path)(trainer) if path else trainer
        for name in (name for name in names.split() if not hasattr(owner, name)):
            refuse_attach(f"this version of {type(owner).__name__} has no {name}")
