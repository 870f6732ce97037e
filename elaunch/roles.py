"""How workers find each other across roles and restarts: a store for the whole job, and published addresses."""

import os

from elaunch.auth import worker_key
from elaunch.endpoints import LOOPBACK, Endpoint, parse_endpoint
from elaunch.errors import ConfigError
from elaunch.store import Store, StoreTimeout
from elaunch.store.base import DEFAULT_TIMEOUT, Timeout, to_seconds
from elaunch.store.tcp import AgentStore
from elaunch.worker.folder import ALONE_VARIABLE, JOB_KEY_VARIABLE, JOB_STORE_VARIABLE, UNIT_VARIABLE

__all__ = ["job_store", "publish", "wait_for_address", "worker_name"]

# A key under this prefix is deleted once the worker that wrote it has ended. Its value begins with `as_owned`.
OWNED = "elaunch/owned/"
PUBLISHED = f"{OWNED}address/"


class JobStore(AgentStore):
    """A client of this node's copy of the job's store."""


def job_store(timeout: Timeout = DEFAULT_TIMEOUT) -> Store:
    """Connects to the store that all roles share. It outlasts their restarts, and the loss of any node."""
    if not (endpoint := os.environ.get(JOB_STORE_VARIABLE)):
        raise ConfigError(
            f"{JOB_STORE_VARIABLE} is not set, so this process is no worker. Start it with elaunch."
        )
    host, port, _ = parse_endpoint(endpoint)
    return JobStore(host, port, timeout=timeout, key=job_key())


def publish(name: str, address: str | int) -> str:
    """Makes an address known to all roles until this worker restarts, and returns it. A number is a port here."""
    if isinstance(address, int):
        address = str(Endpoint(os.environ.get("ELAUNCH_LOCAL_ADDR", LOOPBACK), address))
    if not isinstance(address, str):
        raise TypeError(f"an address is a str or a port number, not {type(address).__name__}")
    with job_store() as store:
        store.set(PUBLISHED + name, as_owned(address))
    return address


def wait_for_address(name: str, timeout: Timeout = DEFAULT_TIMEOUT) -> str:
    """Returns the address that is published under this name, once there is one."""
    with job_store(timeout) as store:
        try:
            return store.get(PUBLISHED + name).decode().split(" ", 2)[2]
        except StoreTimeout:
            known = sorted(
                key.removeprefix(PUBLISHED) for key in store.list_keys() if key.startswith(PUBLISHED)
            )
            others = f" These are published: {', '.join(known[:8])}." if known else ""
            raise StoreTimeout(
                f"nobody has published {name!r} within {to_seconds(timeout):g} s.{others}"
            ) from None


def worker_name() -> str:
    """Returns this worker's name, such as "actor:3". In a replica group, the group's number comes before the rank."""
    if "ROLE_NAME" not in os.environ:
        raise ConfigError(
            "ROLE_NAME is not set, so this process is no worker. Start it with elaunch, or give a name."
        )
    unit = os.environ.get(UNIT_VARIABLE) or os.environ["ROLE_NAME"]
    return unit if os.environ.get(ALONE_VARIABLE) else f"{unit}:{os.environ.get('ROLE_RANK', '0')}"


def job_key() -> bytes | None:
    """Returns the key for links between the workers of all roles, if the job has a secret."""
    key = os.environ.get(JOB_KEY_VARIABLE)
    return worker_key() if key is None else bytes.fromhex(key) or None


def as_owned(text: str = "") -> str:
    return " ".join((os.environ.get(UNIT_VARIABLE, "-"), os.environ.get("ELAUNCH_ROUND", "0"), text))


def owner_of(published: bytes) -> tuple[str, int]:
    """Returns the unit and the round that published this value."""
    unit, round, *_ = *published.decode(errors="replace").split(" ", 2), ""
    return unit, int(round) if round.isdecimal() and len(round) < 20 else 0
