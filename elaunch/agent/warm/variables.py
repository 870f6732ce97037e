"""The variables that differ between a node's workers, or between its rounds. A template has none of them."""

from elaunch.agent.host import Host

PREFIXES = ("ELAUNCH_", "TORCHELASTIC_")
_NAMES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
)


def per_worker_names(host: Host) -> set[str]:
    """Besides those with one of the `PREFIXES`."""
    return {*_NAMES, *host.device_variables[0]}
