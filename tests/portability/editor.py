"""An editor's side of the Debug Adapter Protocol: enough to attach to debugpy and stop at a breakpoint."""

import contextlib
import itertools
import json
import socket

from tests.support.waiting import wait_until


class DebugSession:
    """With one process. `configuration` is that of an attach request, or the body of a debugpyAttach event."""

    def __init__(self, configuration, breakpoints):
        address = configuration["connect"]["host"], configuration["connect"]["port"]
        self._socket = wait_until(lambda: _connect(address), "debugpy's port")
        self._reader, self._numbers, self._events = self._socket.makefile("rb"), itertools.count(1), []
        # The adapter reads requests before it has set a connection up, and accepts no other if that goes wrong.
        while self.wait_for("output")["output"] != "debugpy":
            pass
        self.ask("initialize", adapterID="debugpy", pathFormat="path", linesStartAt1=True)
        self._send("attach", configuration)  # which is answered only after the configuration
        self.wait_for("initialized")
        for path, line in breakpoints.items():
            self.ask("setBreakpoints", source={"path": str(path)}, breakpoints=[{"line": line}])
        self.ask("configurationDone")

    def ask(self, command, **arguments):
        number = self._send(command, arguments)
        while (message := self._receive()).get("request_seq") != number:
            self._events.append(message)
        assert message["success"], message
        return message.get("body")

    def wait_for(self, event):
        while not (found := [message for message in self._events if message.get("event") == event]):
            self._events.append(self._receive())
        self._events.remove(found[0])
        return found[0].get("body")

    def evaluate_at_breakpoint(self, expression):
        """Waits for the stop, and lets the process go on. Gives the line and the value."""
        thread = self.wait_for("stopped")["threadId"]
        frame = self.ask("stackTrace", threadId=thread)["stackFrames"][0]
        value = self.ask("evaluate", expression=expression, frameId=frame["id"], context="watch")["result"]
        self._send("continue", {"threadId": thread})
        return frame["line"], value

    def close(self):
        self._reader.close()
        self._socket.close()

    def _send(self, command, arguments):
        number = next(self._numbers)
        data = json.dumps(
            {"seq": number, "type": "request", "command": command, "arguments": arguments}
        ).encode()
        self._socket.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))
        return number

    def _receive(self):
        header = self._reader.readline()
        assert header, "debugpy hung up"
        self._reader.readline()
        return json.loads(self._reader.read(int(header.partition(b":")[2])))


def _connect(address):
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(address, timeout=90)
