"""However a worker was started and however it ends, it leaves what plain Python would, before the next round looks."""

import gzip
import os
import re
import shutil
import signal
import sys
import textwrap
import zipfile
from pathlib import Path

import msgspec._core
import pytest

from elaunch.worker.folder import STACK_SIGNAL, UNWINDING_SIGNAL
from tests.support.agents import embedded_flags
from tests.support.pythons import conda_python
from tests.support.waiting import wait_until
from tests.warm.rig import Job, install, script

LIBRARY = """
    import os
    class Note:
        def __init__(self, name): self.name = name
        def __del__(self, open=open):
            with open(f"out/{self.name}", "w") as file:
                file.write(os.name)
    class Registry:
        notes = []
    notes = []
    leave_mark = eval("lambda make, _: make('out/partial')", {})
"""
# Each leaves something in `out` only if the interpreter is torn down.
LEFT_OPEN = {
    "text": 'text = open("out/text", "w"); text.write("kept")',
    "gzip": 'import gzip; packed = gzip.open("out/text.gz", "wt"); packed.write("kept")',
    "zip": 'import zipfile; archive = zipfile.ZipFile("out/archive.zip", "w"); archive.writestr("name", "kept")',
    "temporary": 'import tempfile; temporary = tempfile.NamedTemporaryFile(dir="out")',
    "shelf": 'import shelve; shelf = shelve.open("out/shelf", writeback=True); shelf["k"] = []; shelf["k"].append(1)',
    "global": 'note = library.Note("global")',
    "cycle": 'cycle = [library.Note("cycle")]; cycle.append(cycle)',
    "generator": """
def steps():
    try:
        yield
    finally:
        library.Note("generator")
next(running := steps())""",
    "in a module": 'library.notes.append(library.Note("module"))',
    "in a class": 'library.Registry.notes.append(library.Note("class"))',
    "callback": """
import weakref
library.watch = weakref.ref(library.Registry, lambda _, make=os.mkdir: make("out/callback"))""",
    "partial": """
import functools, weakref
library.other = weakref.ref(library.Note, functools.partial(library.leave_mark, os.mkdir))""",
    "C stream": """
import ctypes
libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"out/by-c", b"w")))""",
}
HANDLERS = """
import atexit, threading
atexit.register(print, "second handler")
atexit.register(lambda: (print("first handler"), text.write(" late")))
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
"""
STARTS = {"cold": ["--warm=off"], "partly warm": ["--warm=always", "--no-preload=library"]}
STARTS["warm"] = ["--warm=always", "--preload=library,gzip,threading,zipfile,tempfile,ctypes"]


def program(lab, body, ending):
    install(lab, library=LIBRARY)
    main = f"\ndef main():\n    local = library.Note('local')\n    {ending}\nmain()"
    return lab.script(f"import os, sys, library\nos.makedirs('out', exist_ok=True)\n{body}{main}", prelude="")


def take_output(folder):
    def contents(path):
        if path.suffix == ".zip":
            return zipfile.ZipFile(path).read("name")
        return path.is_dir() or (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())

    found = {path.name: contents(path) for path in folder.iterdir()}
    folder.rename(folder.with_name(f"taken-{len(list(folder.parent.iterdir()))}"))
    return found


@pytest.mark.parametrize(
    ("start", "ending", "python"),
    [
        ("cold", "1 / 0", None),
        ("partly warm", "1 / 0", None),
        ("warm", "1 / 0", None),
        ("warm", "sys.exit(7)", None),
        ("warm", "pass", None),
        ("warm", "1 / 0", "3.8"),
        ("warm", "1 / 0", "3.14"),
    ],
)
def test_a_worker_leaves_what_plain_python_does(lab, start, ending, python):
    python = str(conda_python(python)) if python else sys.executable
    # Python 3.14 itself leaves a gzip file unfinished.
    left_open = [code for name, code in LEFT_OPEN.items() if name != "gzip" or python == sys.executable]
    name = program(lab, "\n".join([*left_open, HANDLERS]), ending)
    plain = lab.spawn(python, name)
    status, wanted = plain.wait(), take_output(lab.folder / "out")
    agent = lab.run(*STARTS[start], name, status=status, env={"PYTHON_EXEC": python})
    assert {"text", "archive.zip", "by-c", "cycle", "local", "class"} <= wanted.keys()
    assert take_output(lab.folder / "out") == wanted
    assert agent.stdout == plain.stdout == "thread\nfirst handler\nsecond handler\n"


