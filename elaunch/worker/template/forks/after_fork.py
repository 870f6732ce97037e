"""Turns a fork of the template into what a fresh worker is."""

from __future__ import annotations

import ctypes
import os
import sys
import time

from .. import store_hook
from ..learning.journal import Journal
from ..preloading.preloader import Preloader
from ..process import gpus, kernel, randomness, surroundings
from ..process.randomness import UnseededGenerators
from .divergence_checks import DivergenceChecks
from .forking import take_assignment

_track, _untrack = (
    ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi))
    for name in ("PyObject_GC_Track", "PyObject_GC_UnTrack")
)
_RENEWED = frozenset(
    [
        "random",
        "numpy.random",
        "torch._C",
        "multiprocessing.process",
        "logging",
        "threading",
        store_hook.MODULE,
    ]
)


def become_worker(channel_fd: int, preloader: Preloader) -> tuple[list[str], Journal, store_hook.StoreHook]:
    """Waits to be told which worker to be. The first value is that one's arguments."""
    assignment = take_assignment(channel_fd)
    variables = {os.fsencode(name): os.fsencode(value) for name, value in assignment["variables"].items()}
    origin = {**preloader.origin, **variables}
    surroundings.restore(origin)
    gpus.show()
    kernel.present_as(assignment["command"], surroundings.environment_of(origin))
    hook = store_hook.StoreHook()
    journal = Journal(
        assignment["folder"],
        origin,
        preloader.state,
        preloader.listed,
        preloader.probes.unseeded,
        preloader.freshness,
    )
    journal.ending.note_fork(preloader.has_finalisers)
    _thaw(vars(sys.modules["__main__"]))

    def on_reveal(names: list[str]) -> None:
        for name in _RENEWED.intersection(names):
            _renew(name, preloader.probes.unseeded, hook)
        journal.note_revealed(names)

    for name in _RENEWED.intersection(sys.modules):  # a .pth file or `sitecustomize` may have imported them
        _renew(name, preloader.probes.unseeded, hook)
    preloader.hidden.check = DivergenceChecks(preloader, origin, journal, assignment["command"]).check
    preloader.hidden.start(on_reveal)
    return list(assignment["arguments"]), journal, hook


def _thaw(namespace: dict[str, object]) -> None:
    """Takes one object out of those that `gc.freeze()` has hidden, so that the collector can free it again."""
    _untrack(namespace)
    _track(namespace)


def _renew(name: str, unseeded: UnseededGenerators, hook: store_hook.StoreHook) -> None:
    """Gives the module what it would have got from this process, had it been imported now."""
    module = sys.modules[name]
    if name == "random":  # its global generator reseeds itself after a fork
        unseeded.reseed_pythons()
    elif name == "numpy.random":
        randomness.reseed_global("numpy")
        unseeded.reseed_numpys()
    elif name == "torch._C":
        randomness.reseed_global("torch")
    elif name == "multiprocessing.process":
        if process := getattr(module, "_current_process", None):
            process.authkey = os.urandom(32)
    elif name == "logging":  # for %(relativeCreated)d, in nanoseconds from Python 3.13
        vars(module)["_startTime"] = time.time_ns() if isinstance(module._startTime, int) else time.time()
    elif name == "threading":
        vars(module.main_thread())["_native_id"] = os.getpid()
    else:
        hook.patch(module)
