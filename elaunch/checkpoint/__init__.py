"""Checkpoints that are held in memory, copied to another host, and written to storage in the background.

The code keeps five promises, and refers to them by number.

1. A run never starts from nothing, or from an older step, because something could not be read. It waits, and then
   fails with the cause. Only a checksum that was read and is wrong proves damage. If all are damaged, it fails.
2. What is called safe can be loaded.
3. Status 0, and 143 or 75 after a planned stop, mean that the last save is in storage. If the folder will not take
   it, it is written elsewhere on the node, and the status is 74. The only copy is never dropped.
4. elaunch deletes only what it wrote in this folder, never through a link, and never the last good checkpoint.
5. Every wait has a deadline, and every failed write is tried again.
"""

from elaunch.checkpoint.api import due, latest, save, writing
from elaunch.checkpoint.files import Files
from elaunch.checkpoint.records import CheckpointError
from elaunch.checkpoint.saved import Saved

__all__ = ["CheckpointError", "Files", "Saved", "due", "latest", "save", "writing"]