@pytest.mark.slow("gzip", "zip", "cycle", "generator", "in a", "callback", "partial")
@pytest.mark.parametrize("name", LEFT_OPEN)
def test_the_next_round_finds_all_that_a_failed_worker_left(lab, name):
    look = "\nif os.environ.get('ELAUNCH_ROUND') == '1': os.rename('out', 'seen'); os._exit(0)\n"
    # This stretches the teardown, so that a round that began too early would find nothing.
    path = program(lab, look + "import slow\n" + LEFT_OPEN[name], "1 / 0")
    install(
        lab,
        slow="import gc, sys, time; gc.callbacks.append(lambda *_: sys.is_finalizing() and time.sleep(0.05))",
    )
    assert lab.spawn(sys.executable, path).wait() == 1
    wanted = take_output(lab.folder / "out")
    lab.run(*STARTS["warm"], "--max-restarts=1", path)
    assert take_output(lab.folder / "seen") == wanted


@pytest.mark.parametrize("start", ["cold", "warm"])
def test_a_failed_workers_files_are_flushed_even_where_python_would_not(lab, start):
    body = "import threading, time; threading.Thread(target=lambda: time.sleep(999), daemon=True).start()\n"
    lab.run(*STARTS[start], program(lab, body + LEFT_OPEN["text"], "1 / 0"), status=1)
    assert (lab.folder / "out/text").read_text() == "kept"


def test_a_rank_that_fails_just_after_another_finishes_its_files_too(lab):
    body = """
        import atexit, zipfile
        archive = zipfile.ZipFile(f"{RANK}.zip", "w")
        archive.writestr("name", "kept")
        open(f"up-{RANK}", "w").close()
        if RANK:
            wait_for("failed")
            time.sleep(0.05)  # the agent has heard of rank 0 by now
            atexit.register(lambda: open("failed too", "w").close())
        else:
            wait_for("up-1")
            atexit.register(lambda: (open("failed", "w").close(), wait_for("failed too")))
        1 / 0
    """
    agent = lab.run("--nproc-per-node=2", "--shutdown-timeout=10", lab.script(body), status=1)
    assert [zipfile.ZipFile(lab.folder / f"{rank}.zip").read("name") for rank in (0, 1)] == [b"kept"] * 2
    assert "root cause: rank 0" in agent.stderr


def test_a_rank_that_fails_just_after_one_on_another_node_finishes_its_files_too(lab):
    body = """
        import zipfile
        archive = zipfile.ZipFile(f"{RANK}.zip", "w")
        archive.writestr("name", "kept")
        open(f"up-{RANK}", "w").close()
        wait_for(f"up-{1 - RANK}")
        time.sleep(RANK)  # Rank 1's agent hears of rank 0 meanwhile.
        1 / 0
    """
    # The test takes its time, so the launcher's patience is stretched.
    code = (
        "import elaunch.agent.rules as r, elaunch.agent.round_runner as w, elaunch.__main__ as m;"
        "r.PATIENCE_FOR_LIKE_FAILURES_S = w._LIKE_FAILURES_S = 15; m.main()"
    )
    flags = ["--nnodes=2", *embedded_flags(), lab.script(body)]
    agents = [lab.spawn(sys.executable, "-c", code, *flags) for _ in range(2)]
    assert [agent.wait() for agent in agents] == [1, 1]
    assert [zipfile.ZipFile(lab.folder / f"{rank}.zip").read("name") for rank in (0, 1)] == [b"kept"] * 2


# C's exit handlers come last in a teardown. These wait for a writer on a FIFO, and then print.
STUCK_IN_C = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    def at_c_exit(function, text): libc.__cxa_atexit(function, ctypes.c_void_p(libc.strdup(text)), None)
    if not ROUND:
        at_c_exit(libc.puts, b"the last words")
        at_c_exit(libc.system, b"touch stuck; until [ -e go-on ]; do sleep 0.02; done")
        {}
        1 / 0
