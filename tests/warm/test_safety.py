"""What stays out of a template, and what a fork must not share with its siblings."""

import contextlib
import re
import time

import pytest

from elaunch.agent.warm.variables import NAMES
from elaunch.worker.template.process.resources import describe_open
from tests.support.agents import Lab
from tests.support.pythons import OWN_VERSION, conda_python
from tests.warm.rig import Job, install, script

UNSAFE = {
    "reads_rank": "import os; RANK = os.environ.get('RANK')",
    "asks_for_rank": "import os; 'LOCAL_RANK' in os.environ",
    "reads_bytes": "import os; os.getenvb(b'MASTER_PORT')",
    "reads_restarts": "from os import getenv; getenv('TORCHELASTIC_RESTART_COUNT')",
    "imports_reader": "import under_importer, reads_rank",
    "imports_importer": "import imports_reader",
    "swallows_errors": "try:\n    import reads_rank\nexcept BaseException:\n    pass",
    "mixed__reader": "import os; os.getenv('WORLD_SIZE')",
    "starts_thread": "import threading, time; threading.Thread(target=time.sleep, args=[999], daemon=True).start()",
    "opens_socket": "import socket; kept = socket.socket()",
    "keeps_file": "kept = open(__file__)",
    "copies_stderr": "import os; kept = os.dup(2)",
    "starts_process": "import atexit, subprocess; atexit.register(subprocess.Popen(['sleep', '999']).kill)",
    "makes_lock": "import multiprocessing; lock = multiprocessing.Lock()",
    "makes_folder": "import tempfile; folder = tempfile.TemporaryDirectory()",
    "keeps_pid": "import os; PID = os.getpid()",
    "writes_file": "print('once more', file=open('imported', 'a'))",
    "runs_program": "import subprocess; VERSION = subprocess.check_output(['echo', '1'])",
    "keeps_time": "import time; STARTED_AT = time.time()",
    "keeps_clock": "import time; STARTED_AT = time.perf_counter()",
    "keeps_date": "import datetime; FOLDER = f'runs/{datetime.datetime.now():%Y%m%d_%H%M%S}'",
    "keeps_uuid": "import uuid; RUN = uuid.uuid4()",
    "keeps_token": "import secrets; TOKEN = 'run-' + secrets.token_hex(8)",
    "keeps_draw": "import random; SEED = random.randrange(2**32)",
    "keeps_environment": "import os; SETTINGS = [dict(os.environ)]",
    "seeds_random": "import random; random.seed(1); random.random()",
    "seeds_numpy": "import numpy; numpy.random.seed(1)",
    "imports_users_code": "import mine",
    "crashes_template": "import os; 'RANK' in dict(os.environ) or os.abort()",
    "fails_in_template": "import os; dict(os.environ)['RANK']",
    "excluded": "",
    "imports_excluded": "import excluded",
}
SAFE = {
    "under_importer": "",
    "mixed": "",
    "walks_environment": "import os; [item for item in os.environ.items()]; os.environ.copy()",
    "reads_other": "import os; os.environ.get('HOME')",
    "closes_socket": "import socket; socket.socket().close()",
    "tries_a_file": "import os; open(name := os.urandom(4).hex(), 'w').close(); os.remove(name); del name",
    "finds_library": "import ctypes.util; ctypes.util.find_library('c')",
    "uses_time": "import time, uuid; time.time(), uuid.uuid4(); TIMEOUT_S, RELEASED = 3600.0, '2020-01-01'",
    "joins_thread": "import threading; thread = threading.Thread(); thread.start(); thread.join()",
    "only_draws": "import random, numpy; random.random(); numpy.random.rand(999)",
    "generators": "import random; free, fixed = random.Random(), random.Random(5)",
    "numpy_generators": "from numpy.random import default_rng; free, fixed = default_rng(), default_rng(5)",
    "notices_forks": "import os; PID = os.getpid(); os.register_at_fork(after_in_child=list)",
    "sets_variable": "import os, sys; os.environ['BY_LIBRARY'] = 'yes'; sys.path.append('/vendored')",
    "tries_missing": "try:\n    import not_there\nexcept ImportError:\n    pass",
    "imported_lazily": "",
    "imports_lazily": "def work():\n    import importlib; importlib.import_module('imported_lazily')",
}


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    """What two workers told in a cold round and in two warm ones, and what their agent said."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("safety"))) as lab:
        install(lab, **UNSAFE, **SAFE, only_probed="raise SystemExit('nobody imports this')")
        lab.script("", "mine.py", "")
        lab.script("import posix; IMPORTED_BY = posix.getpid()", "editable.py", "")
        (lab.folder / "site-packages/linked.py").symlink_to(lab.folder / "editable.py")
        imports = ", ".join(name.replace("__", ".") for name in (*SAFE, *UNSAFE) if name != "imported_lazily")
        body = f"""
            import importlib.util, multiprocessing, numpy, random, tempfile
            importlib.util.find_spec("only_probed")
            draws = [random.random(), numpy.random.rand(), tempfile.mktemp()]
            import {imports}, linked
            imports_lazily.work()
            draws += [generators.free.random(), numpy_generators.free.random()]
            draws += [multiprocessing.current_process().authkey.hex()]
        """
        facts = (
            "draws=draws, seeded=[generators.fixed.random(), numpy_generators.fixed.random(), random.random(), "
            "numpy.random.rand()], "
            "read_rank=reads_rank.RANK, environment=dict(os.environ), path=sys.path"
        )
        job = Job(lab, "--no-preload=excluded", script(lab, body, facts)).ready()
        told = [job.up(), job.restart(), job.restart()]
        job.finish()
        lab.wait_empty()
        return told, job.agent.stderr


@pytest.mark.parametrize("name", [*UNSAFE, "linked"])
def test_an_unsafe_module_is_imported_by_each_worker(rounds, name):
    for worker in rounds[0][1]:
        assert worker["preloaded"]
        assert name.replace("__", ".") not in worker["preloaded"]


def test_the_rest_stay_warm(rounds):
    cold, warm, _ = rounds[0]
    assert [worker["preloaded"] for worker in cold] == [[], []]
    assert [worker["preloaded"] for worker in warm] == [sorted(SAFE)] * 2
    assert [worker["read_rank"] for worker in warm] == ["0", "1"]


def test_the_agent_names_what_stays_cold(rounds):
    assert re.search(r"These stay cold.*reads_rank reads RANK at import;.*and \d+ more\n", rounds[1])
    assert "nobody imports this" not in rounds[1]


def test_random_streams_are_each_workers_own_unless_seeded(rounds):
    workers = [worker for round in rounds[0] for worker in round]
    for draws in zip(*(worker["draws"] for worker in workers), strict=True):
        assert len(set(draws)) == len(workers)
    assert all(worker["seeded"] == workers[0]["seeded"] for worker in workers)


def test_what_a_module_changes_at_import_is_kept(rounds):
    cold, warm = rounds[0][0][1], rounds[0][1][1]
    assert warm["path"] == cold["path"]
    assert warm["environment"].keys() == cold["environment"].keys()
    assert warm["environment"]["BY_LIBRARY"] == "yes"


def test_every_variable_that_the_agent_sets_is_constant_or_kept_from_the_template(rounds):
    environments = [worker["environment"] for round in rounds[0] for worker in round]
    for name in environments[0].keys() - set(NAMES):
        assert len({environment[name] for environment in environments}) == 1, name
    assert set(NAMES) <= environments[0].keys()


@pytest.mark.parametrize("device", ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/renderD128"])
def test_an_open_gpu_is_named_as_such(device):
    assert describe_open(["socket:[1]", device]) == "touches a GPU"


@pytest.mark.slow
def test_a_template_never_runs_what_a_worker_saw_read_its_rank(lab):
    note = "import os; os.mkdir(f'ran/{__name__}-' + os.readlink('/proc/self'))\n"
    install(lab, outer=note + "import heavy, reader", heavy=note, reader=note + "os.getenv('LOCAL_RANK')")
    (lab.folder / "ran").mkdir()
    job = Job(lab, script(lab, "import outer")).ready()
    ran = sorted(path.name.partition("-")[0] for path in (lab.folder / "ran").iterdir())
    assert ran == ["heavy"] * 3 + ["outer"] * 2 + ["reader"] * 2
    assert [worker["preloaded"] for worker in job.restart()] == [["heavy"]] * 2
    assert "reader reads LOCAL_RANK at import" in job.agent.stderr
    job.finish()


def test_a_thread_pool_that_survives_forks_stays_warm(lab):
    install(lab, solver="import numpy; numpy.ones((200, 200)) @ numpy.ones((200, 200))")
    body = "import solver, numpy; total = (numpy.ones((500, 500)) @ numpy.ones((500, 500))).sum()"
    job = Job(lab, script(lab, body, "total=total"), env={"OPENBLAS_NUM_THREADS": "2"}).ready()
    assert [(worker["preloaded"], worker["total"]) for worker in job.restart()] == [(["solver"], 500**3)] * 2
    job.finish()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (UNSAFE["starts_thread"], "starts a thread"),
        ("import os; rank = os.environ.get('LOCAL_RANK')", "may read LOCAL_RANK,"),
        ("import random; random.seed(1)", "may seed a random generator,"),
    ],
)
def test_an_interpreter_that_does_too_much_as_it_starts_is_never_forked(lab, code, reason):
    install(lab, sitecustomize=code)
    job = Job(lab, "--warm=always", script(lab, ""))
    job.up()
    job.agent.wait_said(f"round 0 starts cold: this Python .*{reason} as it starts")
    job.finish()


@pytest.mark.slow
def test_modules_that_python_imports_as_it_starts_are_each_workers_own(lab):
    install(
        lab,
        sitecustomize="import logging, multiprocessing, random, threading",
        library="import random; free = random.Random()",
    )
    body = "import library, logging, multiprocessing, threading; record = logging.makeLogRecord({})"
    facts = (
        "own=[library.free.random(), multiprocessing.current_process().authkey.hex()], "
        "logs_count_from=record.created - record.relativeCreated / 1000, "
        "knows_its_thread=threading.main_thread().native_id == os.getpid()"
    )
    job = Job(lab, script(lab, body, facts)).ready()
    workers = []
    for _ in range(2):
        killed_at = time.time()
        started = job.restart()
        # Not compared with each other: two workers can read the clock in the same instant.
        assert all(killed_at < worker["logs_count_from"] < time.time() for worker in started)
        workers += started
    job.finish()
    assert all("library" in worker["preloaded"] and worker["knows_its_thread"] for worker in workers)
    for values in zip(*(worker["own"] for worker in workers), strict=True):
        assert len(set(values)) == len(workers)


def test_an_interpreter_without_elaunch_starts_warm(lab):
    install(lab, library="")
    body = "import library, importlib.util; found = bool(importlib.util.find_spec('elaunch'))"
    job = Job(
        lab, script(lab, body, "found=found"), env={"PYTHON_EXEC": str(conda_python(OWN_VERSION))}
    ).ready()
    assert [(worker["preloaded"], worker["found"]) for worker in job.restart()] == [(["library"], False)] * 2
    job.finish()
