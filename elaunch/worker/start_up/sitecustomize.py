"""Installs the hook on torch's store in a Python that a worker starts, or that runs beneath a wrapper script.

A child of `multiprocessing` also gets the handler by which the agent takes its stack.

Python finds this file through PYTHONPATH. The program then sees the path and the variable that it would have had
without it, and its own `sitecustomize` runs. Any version of Python may come here, so the syntax is plain.
"""

import os
import sys

_STACK_SIGNAL = 41
_CHILD_COMMANDS = (
    b"from multiprocessing.spawn import spawn_main",
    b"from multiprocessing.forkserver import main",
)


def _leave_the_path(folder):  # type: (str) -> None
    # The entry that ends in a dot stands for an empty PYTHONPATH. Beside other entries, that is the current folder.
    entries = os.environ.get("PYTHONPATH", "").split(":")
    kept = ["" if entry == folder + "/." else entry for entry in entries if entry != folder]
    if folder + "/." in entries and len(entries) > 1 and os.getcwd() not in sys.path:
        sys.path.insert(sys.path.index(folder), os.getcwd())
    sys.path.remove(folder)
    os.environ["PYTHONPATH"] = ":".join(kept)
    if not os.environ["PYTHONPATH"]:
        del os.environ["PYTHONPATH"]


def _install_the_hook(folder):  # type: (str) -> None
    known = set(sys.modules)
    sys.modules["_elaunch"] = type(sys)("_elaunch")
    sys.modules["_elaunch"].__path__ = [os.path.join(os.path.dirname(folder), "template")]
    __import__("_elaunch.store_hook").store_hook.StoreHook().pass_on()
    for added in set(sys.modules) - known:
        del sys.modules[added]


def _offer_stacks():  # type: () -> None
    """Gives a child of `spawn`, or a fork server, the handler that a forked child inherits from the worker."""
    try:
        with open("/proc/self/cmdline", "rb") as file:
            command = file.read()
        if any(start in command for start in _CHILD_COMMANDS):
            path = os.path.join(os.environ["ELAUNCH_WORKER_DIR"], "stacks")
            signals = __import__("_signal")
            signals.signal(_STACK_SIGNAL, signals.SIG_IGN)  # The teardown puts this back.
            __import__("faulthandler").register(_STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_APPEND))
    except (OSError, KeyError):
        pass  # The child's work matters more than its stack.


def _main():  # type: () -> None
    folder = os.path.dirname(__file__)
    _leave_the_path(folder)
    if sys.version_info >= (3, 8):  # noqa: UP036
        _install_the_hook(folder)
        _offer_stacks()
    # If there is no other, Python ignores the ImportError as it would have anyway.
    this = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")
    del this


_main()
