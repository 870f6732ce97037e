"""Runs a job on a back end from elsewhere.

That back end only decides who is in the job. Its nodes then run the built-in protocol among themselves, on a
coordinator that its rank 0 hosts, and go back to it when one of them is lost or others are waiting.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from elaunch.endpoints import Endpoint
from elaunch.rendezvous.conf import MIN_PORTS, Conf, parse_ports
from elaunch.rendezvous.config import Plan, check_name, make_plan
from elaunch.rendezvous.handler import RendezvousHandler, RendezvousParameters
from elaunch.rendezvous.ports import PortClaim
from elaunch.rendezvous.protocol.records import Job

REGROUP = "the back end has nodes waiting"

_JOIN_TIMEOUT_S = 15  # the nodes have just met, so one that stays away this long is lost
_OPTIONS_ATTRIBUTE = "_elaunch_node_options"


@dataclass(frozen=True)
class _NodeOptions:
    """The settings that are ours to honour, whichever back end picks the members."""

    secret: bytes | None = field(default=None, repr=False)
    name: str | None = None
    ports: str | None = None


def create_handler(
    creator: Callable[[RendezvousParameters], RendezvousHandler], params: RendezvousParameters
) -> RendezvousHandler:
    """Checks our own settings first, since making the back end may wait long for other nodes."""
    ours = {key: params.get(key) for key in ("token_file", "node_name", "ports")}
    conf = Conf(RendezvousParameters("", "", "", 1, 1, **ours))
    check_name("--node-name", conf.text("node_name") or "")
    parse_ports(conf.text("ports"), least=MIN_PORTS + 1)  # one more for the coordinator
    options = _NodeOptions(conf.secret(), conf.text("node_name"), conf.text("ports"))
    handler = creator(params)
    vars(handler)[_OPTIONS_ATTRIBUTE] = options  # An agent gets only the handler, without its parameters.
    return handler


def next_plan(handler: RendezvousHandler, local_addr: str | None, last: Job | None) -> tuple[Plan, PortClaim]:
    """Blocks until the back end's next round. Release the claim when the plan is done with."""
    options = vars(handler).get(_OPTIONS_ATTRIBUTE, _NodeOptions())
    info = handler.next_rendezvous()
    store, claim = info.store, PortClaim.take(parse_ports(options.ports))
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
        node_name=options.name,
        ports=options.ports,
        join_timeout=_JOIN_TIMEOUT_S,
    )
    plan = make_plan(params, options.secret, movable=False)  # The back end regroups the nodes instead.
    settings = replace(plan.settings, first_round=max(rounds), restarts_spent=max(restarts))
    return replace(plan, settings=settings), claim
