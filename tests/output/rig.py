"""Real workers, writing through a real console whose far end the test holds."""

import asyncio
import os
import sys
import threading
import time

from elaunch.agent.output import Console, DefaultLogsSpecs, JobOutput


class Screen:
    """The far end of a pipe or terminal. Nothing is read until `watch()`."""

    def __init__(self, ends=None):
        self.far_fd, self.fd = ends or os.pipe()
        self.data = bytearray()
        self._thread = None

    def watch(self, pause_s=0.0, size=65536):
        def read():
            try:
                while chunk := os.read(self.far_fd, size):
                    self.data += chunk
                    time.sleep(pause_s)
            except OSError:  # A terminal's end.
                pass

        self._thread = threading.Thread(target=read, daemon=True)
        self._thread.start()
        return self

    def finish(self):
        os.close(self.fd)
        self._thread.join(60)
        assert not self._thread.is_alive()
        os.close(self.far_fd)
        return bytes(self.data)


class Rig:
    def __init__(self, out=None, err=None, *, options=(), **specs):
        self.out = out or Screen().watch()
        self.err = err or Screen().watch()
        self.console = Console(self.out.fd, self.err.fd)
        self.job = JobOutput(self.console, DefaultLogsSpecs(**specs), **dict(options))

    def open(self, ranks=(0,), round=0):
        return self.job.open_round("job", "run", round, "trainer", ranks)

    async def run(self, code, ranks=(0,), round=0):
        """Runs one round of workers to its end."""
        output = await self.open(ranks, round)
        workers = [await spawn(output, local_rank, code) for local_rank in range(len(ranks))]
        try:
            for worker in workers:
                assert await asyncio.wait_for(worker.wait(), 60) == 0
        finally:
            for worker in workers:
                if worker.returncode is None:
                    worker.kill()
        await output.close()
        if self.job.logs:
            await self.job.logs.flush()
        return output

    def finish(self):
        self.console.close(60)
        out = self.out.finish()
        return out, (out if self.err is self.out else self.err.finish())


async def spawn(output, local_rank, code):
    stdout, stderr = output.child_fds(local_rank)
    try:
        program = f"import os, sys\nme = {local_rank}\n{code}"
        return await asyncio.create_subprocess_exec(
            sys.executable, "-SIuc", program, stdin=asyncio.subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
    finally:
        os.close(stdout)
        os.close(stderr)


async def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.005)
