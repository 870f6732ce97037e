"""A restarted worker finds in the file system what a new process would, whatever an import or the set-up has read."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys

import pytest

from tests.support.agents import ROOT
from tests.support.ctl import Ctl
from tests.warm import test_restart_points as points
from tests.warm.rig import Job, idle_forks, install, script


def write(name, text="new"):
    return lambda folder: (folder / name).write_text(text)


def keep_size_and_time(folder):
    before = (folder / "settings").stat()
    (folder / "settings").write_text("new")
    os.utime(folder / "settings", ns=(before.st_atime_ns, before.st_mtime_ns))


def store(value):
    def change(folder):
        with contextlib.closing(sqlite3.connect(folder / "settings.db")) as database:
            database.execute(f"pragma user_version = {value}")

    return change


def relink(folder):
    (folder / "latest").unlink()
    (folder / "latest").symlink_to("settings.py")


# Each has an expression whose value depends on a file, and a change to that file.
READS = {
    "open": ("open('settings').read()", write("settings")),
    "same size and time": ("pathlib.Path('settings').read_text()", keep_size_and_time),
    "descriptor": ("io.FileIO(os.open('settings', os.O_RDONLY)).read().decode()", write("settings")),
    "missing": ("configparser.ConfigParser().read('other.ini')", write("other.ini", "[new]")),
    "exists": ("os.path.exists('other.ini')", write("other.ini")),
    "size": ("pathlib.Path('settings').stat().st_size", write("settings", "longer")),
    "listing": ("sorted(glob.glob('plugins/*'))", write("plugins/new")),
    "link": ("os.path.realpath('latest')", relink),
    "python": ("runpy.run_path('settings.py')['VALUE']", write("settings.py", "VALUE = 'newer'")),
    "package data": ("pkgutil.get_data('data', 'settings').decode()", write("site-packages/data/settings")),
    "sqlite": ("user_version()", store(2)),
    "by C": ("read_by_c('settings')", write("settings")),
    "by C, in parts": ("read_by_c(f'{os.getcwd()}/plugins/old.bin')", write("plugins/old.bin")),
    "by C, joined": ("read_by_c(pathlib.Path.cwd() / 'plugins' / 'old.bin')", write("plugins/old.bin")),
}
TOOLS = """
import configparser, ctypes, glob, io, os, pathlib, pkgutil, runpy, sqlite3
def read_by_c(path):
    libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(9)
    libc.read(fd := libc.open(os.fsencode(path), os.O_RDONLY), text, 8)
    libc.close(fd)
    return text.value.decode()
def user_version():
    database = sqlite3.connect("settings.db")
    ((version,),) = database.execute("pragma user_version")
    database.close()
    return version
