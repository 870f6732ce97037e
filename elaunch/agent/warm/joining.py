"""Finds out whether this node's arrival would stop a running job, before the node has registered."""

import contextlib

from elaunch.agent.service import LocalNode
from elaunch.errors import ConfigError
from elaunch.rendezvous.coordinators.contract import Unreachable
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.records import Job

_READ_TIMEOUT_S = 2.0


async def job_that_would_stop(node: LocalNode) -> Job | None:
    """Returns the job if it runs and has room for this node."""
    # A killed job's record still says that it runs, but its lead's key goes within a lease.
    size, keys = node.facts.settings.size, node.facts.settings.keys
    if size.min_nodes == size.max_nodes or node.is_leaving:
        return None
    with contextlib.suppress(Unreachable, ConfigError):  # the rendezvous reports these
        found = {e.key: e.value for e in await node.read_keys((keys.job, keys.lead), _READ_TIMEOUT_S)}
        if found.get(keys.lead) and (value := found.get(keys.job)):
            job: Job = decode(keys.job, value, Job)
            has_room = job.node_count < job.size.fit(job.size.max_nodes)
            if job.release == node.record.release and job.phase == "running" and has_room:
                return job
    return None
