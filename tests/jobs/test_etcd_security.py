import shutil
import ssl
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from elaunch.errors import ConfigError
from elaunch.etcd.gateway import Credentials
from elaunch.store import EtcdStore
from tests.support.agents import UNTIL_DONE, etcd_flags
from tests.support.etcd import EtcdCluster
from tests.support.waiting import wait_until

PASSWORD = "pa ss,word"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A server that demands TLS and a client certificate."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    certificate.configure_cert(context)
    flags = [
        f"--cert-file={folder}/cert.pem",
        f"--key-file={folder}/key.pem",
        f"--trusted-ca-file={folder}/ca.pem",
    ]
    with EtcdCluster(
        folder, scheme="https", flags=[*flags, "--client-cert-auth"], ssl_context=context
    ) as cluster:
        yield cluster, folder


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server that demands a password. The user `worker` has the keys under /mine/, and no others."""
    with EtcdCluster(tmp_path_factory.mktemp("auth"), flags=["--bcrypt-cost=4"]) as cluster:
        member = cluster.members[0]
        for name in ("root", "worker"):
            member.post("auth/user/add", name=name, password=PASSWORD)
            member.post("auth/role/add", name=name)
            member.post("auth/user/grant", user=name, role=name)
        keys = {"key": b64encode(b"/mine/").decode(), "range_end": b64encode(b"/mine0").decode()}
        member.post("auth/role/grant", name="worker", perm=keys | {"permType": "READWRITE"})
        member.post("auth/enable")
        yield cluster


@pytest.mark.parametrize(
    ("conf", "status", "words"),
    [
        ("protocol=https,ca_cert={0}/ca.pem,ssl_cert={0}/cert.pem,ssl_cert_key={0}/key.pem", 0, ""),
        ("cacert={0}/ca.pem,cert={0}/cert.pem,key={0}/key.pem", 0, ""),
        (
            "cacert={0}/other-ca.pem,cert={0}/cert.pem,key={0}/key.pem",
            2,
            "Check the protocol, the CA certificate",
        ),
        ("cacert={0}/ca.pem", 2, "client certificate"),
        ("cacert={0}/absent.pem", 2, "cannot load the TLS files"),
    ],
)
def test_mutual_tls(lab, secured, conf, status, words):
    cluster, folder = secured
    agent = lab.run(
        *etcd_flags(cluster), f"--rdzv-conf={conf.format(folder)}", lab.script("tell('up')"), status=status
    )
    assert words in agent.stderr and len(agent.told("up")) == (status == 0)


def test_a_store_over_mutual_tls_takes_up_renewed_files(secured, tmp_path):
    cluster, folder = secured
    ca_cert, client = tmp_path / "ca.pem", {"cert": folder / "cert.pem", "cert_key": folder / "key.pem"}
    with pytest.raises(ConfigError, match=r"cannot load the TLS files .*ca\.pem"):
        EtcdStore(cluster.endpoint, ca_cert=ca_cert, **client)
    shutil.copy(folder / "other-ca.pem", ca_cert)
    with EtcdStore(cluster.endpoint, timeout=60, ca_cert=ca_cert, **client) as store:
        shutil.copy(folder / "ca.pem", ca_cert)
        with pytest.raises(ConfigError, match="the CA certificate"):
            store.num_keys()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(store.get, "key")
            wait_until(lambda: store._gateway._gateway._watches)
            store.set("key", bytes(2**20))
            assert waiting.result() == bytes(2**20)


def test_tls_files_that_hang_do_not_stall_the_loop(secured, monkeypatch):
    cluster, folder = secured
    released, read = threading.Event(), []

    def hang(_):
        released.wait(30)
        read.append(True)

    with EtcdStore(cluster.endpoint, timeout=60, ca_cert=folder / "other-ca.pem") as store:
        monkeypatch.setattr(Credentials, "ssl_context", hang)
        with pytest.raises(ConfigError, match="the CA certificate"):
            store.num_keys()
        assert not read
        released.set()
        wait_until(lambda: read)


@pytest.mark.parametrize(
    ("prefix", "login"),
    [
        ("/mine", {}),
        ("/mine", {"user": "worker", "password": "wrong"}),
        ("/theirs", {"user": "worker", "password": PASSWORD}),
    ],
)
def test_a_store_without_the_right_is_refused(guarded, prefix, login):
    with EtcdStore(guarded.endpoint, prefix, 60, **login) as store:
        for call in (lambda: store.set("key", "value"), lambda: store.get("key")):
            with pytest.raises(ConfigError, match="the user and password, and the user's right"):
                call()


@pytest.mark.slow
def test_a_password_is_checked_and_agents_and_stores_renew_their_tokens(lab, guarded):
    flags = [*etcd_flags(guarded), "--max-restarts=1"]
    script = lab.script(f"{UNTIL_DONE}; sys.exit(ROUND == 0)")
    for conf, env in (("user=root", {"ELAUNCH_ETCD_PASSWORD": "wrong"}), ("lease_ttl=5", {})):
        [line] = lab.run(*flags, f"--rdzv-conf={conf}", script, env=env, status=2).stderr.splitlines()
        assert "Check the endpoint, the protocol, the user and password" in line

    (lab.folder / "password").write_bytes(f"{PASSWORD}\r\n".encode())
    agent = lab.start(*flags, "--rdzv-conf=user=worker,password_file=password,etcd_prefix=/mine", script)
    with (
        EtcdStore(guarded.endpoint, "/mine", 60, user="worker", password=PASSWORD) as store,
        ThreadPoolExecutor(1) as pool,
    ):
        assert store.add("before", 1) == 1
        waiting = pool.submit(store.get, "after")
        agent.wait_told("up")
        guarded.kill()  # tokens do not survive a restart
        guarded.start()
        lab.touch("done")
        store.set("after", "2")
        assert (waiting.result(), sorted(store.list_keys())) == (b"2", ["after", "before"])
    assert agent.wait() == 0
    assert len(agent.told("up")) == 2
