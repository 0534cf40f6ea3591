"""Random runs in Accelerate, each of which resumes in one of the ways that its manual shows."""

import itertools

import accelerate
import torch
from draws import Draw, Rows, loss_of, outcome
from torch.utils.data import DataLoader


class Progress:
    def __init__(self):
        self.epoch = self.batch = self.seen = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class AccelerateDraw(Draw):
    loaders = (
        "plain",
        "plain",
        "own generator",
        "seedable",
        "stateful",
        "stream",
        "stateful stream",
    )

    def choose(self, pick):
        super().choose(pick)
        self.skips_by = pick(["method", "function", "continue"])
        self.saves_at = pick(["batch", "batch", "step", "epoch"])
        self.has_schedule, self.evaluates = pick([False, True]), pick([False, True])
        self.is_over_live_state = pick([False, False, True])

    def make_loader(self, rows):
        return super().make_loader(rows, DataLoader)  # Accelerate makes it stateful.

    def train(self, attach, folder, resume):
        is_stateful, saves = self.loader.startswith("stateful"), []
        config = accelerate.DataLoaderConfiguration(
            use_stateful_dataloader=is_stateful, use_seedable_sampler=self.loader == "seedable"
        )
        accelerator = attach(
            accelerate.Accelerator(
                cpu=True, gradient_accumulation_steps=self.accumulation, dataloader_config=config
            )
        )
        net, progress = self.make_model(), Progress()
        optimizer = torch.optim.AdamW(net.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(
            optimizer, 0.9 if self.has_schedule else 1
        )
        loaders = self.make_loader(self.make_rows()), DataLoader(Rows(4), 2)
        model, optimizer, scheduler, loader, held_out = accelerator.prepare(
            net, optimizer, scheduler, *loaders
        )
        accelerator.register_for_checkpointing(progress)

        def save():
            saves.append(f"{folder}/{progress.epoch}-{progress.batch}")
            accelerator.save_state(saves[-1])
            accelerator.wait_for_everyone()

        def rest_of_epoch():
            if is_stateful or not progress.batch:
                return loader
            if self.skips_by == "continue":
                return itertools.islice(loader, progress.batch, None)
            skipper = accelerator if self.skips_by == "method" else accelerate
            return skipper.skip_first_batches(loader, progress.batch)

        def train_until(epochs):
            while progress.epoch < epochs:
                for batch in () if progress.batch < 0 else rest_of_epoch():
                    with accelerator.accumulate(model):
                        accelerator.backward(loss_of(model, batch["x"]))
                        optimizer.step()
                        scheduler.step()
                        optimizer.zero_grad()
                    progress.seen += batch["x"].sum().item()  # Each rank has its own.
                    is_last = accelerator.gradient_state.end_of_dataloader
                    skips_all = self.skips_by == "method" and self.loader in ("plain", "seedable")
                    progress.batch = -1 if is_last and not skips_all else progress.batch + 1
                    if self.saves_at in ("batch", "step" if accelerator.sync_gradients else ""):
                        save()
                for batch in held_out if self.evaluates else ():
                    progress.seen += batch["x"].sum().item()
                progress.epoch, progress.batch = progress.epoch + 1, 0
                if self.saves_at == "epoch":
                    save()

        if resume:
            train_until(self.is_over_live_state)
            saves.clear()
            accelerator.load_state(resume)
        train_until(3)
        return outcome(net, optimizer, seen=progress.seen), saves
