"""Places where a framework's own resume goes wrong, and that the random runs seldom meet."""

import itertools
import os
import signal
from pathlib import Path

import accelerate
import lightning
import optstate
import pytest
import torch
import transformers
from common import assert_same
from draws import Rows, loss_of, outcome
from lightning.pytorch import callbacks
from processes import alone, on_ranks, with_warnings
from runs import Accelerate, HuggingFace, interrupt, unbroken
from torch.utils.data import DataLoader
from transformers.trainer_jit_checkpoint import CheckpointManager
from transformers.trainer_utils import get_last_checkpoint


def small_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 4))


class Module(lightning.LightningModule):
    def __init__(self, at_batch=None):
        super().__init__()
        self.net, self.at_batch, self.losses = small_model(), at_batch, []

    def training_step(self, batch):
        self.losses.append(loss_of(self.net, batch["x"]))
        return self.losses[-1]

    def on_train_batch_end(self, *_):
        if self.at_batch and self.trainer.fit_loop.total_batch_idx == 6:
            self.at_batch(self.trainer)

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(module, resume=None, loader=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    size = int(os.environ.get("WORLD_SIZE", 1))
    defaults = {"max_epochs": 3, "devices": size, "strategy": "ddp" if size > 1 else "auto"}
    defaults["callbacks"] = [callbacks.ModelCheckpoint("run", "last", enable_version_counter=False)]
    trainer = optstate.attach(lightning.Trainer(accelerator="cpu", **quiet, **defaults | options))
    loader = loader or DataLoader(Rows(10 * size, "torch"), 2, shuffle=True)
    trainer.fit(module, loader, DataLoader(Rows(2)), ckpt_path=resume)
    return outcome(module, trainer.optimizers[0])


def ask_to_stop(trainer):
    trainer.should_stop = True


@pytest.mark.parametrize(
    ("at_batch", "options"), [(None, {"max_steps": 7}), (ask_to_stop, {})], ids=["steps", "time"]
)
def test_a_fit_that_was_stopped_in_mid_epoch_goes_on_with_that_epoch(at_batch, options):
    expected = alone(lambda: fit(Module()))
    alone(lambda: fit(Module(at_batch), **options))
    assert_same(alone(lambda: fit(Module(), "run/last.ckpt")), expected)


@pytest.mark.parametrize("size", [1, 2])
def test_a_save_on_sigterm_in_the_middle_of_an_accumulation_resumes_exactly(size):
    def train(at_batch=None, resume=None):
        saver = callbacks.OnExceptionCheckpoint("preempted" if at_batch else "other")
        try:
            return fit(Module(at_batch), resume, accumulate_grad_batches=3, callbacks=[saver])
        except SystemExit:
            return None

    expected = on_ranks(size, train)
    assert not any(on_ranks(size, lambda: train(lambda _: signal.raise_signal(signal.SIGTERM))))
    assert_same(on_ranks(size, lambda: train(resume="preempted/on_exception.ckpt")), expected)


def test_a_hook_that_needs_the_epoch_s_outputs_does_not_end_the_resumed_run():
    class Averaging(Module):
        def on_train_epoch_end(self):
            torch.stack(self.losses).mean()

    saver = callbacks.ModelCheckpoint("run", "{step}", save_top_k=-1, every_n_train_steps=5)
    expected = alone(lambda: fit(Averaging(), callbacks=[saver]))
    found, warnings = alone(with_warnings(lambda: fit(Averaging(), "run/step=5.ckpt")))
    assert_same(found, expected)
    assert len(warnings) == 1 and "Averaging.on_train_epoch_end" in warnings[0]


class Tuned(Module):
    lr, batch_size = 0.05, 2

    def train_dataloader(self):
        return DataLoader(Rows(16, "torch"), self.batch_size, shuffle=True)

    val_dataloader = train_dataloader


@pytest.mark.parametrize(
    "finder",
    [
        lambda: callbacks.LearningRateFinder(num_training_steps=3, update_attr=False),
        lambda: callbacks.BatchSizeFinder(max_trials=1),
    ],
    ids=["rate", "size"],
)
def test_a_finder_s_trials_do_not_take_the_place_of_the_resume(finder):
    def train(resume=None):
        saver = callbacks.ModelCheckpoint("run", "{step}", save_top_k=-1, every_n_train_steps=3)
        trainer = lightning.Trainer(max_epochs=2, logger=False, callbacks=[finder(), saver])
        optstate.attach(trainer).fit(module := Tuned(), ckpt_path=resume)
        return outcome(module, trainer.optimizers[0], step=trainer.global_step)

    expected = alone(train)
    assert_same(alone(lambda: train("run/step=3.ckpt")), expected)


def test_a_step_that_takes_two_batches_itself_resumes_exactly():
    class Taking(Module):
        def training_step(self, dataloader_iter):
            return sum(loss_of(self.net, next(dataloader_iter)[0]["x"]) for _ in range(2))

    def train(resume=None):
        saver = callbacks.ModelCheckpoint("run", "{step}", save_top_k=-1, every_n_train_steps=1)
        return fit(Taking(), resume, DataLoader(Rows(8), 2, shuffle=True), callbacks=[saver])

    expected = alone(train)
    assert_same(alone(lambda: train("run/step=1.ckpt")), expected)


def test_a_generator_that_spans_epochs_is_named_when_training_starts():
    def train():
        return fit(Module(), loader=itertools.cycle(DataLoader(Rows(4))), limit_train_batches=3)

    (warning,) = alone(with_warnings(train))[1]
    assert "goes on from epoch to epoch" in warning


class Counted(Rows):
    def __getitem__(self, i):
        with open("loaded", "a") as file:
            file.write(".")
        return super().__getitem__(i)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_long_epoch_is_skipped_without_loading_its_rows(workers):
    def train(steps, resume=None):
        loader = DataLoader(Counted(400), shuffle=True, num_workers=workers)
        return fit(Module(), resume, loader, max_steps=steps)

    expected = alone(lambda: train(310))
    alone(lambda: train(300))
    os.remove("loaded")
    assert_same(alone(lambda: train(310, "run/last.ckpt")), expected)
    assert os.path.getsize("loaded") < 20


def test_persistent_workers_that_draw_are_named_when_training_starts():
    def train(augments):
        loader = DataLoader(Rows(4, augments), num_workers=1, persistent_workers=True)
        return with_warnings(lambda: fit(Module(), loader=loader, max_steps=1))

    (warning,) = alone(train("numpy"))[1]
    assert "set persistent_workers=False" in warning
    assert not alone(train(None))[1]


def test_other_data_at_the_start_of_the_resumed_epoch_gets_a_warning():
    rows = Rows(10)
    alone(lambda: fit(Module(), loader=DataLoader(rows, 2), max_steps=3))
    rows.scale = 2
    _, warnings = alone(with_warnings(lambda: fit(Module(), "run/last.ckpt", DataLoader(rows, 2))))
    assert len(warnings) == 1 and "does not start this epoch with the batch" in warnings[0]


def test_the_trainer_resumes_the_newest_save_and_not_an_abandoned_higher_step():
    keeping = {"save_total_limit": None}
    alone(HuggingFace(options=keeping))
    interrupt(
        lambda **more: with_warnings(
            HuggingFace(resume="run/checkpoint-2", options=keeping, **more)
        )
    )
    assert get_last_checkpoint("run") == "run/checkpoint-4"
    assert Path("run/abandoned-checkpoint-6/optimizer.pt").exists()


def test_a_callback_may_edit_a_checkpoint_in_on_save_and_it_is_still_checked():
    class Annotating(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            model.config.trained_steps = state.global_step
            model.config.save_pretrained(f"run/checkpoint-{state.global_step}")

    def train(**options):
        trainer = HuggingFace(**options).make_trainer()
        trainer.add_callback(Annotating())
        return lambda: trainer.train() and None

    interrupt(lambda **options: lambda: train(**options)())
    resumed = HuggingFace(resume=True).copy_to("copy")
    assert_same([alone(resumed)], unbroken(HuggingFace))
    config = Path("run/checkpoint-4/config.json")
    config.write_text(config.read_text().replace('"trained_steps": 4', '"trained_steps": 5'))
    with pytest.raises(optstate.Error, match="config.json: is damaged"):
        alone(HuggingFace(resume=True))


def test_a_just_in_time_save_in_the_middle_of_a_step_resumes_exactly():
    def train():
        class Preempting(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, **_):
                if state.global_step == 3:
                    CheckpointManager(trainer).execute_jit_checkpoint()
                    control.should_training_stop = True

        trainer = HuggingFace(options={"save_strategy": "no"}).make_trainer()
        trainer.add_callback(Preempting())
        trainer.train()

    alone(train)
    assert_same([alone(HuggingFace(resume="run/checkpoint-3"))], unbroken(HuggingFace))


def test_accelerate_s_saves_after_a_resume_count_on():
    def save_and_resume():
        for _ in range(2):
            run = Accelerate()
            accelerator = run.prepare()
            accelerator.project_configuration.total_limit = 2
            if Path("run").exists():
                accelerator.load_state()
            for _ in range(3):
                accelerator.save_state()

    alone(save_and_resume)
    assert sorted(os.listdir("run/checkpoints")) == ["checkpoint_4", "checkpoint_5"]


def prepared(*parts, **options):
    accelerator = optstate.attach(accelerate.Accelerator(cpu=True), **options)
    return accelerator, parts and accelerator.prepare(*parts)


def test_a_load_before_prepare_is_refused():
    def load_too_early():
        model = small_model()
        optimizer = torch.optim.AdamW(model.parameters())
        prepared(model, optimizer)[0].save_state("state")
        with pytest.raises(optstate.Error, match="has a model that was not prepared"):
            prepared()[0].load_state("state")
        for skip in ([], ["optimizer"]):
            accelerator, _ = prepared(small_model(), skip=skip)
            accelerator.load_state("state")  # As for inference.
            if skip:
                accelerator.prepare(torch.optim.SGD(model.parameters()))
                continue
            with pytest.raises(optstate.Error, match=r'skip=\["optimizer"\]'):
                accelerator.prepare(torch.optim.SGD(model.parameters()))

    alone(load_too_early)


@pytest.mark.parametrize("done", [1, 3])
def test_training_on_a_resumed_epoch_from_its_start_gets_a_warning(done):
    def train(resume):
        model = small_model()
        parts = model, torch.optim.SGD(model.parameters()), DataLoader(Rows(10), 2)
        accelerator, (model, _, loader) = prepared(*parts)
        if resume:
            accelerator.load_state("state")
        for number, batch in enumerate(loader):
            accelerator.backward(loss_of(model, batch["x"]))
            if number + 1 == done:
                accelerator.save_state("state")

    alone(lambda: train(False))
    (warning,) = alone(with_warnings(lambda: train(True)))[1]
    assert f"after {done} batches" in warning and "skip_first_batches" in warning
