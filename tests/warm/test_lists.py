"""The learned list in the cache, and between nodes."""

import os
import signal

import pytest

from elaunch.agent.warm.library import decode, encode
from elaunch.worker.template.surroundings import PATH, VARIES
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


def test_the_next_job_of_that_script_starts_from_the_cached_list(lab, cached):
    assert preloaded(lab.run("--warm=always", "script.py")) == ["library"]
    assert preloaded(lab.run("--max-restarts=1", "script.py")) == []
    (lab.folder / "other.py").write_bytes((lab.folder / "script.py").read_bytes())
    assert preloaded(lab.run("--warm=always", "other.py")) == []


@pytest.mark.parametrize(
    "spoil", [lambda path: path.write_bytes(path.read_bytes()[:-3]), lambda path: path.chmod(0o666)]
)
def test_a_damaged_or_untrusted_cache_is_learned_again(lab, cached, spoil):
    spoil(cached)
    assert preloaded(lab.run("--warm=always", "script.py")) == []
    assert preloaded(lab.run("--warm=always", "script.py")) == ["library"]


def test_a_cache_that_cannot_be_written_harms_nothing(lab):
    lab.touch("done")
    agent = lab.run("--warm=always", script(lab, ""), env={"XDG_CACHE_HOME": str(lab.folder / "done")})
    assert "Error" not in agent.stderr


def test_only_settings_and_paths_leave_the_agent():
    plain = {b"TOKENIZERS_PARALLELISM": b"false", b"HF_HOME": b"/data/hf", PATH: b"/a\0/b", b"GONE": None}
    secret = {b"WANDB_API_KEY": b"abc", b"DB": b"postgres://me:pw@db/x", b"X": b"0123456789abcdef0123"}
    assert decode(encode({"a": {}, "b": plain | secret})) == {
        "a": {},
        "b": plain | dict.fromkeys(secret, VARIES),
    }


@pytest.mark.parametrize("token", ["a secret that is long enough", None], ids=["signed", "no secret"])
def test_a_spare_warms_up_from_the_jobs_list_only_if_it_is_signed(lab, etcd, token):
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
