"""A training with the callback, in which one rank's loader is slow. Usage: slow_loader.py FRAMEWORK RANK"""

import os
import sys
import time

import torch

is_slow = os.environ["RANK"] == sys.argv[2]


class Samples(torch.utils.data.Dataset):
    has_begun = False

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if not self.has_begun and os.environ["RANK"] == "0":
            print(f"BEGINS {time.time()}", flush=True)
        self.has_begun = True
        time.sleep(0.24 if is_slow else 0.02)  # the loader
        return {"inputs": torch.ones(4)}


class Model(torch.nn.Linear):
    def forward(self, inputs):
        return {"loss": super().forward(inputs).square().mean()}


if sys.argv[1] == "transformers":
    from transformers import Trainer, TrainingArguments

    from elaunch.integrations.transformers import CheckpointCallback

    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=1,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(Model(4, 1), arguments, train_dataset=Samples())
    trainer.add_callback(CheckpointCallback(trainer))
    trainer.train()
else:
    import lightning

    from elaunch.integrations.lightning import CheckpointCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(4, 1)

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False, "max_epochs": 1}
    trainer = lightning.Trainer(**options, enable_progress_bar=False, callbacks=[CheckpointCallback()])
    trainer.fit(Module(), torch.utils.data.DataLoader(Samples()))
