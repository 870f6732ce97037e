"""Checkpoints that are held in memory, copied to another host, and written to storage in the background."""

from elaunch.checkpoint.api import due, latest, save, writing
from elaunch.checkpoint.files import Files
from elaunch.checkpoint.records import CheckpointError
from elaunch.checkpoint.saved import Saved

__all__ = ["CheckpointError", "Files", "Saved", "due", "latest", "save", "writing"]
