"""A short training with Lightning. It runs as it is under the released callback too."""

import importlib
import os
from pathlib import Path

import torch
import torchmetrics
from torch.utils.data import DataLoader

from tests.frameworks.trainings import parts


def train(
    before_step=lambda done: None,
    is_random=True,
    data="indexed",
    samples=parts.SAMPLES,
    loader=(),
    package="lightning.pytorch",
    is_sharded=False,
    averages=False,
    patience=100,
    callback=True,
    stop_at=None,
    rate=0.03,
    resume_from=None,
    **arguments,
):
    """`before_step` is called as each step begins. `is_random` brings in dropout, batch norm and noise."""
    pl = importlib.import_module(package)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen, self.begun = parts.Net(is_random), torchmetrics.MeanMetric(), None

        def configure_model(self):
            if is_sharded:
                torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def on_train_epoch_start(self):
            if data == "stream":
                trained.dataset.set_epoch(self.current_epoch)
            self.optimizers().param_groups[0]["weight_decay"] *= 1.5

        def training_step(self, batch):
            if self.begun != self.global_step:
                self.begun = self.global_step
                before_step(self.global_step)
            if data == "two":
                batch = {name: torch.cat([each[name] for each in batch]) for name in batch[0]}
            numbers, values = batch["number"].tolist(), batch["x"].sum().item()
            parts.note("samples", step=self.global_step + 1, numbers=numbers, values=values)
            loss = self.net(**batch)["loss"]
            self.seen.update(batch["number"])
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(numbers))
            self.log("seen", self.seen, on_step=False, on_epoch=True)
            return loss

        def on_train_batch_end(self, *_):
            self.trainer.should_stop |= self.begun + 1 == self.global_step == stop_at

        def validation_step(self, batch):
            self.log("val_loss", self.net(**batch)["loss"], sync_dist=True, batch_size=len(batch["x"]))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), rate)
            steps = self.trainer.estimated_stepping_batches
            by_step = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (steps + 1))
            by_epoch = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            schedulers = [
                {"scheduler": by_step, "interval": "step"},
                {"scheduler": by_epoch, "monitor": "val_loss"},
            ]
            return [optimizer], schedulers

    class Average(pl.Callback):
        """It comes after elaunch's callback, and hands its result over when the training ends."""

        def __init__(self):
            self.state, self.result = {"mean": 0.0, "step": 0, "epochs": 0}, None

        def on_train_epoch_start(self, *_):
            self.state["epochs"] += 1

        def on_train_batch_end(self, trainer, model, *_):
            if trainer.global_step > self.state["step"]:
                weights = parts.whole(model.net.last.weight).detach()
                self.state |= {"mean": 0.7 * self.state["mean"] + 0.3 * weights, "step": trainer.global_step}

        def on_train_end(self, *_):
            self.result = self.state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    class Logger(pl.loggers.Logger):
        name, version = "test", 0

        def log_hyperparams(self, *_, **__):
            pass

        def log_metrics(self, metrics, step):
            parts.note("logs", step=step, **metrics)

    parts.seed(0)
    loader = {"batch_size": 2} | dict(loader)
    if "generator" in loader:
        loader["generator"] = torch.Generator().manual_seed(loader["generator"])
    evaluated = DataLoader(
        parts.Samples(6, is_random),
        shuffle=is_random,
        **loader | {"generator": torch.Generator().manual_seed(2)},
    )
    trained = make_loader(data, samples, is_random, loader)
    model, average, world_size = Model(), Average(), parts.place()[1]
    callbacks = [average, pl.callbacks.EarlyStopping("val_loss", 100.0 * (patience < 10), patience)]
    if not is_sharded:
        callbacks.append(pl.callbacks.ModelCheckpoint("out", monitor="val_loss"))
    if averages:
        callbacks.append(pl.callbacks.EMAWeightAveraging(decay=0.5))
    if callback:
        module = importlib.import_module(f"elaunch.integrations.{package.removesuffix('.pytorch')}")
        callbacks.insert(0, module.CheckpointCallback())
    defaults = {
        "accelerator": "cpu",
        "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        "strategy": pl.strategies.ModelParallelStrategy(world_size, 1) if is_sharded else "auto",
        "precision": "64-true" if not is_sharded else None,
        "accumulate_grad_batches": 2,
        "max_epochs": 3,
        "val_check_interval": 4,
        "log_every_n_steps": 2,
        "logger": Logger(),
        "enable_checkpointing": not is_sharded,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(callbacks=callbacks, **defaults | arguments)
    trainer.fit(model, trained, evaluated, ckpt_path=resume_from)
    parts.finish(
        steps=trainer.global_step,
        weights=parts.whole(model.state_dict()),
        optimizer=parts.whole(trainer.optimizers[0].state_dict()),
        average=average.result,
        best=not is_sharded and Path(trainer.checkpoint_callback.best_model_path).name,
    )


def make_loader(data, samples, is_random, options):
    if data == "stream":
        return DataLoader(parts.Stream(samples, is_random, by_rank=True), **options)
    if data == "two":
        return [
            DataLoader(parts.Samples(count, is_random), shuffle=True, **options) for count in (samples, 8)
        ]
    if data == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(parts.Samples(samples, is_random), shuffle=True, **options)
    return DataLoader(parts.Samples(samples, is_random), shuffle=True, **options)
