"""Installed packages that tell where they were imported, and jobs that are restarted on demand."""

import contextlib
import os
import signal
import textwrap

import psutil

from elaunch.worker.template.forks.wire import IDLE_TITLE
from tests.support.agents import ELAUNCH
from tests.support.waiting import wait_until

READY = "warm starts are ready"
# Scripts import it last, so a template that holds it holds all that they need.
MARKER = """
    import os
    del IMPORTED_BY
    def mark():
        open(f"{__path__[0]}/held-by-{posix.getpid()}", "w").close()
    mark()
    os.register_at_fork(after_in_child=mark)
"""
# From here on, `ran` holds the files that this process has run, and so none that were preloaded.
NOTE_FILES_RUN = """
ran = set()
sys.addaudithook(lambda event, details: event == "exec" and ran.add(getattr(details[0], "co_filename", "")))
"""
_STAMP = "import posix; IMPORTED_BY = posix.getpid()\n"


def install(lab, **sources):
    """`a__b` is the module a.b. Each has IMPORTED_BY, the pid of the process that ran it."""
    for name, source in sources.items():
        path = lab.folder / "site-packages" / name.replace("__", "/") / "__init__.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_STAMP + textwrap.dedent(source) + "\n")
    lab.env["PYTHONPATH"] = str(lab.folder / "site-packages")


def script(lab, body, facts=""):
    """After `body`, it tells which of our packages came from a template, and waits."""
    if not (lab.folder / "site-packages/marker").exists():
        install(lab, marker=MARKER)
    ending = f"""
os.environ.pop("SETTING", None)
import marker
def stamp_of(module): return vars(module).get("IMPORTED_BY", 0) if type(module) is type(sys) else 0
preloaded = [name for name, module in sys.modules.items() if stamp_of(module) not in (0, os.getpid())]
tell("up", preloaded=sorted(preloaded), {facts})
wait_for("done")
"""
    return lab.script(textwrap.dedent(body) + ending)


class Job:
    def __init__(self, lab, *arguments, workers=2, launcher=(ELAUNCH,), **options):
        self.lab, self.workers, self.round, self.template = lab, workers, 0, None
        self.agent = lab.spawn(
            *launcher, "--nproc-per-node", workers, "--max-restarts", 20, *arguments, **options
        )

    def up(self):
        return self.agent.wait_told("up", self.workers, round=self.round)

    def ready(self):
        """Waits for a complete template, other than the one that the last call found."""
        self.up()
        self.template = complete_template(self.lab, self.agent, self.template)
        return self

    def restart(self, signum=signal.SIGKILL):
        os.kill(self.up()[0]["pid"], signum)
        self.round += 1
        return self.up()

    def started_warm(self):
        return ", warm" in self.agent.wait_said(rf"round {self.round} started.*\n")[0]

    def why_cold(self):
        assert not self.started_warm()
        return self.agent.wait_said(rf"round {self.round} starts cold: (.*)\n")[1]

    def finish(self):
        self.lab.touch("done")
        assert self.agent.wait() == 0, self.agent


def templates(agent, word="--template"):
    found = []
    for process in agent.tree():
        with contextlib.suppress(psutil.Error):
            if word in process.cmdline():
                found.append(process)
    return found


def idle_forks(job):
    """Waits until each of the next round's workers has one."""

    def found():
        forks = templates(job.agent, IDLE_TITLE)
        return len(forks) == job.workers and forks

    return wait_until(found, lambda: f"idle forks from {job.agent}")


def only_template(agent):
    return wait_until(lambda: len(found := templates(agent)) == 1 and found[0], "one template")


def complete_template(lab, agent, other_than=None):
    def found():
        if len(alive := templates(agent)) == 1 and alive[0] != other_than:
            return (lab.folder / f"site-packages/marker/held-by-{alive[0].pid}").exists() and alive[0]
        return None

    return wait_until(found, lambda: f"a complete template from {agent}")
