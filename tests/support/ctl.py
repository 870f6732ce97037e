import json
import sys
from pathlib import Path

from tests.support.waiting import wait_until

ELAUNCHCTL = str(Path(sys.executable).with_name("elaunchctl"))


class Ctl:
    """Runs elaunchctl. It sees only this test's agents, and with `scope`, only those that were given that scope."""

    def __init__(self, lab):
        self._lab = lab
        lab.env["ELAUNCH_SCOPE"] = lab.mark

    def host(self, name):
        """The environment of another host, as far as local sockets go."""
        return {"ELAUNCH_SCOPE": f"{self._lab.mark}-{name}"}

    def start(self, *arguments, **options):
        return self._lab.spawn(ELAUNCHCTL, *arguments, **options)

    def __call__(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        assert process.wait() == status, process
        assert "Traceback" not in process.stderr
        return process

    def status(self, *flags, until=lambda status: True, **options):
        def read():
            process = self.start("status", "--json", *flags, **options)
            process.wait()
            return process.stdout and until(status := json.loads(process.stdout)) and status

        return wait_until(read, lambda: self._lab.agents[-1])
