"""Prints the manual's table: GPT-2 small with AdamW, with and without attach().

usage: ./dev frameworks bench [--rounds N] [--directory FOLDER]
"""

import argparse
import gc
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import accelerate
import lightning
import optstate
import torch
import transformers
from lightning_utilities import module_available
from peer import warm_free_memory
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

TOKENS = [list(range(8))] * 2


class Clock:
    def start(self):
        gc.freeze()  # Or a collection of the imports' objects would be timed too.
        warm_free_memory()
        self._started = time.perf_counter()

    def stop(self):
        self.seconds = time.perf_counter() - self._started


def with_lightning(gpt2, attach, folder, is_resuming, clock):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.gpt2(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_start(self):
            if is_resuming:
                clock.stop()

    module = Module()
    module.gpt2 = gpt2
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = attach(
        lightning.Trainer(
            accelerator="cpu", max_epochs=1 + is_resuming, enable_checkpointing=False, **quiet
        )
    )
    loader = torch.utils.data.DataLoader(torch.tensor(TOKENS), 2)
    if is_resuming:
        clock.start()
        trainer.fit(module, loader, ckpt_path=folder / "last.ckpt")
    else:
        trainer.fit(module, loader)
        clock.start()
        trainer.save_checkpoint(folder / "last.ckpt")
        clock.stop()


def with_hugging_face(gpt2, attach, folder, is_resuming, clock):
    class Timing(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            if is_resuming:
                clock.stop()

        def on_step_end(self, *_, **__):
            if not is_resuming:
                clock.start()

        def on_save(self, *_, **__):
            clock.stop()

    saving = {"save_strategy": "no"} if is_resuming else {"save_steps": 1}
    args = TrainingArguments(
        folder, max_steps=1 + is_resuming, use_cpu=True, disable_tqdm=True, **saving
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = attach(Trainer(gpt2, args, train_dataset=rows, callbacks=[Timing()]))
    trainer.remove_callback(transformers.PrinterCallback)
    if is_resuming:
        clock.start()
    trainer.train(resume_from_checkpoint=is_resuming)


def with_accelerate(gpt2, attach, folder, is_resuming, clock):
    accelerator = attach(accelerate.Accelerator(cpu=True))
    gpt2, optimizer = accelerator.prepare(gpt2, torch.optim.AdamW(gpt2.parameters()))
    if not is_resuming:
        gpt2(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
        optimizer.step()
    clock.start()
    (accelerator.load_state if is_resuming else accelerator.save_state)(folder / "state")
    clock.stop()


def sample(framework, is_attached, folder, is_resuming):
    """The seconds of the save or the resume, and those of an fsync of every file after it."""
    with torch.device("meta"):
        gpt2 = GPT2LMHeadModel(GPT2Config())
    gpt2.to_empty(device="cpu").tie_weights()
    for param in gpt2.parameters():
        param.data.uniform_(-0.02, 0.02)
    clock = Clock()
    attach = optstate.attach if is_attached else lambda trainer: trainer
    framework(gpt2, attach, folder, is_resuming, clock)
    started = time.perf_counter()
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    return clock.seconds, time.perf_counter() - started


def in_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(sample, *arguments).result()


def cache(folder):
    """A direct write leaves nothing in the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", default=".", help="on the disk to measure")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    module_available("s3fs")  # Stock Lightning imports it in its first save.
    frameworks = {
        "Lightning": with_lightning,
        "Hugging Face Trainer": with_hugging_face,
        "Accelerate": with_accelerate,
    }
    columns = ["Save, stock", "Save, stock and fsync", "Save, attached"]
    columns += ["Resume, stock", "Resume, attached"]
    print(f"| Seconds | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, framework in frameworks.items():
        times = defaultdict(list)
        for is_attached in [False, True] * options.rounds:
            who = "attached" if is_attached else "stock"
            with tempfile.TemporaryDirectory(dir=options.directory) as directory:
                folder = Path(directory).absolute()
                save, fsync = in_fresh_process(framework, is_attached, folder, False)
                cache(folder)
                resume, _ = in_fresh_process(framework, is_attached, folder, True)
            times[f"Save, {who}"].append(save)
            times[f"Save, {who} and fsync"].append(save + fsync)
            times[f"Resume, {who}"].append(resume)
        medians = (f"{statistics.median(times[column]):.2f}" for column in columns)
        print(f"| {name} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
