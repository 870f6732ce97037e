"""Offers checkpoints, heartbeats and planned stops for the `Trainer` of `pytorch_lightning`."""

from pytorch_lightning import Callback

from elaunch.integrations.lightning_hooks import LightningHooks

__all__ = ["CheckpointCallback"]


class CheckpointCallback(LightningHooks, Callback):  # type: ignore[misc]
    """Has `trainer.fit()` save, and resume by itself. Put it among the trainer's `callbacks`."""
