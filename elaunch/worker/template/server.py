"""The template's life: it waits for the agent, and forks workers or its own successor.

A template never imports anything itself. A successor does, and takes over only if it stays fit to fork from. So
the template can serve a restart at any moment, and a bad module costs nothing that was loaded before.
"""

from __future__ import annotations

import os
import sys

from .. import teardown
from .forks import start_up, wire
from .forks.after_fork import become_worker
from .forks.forking import fork_workers, reaped
from .hints import Any, Callable
from .learning.journal import Journal
from .preloading.preloader import Preloader
from .process import gpus, kernel, resources
from .store_hook import StoreHook

_SIGKILL = 9


def serve(prepare_main: Callable[[list[str]], None]) -> tuple[list[str], Journal, StoreHook]:
    """Returns only in a worker, with its arguments first. The template ends without running anybody's exit handlers."""
    try:
        return _Template(prepare_main).serve()
    except ConnectionError:  # the agent has no more use for this process
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


class _Template:
    def __init__(self, prepare_main: Callable[[list[str]], None]) -> None:
        self._channel = wire.open_channel(wire.AGENT_FD)
        os.set_inheritable(wire.AGENT_FD, False)
        settings = wire.receive(self._channel)[0]
        self._script = settings["arguments"][0]
        self._real_script = os.path.realpath(self._script)
        self._devices = settings["devices"]
        gpus.hide()
        prepare_main(settings["arguments"])
        self._preloader = Preloader(settings["per_worker"], settings["forced"], settings["arguments_vary"])
        self._successors: list[int] = []
        if hazard := start_up.hazard(self._preloader.per_worker):
            self._tell("unfit", f"this Python {hazard} as it starts")
        else:
            self._tell("ready", [])

    def serve(self) -> tuple[list[str], Journal, StoreHook]:
        while True:
            (verb, *arguments), fds = wire.receive(self._channel)
            self._successors = [pid for pid in self._successors if not reaped(pid, os.WNOHANG)]
            if verb == "grow":
                self._fork_successor(fds[0], arguments)
            elif verb == "check":
                self._answer_check(fds[0], *arguments)
            elif parent := os.fork():
                for fd in fds:
                    os.close(fd)
                # Meanwhile, as the forks do nothing until the agent has our answer.
                problem = self._problem() if verb == "fork" else ""
                reaped(parent, 0)
                if verb == "fork":
                    self._tell(*(("unfit", problem) if problem else ("forked",)))
            else:
                self._channel.close()
                if verb == "fork ahead":
                    kernel.present_as([sys.executable, wire.IDLE_TITLE], dict(os.environb))
                return become_worker(fork_workers(fds), self._preloader)

    def _answer_check(self, channel_fd: int, is_thorough: bool) -> None:
        channel = wire.open_channel(channel_fd)
        try:
            if not wire.is_closed(channel):  # A later request may have replaced this one.
                wire.send(channel, self._problem(is_thorough))
        except ConnectionError:
            pass  # the answer is no longer wanted
        finally:
            channel.close()

    def _problem(self, is_thorough: bool = True) -> str:
        change = self._change() if is_thorough else self._preloader.freshness.outdated_input(False)
        return change and f"the template is out of date: {change}"

    def _change(self) -> str:
        if len(resources.threads()) > 1:
            return "a thread has started in the template"
        if os.path.realpath(self._script) != self._real_script:
            return f"{self._script} now leads to another file"
        return self._preloader.freshness.outdated()

    def _fork_successor(self, channel_fd: int, arguments: list[Any]) -> None:
        if pid := os.fork():
            self._successors.append(pid)
            os.close(channel_fd)
            return
        os.setsid()
        kernel.die_with_parent()
        self._channel.close()
        self._channel, self._successors = wire.open_channel(channel_fd), []
        self._tell("forked", os.getpid())
        imports, cold, in_a_hurry = arguments
        if not self._preloader.preload(imports, cold, in_a_hurry, self._tell):
            _kill_children()
            self._tell("spoiled")
            os._exit(0)
        if gpus.forks_lose_the_gpus(self._devices):
            self._tell("unfit", "CUDA does not start in a fork of the template")
            os._exit(0)
        kernel.use_huge_pages()
        kernel.outlive_parent()
        self._tell("ready", list(self._preloader.hidden.records), teardown.has_unknown_libraries())

    def _tell(self, *message: object) -> None:
        wire.send(self._channel, message)


def _kill_children() -> None:
    """Kills what an import has started. One in a session of its own would otherwise be taken for a worker's."""
    for pid in map(int, resources.children()):
        try:
            os.kill(-pid if os.getpgid(pid) == pid else pid, _SIGKILL)
        except OSError:  # It has ended.
            continue
