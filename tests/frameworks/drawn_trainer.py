"""Random runs in Hugging Face's Trainer."""

import torch
import transformers
from draws import Draw, Rows, loss_of, outcome
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState


class Model(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, return_loss=True):
        return {"loss": loss_of(self.net, x)}


class Decay(TrainerCallback, ExportableState):
    """Each of its hooks counts and draws, so none may be missed or repeated."""

    count = 0

    def on_save(self, *_, **__):
        self.count += 1
        torch.rand(())

    on_epoch_begin = on_epoch_end = on_evaluate = on_save

    def on_step_end(self, *_, model, **__):
        model.net[0].bias.data *= 1 - 1 / (10 + self.count)

    def state(self):
        return {"args": {}, "attributes": {"count": self.count}}


class TrainerDraw(Draw):
    loaders = ("plain", "plain", "plain", "unseeded", "stream")

    def choose(self, pick):
        super().choose(pick)
        self.evaluates = pick(["no", "epoch", "steps"])
        self.saves_at = pick(["steps", "steps", "epoch"])
        plateau = "cosine" if self.evaluates == "no" else "reduce_lr_on_plateau"
        self.schedule = pick(["linear", "constant", plateau])
        self.has_decay = pick([False, True])
        self.stops_early = self.evaluates != "no" and pick([False, True])
        self.has_outside_weight = self.processes == 1 and pick([False, False, True])
        self.steps = pick([7, 9, 12])

    def train(self, attach, folder, resume):
        saves = []

        class Own(Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **keywords):
                outputs = model(**inputs)
                loss = outputs["loss"] * outside.exp()
                return (loss, outputs) if return_outputs else loss

            def _save_rng_state(self, output_dir):
                saves.append(f"{folder}/checkpoint-{self.state.global_step}")
                super()._save_rng_state(output_dir)

        is_plateau = self.schedule == "reduce_lr_on_plateau"
        args = TrainingArguments(
            folder,
            max_steps=self.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=self.accumulation,
            lr_scheduler_type=self.schedule,
            lr_scheduler_kwargs={"patience": 0, "factor": 0.5, "threshold": 0.3}
            if is_plateau
            else {},
            eval_strategy=self.evaluates,
            eval_steps=2,
            save_strategy=self.saves_at,
            save_steps=1,
            metric_for_best_model="loss" if self.evaluates != "no" else None,
            dataloader_num_workers=self.workers,
            dataloader_persistent_workers=self.keeps_workers,
            accelerator_config={"use_seedable_sampler": self.loader != "unseeded"},
            ddp_find_unused_parameters=False,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        model, outside = Model(self.make_model()), torch.nn.Parameter(torch.zeros(()))
        params = [*model.parameters(), *[outside] * self.has_outside_weight]
        outside.requires_grad = self.has_outside_weight
        optimizer = torch.optim.AdamW(params, 0.05)
        callbacks = [Decay()] * self.has_decay
        callbacks += [transformers.EarlyStoppingCallback(2, 10)] * self.stops_early
        data = {"train_dataset": self.make_rows(), "eval_dataset": Rows(4)}
        trainer = Own(model, args, **data, callbacks=callbacks, optimizers=(optimizer, None))
        if not self.shuffles:
            trainer._get_train_sampler = lambda *_: None
        attach(trainer).train(resume_from_checkpoint=resume)
        return outcome(
            model, optimizer, step=trainer.state.global_step, outside=outside.data
        ), saves
