"""Turns the agent's signals into calls on its loop, and puts the old handlers back afterwards."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def handling_signals(
    ending: Sequence[signal.Signals], end: Callable[[int], None], forward: Callable[[int], None]
) -> Iterator[None]:
    """Handles the signals, but only on the main thread. One that is ignored (nohup) stays ignored."""
    loop = asyncio.get_running_loop()
    actions = dict.fromkeys(FORWARDED, forward) | dict.fromkeys(ending, end)
    previous = {signum: signal.getsignal(signum) for signum in actions}
    if threading.current_thread() is not threading.main_thread():
        previous.clear()
    previous = {signum: handler for signum, handler in previous.items() if handler != signal.SIG_IGN}
    for signum in previous:
        loop.add_signal_handler(signum, actions[signum], signum)
    try:
        yield
    finally:
        for signum, handler in previous.items():
            loop.remove_signal_handler(signum)
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
