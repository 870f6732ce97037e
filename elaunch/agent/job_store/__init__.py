"""Keeps the job's store, which outlasts rounds, with a copy on every node. A job of roles adds its board to that."""

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.service import LocalNode

ORDER_QUERY, SUBMIT_VERB = "job-store-order", "job-store-submit"


def parts(node: LocalNode) -> Parts:
    if not node.unit:  # A unit's workers use the store of the job's agent.
        from elaunch.agent.job_store.service import JobStore

        yield JobStore


FEATURE = Feature(parts)
