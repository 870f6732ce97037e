"""A headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess

from tests.support.waiting import wait_until

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
--disable-component-update --disable-dev-shm-usage --disable-breakpad --remote-debugging-pipe"""


class Browser:
    def __init__(self, folder):
        program = next(
            filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
        )
        assert program, "this test needs chromium on PATH; bin/test fetches it"
        flags = [*FLAGS.split(), f"--user-data-dir={folder}", "--host-resolver-rules=MAP * ~NOTFOUND"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(120)
        with theirs, open(folder / "browser.log", "wb") as log:
            self._process = subprocess.Popen(
                ["bash", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "-", program, *flags, "about:blank"],
                stdin=theirs,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._ids, self._unread, self._session, self.requests = itertools.count(1), b"", {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._channel.close()

    def call(self, method, **params):
        id = next(self._ids)
        self._channel.sendall(
            json.dumps({"id": id, "method": method, "params": params, **self._session}).encode() + b"\0"
        )
        while True:
            while b"\0" not in self._unread:
                data = self._channel.recv(2**20)
                assert data, "the browser has ended: see browser.log"
                self._unread += data
            text, _, self._unread = self._unread.partition(b"\0")
            message = json.loads(text)
            if message.get("method") == "Network.requestWillBeSent":
                self.requests.append(message["params"]["request"]["url"])
            if message.get("id") == id:
                assert "error" not in message, message
                return message["result"]

    def open(self, path, width=1280):
        if not self._session:
            target = self.call("Target.createTarget", url="about:blank")["targetId"]
            self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)
            self.call("Network.enable")
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        self.requests.clear()
        self.call("Page.navigate", url=path.as_uri())
        loaded = f"location.href == {json.dumps(path.as_uri())} && document.readyState == 'complete'"
        wait_until(lambda: self.evaluate(loaded), "the page to load")

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="e.innerText"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")
