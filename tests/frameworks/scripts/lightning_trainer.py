import os

import lightning
import progress
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        progress.before_step(self.global_step)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


model = Model()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=progress.STEPS,
    logger=False,
    callbacks=[
        ModelCheckpoint(".", "saved", every_n_train_steps=progress.SAVE_AT, enable_version_counter=False)
    ],
)
loader = torch.utils.data.DataLoader(torch.randn(400, 8), batch_size=4)
trainer.fit(model, loader, ckpt_path="saved.ckpt" if os.path.exists("saved.ckpt") else None)
progress.finish(model.parameters())
