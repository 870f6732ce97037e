"""Turns a seat into the ordinary job that its agent runs."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from elaunch.agent.checks import RELEASE_VARIABLE
from elaunch.agent.host import Unit
from elaunch.agent.options import parse_signals
from elaunch.agent.output.specs import own_logs_specs
from elaunch.auth import ROUND_KEY_VARIABLE, derive_key
from elaunch.endpoints import Endpoint
from elaunch.launcher.config import LaunchConfig
from elaunch.launcher.roles.definition import ADDRESS, DEVICE_VARIABLES, RolePlan
from elaunch.launcher.roles.folders import folders_of
from elaunch.launcher.roles.rules.records import Board, RoleSpec, Seat, Site, UnitState
from elaunch.launcher.roles.unit_messages import UnitOrder
from elaunch.rendezvous.conf import known_settings
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.worker.folder import (
    ALONE_VARIABLE,
    JOB_KEY_VARIABLE,
    JOB_STORE_VARIABLE,
    OTHER_UNITS_VARIABLE,
    UNIT_VARIABLE,
)

_OF_THE_JOB = ("rank", "is_host", "nnodes", "node_unit", "token_file")


@dataclass(frozen=True)
class Orders:
    """What all seats of this node have in common."""

    job: LaunchConfig
    plans: Mapping[str, RolePlan]
    devices: Sequence[Mapping[str, str]]  # for each GPU, the variables that select it
    settings: Settings
    run: str
    key: bytes | None
    address: str
    store: Endpoint
    log_dir: str | None
    default_checkpoint_dir: str
    serves_metrics: bool
    relays_metrics: bool

    def for_seat(self, board: Board, unit: UnitState, seat: Seat) -> UnitOrder:
        plan, spec = self.plans[unit.role], board.roles[unit.role].spec
        is_alone = spec.restart == "worker"

        def filled(text: str) -> str:
            text = ADDRESS.sub(lambda match: _address(board, match), text)
            return text.replace("${local_rank}", str(seat.index)) if is_alone else text

        local_socket = f"\0elaunch-unit/{os.urandom(8).hex()}"
        shares_budget = spec.has_many_units or spec.restart == "job"
        place = Unit(
            self.settings.job_id,
            unit.name,
            unit.index * is_alone,
            shares_budget,
            board.spec.may_restart,
            local_socket,
        )
        index = unit.index if spec.has_many_units else None
        folders = folders_of(plan.config, self.job, self.default_checkpoint_dir, index)
        variables = self._variables(board, unit, seat) | {k: filled(v) for k, v in plan.variables.items()}
        return UnitOrder(
            seat.id,
            place,
            self._config(board, unit, seat, folders.own),
            plan.entrypoint,
            [filled(word) for word in plan.args],
            unit.arguments if self.key else (False, []),  # Without a key, anyone could have written them.
            folders if unit.round < 0 and not unit.index else folders._replace(others=()),
            variables,
            unit.round + 1,
            unit.restarts,
            self.serves_metrics,
            self.relays_metrics,
        )

    def round_variables(self, board: Board, unit: UnitState, seat: Seat) -> dict[str, str] | None:
        """Returns what a round's workers get in place of their agent's values, or None if that is not known yet."""
        role = board.roles[unit.role]
        values: dict[str, object] = {
            "TORCHELASTIC_RUN_ID": self.settings.job_id,
            JOB_STORE_VARIABLE: self.store,
        }
        if role.spec.restart == "worker":
            if not (site := board.sites.get(unit.role)) or not site.ports:
                return None
            nodes = [each.node for other in role.active for each in other.seats]
            groups, key = list(dict.fromkeys([*nodes, seat.node])), self.site_key(site)
            values |= {
                "WORLD_SIZE": role.count,
                "ROLE_WORLD_SIZE": role.count,
                "LOCAL_RANK": 0 if self.plans[unit.role].config.virtual_local_rank else seat.index,
                "LOCAL_WORLD_SIZE": max(nodes.count(seat.node), seat.index + 1),
                "GROUP_RANK": groups.index(seat.node),
                "GROUP_WORLD_SIZE": len(groups),
                "MASTER_ADDR": site.address,
                "MASTER_PORT": site.ports.master,
                "ELAUNCH_STORE": Endpoint(site.address, site.ports.store),
                ROUND_KEY_VARIABLE: key.hex() if key else "",
            }
        return {name: str(value) for name, value in values.items()}

    def site_key(self, site: Site) -> bytes | None:
        return derive_key(self.key, "site", site.id) if self.key else None

    def _variables(self, board: Board, unit: UnitState, seat: Seat) -> dict[str, str]:
        role = board.roles[unit.role]
        spec, gpus = role.spec, seat.gpus
        variables = {
            JOB_KEY_VARIABLE: self.key.hex() if self.key else "",
            UNIT_VARIABLE: unit.name,
        }
        defaults = {}
        if len(board.roles) > 1 or spec.has_many_units:
            variables[OTHER_UNITS_VARIABLE] = "1"
        if len(board.units()) > 1 or spec.workers > 1:  # as torchrun does, or they would fight over the cores
            defaults["OMP_NUM_THREADS"] = "1"
        if spec.shares_gpus or spec.restart == "worker":  # The GPUs' memory is also that of others.
            defaults[RELEASE_VARIABLE] = "0"
        if spec.replicas:  # These are the names that torchft's programs read.
            variables |= {"REPLICA_GROUP_ID": str(unit.index), "NUM_REPLICA_GROUPS": str(role.count)}
        if spec.restart == "worker":
            variables[ALONE_VARIABLE] = "1"
            if gpus and self.plans[unit.role].config.virtual_local_rank:
                gpus = (gpus[seat.index % len(gpus)],)
        for name in DEVICE_VARIABLES:
            if self.devices and name in self.devices[0]:
                variables[name] = ",".join(self.devices[gpu][name] for gpu in gpus)
        return {name: value for name, value in defaults.items() if name not in os.environ} | variables

    def _config(self, board: Board, unit: UnitState, seat: Seat, folder: str) -> LaunchConfig:
        config, spec = self.plans[unit.role].config, board.roles[unit.role].spec
        is_alone, reads_stdin = spec.restart == "worker", unit is board.units()[0]
        signals = [signum.name for signum in parse_signals(config.signals_to_handle)]
        label = f"{unit.name}:" if spec.replicas else f"{unit.role}:"
        return replace(
            config,
            **self._rendezvous(board, spec, unit, seat),
            run_id=f"{self.settings.job_id[:200]}.{unit.name}",
            nproc_per_node=1 if is_alone else spec.workers,
            local_addr=self.address if board.spec.max_nodes > 1 else self.job.local_addr,
            logs_specs=replace(own_logs_specs(config.logs_specs), log_dir=self.log_dir),
            log_line_prefix_template=config.log_line_prefix_template or f"[{label}${{rank}}] ",
            checkpoint_dir=folder,
            stdin_rank=config.stdin_rank if reads_stdin else None,
            virtual_local_rank=config.virtual_local_rank and not is_alone,
            signals_to_handle=",".join(dict.fromkeys(["SIGTERM", *signals])),
            time_limit=None,
            metrics_port=None,
        )

    def _rendezvous(self, board: Board, spec: RoleSpec, unit: UnitState, seat: Seat) -> dict[str, Any]:
        conf = {
            key: value
            for key, value in known_settings(self.job.rdzv_configs).items()
            if key not in _OF_THE_JOB
        }
        size, backend, endpoint = spec.size, self.job.rdzv_backend, self.job.rdzv_endpoint
        if spec.restart == "worker" or size.max_nodes == 1:
            return {
                "min_nodes": 1,
                "max_nodes": 1,
                "rdzv_backend": "c10d",
                "rdzv_endpoint": "",
                "rdzv_configs": conf,
            }
        conf |= {"rank": seat.index, "node_unit": size.unit, "nnodes": size.allowed or None}
        if board.hosts_coordinator(spec):
            site = board.sites[unit.name]
            assert site.ports
            backend, endpoint = "c10d", str(Endpoint(site.address, site.ports.master))
            conf["is_host"] = site.node == seat.node
        else:
            conf["etcd_prefix"] = f"{self.settings.keys.root}roles/{self.run}-{unit.generation}"
        return {
            "min_nodes": size.min_nodes,
            "max_nodes": size.max_nodes,
            "rdzv_backend": backend,
            "rdzv_endpoint": endpoint,
            "rdzv_configs": conf,
        }


def _address(board: Board, match: re.Match[str]) -> str:
    site = board.site_of_role(match[1])
    assert site and site.ports
    # The address has come from another node, and may end up in a shell's command.
    endpoint = Endpoint(re.sub(r"[^\w.:%-]", "_", site.address), site.ports.service)
    return str({"address": endpoint, "host": endpoint.host, "port": endpoint.port}[match[2]])
