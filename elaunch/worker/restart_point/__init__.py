"""`restart_from_here()`: a paused fork of the worker, from which the workers of later rounds are forked."""

import os
import sys

from elaunch.worker import folder

__all__ = ["restart_from_here"]

_called = False


def restart_from_here() -> None:
    """Lets later rounds begin at this line, with all that the script has set up so far.

    Call it after loading data and building the model, and before touching a GPU, joining a process group or loading
    a checkpoint. Only the first call counts. It does nothing outside elaunch, or under `--warm off`.
    """
    global _called
    path = os.environ.get(folder.VARIABLE)
    if _called or not path or not os.path.exists(os.path.join(path, folder.RESTART_POINT)):
        return
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    # The bootstrap's frame is the outermost only in the main thread. A loader's worker has another pid.
    if (journal := frame.f_globals.get("_journal")) and journal.is_this_process():
        from elaunch.worker.restart_point.pausing import offer

        _called = True
        offer(frame.f_globals, path)
