"""Nothing is open to other hosts or other users unless the user says so."""

import pytest

from elaunch.collectives import Group
from elaunch.errors import ConfigError
from elaunch.rendezvous import RendezvousParameters
from elaunch.rendezvous.config import PASSWORD_VARIABLE, make_plan
from elaunch.store import EtcdStore, HashStore, TCPStore

ELSEWHERE = "192.0.2.1"


@pytest.fixture(autouse=True)
def no_secret(monkeypatch):
    for name in ("ELAUNCH_TOKEN", "ELAUNCH_ROUND_KEY", "ELAUNCH_ROUND"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def listening(monkeypatch):
    """End a store's or a group's start with InterruptedError at the point where it would listen."""

    def listen(*_, **__):
        raise InterruptedError

    monkeypatch.setattr("elaunch.store.tcp._listen", listen)
    monkeypatch.setattr("elaunch.collectives.group.Mesh", listen)
    monkeypatch.setenv("ELAUNCH_LOCAL_ADDR", ELSEWHERE)


@pytest.mark.parametrize(
    "start",
    [
        lambda **key: TCPStore(ELSEWHERE, 0, is_master=True, **key),
        lambda **key: Group(HashStore(), 0, 2, **key),
    ],
    ids=["store", "group"],
)
def test_listening_beyond_loopback_takes_a_key_or_the_users_word(listening, monkeypatch, start):
    with pytest.raises(ConfigError, match=r"open to anyone.*ELAUNCH_TOKEN.*key=None"):
        start()
    for key in (None, b"secret"):
        with pytest.raises(InterruptedError):
            start(key=key)
    monkeypatch.setenv("ELAUNCH_TOKEN", "secret")
    with pytest.raises(InterruptedError):
        start()


def test_an_etcd_password_crosses_no_network_in_the_clear_unless_the_user_says_so(monkeypatch):
    def plan(endpoint, **conf):
        return make_plan(RendezvousParameters("etcd", endpoint, "job", 1, 2, user="me", **conf))

    monkeypatch.setenv(PASSWORD_VARIABLE, "word")
    with pytest.raises(ConfigError, match=f"password would travel to {ELSEWHERE}:2379 unencrypted"):
        plan(f"localhost,{ELSEWHERE}")
    with pytest.raises(ConfigError, match="unencrypted"):
        EtcdStore(ELSEWHERE, user="me", password="word")
    for endpoint in ("localhost", f"http://{ELSEWHERE}", f"https://{ELSEWHERE}"):
        assert plan(endpoint)
    assert plan(ELSEWHERE, protocol="http") and plan(ELSEWHERE, protocol="https")


@pytest.mark.parametrize("from_an_earlier_release", [False, True])
def test_saved_stacks_are_closed_to_other_users(lab, from_an_earlier_release):
    folder = lab.folder / "cache/elaunch/stacks"
    if from_an_earlier_release:
        folder.mkdir(0o755, parents=True)
    lab.run("--hang-timeout=0.5", lab.script("wait_for('never')"), status=124, umask=0o022)
    assert list(folder.iterdir()) and folder.stat().st_mode & 0o077 == 0


@pytest.mark.slow
@pytest.mark.parametrize("libuv", ["1", pytest.param("0", marks=pytest.mark.optin)])
def test_rank_0_of_a_job_on_one_node_serves_torchs_store_on_loopback_only(lab, libuv):
    script = """
        import psutil, torch.distributed as dist
        port = int(os.environ["MASTER_PORT"])
        for _ in range(2):
            dist.init_process_group("gloo")
            dist.TCPStore("localhost", port).set("key", "value")
            sockets = psutil.Process().net_connections()
            tell("up", on=[s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port])
            dist.destroy_process_group()
    """
    agent = lab.run(lab.script(script), env={"USE_LIBUV": libuv})
    assert [told["on"] for told in agent.told("up")] == [["127.0.0.1"]] * 2
