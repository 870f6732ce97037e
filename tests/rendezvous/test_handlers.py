"""The public handler interface: built-in back ends used directly, and back ends from elsewhere."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from elaunch import LaunchConfig, elastic_launch
from elaunch.rendezvous import (
    RendezvousClosedError,
    RendezvousParameters,
    get_rendezvous_handler,
    rendezvous_handler_registry,
)
from tests.support.agents import etcd_flags
from tests.support.waiting import wait_until

PLUGIN = """
from elaunch.rendezvous import RendezvousHandler, RendezvousParameters, get_rendezvous_handler

class Wrapped(RendezvousHandler):
    '''To the agent this is a foreign back end, though etcd is behind it.'''

    def __init__(self, p):
        self.inner = get_rendezvous_handler(
            RendezvousParameters("etcd", p.endpoint, p.run_id, p.min_nodes, p.max_nodes, **p.config))
    def get_backend(self): return "wrapped"
    def get_run_id(self): return self.inner.get_run_id()
    def next_rendezvous(self): return self.inner.next_rendezvous()
    def num_nodes_waiting(self): return self.inner.num_nodes_waiting()
    def is_closed(self): return self.inner.is_closed()
    def set_closed(self): self.inner.set_closed()
    def shutdown(self):
        print("plug-in shut down")
        return self.inner.shutdown()
"""


def install_plugin(lab):
    (lab.folder / "plugin.py").write_text(PLUGIN)
    (info := lab.folder / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[elaunch.rendezvous_handlers]\nwrapped = plugin:Wrapped\n")
    lab.env["PYTHONPATH"] = str(lab.folder)


def test_built_in_handlers_meet_regroup_and_close(etcd):
    job_id = uuid.uuid4().hex
    a, b = (
        get_rendezvous_handler(RendezvousParameters("etcd", etcd.endpoint, job_id, 2, 2)) for _ in range(2)
    )
    with ThreadPoolExecutor(2) as pool:
        try:
            first = [future.result(60) for future in [pool.submit(h.next_rendezvous) for h in (a, b)]]
            assert sorted((info.rank, info.world_size) for info in first) == [(0, 2), (1, 2)]
            assert first[0].bootstrap_store_info == first[1].bootstrap_store_info
            first[0].store.set("key", "value")
            assert first[1].store.get("key") == b"value"
            assert (b.num_nodes_waiting(), b.is_closed(), b.get_run_id()) == (0, False, job_id)

            again = pool.submit(a.next_rendezvous)
            wait_until(b.num_nodes_waiting, "word of the waiting node")
            assert not b.next_rendezvous().store.check(["key"])
            assert again.result(60).rank == first[0].rank

            a.set_closed()
            wait_until(b.is_closed, "word of the end")
            with pytest.raises(RendezvousClosedError):
                b.next_rendezvous()
        finally:
            assert a.shutdown() and b.shutdown()


def test_a_back_end_from_an_entry_point_restarts_and_grows_under_one_count(lab, etcd):
    install_plugin(lab)
    script = lab.script("tell('up'); ROUND or sys.exit(1); wait_for('done')")
    flags = [
        "--nnodes=1:2",
        "--max-restarts=1",
        *etcd_flags(etcd),
        "--rdzv-backend=wrapped",
        "--rdzv-conf=quiet_window=0",
        script,
    ]
    first = lab.start(*flags)
    first.wait_told("up", world=1, restarts=1)
    second = lab.start(*flags)
    assert [agent.wait_told("up", world=2)[0]["restarts"] for agent in (first, second)] == [1, 1]
    assert second.told("up")[0]["round"] == 2
    lab.touch("done")
    assert [(agent.wait(), agent.stdout.count("plug-in shut down")) for agent in (first, second)] == [
        (0, 1)
    ] * 2


def test_the_token_name_and_ports_hold_under_a_plug_in(lab, etcd):
    install_plugin(lab)
    (lab.folder / "token").write_text("s3cret\n")
    script = lab.script("""
        tell("up", key=os.environ.get("ELAUNCH_ROUND_KEY"), port=int(os.environ["MASTER_PORT"]))
        wait_for("done") if RANK else sys.exit(7)
    """)
    flags = ["--nnodes=2", *etcd_flags(etcd), "--rdzv-backend=wrapped", "--token-file=token"]
    agents = [lab.start(*flags, "--ports=19000-19099", f"--node-name=tree-{n}", script) for n in range(2)]
    assert [agent.wait() for agent in agents] == [7, 7]
    [up] = [line for agent in agents for line in agent.told("up", rank=0)]
    assert up["key"] and 19000 <= up["port"] <= 19099
    for agent in agents:
        assert "rank 0 on tree-" in agent.stderr and "unauthenticated" not in agent.stderr
    assert "a range of 6 or more" in lab.run(*flags, "--ports=19000-19004", script, status=2).stderr


def test_a_back_end_registered_in_code_reaches_elastic_launch(etcd):
    namespace = {"__name__": "not_importable"}
    exec(PLUGIN, namespace)
    rendezvous_handler_registry.register("wrapped", namespace["Wrapped"])
    with pytest.raises(ValueError, match="already registered"):
        rendezvous_handler_registry.register("etcd", namespace["Wrapped"])
    config = LaunchConfig(
        1, 1, 1, rdzv_backend="wrapped", rdzv_endpoint=etcd.endpoint, run_id=uuid.uuid4().hex
    )
    assert elastic_launch(config, lambda: 7)() == {0: 7}
