"""Ranks wait for rank 0's store where torch dials it, and nowhere else."""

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