"""
QUICK = ("open", "exists", "listing", "by C, in parts")
EACH_READ = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.optin]) for name in READS]


@pytest.fixture(autouse=True)
def files(lab):
    install(lab, data="")
    (lab.folder / "plugins").mkdir()
    (lab.folder / "latest").symlink_to("settings")
    for name in ("settings", "site-packages/data/settings", "plugins/old.bin"):
        (lab.folder / name).write_text("old")
    (lab.folder / "settings.py").write_text("VALUE = 'old'")
    store(1)(lab.folder)


def plain_value(lab, expression):
    exec(TOOLS, namespace := {})
    with contextlib.chdir(lab.folder):
        if expression.startswith("pkgutil"):
            return (lab.folder / "site-packages/data/settings").read_text()
        return eval(expression, namespace)


@pytest.mark.parametrize("name", EACH_READ)
def test_a_change_to_what_an_import_has_read_is_seen(lab, name):
    expression, change = READS[name]
    install(lab, library=f"{TOOLS}\nVALUE = {expression}")
    job = Job(lab, script(lab, "import library", "value=library.VALUE"), workers=1).ready()
    lab.touch("unrelated")
    (before,) = job.restart()
    assert before["preloaded"] and before["value"] == plain_value(lab, expression)
    change(lab.folder)
    assert job.restart()[0]["value"] == plain_value(lab, expression) != before["value"]
    assert job.why_cold().endswith("which an import used, has changed")
    (again,) = job.ready().restart()
    assert "library" in again["preloaded"] and again["value"] == plain_value(lab, expression)


@pytest.mark.parametrize("name", EACH_READ)
def test_a_change_to_what_the_set_up_has_read_is_seen(lab, name):
    expression, change = READS[name]
    job = points.started(lab, points.script(lab, f"{TOOLS}\nvalue = {expression}", "value=value"), workers=1)
    lab.touch("unrelated")
    (before,) = job.restart()
    assert before["kept"]
    change(lab.folder)
    assert points.why_from_the_top(job).endswith("which the set-up used, has changed")
    assert job.up()[0]["value"] == plain_value(lab, expression) != before["value"]


@pytest.mark.optin
@pytest.mark.parametrize(
    "path",
    [
        "sys.argv[1][7:]",
        "os.environ['DATA']",
        "glob.glob('plugins/*.bin')[0]",
        "f'plugins/{\"dlo\"[::-1]}.bin'",
    ],
)
def test_a_change_to_what_c_has_read_in_the_set_up_is_seen_wherever_the_path_came_from(lab, path):
    lab.env["DATA"] = "plugins/old.bin"
    name = points.script(lab, f"{TOOLS}\nvalue = read_by_c({path})", "value=value")
    job = points.started(lab, name, *["--data=plugins/old.bin"] * ("argv" in path), workers=1)
    assert job.restart()[0]["kept"]
    write("plugins/old.bin")(lab.folder)
    assert job.restart()[0]["value"] == "new"


def test_a_change_to_what_a_program_of_the_set_up_has_read_is_seen(lab):
    set_up = "import subprocess; value = subprocess.getoutput('cat plugins/old.bin')"
    job = points.started(lab, points.script(lab, set_up, "value=value"), workers=1)
    write("plugins/old.bin")(lab.folder)
    assert job.restart()[0]["value"] == "new"


@pytest.mark.optin
def test_a_change_to_a_tokenizer_or_to_weights_that_the_set_up_has_loaded_is_seen(lab):
    lab.env["PYTHON_EXEC"] = python = str(ROOT / ".venv-frameworks/bin/python")
    saves = {
        "words": "import tokenizers as t; t.Tokenizer(t.models.WordLevel({'a': N}, 'a')).save('plugins/words.json')",
        "weights": "import numpy, safetensors.numpy as s; s.save_file({'w': numpy.array([N])}, 'weights.st')",
    }

    def save(name, number):
        assert lab.spawn(python, "-c", f"N = {number}; {saves[name]}").wait() == 0

    set_up = """
        import safetensors.numpy, tokenizers
        folder = "plugins"
        value = [tokenizers.Tokenizer.from_file(f"{folder}/words.json").token_to_id("a")]
        value += safetensors.numpy.load_file("weights.st")["w"].tolist()
    """
    save("words", 0)
    save("weights", 0)
    job = points.started(lab, points.script(lab, set_up, "value=value"), workers=1)
    assert job.restart()[0]["kept"]
    save("words", 1)
    assert job.restart()[0]["value"] == [1, 0]
    save("weights", 2)
    assert job.restart()[0]["value"] == [1, 2]


def test_files_that_a_script_only_names_do_not_cost_it_the_restart_point(lab):
    (lab.folder / "status").symlink_to("/proc/self/status")
    path = points.script(
        lab, "names = ['status', 'weights.pt']", after="open(names[1], 'w').write(str(ROUND))"
    )
    job = points.started(lab, path, workers=1)
    assert job.restart()[0]["kept"] and job.restart()[0]["kept"]


def test_a_change_that_the_last_worker_makes_as_it_ends_is_seen(lab):
    install(lab, library="VALUE = open('settings').read()")
    body = """
        import library
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.03), open("settings", "w").write("new"), os._exit(0)))
    """
    job = Job(lab, script(lab, body, "value=library.VALUE")).ready()
    idle_forks(job)
    assert [worker["value"] for worker in job.restart()] == ["new", "new"]


def test_a_restart_point_notices_what_a_preloaded_module_has_read(lab):
    install(lab, library="VALUE = open('settings').read()")
    path = points.script(lab, "import library", "value=library.VALUE")
    job = points.started(lab, "--warm=always", "--preload=library", path, workers=1)
    write("settings")(lab.folder)
    assert job.restart()[0]["value"] == "new"


def test_a_call_in_an_imported_module_takes_effect_once_the_whole_set_up_is_watched(lab):
    points.script(lab, facts="value=sys.modules['__main__'].value")
    job = Job(lab, lab.script("value = open('settings').read(); import script", "main.py", ""), workers=1)
    assert "only watched from now on" in points.why_from_the_top(job)
    job.agent.wait_said(points.OFFERED)
    assert job.restart()[0]["kept"]
    write("settings")(lab.folder)
    assert job.restart()[0]["value"] == "new"


def test_a_restart_point_notices_a_change_to_a_module_that_is_imported_after_it(lab):
    install(lab, library="VALUE = 'old'")
    path = points.script(lab, facts="value=library.VALUE", after="import library")
    job = points.started(lab, "--warm=always", "--preload=library", path, workers=1)
    assert job.up()[0]["value"] == "old"
    install(lab, library="VALUE = 'newer'")
    assert job.restart()[0]["value"] == "newer"


READ_BY_A_NAME_OF_ITS_OWN = """
#include <fcntl.h>
#include <unistd.h>
char value[9];
__attribute__((constructor)) static void load(void) {
    int fd = open("settings", O_RDONLY);
    if (read(fd, value, 8) >= 0) close(fd);
}
"""


def ask_for_restart(job, ctl):
    job.up()
    ctl("restart")
    job.round += 1
    return job.up()[0]


@pytest.mark.parametrize("is_native", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_restart_on_request_is_cold_only_if_native_code_may_have_read_any_file(lab, is_native):
    native = lab.folder / "site-packages/libnative.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", native]
    subprocess.run(compiler, input=READ_BY_A_NAME_OF_ITS_OWN, text=True, check=True, timeout=60)
    value = f"(ctypes.c_char * 9).in_dll(ctypes.CDLL('{native}'), 'value').value.decode()"
    install(lab, library=f"import ctypes\nVALUE = {value if is_native else 0}")
    ctl = Ctl(lab)
    job = Job(lab, script(lab, "import library", "value=library.VALUE"), workers=1).ready()
    write("settings")(lab.folder)
    assert ask_for_restart(job, ctl)["value"] == ("new" if is_native else 0)
    assert job.started_warm() != is_native
    assert not is_native or "library" in job.ready().restart()[0]["preloaded"]


def test_a_restart_on_request_runs_the_set_up_again(lab):
    ctl = Ctl(lab)
    job = points.started(lab, points.script(lab), workers=1)
    assert not ask_for_restart(job, ctl)["kept"]
    job.agent.wait_said("from the top of the script: the restart was asked for")


FAIL_ON_DEMAND = "signal.signal(signal.SIGUSR2, lambda *_: 1 / 0)"


def fail(job):
    return job.restart(signal.SIGUSR2)[0]


@pytest.fixture
def patient():
    """A launcher for which no failure comes too soon for a warm round."""
    code = "import elaunch.agent.warm.policy as p, elaunch.__main__ as m; p.QUICK_FAILURE_S = 0; m.main()"
    return {"launcher": (sys.executable, "-c", code), "workers": 1}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["success", "failure"])
def test_a_temporary_folder_of_the_set_up_lasts_as_long_as_the_restart_point(lab, patient, ending):
    set_up = """
        import pathlib, tempfile
        holder = tempfile.TemporaryDirectory(dir=".")
        folder = pathlib.Path(holder.name)
        (folder / "vocabulary").write_text("words")
    """
    after = f"""
        {FAIL_ON_DEMAND}
        found = {{path.name: path.read_text() for path in folder.iterdir()}}
        (folder / f"from-round-{{ROUND}}").touch()
    """
    path = points.script(lab, set_up, "found=found, folder=holder.name", after)
    job = points.started(lab, "--max-restarts=3", path, **patient)
    first, second = job.up()[0], fail(job)
    assert second["kept"] and second["found"] == first["found"] == {"vocabulary": "words"}
    (lab.folder / first["folder"] / "vocabulary").write_text("spoiled")
    third = fail(job)
    assert not third["kept"] and third["found"] == first["found"]
    assert fail(job)["found"] == first["found"]
    lab.touch("done") if ending == "success" else os.kill(job.up()[0]["pid"], signal.SIGUSR2)
    assert job.agent.wait() == (ending == "failure")
    assert not list(lab.folder.glob("tmp*"))


# The failed worker removes or finishes each of these, as plain Python would.
USED_UP = {
    "temporary file": ("import tempfile; file = tempfile.NamedTemporaryFile()", "os.path.exists(file.name)"),
    "exit handler": (
        "import atexit, shutil, tempfile; atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())",
        "os.path.isdir(folder)",
    ),
    "archive": (
        "import zipfile; archive = zipfile.ZipFile('out.zip', 'w'); archive.writestr('name', 'text')",
        "not zipfile.is_zipfile('out.zip')",
    ),
    "appended gzip": (
        "import gzip; log = gzip.open('log.gz', 'at'); log.flush(); size = os.path.getsize('log.gz')",
        "os.path.getsize('log.gz') < size + 8",
    ),
}


@pytest.mark.parametrize("name", USED_UP)
def test_a_round_starts_from_the_top_if_the_failed_worker_used_up_part_of_the_set_up(lab, patient, name):
    set_up, is_fresh = USED_UP[name]
    job = points.started(lab, points.script(lab, set_up, f"fresh={is_fresh}", FAIL_ON_DEMAND), **patient)
    assert job.up()[0]["fresh"]
    assert "which the set-up used, has changed" in points.why_from_the_top(job, signal.SIGUSR2)
    assert job.up()[0]["fresh"]


def test_rounds_append_to_a_log_and_ranks_write_the_same_file_without_losing_the_restart_point(lab, patient):
    set_up = """
        import logging, pathlib
        logging.basicConfig(filename="log", format="%(message)s")
        pathlib.Path("arguments").write_text("the same on every rank")
    """
    path = points.script(lab, set_up, after=f"{FAIL_ON_DEMAND}; logging.error(ROUND)")
    job = points.started(lab, path, **patient)
    job.up()
    write("arguments", "the same on every rank")(lab.folder)
    assert fail(job)["kept"] and fail(job)["kept"]
    assert (lab.folder / "log").read_text() == "0\n1\n2\n"


def test_linking_a_package_into_another_environment_is_no_change_but_an_edit_is(lab):
    install(lab, reader="TABLE = open(__path__[0] + '/table.txt').read()")
    (table := lab.folder / "site-packages/reader/table.txt").write_text("old")
    (lab.folder / "in-the-cache").hardlink_to(table)
    job = Job(lab, script(lab, "import reader", "table=reader.TABLE")).ready()
    (lab.folder / "in-another-environment").hardlink_to(table)
    assert "reader" in job.restart()[0]["preloaded"]
    table.write_text("new")
    assert job.restart()[0]["table"] == "new"
    job.finish()
