"""How the training scripts report to warm_job, and take its order to raise. It knows nothing of either launcher."""

import os
import time

_reported_by = None
_progress = None


def step_done(step, imported_at):
    global _reported_by, _progress
    now, rank = time.monotonic(), os.environ["RANK"]
    if _reported_by != os.getpid():
        _reported_by, _progress = os.getpid(), os.open("progress", os.O_WRONLY | os.O_CREAT)
        with open("first-steps", "a") as file:
            file.write(f"{rank} {_reported_by} {now} {imported_at}\n")
    if rank == "0":
        os.pwrite(_progress, step.to_bytes(8), 0)
    if os.path.exists(f"raise-in-{_reported_by}"):
        with open(f"raised-in-{_reported_by}", "w") as file:
            file.write(str(now))
        raise RuntimeError("a bad batch")
