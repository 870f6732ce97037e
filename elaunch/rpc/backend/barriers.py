"""The waits that involve every worker: for all to start, and for all calls to end.

The second goes in waves. In each, a worker waits until it is idle, and tells the others whether it has done
anything since its last report. A wave in which nobody has proves that nothing is in flight: reports travel
behind their sender's calls. No worker leads, so any may die.
"""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from elaunch.locks import Lock
from elaunch.rpc.errors import WorkerLost
from elaunch.rpc.messages import protocol
from elaunch.rpc.runtime.core import AgentCore
from elaunch.transport import PeerLost

_FINISHED = -1  # in place of a wave's number


class Barriers:
    def __init__(self, agent: AgentCore) -> None:
        self._agent = agent
        self._infos = agent.workers.infos
        self._changed = threading.Condition()
        self._one_at_a_time = Lock()
        self._waiting = False
        self._lost: dict[int, PeerLost] = {}
        self._greetings: defaultdict[int, set[int]] = defaultdict(set)
        self._reports: defaultdict[tuple[int, int], dict[int, bool]] = defaultdict(dict)  # by wait and wave
        # A reply to a call that timed out can be overtaken by a report, which matters if it carries RRefs.
        # These count such replies by rank: sent by us, read by us, and sent to us according to the reports.
        self._replies_sent: Counter[int] = Counter()
        self._replies_read: Counter[int] = Counter()
        self._replies_due: Counter[int] = Counter()
        self._replies_lost = False  # then the counts may never meet
        # A wait that timed out goes on from here when it is called again.
        self._wait = self._wave = 0
        self._reported: object = None
        self._has_reported = False

    def on_packet(self, peer: int, kind: int, number: int, detail: Any) -> None:
        with self._changed:
            if kind == protocol.GREETING:
                self._greetings[number].add(peer)
            elif number >= self._wait:
                wave, changed, self._replies_due[peer] = detail
                self._reports[number, wave][peer] = changed
            self._changed.notify_all()

    def on_rrefs_replied(self, peer: int) -> None:
        with self._changed:
            self._replies_sent[peer] += 1

    def on_replied_rrefs_read(self, peer: int) -> None:
        with self._changed:
            self._replies_read[peer] += 1
            self._changed.notify_all()

    def on_replies_lost(self) -> None:
        self._replies_lost = True

    def on_loss(self, loss: PeerLost) -> None:
        with self._changed:
            self._lost[loss.rank] = loss
            self._changed.notify_all()

    def recheck(self) -> None:
        """Wakes a waiting thread, since this worker may have become idle, or have closed."""
        if self._waiting:
            with self._changed:
                self._changed.notify_all()

    def greet(self, stage: int, deadline: float) -> None:
        """Returns once every worker has reached this stage of start-up."""
        for peer in self._infos:
            self._agent.requests.post(peer, protocol.GREETING, stage)

        def missing() -> list[int]:
            absent = [rank for rank in self._infos if rank not in self._greetings[stage]]
            for rank in self._lost.keys() & absent:
                raise WorkerLost(
                    f"Worker {self._infos[rank].name} left during init_rpc: {self._lost[rank].reason}."
                )
            return absent

        self._wait_for(missing, deadline, "init_rpc")

    def wait_until_all_idle(self, limit_s: float) -> None:
        deadline = time.monotonic() + (limit_s or math.inf)
        what = f"RPC ran for more than {limit_s:g} s: the wait for all workers"
        with self._one_at_a_time:
            quiet_waves = 0
            # A dead worker's last calls may reach some workers a wave later than its silence reaches others.
            while quiet_waves < (2 if self._lost else 1) and not self._reports[self._wait, _FINISHED]:
                quiet_waves = quiet_waves + 1 if self._run_wave(deadline, what) else 0
            self._report(_FINISHED, changed=False)
            with self._changed:
                self._wait, self._wave, self._reported = self._wait + 1, 0, None
                for key in [key for key in self._reports if key[0] < self._wait]:
                    del self._reports[key]

    def _run_wave(self, deadline: float, what: str) -> bool:
        """Exchanges one wave of reports, and returns whether nobody had done anything since the last."""
        agent = self._agent
        with self._changed:
            reports, finished = self._reports[self._wait, self._wave], self._reports[self._wait, _FINISHED]
        if not self._has_reported:
            self._wait_for(lambda: [] if finished or agent.is_idle() else [agent.rank], deadline, what)
            activity = (agent.activity(), len(self._lost))
            self._report(self._wave, changed=activity != self._reported)
            self._reported, self._has_reported = activity, True

        def missing() -> list[int]:
            ranks = [] if finished else [rank for rank in self._infos if rank not in self._lost]
            unread = () if self._replies_lost else self._replies_due - self._replies_read
            return [rank for rank in ranks if rank not in reports or rank in unread]

        self._wait_for(missing, deadline, what)
        with self._changed:
            del self._reports[self._wait, self._wave]
            self._wave, self._has_reported = self._wave + 1, False
            return not any(reports.values())

    def _report(self, wave: int, changed: bool) -> None:
        for peer in self._infos:
            self._agent.requests.post(
                peer, protocol.WAVE, self._wait, (wave, changed, self._replies_sent[peer])
            )

    def _wait_for(self, missing: Callable[[], list[int]], deadline: float, what: str) -> None:
        with self._changed:
            self._waiting = True
            try:
                while ranks := missing():
                    self._changed.wait(self._agent.time_left_for(ranks, deadline, what))
            finally:
                self._waiting = False
