"""A round that may begin at `restart_from_here()` finds what a new process would, which `--warm off` shows."""

import pytest

from tests.warm.rig import Job, install
from tests.warm.test_restart_points import script

pytestmark = pytest.mark.slow

APPEND = "log = open(path, 'a'); log.write('x'); log.flush(); seen = open(path).read()"
TOOLS = """
    import contextlib, os, tempfile
    def settings():
        return {name.lower(): value for name, value in os.environ.items()}
    def removes(path):
        with contextlib.suppress(OSError): os.remove(path)
        open(path, "a").close()
        return path
    def truncates(path):
        open(path, "a").close()
        os.truncate(path, 0)
        return path
    def replaces(path):
        open("new", "w").close()
        os.replace("new", path)
        return path
    def empties(path):
        os.makedirs(path, exist_ok=True)
        for name in os.listdir(path): os.remove(f"{path}/{name}")
        return path + "/rows"
    def moves_aside(path):
        with contextlib.suppress(OSError): os.rename(path, f"{path}.{os.getpid()}")
        os.mkdir(path)
        return path + "/rows"
    def makes_a_new_folder(path):
        return tempfile.mkdtemp(dir=".") + "/rows"
"""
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
    "a lock on a file that has been written": (
        "import fcntl; lock = open('lock', 'w'); fcntl.lockf(lock, fcntl.LOCK_EX)",
        "seen = 'lock:' in open(f'/proc/self/fdinfo/{lock.fileno()}').read()",
        [True, True],
    ),
    "a log that is truncated through its descriptor": (
        "path = 'rows'; held = open(path, 'a'); os.ftruncate(held.fileno(), 0)",
        APPEND,
        ["x", "x"],
    ),
    "a flock that is released later": (
        "import fcntl; lock = open('lock', 'a'); fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)",
        "seen = 'lock:' in open(f'/proc/self/fdinfo/{lock.fileno()}').read(); fcntl.flock(lock, fcntl.LOCK_UN)",
        [True, True],
    ),
    "a flock that is taken later, and released by closing": (
        "import fcntl; lock = open('lock', 'a')",
        "fcntl.flock(lock, fcntl.LOCK_EX); lock.close(); other = open('lock')\n"
        "try: seen = not fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "except BlockingIOError: seen = False",
        [True, True],
    ),
    "two descriptors with one offset": (
        "one = os.open(sys.executable, os.O_RDONLY); other = os.dup(one); os.read(one, 1)",
        "os.read(one, 2); seen = os.lseek(other, 0, os.SEEK_CUR)",
        [3, 3],
    ),
    "a copy of the environment": (
        "copy = os.environ.copy()",
        "seen = copy['TORCHELASTIC_RESTART_COUNT']",
        ["1", "2"],
    ),
    "a library's copy of the environment": (
        "import tools; copy = tools.settings()",
        "seen = copy['torchelastic_restart_count']",
        ["1", "2"],
    ),
    "a log's position": (
        "log = open('rows', 'a')",
        "seen = getattr(log, 'tell')(); log.write('x'); log.flush()",
        [1, 2],
    ),
    "a log's position at its start": (
        "log = open('rows', 'a'); seen = log.tell()",
        "log.write('x'); log.flush()",
        [1, 2],
    ),
    "a log that is truncated through its object": (
        "path = 'rows'; held = open(path, 'a'); held.truncate(0)",
        APPEND,
        ["x", "x"],
    ),
    **{
        f"a library that {name}": (f"import tools; path = tools.{name}('rows')", APPEND, ["x", "x"])
        for name in ("removes", "truncates", "replaces", "empties", "moves_aside", "makes_a_new_folder")
    },
    **{
        f"a folder that `{command}` clears": (
            f"os.system({command!r}); os.makedirs('out', exist_ok=True); path = 'out/rows'",
            APPEND,
            ["x", "x"],
        )
        for command in ("true && rm -rf out", "rm -f out/*")
    },
    "an alarm": ("signal.alarm(999)", "seen = signal.alarm(0) > 0", [True, True]),
}


def later_rounds(lab, set_up, after, warm="auto"):
    install(lab, tools=TOOLS)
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
