"""Reads the kernel's counters of the workers' TCP connections, as `ss --info` does."""

import contextlib
import socket
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from elaunch.agent.processes.condition import open_files

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP, _INFO, _ESTABLISHED = 4, 20, 0x301, 2, 1
_REQUEST = struct.Struct("=IHHII BBBxI48x")  # nlmsghdr and inet_diag_req_v2
_HEADER = struct.Struct("=IH10x")
_SOCKET = struct.Struct("=8x16s16s28xI")  # the two addresses and the inode, in inet_diag_msg
_ATTRIBUTE = struct.Struct("=HH")
_TCP_INFO = struct.Struct("=120xQ40xQQ")  # tcpi_bytes_acked, tcpi_busy_time and tcpi_rwnd_limited
_TIMEOUT_S = 2.0


class Connection(NamedTuple):
    source: str
    target: str
    sent_bytes: int
    busy_s: float  # with data on its way, apart from the time in which the receiver had no room


def connections_of(pids: Iterable[int]) -> dict[int, Connection]:
    """Returns the processes' connections to other hosts by inode, or none where the kernel does not tell."""
    inodes = {int(each[8:-1]) for pid in pids for each in open_files(pid) if each.startswith("socket:[")}
    found: dict[int, Connection] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError):
            found.update(_connections(family, inodes))
    return found


def traffic_between(before: Mapping[int, Connection], after: Mapping[int, Connection]) -> list[Connection]:
    """Returns what was sent meanwhile for each pair of addresses, with the time of their busiest connection."""
    pairs: dict[tuple[str, str], Connection] = {}
    for inode in before.keys() & after.keys():
        source, target, sent_bytes, busy_s = after[inode]
        known = pairs.get((source, target), Connection(source, target, 0, 0))
        pairs[source, target] = known._replace(
            sent_bytes=known.sent_bytes + sent_bytes - before[inode].sent_bytes,
            busy_s=max(known.busy_s, busy_s - before[inode].busy_s),
        )
    return list(pairs.values())


def _connections(family: int, inodes: Collection[int]) -> Iterator[tuple[int, Connection]]:
    for message in _dump(family):
        source, target, inode = _SOCKET.unpack_from(message)
        at = _SOCKET.size
        while inode in inodes and source != target and at < len(message):
            size, kind = _ATTRIBUTE.unpack_from(message, at)
            if kind == _INFO and size >= _ATTRIBUTE.size + _TCP_INFO.size:
                sent_bytes, busy_us, no_room_us = _TCP_INFO.unpack_from(message, at + _ATTRIBUTE.size)
                ends = _address(family, source), _address(family, target)
                yield inode, Connection(*ends, sent_bytes, (busy_us - no_room_us) / 1e6)
            at += _aligned(size)


def _dump(family: int) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_TIMEOUT_S)
        wanted = family, socket.IPPROTO_TCP, 1 << _INFO - 1, 1 << _ESTABLISHED
        kernel.send(_REQUEST.pack(_REQUEST.size, _BY_FAMILY, _DUMP, 1, 0, *wanted))
        while data := kernel.recv(2**16):
            at = 0
            while at < len(data):
                size, kind = _HEADER.unpack_from(data, at)
                if kind != _BY_FAMILY:  # It is the end, or an error.
                    return
                yield data[at + _HEADER.size : at + size]
                at += _aligned(size)


def _aligned(size: int) -> int:
    return max(4, (size + 3) & ~3)


def _address(family: int, packed: bytes) -> str:
    return socket.inet_ntop(family, packed[:4] if family == socket.AF_INET else packed).removeprefix(
        "::ffff:"
    )
