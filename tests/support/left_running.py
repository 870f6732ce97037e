"""A script that leaves a process running."""

from tests.support.waiting import wait_until

_UPLOAD = """
import os, signal, sys, time
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
while not os.path.exists("go"):
    time.sleep(0.05)
from elaunch.worker import heartbeat, should_stop
heartbeat(), should_stop()
print("late output", flush=True)
print("late error", file=sys.stderr, flush=True)
open("uploaded", "w").close()
"""
LEAVES_AN_UPLOAD = f"""
import subprocess
tell("left", upload=subprocess.Popen([sys.executable, "-c", {_UPLOAD!r}]).pid)
"""


def finish_upload(lab):
    """Lets the process do its work, and waits until nothing of the job is left."""
    lab.touch("go")
    wait_until((lab.folder / "uploaded").exists, "the upload")
    lab.wait_empty()
