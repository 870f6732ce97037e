"""The hosts of --hosts and of a host file, in the forms of Open MPI, MPICH and DeepSpeed."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from elaunch.endpoints import is_address
from elaunch.errors import ConfigError
from elaunch.files import read_text
from elaunch.launcher.hostlist import expand_hosts, split_hosts
from elaunch.rendezvous.conf import MAX_NODES

MAX_SLOTS = 1024
MAX_FILE_CHARACTERS = 1 << 20
MAX_ENTRY_CHARACTERS = 4096

_ENTRY = re.compile(
    r"(?P<user>\w[\w.@\\-]*@)?(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>\w[\w.-]{0,252}))(?::(?P<slots>\d+))?",
    re.ASCII,
)
_SETTING = re.compile(r"(?:(?P<key>slots?|cpus?|count|max[-_]slots)=)?(?P<number>[0-9]+)", re.IGNORECASE)
_FORM = "Write HOST, HOST:N or HOST slots=N, and start a comment with #."


class SshHost(NamedTuple):
    name: str  # as ssh takes it
    slots: int | None = None


def parse_hosts(text: str) -> list[SshHost]:
    return _merged((host for entry in _words(text) for host in _hosts_of(entry, "--hosts")), "--hosts")


def read_hostfile(path: str) -> list[SshHost]:
    lines = enumerate(read_text(path, "host file", MAX_FILE_CHARACTERS).splitlines(), 1)
    return _merged((host for n, line in lines for host in _hosts_of_line(line, f"line {n} of {path}")), path)


def _words(text: str) -> list[str]:
    return split_hosts(re.sub("[\"']", "", text))


def _hosts_of_line(line: str, where: str) -> Iterator[SshHost]:
    line = line.partition("#")[0].strip()
    if len(line) > MAX_ENTRY_CHARACTERS:
        raise ConfigError(f"{where} is too long. Put one host on each line.")
    words = _words("=".join(part.strip() for part in line.split("=")))
    if not words:
        return
    counts: dict[bool, int] = {}  # by whether it is only an upper limit
    for word in words[1:]:
        setting = _SETTING.fullmatch(word)
        is_limit = word.lower().startswith("max")
        if not setting or is_limit in counts:
            raise ConfigError(f"{where} has {word[:80]!r} after the host. {_FORM}")
        counts[is_limit] = _slots(setting["number"], where)
    for host in _hosts_of(words[0], where):
        if host.slots and False in counts:
            raise ConfigError(f"{where} gives the slots twice. {_FORM} An ssh port belongs in ~/.ssh/config.")
        yield SshHost(host.name, host.slots or counts.get(False) or counts.get(True))


def _hosts_of(entry: str, where: str) -> Iterator[SshHost]:
    for text in expand_hosts(entry):
        match = _ENTRY.fullmatch(f"[{text}]" if ":" in text and is_address(text) else text)
        if not match or (match["name"] or "").isdecimal():
            raise ConfigError(f"{where} has {text[:80]!r}, which is not a host. {_FORM}")
        name = (match["user"] or "") + (match["ipv6"] or match["name"])
        yield SshHost(name, _slots(match["slots"], where) if match["slots"] else None)


def _slots(digits: str, where: str) -> int:
    if len(digits) > 9 or not 1 <= int(digits) <= MAX_SLOTS:
        raise ConfigError(
            f"{where} gives a host {digits[:20]} slots. Give 1 to {MAX_SLOTS} workers; "
            "an ssh port belongs in ~/.ssh/config."
        )
    return int(digits)


def _merged(hosts: Iterable[SshHost], source: str) -> list[SshHost]:
    """Adds up the slots of a host that is named again, as MPI does. PBS writes its node files that way."""
    merged: dict[str, SshHost] = {}
    for count, host in enumerate(hosts, 1):
        if earlier := merged.get(host.name.lower()):
            host = SshHost(earlier.name, _slots(str((earlier.slots or 1) + (host.slots or 1)), source))
        merged[host.name.lower()] = host
        if len(merged) > MAX_NODES or count > 16 * MAX_NODES:
            raise ConfigError(f"{source} names too many hosts. Give up to {MAX_NODES}.")
    if not merged:
        raise ConfigError(f"{source} names no host. {_FORM}")
    return list(merged.values())
