"""Starts finetune_worker.py with its model at hand."""

import os

from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from benchmarks.warm_job import running

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def fine_tuning(launcher, *arguments, flags=(), env=None):
    """The workers stay offline, so that no restart waits for the hub."""
    disable_progress_bars()
    snapshot_download(MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.fspath(constants.HF_HUB_CACHE)}
    return running(
        launcher, flags=flags, command=("finetune_worker.py", *arguments), env=offline | (env or {})
    )
