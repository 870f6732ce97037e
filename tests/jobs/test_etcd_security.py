import ssl

import pytest
import trustme

from tests.support.agents import UNTIL_DONE, etcd_flags
from tests.support.etcd import EtcdCluster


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


def test_a_password_is_checked_and_its_token_is_renewed(lab):
    with EtcdCluster(lab.folder, flags=["--bcrypt-cost=4"]) as cluster:
        member = cluster.members[0]
        member.post("auth/user/add", name="root", password="pa ss,word")
        member.post("auth/role/add", name="root")
        member.post("auth/user/grant", user="root", role="root")
        member.post("auth/enable")
        flags = [*etcd_flags(cluster), "--max-restarts=1"]
        script = lab.script(f"{UNTIL_DONE}; sys.exit(ROUND == 0)")
        for conf, env in (("user=root", {"ELAUNCH_ETCD_PASSWORD": "wrong"}), ("lease_ttl=5", {})):
            [line] = lab.run(*flags, f"--rdzv-conf={conf}", script, env=env, status=2).stderr.splitlines()
            assert "Check the endpoint, the protocol, the user and password" in line

        (lab.folder / "password").write_bytes(b"pa ss,word\r\n")
        agent = lab.start(*flags, "--rdzv-conf=user=root,password_file=password", script)
        agent.wait_told("up")
        member.kill()  # tokens do not survive a restart
        member.start()
        lab.touch("done")
        assert agent.wait() == 0
        assert len(agent.told("up")) == 2
