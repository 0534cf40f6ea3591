"""attach() with the options of Hugging Face's Trainer. ./dev frameworks runs it."""

import json
import os
from pathlib import Path

import optstate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from common import assert_same
from processes import Killed, alone, die_inside_a_file, on_ranks, with_warnings
from runs import HuggingFace, flip_a_bit, interrupt, skip_with_oldest, tiny_gpt2, unbroken
from transformers import Trainer
from transformers.trainer_jit_checkpoint import CheckpointManager


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_from_pretrained_reads_it(lora):
    def load():
        if lora:
            return peft.PeftModel.from_pretrained(tiny_gpt2(), "run/checkpoint-6").state_dict()
        cls = transformers.AutoModelForCausalLM
        return cls.from_pretrained("run/checkpoint-6", use_kernels=False).state_dict()

    end = alone(HuggingFace(lora=lora))
    assert_same(dict(alone(load)), end["weights"])


@pytest.mark.parametrize(("size", "only_model"), [(1, False), (2, False), (2, True)])
def test_the_best_checkpoint_is_kept_and_loaded_as_in_stock_code(size, only_model):
    class FirstIsBest(Trainer):
        def evaluate(self, *arguments, **keywords):
            return {"eval_loss": self.state.global_step}

    def train(folder, **changes):
        options = {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 2}
        options |= {"load_best_model_at_end": True, "save_only_model": only_model}
        return lambda: HuggingFace(folder, options=options, **changes)(cls=FirstIsBest)

    assert_same(on_ranks(size, train("run")), on_ranks(size, train("stock", attach=False)))
    assert sorted(os.listdir("run")) == ["checkpoint-2", "checkpoint-6"]
    for name in os.listdir("run"):
        state = json.loads(Path("run", name, "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == "run/checkpoint-2"

    def damage(step):
        if step == 6:
            flip_a_bit("again/checkpoint-2/model.safetensors")

    with pytest.raises(optstate.Error, match="checkpoint-2/model.safetensors: is damaged"):
        alone(train("again", after_step=damage))


def tiny_mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 32, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def test_a_model_that_is_saved_under_other_names_resumes_exactly():
    def train(**options):
        return lambda: HuggingFace(**options)(tiny_mixtral())

    expected = alone(train(folder="unbroken", attach=False))
    interrupt(train)
    saved = safetensors.torch.load_file("run/checkpoint-4/model.safetensors")
    assert saved.keys() != expected["weights"].keys()
    assert_same(alone(train(resume=True)), expected)


def test_a_trained_weight_that_the_checkpoint_lacks_is_refused():
    def resume():
        model = tiny_gpt2()
        model.extra = torch.nn.Linear(1, 1)
        HuggingFace(resume=True)(model)

    interrupt(HuggingFace)
    with pytest.raises(optstate.Error, match="has no weights for extra.weight, extra.bias"):
        alone(resume)


def test_damage_to_the_optimizer_is_found_before_the_weights_change():
    def resume():
        model = tiny_gpt2()
        with pytest.raises(optstate.Error, match="damaged"):
            HuggingFace(resume=True)(model)
        assert_same(model.state_dict(), tiny_gpt2().state_dict())

    interrupt(HuggingFace)
    flip_a_bit("run/checkpoint-4/optimizer.pt")
    alone(resume)


def test_a_checkpoint_of_only_the_model_says_that_the_optimizer_starts_afresh():
    interrupt(HuggingFace, 2, options={"save_only_model": True})
    _, warnings = alone(with_warnings(HuggingFace(resume=True)))
    assert len(warnings) == 1 and "has no optimizer.pt" in warnings[0]


def test_going_back_replaces_the_later_checkpoints():
    keeping = {"save_total_limit": None}
    alone(HuggingFace(options=keeping))
    flip_a_bit("run/checkpoint-4/optimizer.pt")
    alone(with_warnings(HuggingFace(resume="run/checkpoint-2", options=keeping)))
    assert_same([alone(HuggingFace(resume="run/checkpoint-4"))], unbroken(HuggingFace))


def test_a_kill_while_an_adapter_s_checkpoint_is_replaced_leaves_one_that_resumes():
    def die_in_the_save(step):
        if step == 4:
            die_inside_a_file(Path("run/checkpoint-4/rng_state.pth").stat().st_size - 1)

    interrupt(HuggingFace, lora=True, options={"save_total_limit": None})
    with pytest.raises(Killed, match="SIGXFSZ"):
        alone(HuggingFace(resume="run/checkpoint-2", lora=True, after_step=die_in_the_save))
    assert_same([alone(HuggingFace(resume=True, lora=True))], unbroken(HuggingFace, 1, True))


def test_a_subclass_may_add_to_a_checkpoint_and_sees_it_whole():
    class Adding(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            Path(output_dir, f"during-{self.args.process_index}").write_text("x")

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            (folder / f"after-{self.args.process_index}").write_text("x")

        def _push_from_checkpoint(self, folder):
            assert Path(folder, "optstate.json").exists()
            Path("pushed").touch()

    def train():
        trainer = HuggingFace().make_trainer(cls=Adding)
        trainer.args.push_to_hub = True  # Only now, so that it makes no repository.
        trainer.train()

    on_ranks(2, train)
    listed = json.loads(Path("run/checkpoint-6/optstate.json").read_text())["files"]
    assert {"during-0", "during-1", "rng_state_1.pth"} <= listed.keys()
    assert Path("run/checkpoint-6/after-1").exists() and Path("pushed").exists()


def test_a_killed_just_in_time_save_leaves_the_checkpoint_before():
    def train():
        def preempt(step):
            if step == 5:
                die_inside_a_file(10_000)
                CheckpointManager(trainer).execute_jit_checkpoint()

        trainer = HuggingFace(after_step=preempt).make_trainer()
        trainer.train()

    with pytest.raises(Killed, match="SIGXFSZ"):
        alone(train)
    assert_same([alone(HuggingFace(resume=True))], unbroken(HuggingFace))


class OwnOptimizerFile(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        pass


@pytest.mark.parametrize(
    ("size", "run", "cls", "message"),
    [
        (1, HuggingFace(), OwnOptimizerFile, "has a _save_optimizer_and_scheduler of its own"),
        (1, HuggingFace("memory://run"), Trainer, "output_dir can only be a local folder"),
        (
            2,
            HuggingFace(options={"fsdp": True}),
            Trainer,
            "not supported; use one process, DDP or FSDP2",
        ),
        (2, HuggingFace(options={"enable_jit_checkpoint": True}), Trainer, "needs one process"),
    ],
)
def test_what_is_not_supported_is_refused_at_attach(size, run, cls, message):
    if "fsdp" in run.options:
        skip_with_oldest("FSDP cannot be set up on a CPU")
    with pytest.raises(optstate.Error, match=message):
        on_ranks(size, lambda: run.make_trainer(cls=cls) and None)
