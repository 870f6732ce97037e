"""The variables that the agent sets for each worker or round. A template has none of them."""

from elaunch.agent import error_file
from elaunch.agent.host import Host
from elaunch.auth import ROUND_KEY_VARIABLE
from elaunch.worker import folder

NAMES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
    *("TORCHELASTIC_USE_AGENT_STORE", "ELAUNCH_ROUND", "ELAUNCH_STORE", "ELAUNCH_LOCAL_ADDR"),
    *("ELAUNCH_RUN", "ELAUNCH_COORDINATOR", ROUND_KEY_VARIABLE, folder.VARIABLE, error_file.VARIABLE),
    folder.JOB_STORE_VARIABLE,
)


def per_worker_names(host: Host) -> set[str]:
    return {*NAMES, *host.device_variables[0]}
