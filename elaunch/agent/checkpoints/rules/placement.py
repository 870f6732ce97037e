"""Which nodes keep the copies of a node's shares."""

from collections.abc import Sequence


def partners(hosts: Sequence[str], node: int, copies: int) -> list[int]:
    """Return the nodes that keep this node's copies. `hosts` has each node's host, and `copies` counts its own.

    Hosts copy within groups of that size, since two failures are less likely to hit one pair than two neighbours of a
    ring. Nodes that share a host copy to each other only when there are too few hosts.
    """
    by_host: dict[object, list[int]] = {}
    one_host = len(set(hosts)) == 1
    for number, host in enumerate(hosts):
        by_host.setdefault(number if one_host else host, []).append(number)
    units = list(by_host.values())
    own = next(index for index, unit in enumerate(units) if node in unit)
    groups = max(1, len(units) // copies)
    first = min(own // copies, groups - 1) * copies
    group = units[first:] if first == (groups - 1) * copies else units[first : first + copies]
    place, index_on_host = own - first, units[own].index(node)
    chosen = [unit[index_on_host % len(unit)] for unit in group[place + 1 :] + group[:place]]
    rest = (other % len(hosts) for other in range(node + 1, node + len(hosts)))
    if len(chosen) < copies - 1:
        chosen += [other for other in rest if other not in chosen]
    return chosen[: copies - 1]
