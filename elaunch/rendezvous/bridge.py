"""Runs a job on a back end from elsewhere.

That back end only decides who is in the job. Its nodes then run the built-in protocol among themselves, on a
coordinator that its rank 0 hosts, and go back to it when one of them is lost or others are waiting.
"""

from dataclasses import replace

from elaunch.endpoints import Endpoint
from elaunch.rendezvous.handler import RendezvousHandler, RendezvousParameters
from elaunch.rendezvous.plan import Plan, make_plan
from elaunch.rendezvous.ports import PortClaim
from elaunch.rendezvous.protocol.records import Job

REGROUP = "the back end has nodes waiting"

_JOIN_TIMEOUT_S = 15  # the nodes have just met, so one that stays away this long is lost


def next_plan(handler: RendezvousHandler, local_addr: str | None, last: Job | None) -> tuple[Plan, PortClaim]:
    """Blocks until the back end's next round. Release the claim when the plan is done with."""
    info = handler.next_rendezvous()
    store, claim = info.store, PortClaim.take()
    progress = f"{last.round + 1} {last.ledger.restarts}" if last else "0 0"
    store.set(f"elaunch/node/{info.rank}", f"{claim.port} {progress}")
    nodes = [
        [int(word) for word in store.get(f"elaunch/node/{rank}").split()] for rank in range(info.world_size)
    ]
    ports, rounds, restarts = zip(*nodes, strict=True)
    endpoint = Endpoint(info.bootstrap_store_info.master_addr, ports[0])
    size = info.world_size
    params = RendezvousParameters(
        "static",
        str(endpoint),
        handler.get_run_id(),
        size,
        size,
        local_addr,
        rank=info.rank,
        join_timeout=_JOIN_TIMEOUT_S,
    )
    plan = make_plan(params)
    settings = replace(plan.settings, first_round=max(rounds), restarts_spent=max(restarts))
    return replace(plan, settings=settings), claim
