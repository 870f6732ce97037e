"""Lightning's own demo model, with habits that scripts commonly add to it."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from elaunch.integrations.lightning import CheckpointCallback
from tests.frameworks.trainings import parts


def train(before_step, habit):
    class Model(BoringModel):
        lr = 0.1

        def train_dataloader(self):
            if habit == "a shared generator":
                return DataLoader(data, 16, shuffle=True, generator=shared)
            return DataLoader(RandomDataset(32, 64).data + self.current_epoch, 16) if is_drawn else fixed

        def val_dataloader(self):
            return DataLoader(RandomDataset(32, 8) if is_drawn else data[:8], 8, generator=shared)

        def on_train_start(self):
            if habit == "hooks that change weights":
                self.layer.bias.data.zero_()
            if habit == "unfreezing":
                self.layer.bias.requires_grad_(False)

        def on_train_epoch_start(self):
            if habit == "hooks that change weights":
                self.layer.weight.data.mul_(0.5)
                self.trainer.optimizers[0].state.clear()
            if habit == "unfreezing" and self.current_epoch == 1:
                self.layer.bias.requires_grad_(True)

        def on_train_batch_start(self, batch, _):
            if state.is_training:
                before_step(self.global_step)
                parts.note("samples", step=self.global_step + 1, values=batch.sum().item())

        def validation_step(self, batch, _):
            if state.is_training:
                parts.note("logs", loss=self.step(batch).item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)

    class State(pl.Callback):
        """It keeps a sum that differs between ranks. Finders run the loop without it."""

        total = 0.0

        @property
        def is_training(self):
            return self in trainer.callbacks and not trainer.sanity_checking

        def on_train_batch_end(self, trainer, model, outputs, batch, _):
            self.total += batch.sum().item()

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, saved):
            self.total = saved["total"]

    class Finder(pl.callbacks.LearningRateFinder):
        def __init__(self):
            super().__init__(num_training_steps=3, update_attr=False)

    parts.seed(0)
    is_drawn, state = habit in ("drawn data", "reloaded data"), State()
    data, shared = torch.randn(64, 32), torch.Generator().manual_seed(0)
    model, fixed, callbacks = Model(), DataLoader(data, 16), [CheckpointCallback(), state]
    if habit == "SWA":
        callbacks.append(pl.callbacks.StochasticWeightAveraging(0.01, 1, 2, device=None))
    if habit == "a finder":
        callbacks.append(Finder())
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=parts.place()[1],
        callbacks=callbacks,
        max_epochs=3,
        val_check_interval=0.5,
        reload_dataloaders_every_n_epochs=2 * (habit == "reloaded data"),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if habit == "a tuner":
        Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
    trainer.fit(model)
    parts.finish(steps=trainer.global_step, weights=model.state_dict(), total=state.total)
