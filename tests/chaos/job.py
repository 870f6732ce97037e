"""The PyTorch example with a save at every step, so that faults often strike during one."""

import runpy
from pathlib import Path

from elaunch import checkpoint

really_due = checkpoint.due
checkpoint.due = lambda: really_due() or True  # The agent learns from the calls how to plan a stop.
runpy.run_path(str(Path(__file__).parents[2] / "examples/elastic_ddp.py"), run_name="__main__")
