"""A round that may begin at `restart_from_here()` finds what a new process would, which `--warm off` shows."""

import pytest

from tests.warm.rig import Job
from tests.warm.test_restart_points import script

pytestmark = pytest.mark.slow

APPEND = "log = open(path, 'a'); log.write('x'); log.flush(); seen = open(path).read()"
# Each case has a set-up, the code after it, and what the second and the third round must see.
CASES = {
    "a list of finished work in mode a+": (
        "done = open('done.txt', 'a+'); done.seek(0); seen = done.read()",
        "done.write('x'); done.flush()",
        ["x", "xx"],
    ),
    "such a list that is closed again": (
        "with open('done.txt', 'a+') as done: done.seek(0); seen = done.read()",
        "with open('done.txt', 'a') as done: done.write('x')",
        ["x", "xx"],
    ),
    "a folder that is cleared": (
        "import shutil; shutil.rmtree('out', ignore_errors=True); os.makedirs('out/a'); path = 'out/a/rows'",
        APPEND,
        ["x", "x"],
    ),
    "a folder that is cleared if it exists": (
        "import shutil\nif os.path.exists('out'): shutil.rmtree('out')\nos.mkdir('out'); path = 'out/rows'",
        APPEND,
        ["x", "x"],
    ),
    "a log that is removed if it exists": (
        "path = 'rows'\nif os.path.exists(path): os.remove(path)\nheld = open(path, 'a')",
        APPEND,
        ["x", "x"],
    ),
    "a log that is truncated": (
        "path = 'rows'; held = open(path, 'a'); os.truncate(path, 0)",
        APPEND,
        ["x", "x"],
    ),
    "a file that is put in place by a rename": (
        "path = 'rows'; open('new', 'w').close(); os.replace('new', path)",
        APPEND,
        ["x", "x"],
    ),
    "a folder from mkdtemp": (
        "import tempfile; path = tempfile.mkdtemp(dir='.') + '/rows'",
        APPEND,
        ["x", "x"],
    ),
    "a folder whose presence means a resume": (
        "seen = os.path.isdir('out'); os.makedirs('out', exist_ok=True)",
        "open('out/weights', 'w').close()",
        [True, True],
    ),
    "a listing that is read later": (
        "entries = os.scandir('shards')",
        "seen = sorted(entry.name for entry in entries)",
        [["a", "b"]] * 2,
    ),
    "a file that is mapped for writing": (
        "import numpy; total = numpy.memmap('total', 'int64', 'w+', shape=1); total[:] = 0",
        "total += 1; seen = int(total[0])",
        [1, 1],
    ),
    "a stream that is redirected to a file": (
        "os.dup2(os.open('errors', os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)",
        "os.write(2, b'x'); seen = open('errors').read()",
        ["xx", "xxx"],
    ),
    "a lock on a file": (
        "import fcntl; lock = open('lock', 'a'); fcntl.lockf(lock, fcntl.LOCK_EX)",
        "seen = 'lock:' in open(f'/proc/self/fdinfo/{lock.fileno()}').read()",
        [True, True],
    ),
    "an alarm": ("signal.alarm(999)", "seen = signal.alarm(0) > 0", [True, True]),
}


def later_rounds(lab, set_up, after, warm="auto"):
    (lab.folder / "shards").mkdir()
    for name in "ab":
        (lab.folder / "shards" / name).touch()
    job = Job(lab, f"--warm={warm}", script(lab, set_up, "seen=seen", after), workers=1)
    job.up()
    if warm != "off":
        job.agent.wait_said("restart_from_here")
    return [job.restart()[0], job.restart()[0]]


@pytest.mark.parametrize("warm", ["off", "auto"])
@pytest.mark.parametrize("case", CASES)
def test_a_later_round_sees_what_a_new_process_would(lab, case, warm):
    set_up, after, expected = CASES[case]
    assert [worker["seen"] for worker in later_rounds(lab, set_up, after, warm)] == expected


def test_outputs_a_cache_and_heartbeats_keep_the_set_up(lab):
    set_up = """
        heartbeat()
        os.makedirs("runs/first", exist_ok=True)
        path = "runs/first/rows"
        held = open(path, "a")
        if not os.path.exists("tokenized"):
            os.mkdir("tokenized")
            open("tokenized/train", "w").close()
    """
    workers = later_rounds(
        lab, set_up, "held.write('x'); held.flush(); seen = os.fstat(held.fileno()).st_size"
    )
    assert [(worker["kept"], worker["seen"]) for worker in workers] == [(True, 2), (True, 3)]
