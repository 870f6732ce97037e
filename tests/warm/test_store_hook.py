"""Where torch opens or dials its store: the wait for rank 0, and the coordinator's address."""

import pytest

from tests.support.waiting import free_port
from tests.warm.rig import Job, install, script

# Dials once, where torch would sleep and try again.
RENDEZVOUS = """
    import socket
    def _create_c10d_store(hostname, port, rank, world_size, timeout=None):
        return socket.create_connection((hostname, port)) if rank else socket.create_server((hostname, port))
"""


def test_a_rank_does_not_dial_before_rank_0_listens(lab):
    install(lab, torch="", torch__distributed="", torch__distributed__rendezvous=RENDEZVOUS)
    body = """
        import torch.distributed.rendezvous as rendezvous
        if RANK:
            open("dialling", "w").close()
        else:
            wait_for("dialling")
            time.sleep(0.2)
        store = rendezvous._create_c10d_store("127.0.0.1", int(os.environ["MASTER_PORT"]), RANK, WORLD)
    """
    job = Job(lab, "--warm=always", "--preload=torch.distributed.rendezvous", script(lab, body))
    assert len(job.up()) == 2
    job.finish()
    assert "ended" not in job.agent.stderr


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_only_the_coordinators_address_is_sent_to_the_rounds_own(lab, host):
    install(lab, torch="", torch__distributed="", torch__distributed__rendezvous=RENDEZVOUS)
    taken, other = free_port(), free_port()
    body = f"""
        import torch.distributed.rendezvous as rendezvous
        master = int(os.environ.pop("MASTER_PORT"))
        stores = [rendezvous._create_c10d_store("{host}", port, RANK, WORLD) for port in ({taken}, {other})]
        ports = [(store.getpeername() if RANK else store.getsockname())[1] for store in stores]
    """
    flags = ["--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{taken}", "--rdzv-id=job"]
    job = Job(
        lab, *flags, "--rdzv-conf=quiet_window=0.1", script(lab, body, "ports=ports, master=master")
    ).ready()
    for worker in job.up() + job.restart():
        assert worker["ports"] == [worker["master"], other]
    assert job.started_warm()
    job.finish()
