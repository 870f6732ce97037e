"""Each worker's ranks, and the variables that tell it of them."""

import os

from elaunch.agent.output.console import CONSOLE_ENDS_VARIABLE
from elaunch.agent.types import WorkerGroup
from elaunch.auth import ROUND_KEY_VARIABLE, TOKEN_VARIABLE
from elaunch.endpoints import Endpoint
from elaunch.rendezvous.config import PASSWORD_VARIABLE
from elaunch.rendezvous.protocol.messages import StartRound
from elaunch.rendezvous.round_ports import NodeEndpoints

_NCCL_DEFAULTS = {
    # This is torch's own default. With torchrun's 1, a collective that times out is aborted before the worker ends, so
    # the script can go on with a wrong tensor, and save it.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
    # After a time-out, torch sleeps four times this long before it ends the worker, so that all ranks can dump their
    # records. Its default makes that a minute. The other ranks hear of the time-out within a second.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000",
}


def inherited_environment() -> dict[str, str]:
    """Returns the agent's environment, without the job's secrets and what is meant for the agent alone."""
    withheld = (TOKEN_VARIABLE, ROUND_KEY_VARIABLE, PASSWORD_VARIABLE, CONSOLE_ENDS_VARIABLE)
    return _NCCL_DEFAULTS | {k: v for k, v in os.environ.items() if k not in withheld}


def assign_ranks(group: WorkerGroup, start: StartRound, endpoints: NodeEndpoints, offset: int = 0) -> None:
    spec, job, placement = group.spec, start.job, start.placement
    group.group_rank, group.group_world_size = placement.rank, job.node_count
    group.master_addr = spec.master_addr or endpoints.for_workers(job.first_member.address)
    group.master_port = spec.master_port or job.master_port
    first_rank, world_size = placement.first_worker + offset, job.world_size
    first_in_role, role_size = placement.first_in_role + offset, placement.role_size
    for worker in group.workers:
        worker.id = None
        worker.global_rank, worker.world_size = first_rank + worker.local_rank, world_size
        worker.role_rank, worker.role_world_size = first_in_role + worker.local_rank, role_size


def worker_variables(
    group: WorkerGroup, start: StartRound, endpoints: NodeEndpoints, job_id: str
) -> list[dict[str, str]]:
    """Returns each worker's variables, by local rank."""
    job, key = start.job, endpoints.round_key(start.job)
    shared = {
        "LOCAL_WORLD_SIZE": len(group.workers),
        "GROUP_RANK": group.group_rank,
        "GROUP_WORLD_SIZE": group.group_world_size,
        "ROLE_NAME": group.spec.role,
        "MASTER_ADDR": group.master_addr,
        "MASTER_PORT": group.master_port,
        "TORCHELASTIC_RUN_ID": job_id,
        "TORCHELASTIC_RESTART_COUNT": job.ledger.restarts,
        "TORCHELASTIC_MAX_RESTARTS": job.budget.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "ELAUNCH_RUN": f"{job.run:x}",
        "ELAUNCH_ROUND": job.round,
        "ELAUNCH_STORE": Endpoint(endpoints.for_workers(job.first_member.address), job.store_port),
        "ELAUNCH_LOCAL_ADDR": endpoints.for_workers(endpoints.address),
        **({"ELAUNCH_COORDINATOR": endpoints.embedded_coordinator} if endpoints.embedded_coordinator else {}),
        **({ROUND_KEY_VARIABLE: key.hex()} if key else {}),
    }
    return [
        {name: str(value) for name, value in shared.items()}
        | {
            "RANK": str(worker.global_rank),
            "WORLD_SIZE": str(worker.world_size),
            "LOCAL_RANK": str(worker.local_rank),
            "ROLE_RANK": str(worker.role_rank),
            "ROLE_WORLD_SIZE": str(worker.role_world_size),
        }
        for worker in group.workers
    ]
