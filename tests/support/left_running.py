"""Scripts that leave a process running, or take their time over an upload."""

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
# It takes over 4 s, with hardly any CPU time and no file.
SLOW_UPLOAD = """
import socket, threading, time
server = socket.create_server(("127.0.0.1", 0))
server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
link = socket.create_connection(server.getsockname())
link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
threading.Thread(target=link.sendall, args=[bytes(2**20)], daemon=True).start()
with server.accept()[0] as receiver:
    for _ in range(20):
        receiver.recv(2**14, socket.MSG_WAITALL)
        time.sleep(0.2)
"""


def finish_upload(lab):
    """Lets the process do its work, and waits until nothing of the job is left."""
    lab.touch("go")
    wait_until((lab.folder / "uploaded").exists, "the upload")
    lab.wait_empty()
