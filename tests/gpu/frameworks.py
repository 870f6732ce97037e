"""A DDP training under one of the callbacks that saves at every step, with tensors large enough for the background."""

import hashlib
import json
import os
import signal
import sys

import torch

from elaunch import checkpoint

RANK, WORLD, ROUND = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "ELAUNCH_ROUND"))
IS_GPU = torch.cuda.is_available()
STEPS, KILLED_IN, WIDTH = 14, 9, 600
seen = []


def tell(what, **facts):
    os.write(1, f"TOLD {json.dumps(facts | {'what': what, 'rank': RANK, 'round': ROUND})}\n".encode())


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH), torch.nn.Dropout()]
        self.layers = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return {"loss": (self.layers(x) - x.sin()).square().mean()}


def begin_step(done):
    if not seen:
        tell("began", step=done + 1)
    seen.append(done)
    if "clip" in sys.argv:
        network.layers[0].weight.data.clamp_(-1 / (40 + done), 1 / (40 + done))
    if "kill" in sys.argv and (ROUND, RANK, done + 1) == (0, WORLD - 1, KILLED_IN):
        os.kill(os.getpid(), signal.SIGKILL)


def with_transformers():
    import transformers

    from elaunch.integrations.transformers import CheckpointCallback

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            begin_step(state.global_step)

    options = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": not IS_GPU}
    arguments = transformers.TrainingArguments(f"out-{os.getpid()}", max_steps=STEPS, **options)
    trainer = transformers.Trainer(network, arguments, train_dataset=data, callbacks=[Watch()])
    trainer.add_callback(CheckpointCallback(trainer))
    trainer.train()


def with_lightning():
    import pytorch_lightning as pl

    from elaunch.integrations.pytorch_lightning import CheckpointCallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            begin_step(self.global_step)
            return self.network(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    # Ranks that share a GPU pass for nodes.
    nodes = WORLD // int(os.environ["LOCAL_WORLD_SIZE"])
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "num_nodes": nodes,
    }
    trainer = pl.Trainer(
        max_steps=STEPS, devices=WORLD // nodes, strategy="ddp", callbacks=[CheckpointCallback()], **options
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(data, batch_size=8, shuffle=True))


if (
    IS_GPU and torch.cuda.device_count() < WORLD
):  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
    os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(RANK))
torch.set_num_threads(1)
torch.manual_seed(0)
network, data = Network(), [{"x": each} for each in torch.randn(96, WIDTH)]
checkpoint.due = lambda: True
{"transformers": with_transformers, "lightning": with_lightning}[sys.argv[1]]()
weights = b"".join(each.detach().cpu().numpy().tobytes() for each in network.parameters())
tell("done", state=hashlib.sha256(weights).hexdigest())