"""


def test_the_next_round_overlaps_a_teardown_that_has_nothing_of_the_scripts_left(lab):
    body = STUCK_IN_C.format(
        "log = open('log', 'w'); log.write('kept'); os.open('raw', os.O_WRONLY | os.O_CREAT)"
    )
    job = Job(lab, "--shutdown-timeout=600", script(lab, body, "log=open('log').read()"), workers=1)
    assert job.agent.wait_told("up", round=1)[0]["log"] == "kept"
    lab.touch("done")
    lab.touch("go-on")
    assert job.agent.wait() == 0
    assert re.search("rank 0 printed as it exited:\nthe last words\n", job.agent.stderr)
    assert "round 0 ended: rank 0 on" in job.agent.stderr and "code 1: ZeroDivisionError" in job.agent.stderr


def test_a_preloaded_finalize_object_does_not_hold_up_the_next_round(lab):
    install(lab, library="import weakref\nclass Kept: pass\nweakref.finalize(KEPT := Kept(), len, '')")
    body = "import library\n" + textwrap.dedent(STUCK_IN_C).format("pass").replace("not ROUND", "ROUND == 1")
    job = Job(lab, "--shutdown-timeout=600", script(lab, body), workers=1).ready()
    os.kill(job.up()[0]["pid"], signal.SIGKILL)
    job.agent.wait_told("up", round=2)
    assert re.search(r"round 1 started: .* warm", job.agent.stderr)
    lab.touch("go-on")
    job.finish()


def test_a_teardown_that_the_ended_job_waits_for_gets_its_priority_back(lab):
    body = STUCK_IN_C.format("tell('failing')")
    job = Job(lab, "--shutdown-timeout=600", script(lab, body), workers=1)
    job.agent.wait_told("up", round=1)
    pid = job.agent.told("failing")[0]["pid"]
    autogroup = Path(f"/proc/{pid}/autogroup")

    def is_lowered():
        return (
            autogroup.read_text().endswith("nice 19\n")
            if autogroup.exists()
            else os.getpriority(0, pid) == 19
        )

    wait_until(is_lowered)
    lab.touch("done")
    wait_until(lambda: not is_lowered())
    lab.touch("go-on")
    assert job.agent.wait() == 0


def test_an_overlapped_teardown_that_hangs_is_ended(lab):
    job = Job(lab, "--shutdown-timeout=2", script(lab, STUCK_IN_C.format("")), workers=1)
    job.agent.wait_told("up", round=1)
    job.finish()
    assert "killing" in job.agent.stderr
    lab.wait_empty()


HELD = {
    "lock": "import fcntl; fcntl.flock(os.open('lock', os.O_RDONLY | os.O_CREAT), fcntl.LOCK_EX)",
    "port": "import socket; socket.kept = socket.create_server(('127.0.0.1', 0))",
    "thread": "import threading; threading.Thread(target=time.sleep, args=[999], daemon=True).start()",
    "child": "os.posix_spawnp('sleep', ['sleep', '999'], os.environ)",
    "frozen": "import gc; log = [open('log', 'w')]; log[0].write('kept'); os.kept = log; gc.freeze()",
}


@pytest.mark.parametrize("held", HELD)
def test_the_next_round_waits_for_a_worker_that_holds_something(lab, held):
    body = f"""
        import ctypes
        if not ROUND:
            open("pid", "w").write(str(os.getpid()))
            ctypes.CDLL(None).__cxa_atexit(ctypes.CDLL(None).usleep, ctypes.c_void_p(300_000), None)
            {HELD[held]}
            1 / 0
        assert not os.path.exists(f"/proc/{{open('pid').read()}}")
    """
    lab.run("--max-restarts=1", lab.script(body))


@pytest.mark.parametrize("folder", [".", "site-packages"])
def test_the_next_round_waits_for_the_exit_handlers_of_an_unknown_library(lab, folder):
    (lab.folder / folder).mkdir(exist_ok=True)
    shutil.copy(msgspec._core.__file__, lab.folder / folder / "profiler.so")
    body = f"""
        import ctypes
        if not ROUND:
            ctypes.CDLL("{folder}/profiler.so")
            libc = ctypes.CDLL(None)
            libc.strdup.restype = ctypes.c_void_p
            libc.__cxa_atexit(libc.system, ctypes.c_void_p(libc.strdup(b"sleep 0.5; touch profile")), None)
            1 / 0
        assert os.path.exists("profile")
    """
    lab.run("--max-restarts=1", lab.script(body))


@pytest.mark.parametrize("signum", [STACK_SIGNAL, UNWINDING_SIGNAL])
def test_a_request_of_the_agent_that_comes_late_does_not_cut_the_teardown_short(lab, signum):
    body = f"""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.system, ctypes.c_void_p(libc.strdup(b"kill -{signum} $PPID")), None)
    """
    lab.run(lab.script(body))
