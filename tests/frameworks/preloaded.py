"""What the server that forks the ranks imports, so that they need not."""

import gc
import importlib

for name in (
    "pytest",
    "peft",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.profiler",
    "torchdata.stateful_dataloader",
    "transformers.models.llama.modeling_llama",
    "elaunch.integrations.lightning",
    "elaunch.integrations.pytorch_lightning",
    "tests.frameworks.rounds",
    "tests.frameworks.trainings.with_demo",
    "tests.frameworks.trainings.with_lightning",
    "tests.frameworks.trainings.with_transformers",
):
    importlib.import_module(name)
gc.freeze()  # The Trainer collects garbage as it starts, which would copy the whole heap in each rank.
