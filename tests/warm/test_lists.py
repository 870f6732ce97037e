"""The learned list in the cache, and between nodes."""

import os
import signal
import sys
from types import SimpleNamespace

import msgspec
import pytest

from elaunch.agent.user_cache import KEPT_FILES
from elaunch.agent.warm.import_cache import Cache, decode, encode
from elaunch.agent.warm.imports import JournalReader, Learner
from elaunch.worker.template.process.surroundings import PATH, VARIES
from tests.support.agents import etcd_flags
from tests.warm.rig import READY, complete_template, install, script


def preloaded(agent):
    return agent.told("up")[0]["preloaded"]


@pytest.fixture
def cached(lab):
    """The cache file that one short job left."""
    install(lab, library="")
    lab.touch("done")
    lab.run("--max-restarts=1", script(lab, "os.environ['HF_TOKEN'] = 'hunter2'\nimport library"))
    (path,) = (lab.folder / "cache/elaunch/warm").iterdir()
    assert b"hunter2" not in path.read_bytes()
    lab.run("--max-restarts=1", script(lab, "import library"))
    return path


def test_a_cold_workers_order_comes_before_what_warm_ones_added():
    learner, warm, cold = Learner(set(), print), SimpleNamespace(warm=True), SimpleNamespace(warm=False)
    learner._learn(warm, [("late", {b"SETTING": b"1"}), ("rare", {})])
    learner.stop_following()
    learner._learn(cold, [("preloaded", {})])
    learner._learn(cold, [("late", {b"SETTING": b"1"})])
    assert list(learner.imports) == ["preloaded", "late", "rare"]


@pytest.mark.slow
def test_the_next_job_of_that_script_starts_from_the_cached_list(lab, cached):
    assert preloaded(lab.run("--warm=always", "script.py")) == ["library"]
    assert preloaded(lab.run("--max-restarts=1", "script.py")) == []
    (lab.folder / "other.py").write_bytes((lab.folder / "script.py").read_bytes())
    assert preloaded(lab.run("--warm=always", "other.py")) == []


def write_version_1(path):
    stored = {"version": 1, "changes": [{}, {b"HF_HOME": b"/data/hf"}], "modules": [["library", 0], ["b", 1]]}
    path.write_bytes(msgspec.msgpack.encode(stored))


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoil",
    [lambda path: path.write_bytes(path.read_bytes()[:-3]), lambda path: path.chmod(0o666), write_version_1],
    ids=["damaged", "untrusted", "old"],
)
def test_a_damaged_untrusted_or_old_cache_is_learned_again(lab, cached, spoil):
    spoil(cached)
    assert preloaded(lab.run("--warm=always", "script.py")) == []
    assert preloaded(lab.run("--warm=always", "script.py")) == ["library"]


def test_a_cache_that_cannot_be_written_harms_nothing(lab):
    lab.touch("done")
    agent = lab.run("--warm=always", script(lab, ""), env={"XDG_CACHE_HOME": str(lab.folder / "done")})
    assert "Error" not in agent.stderr


def test_the_cache_does_not_grow_with_every_script_ever_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for number in range(KEPT_FILES + 5):
        Cache("python", f"run{number}/train.py").save({"library": {}})
    paths = list((tmp_path / "elaunch/warm").iterdir())
    assert len(paths) == KEPT_FILES + 5  # since all are of the last hour
    for path in paths:
        os.utime(path, (0, 0))
    Cache("python", "train.py").save({"library": {}})
    assert len(list((tmp_path / "elaunch/warm").iterdir())) == KEPT_FILES
    assert Cache("python", "train.py").load() == {"library": {}}


def test_a_journal_ends_at_a_record_that_a_full_disk_cut_short(lab):
    body = """
        import marshal, os, resource
        from elaunch.worker.template.learning.journal import Journal
        journal, record = Journal(".", {}), ("imported", [("library", {})])
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        room = os.path.getsize("imports") + marshal.dumps(record, 4).index(b"library") - 4
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        journal.write(*record)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        journal.write("importing")
    """
    reader = JournalReader(SimpleNamespace(folder=lab.folder))
    reader.create()
    assert lab.spawn(sys.executable, lab.script(body, prelude="")).wait() == 0
    assert list(reader.new_records(*reader.fetch())) == [("started",)]


def test_only_settings_and_paths_leave_the_agent():
    plain = {b"TOKENIZERS_PARALLELISM": b"false", b"HF_HOME": b"/data/hf", PATH: b"/a\0/b", b"GONE": None}
    secret = {b"WANDB_API_KEY": b"abc", b"DB": b"postgres://me:pw@db/x", b"X": b"0123456789abcdef0123"}
    assert decode(encode({"a": {}, "b": plain | secret})) == {
        "a": {},
        "b": plain | dict.fromkeys(secret, VARIES),
    }


@pytest.mark.slow
@pytest.mark.parametrize("token", ["a secret that is long enough", None], ids=["secret", "no secret"])
def test_a_spare_warms_up_from_the_jobs_list_only_if_the_job_has_a_secret(lab, etcd, token):
    install(lab, library="")
    flags = ["--nnodes=1", "--max-restarts=3", *etcd_flags(etcd), script(lab, "import library")]
    secret = {"ELAUNCH_TOKEN": token} if token else {}
    member = lab.start(*flags, env=secret)
    complete_template(lab, member)
    spare = lab.start(*flags, env=secret | {"XDG_CACHE_HOME": str(lab.folder / "spare-cache")})
    spare.wait_said("this node is a spare")
    if token:
        complete_template(lab, spare)
    os.kill(member.wait_told("up")[0]["pid"], signal.SIGKILL)
    assert member.wait_told("up", round=1)[0]["preloaded"] == ["library"]
    assert (READY in spare.stderr) == bool(token)
    member.signal(signal.SIGTERM)
    assert spare.wait_told("up")[0]["preloaded"] == (["library"] if token else [])
    lab.touch("done")
    assert spare.wait() == 0


def test_a_joining_node_gets_warm_before_it_stops_the_job(lab, etcd):
    install(lab, library="")
    flags = ["--nnodes=1:2", "--rdzv-conf=quiet_window=0.1", *etcd_flags(etcd), script(lab, "import library")]
    lab.env["ELAUNCH_TOKEN"] = "a secret that is long enough"
    complete_template(lab, lab.start(*flags))
    newcomer = lab.start(*flags, env={"XDG_CACHE_HOME": str(lab.folder / "other-cache")})
    assert newcomer.wait_told("up", world=2)[0]["preloaded"] == ["library"]
    assert "this node gets warm first" in newcomer.stderr


@pytest.mark.slow
def test_a_joining_node_stops_getting_warm_when_the_job_needs_it(lab, etcd):
    in_template = "'--template' in open('/proc/self/cmdline').read()"  # sys.orig_argv shows the script's
    install(lab, library=f"import os, time\nwhile os.environ.get('SLOW') and {in_template}: time.sleep(0.1)")
    flags = ["--nnodes=1:2", "--rdzv-conf=quiet_window=0.1", *etcd_flags(etcd), script(lab, "import library")]
    lab.env["ELAUNCH_TOKEN"] = "a secret that is long enough"
    complete_template(lab, first := lab.start(*flags))
    newcomer = lab.start(*flags, env={"SLOW": "1"})
    newcomer.wait_said("this node gets warm first")
    assert "ended" not in first.stderr
    first.signal(signal.SIGTERM)
    assert newcomer.wait_told("up", world=1)[0]["preloaded"] == []
