"""Random runs in Lightning."""

import lightning
import torch
from draws import Draw, Rows, loss_of, outcome
from lightning.pytorch import callbacks
from lightning_utilities import module_available
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

module_available("s3fs")  # Lightning would import it again in every run.


class Decay(lightning.Callback):
    """Each hook counts, draws and changes the weights, so none may be missed or repeated."""

    count = 0

    def _act(self, trainer, module, *_):
        if not trainer.sanity_checking:
            self.count += 1
            module.net[0].bias.data *= 1 - 1 / (10 + self.count)
            torch.rand(())

    on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = _act

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Saving(lightning.Callback):
    def __init__(self, hook, folder):
        self.hook, self.folder = hook, folder

    def _save(self, hook, trainer):
        if hook == self.hook:
            batches = trainer.fit_loop.total_batch_idx
            trainer.save_checkpoint(f"{self.folder}/{trainer.current_epoch}-{batches}.ckpt")

    def on_train_start(self, trainer, *_):
        self._save("on_train_start", trainer)

    def on_train_epoch_start(self, trainer, *_):
        self._save("on_train_epoch_start", trainer)

    def on_train_batch_start(self, trainer, *_):
        self._save("on_train_batch_start", trainer)

    def on_train_batch_end(self, trainer, *_):
        self._save("on_train_batch_end", trainer)

    def on_train_epoch_end(self, trainer, *_):
        self._save("on_train_epoch_end", trainer)


CALLBACKS = {
    "decay": Decay,
    "stopping": lambda: callbacks.EarlyStopping("score", patience=2, min_delta=10),
    "average": lambda: callbacks.EMAWeightAveraging(decay=0.8),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.01, 2, 2),
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 1, 1: 3, 2: 2}),
    "pruning": lambda: callbacks.ModelPruning(
        "l1_unstructured",
        amount=0.1,
        use_global_unstructured=False,
        use_lottery_ticket_hypothesis=False,
    ),
    "unfreezing": Unfreezing,
}


class Module(lightning.LightningModule):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.net, self.saves, self.level = draw, draw.make_model(), [], 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["level"] = self.level

    def on_load_checkpoint(self, checkpoint):
        self.level = checkpoint["level"]

    def train_dataloader(self):
        rows = self.draw.make_rows()
        rows.scale = 1 + self.current_epoch + torch.rand(()).item()
        loader = self.draw.make_loader(rows)
        short = DataLoader(Rows(4 * self.draw.processes), 2, shuffle=True)
        return [loader, short] if self.draw.loader == "two" else loader

    def training_step(self, batch, _):
        x = sum(each["x"] for each in batch) if isinstance(batch, list) else batch["x"]
        loss = loss_of(self.net, x) / self.level
        self.log("mean", loss, on_step=False, on_epoch=True, batch_size=2, sync_dist=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        self.level += outputs["loss"].item() / 100 if self.draw.processes == 1 else 0.01

    def validation_step(self, batch, _):
        self.log("score", loss_of(self.net, batch["x"]), batch_size=2, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.05)
        if self.draw.schedule in ("step", "epoch"):
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": self.draw.schedule}]
        if self.draw.schedule:
            plateau = lr_scheduler.ReduceLROnPlateau(
                optimizer, patience=0, factor=0.5, threshold=0.3
            )
            return [optimizer], [{"scheduler": plateau, "monitor": self.draw.schedule}]
        return optimizer


class Noting(lightning.Trainer):
    def save_checkpoint(self, path, *arguments, **keywords):
        super().save_checkpoint(path, *arguments, **keywords)
        self.lightning_module.saves.append(path)


class LightningDraw(Draw):
    loaders = ("plain", "plain", "own generator", "stateful", "stream", "stateful stream", "two")

    def choose(self, pick):
        super().choose(pick)
        self.validation = pick([None, 1.0, 1.0, 2])
        self.schedule = pick([None, "step", "epoch", "mean", "score" if self.validation else None])
        self.reloads = pick([0, 0, 1, 2])
        self.callbacks = sorted({pick([None, *CALLBACKS]) for _ in range(2)} - {None})
        unfit = {
            "stopping": not self.validation,
            "accumulation": self.accumulation > 1,
            "swa": len(self.callbacks) > 1,
            "pruning": {"average", "unfreezing"} & set(self.callbacks),
            "unfreezing": self.processes > 1 or self.schedule in ("mean", "score"),
        }
        self.callbacks = [name for name in self.callbacks if not unfit.get(name)]
        hooks = [name for name in vars(Saving) if name.startswith("on_")]
        self.saves_at = pick(
            [pick(hooks), "epoch", "step", "validation" if self.validation else "step"]
        )
        if self.saves_at == "on_train_batch_start" and "stateful" in self.loader:
            self.saves_at = "step"  # Such a loader has gone past the batch by then.

    def train(self, attach, folder, resume):
        when = {
            "epoch": {"save_on_train_epoch_end": True},
            "step": {"every_n_train_steps": 1},
            "validation": {"save_on_train_epoch_end": False},
        }.get(self.saves_at)
        saver = when and callbacks.ModelCheckpoint(folder, save_top_k=-1, **when)
        trainer = Noting(
            accelerator="cpu",
            devices=self.processes,
            strategy="ddp" if self.processes > 1 else "auto",
            max_epochs=4,
            accumulate_grad_batches=self.accumulation,
            val_check_interval=self.validation,
            limit_val_batches=None if self.validation else 0,
            reload_dataloaders_every_n_epochs=self.reloads,
            callbacks=[saver or Saving(self.saves_at, folder)]
            + [CALLBACKS[name]() for name in self.callbacks],
            enable_checkpointing=bool(saver),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = Module(self)
        workers = {"num_workers": 1, "persistent_workers": True} if self.keeps_workers else {}
        attach(trainer).fit(
            module, val_dataloaders=DataLoader(Rows(4), 2, **workers), ckpt_path=resume
        )
        end = outcome(module, trainer.optimizers[0], step=trainer.global_step, level=module.level)
        return end, module.saves
