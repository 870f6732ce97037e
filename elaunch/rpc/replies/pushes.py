"""One-way messages that a thread of the receiver already waits for. Gradients travel this way.

They go on the reply channel, which the waiting thread reads itself, so they need no handler and no answer.
Nobody learns that one was lost: whoever expects a push must also watch its sender, and give up.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from elaunch.rpc.errors import CapturedError
from elaunch.rpc.messages import pickling, protocol
from elaunch.rpc.replies.call import Call
from elaunch.rpc.replies.reader import ReplyReader
from elaunch.rpc.runtime.core import AgentCore
from elaunch.transport import PeerLost

Key = tuple[int, ...]


class Pushes:
    def __init__(self, agent: AgentCore, reader: ReplyReader) -> None:
        self._agent = agent
        self._reader = reader
        self._expected = reader.expected

    def send(self, peer: int, key: Key, value: Any) -> None:
        """Sends a value that the peer expects under `key`. It must hold no RRef."""
        agent = self._agent
        body, buffers, _ = pickling.dump(pickling.active, value, agent.options.max_message_bytes)
        with contextlib.suppress(PeerLost):
            agent.replies.send(peer, (protocol.PUSH, 0, body, (), key, buffers), urgent=True)

    def expect(self, key: Key) -> Call:
        """Returns the future of a push. Call it before the sender can send."""
        call = self._expected[key] = Call(self._reader, protocol.PUSH, None, 0, 0)
        return call

    def cancel(self, key: Key, failure: CapturedError) -> None:
        if (call := self._expected.pop(key, None)) is not None:
            call._settle(failure, None)

    def cancel_all(self, failure: CapturedError) -> None:
        for key in list(self._expected):
            self.cancel(key, failure)

    def on_packet(self, key: Sequence[int], body: bytes, buffers: Sequence[Any]) -> None:
        if (call := self._expected.pop(tuple(key), None)) is not None:
            self._reader.delivered = True
            call._reply = (body, buffers, ())
            call._settle(None, None)
