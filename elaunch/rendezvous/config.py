"""From a back end's name, an endpoint and its settings to all that a node needs to join."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from elaunch.auth import derive_key, read_secret_file
from elaunch.endpoints import (
    ETCD_PORT,
    LOOPBACK,
    Endpoint,
    is_address,
    is_loopback,
    parse_endpoint,
    parse_endpoints,
)
from elaunch.errors import ConfigError
from elaunch.parsing import quoted, warn
from elaunch.rendezvous.conf import MAX_NODES, Conf, parse_ports
from elaunch.rendezvous.coordinators.contract import Coordinator
from elaunch.rendezvous.coordinators.embedded import EmbeddedCoordinator
from elaunch.rendezvous.handler import RendezvousParameters
from elaunch.rendezvous.protocol.records import Size
from elaunch.rendezvous.protocol.settings import Settings, default_lease_ttl_s

BACKENDS = ("static", "c10d", "etcd", "etcd-v2")
PASSWORD_VARIABLE = "ELAUNCH_ETCD_PASSWORD"
UNNAMED_JOB = "none"
MAX_NAME_LENGTH = 256

_C10D_PORT = 29400

Opener = Callable[[bytes | None, Callable[[str], None]], Coordinator]
_Parsed = TypeVar("_Parsed")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    opener: Opener
    ports: range
    local_addr: str | None
    secret: bytes | None = field(repr=False)

    def open_coordinator(self, say: Callable[[str], None]) -> Coordinator:
        return self.opener(self.secret, say)

    def with_settings(self, **settings: Any) -> "Plan":
        return replace(self, settings=replace(self.settings, **settings))

    def with_secret(self, secret: bytes) -> "Plan":
        return replace(self.with_settings(token_mark=_mark(secret, self.settings.job_id)), secret=secret)


def make_plan(params: RendezvousParameters, secret: bytes | None = None, *, movable: bool = True) -> Plan:
    """Checks the parameters and makes a plan of them. `secret` is for a caller that has read it already."""
    conf, backend = Conf(params), params.backend.strip().lower()
    size = _size_of(params, conf)
    node_rank = conf.whole("rank", 0, (size.max_nodes if size.min_nodes == size.max_nodes else MAX_NODES) - 1)
    local_addr = params.local_addr
    job_id, secret = params.run_id.strip(), secret or conf.secret()
    name = conf.text("node_name") or socket.gethostname()
    check_name("--rdzv-id", job_id)
    check_name("--node-name", name)
    on_etcd = backend.startswith("etcd") and bool(params.endpoint.strip())
    movable = movable and not on_etcd and size.max_nodes > 1
    if on_etcd:
        if not job_id:
            raise ConfigError("a job on etcd needs a name that its nodes share. Give --rdzv-id.")
        endpoints = _endpoint_flag(parse_endpoints, params.endpoint, ETCD_PORT)
        where, opener = f"etcd at {','.join(map(str, endpoints))}", _etcd(endpoints, conf)
    else:
        default_port = None if backend == "static" and params.endpoint else _C10D_PORT
        endpoint = _endpoint_flag(parse_endpoint, params.endpoint, default_port)
        is_host = conf.switch("is_host")
        # No other node can mean to join such a job, so it must not meet another job by accident.
        alone = size.max_nodes == 1 and (backend == "static" or not (job_id and params.endpoint))
        if alone or (size.min_nodes == 1 and not endpoint.port):
            endpoint, is_host, movable = Endpoint(LOOPBACK, 0), True, False
            job_id, secret = job_id or os.urandom(4).hex(), secret or os.urandom(32)
        elif not endpoint.port:
            raise ConfigError(
                "other nodes cannot find a coordinator on port 0. Give --rdzv-endpoint a fixed port."
            )
        elif backend == "static" and node_rank is not None:
            is_host = _hosts_static_job(is_host, node_rank)
        if backend == "static" and local_addr and not _is_reachable(local_addr, endpoint):
            warn(f"--local-addr is {quoted(local_addr)}, which no other node can reach, so it is ignored")
            local_addr = None
        job_id = job_id or UNNAMED_JOB
        where, opener = f"the coordinator at {endpoint}", _embedded(endpoint, is_host)
    defaults = Settings(job_id, size, where)
    settings = Settings(
        job_id,
        size,
        where,
        embedded=not on_etcd,
        movable=movable,
        token_mark=_mark(secret, job_id),
        name=name,
        node_rank=node_rank,
        node_rank_is_required=backend == "static",  # under the others, torchrun ignores it
        prefix=conf.text("etcd_prefix") or defaults.prefix,
        lease_ttl_s=conf.lease_ttl_s(default_lease_ttl_s(size.max_nodes)),
        join_timeout_s=conf.seconds("join_timeout", defaults.join_timeout_s),
        quiet_window_s=conf.seconds("quiet_window", defaults.quiet_window_s),
        last_call_timeout_s=conf.seconds("last_call_timeout", defaults.last_call_timeout_s),
        takeover_delay_s=conf.seconds("takeover_delay", defaults.takeover_delay_s),
        cool_down_s=conf.seconds("cool_down", defaults.cool_down_s),
    )
    if movable:
        if not is_loopback(endpoint.host) and endpoint.host not in ("0.0.0.0", "::"):
            settings = replace(
                settings, endpoint=str(endpoint), endpoint_is_name=not is_address(endpoint.host)
            )
        opener = _moving(endpoint, is_host, settings)
    return Plan(settings, opener, parse_ports(conf.text("ports")), local_addr, secret)


def _mark(secret: bytes | None, job_id: str) -> str:
    return derive_key(secret, "mark", job_id)[:3].hex() if secret else ""


def _size_of(params: RendezvousParameters, conf: Conf) -> Size:
    size = Size(params.min_nodes, params.max_nodes, conf.whole("node_unit", 1, MAX_NODES) or 1, conf.sizes())
    if size.allowed and (size.allowed[0], size.allowed[-1]) != (size.min_nodes, size.max_nodes):
        raise ConfigError(
            f"the list of sizes runs from {size.allowed[0]} to {size.allowed[-1]}, but the job takes "
            f"{size.min_nodes} to {size.max_nodes} nodes. Make them agree."
        )
    if any(nodes % size.unit for nodes in size.allowed):
        raise ConfigError(f"{size} lists a size that is no multiple of {size.unit}. Leave --node-unit out.")
    if not size.fit(size.max_nodes):
        raise ConfigError(f"no size fits {size}. Widen --nnodes to hold a multiple of {size.unit}.")
    return size


def check_name(flag: str, name: str) -> None:
    """Raises `ConfigError` unless the name is fit to go into records."""
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():  # which also finds bytes that were not UTF-8
        raise ConfigError(f"{flag} is {name[:40]!r}. Give up to {MAX_NAME_LENGTH} printable characters.")


def _endpoint_flag(
    parse: Callable[[str, int | None], _Parsed], text: str, default_port: int | None
) -> _Parsed:
    try:
        return parse(text, default_port)
    except ConfigError as error:
        raise ConfigError(f"--rdzv-endpoint: {error}") from None


def _hosts_static_job(is_host: bool | None, node_rank: int) -> bool | None:
    if is_host is False and node_rank == 0:  # under torchrun it would host all the same
        warn(
            "is_host in --rdzv-conf is false for --node-rank 0, which still hosts if the endpoint is its own"
        )
        return None
    return node_rank == 0 if is_host is None else is_host


def _is_reachable(host: str, coordinator: Endpoint) -> bool:
    """Guesses whether others can reach the host, which may be anything: in a static job torchrun never uses it."""
    try:
        socket.getaddrinfo(host, 0)
        if is_loopback(host):
            return any(is_loopback(str(found[4][0])) for found in socket.getaddrinfo(coordinator.host, 0))
    except (OSError, UnicodeError):
        return False
    return True


def _embedded(endpoint: Endpoint, is_host: bool | None) -> Opener:
    return lambda secret, say: EmbeddedCoordinator(endpoint, secret, is_host, say)


def _moving(endpoint: Endpoint, is_host: bool | None, settings: Settings) -> Opener:
    from elaunch.rendezvous.moving import MovingCoordinator  # One node never needs it.

    return lambda secret, say: MovingCoordinator(endpoint, secret, is_host, say, settings)


def _etcd(endpoints: list[Endpoint], conf: Conf) -> Opener:
    from elaunch.etcd.gateway import Credentials  # most jobs never need these
    from elaunch.rendezvous.coordinators.etcd import EtcdCoordinator

    ca_cert, cert, key = (conf.text(name) for name in ("ca_cert", "ssl_cert", "ssl_cert_key"))
    protocol = (conf.text("protocol") or ("https" if ca_cert or cert else "http")).lower()
    if protocol not in ("http", "https"):
        raise ConfigError(f"protocol in --rdzv-conf is {protocol!r}. Give http or https.")
    user, password_file = conf.text("user"), conf.text("password_file")
    password = (
        read_secret_file(password_file, "password")
        if password_file
        else os.environ.get(PASSWORD_VARIABLE, "")
    )
    if user and not password:
        raise ConfigError(
            f"the etcd user {user} has no password. Set {PASSWORD_VARIABLE}, or password_file in --rdzv-conf."
        )
    credentials = Credentials(protocol == "https", ca_cert, cert, key, user, password)
    if not conf.text("protocol"):
        credentials.check_password_is_safe(endpoints)
    return lambda secret, _: EtcdCoordinator(endpoints, credentials, secret)
