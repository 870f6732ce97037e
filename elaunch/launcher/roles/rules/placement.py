"""Gives the units their nodes, GPUs and sites. It never moves or stops a unit that has its seats.

Invariants:
- Two seats have the same GPU only if both of their roles share, or if they are lone workers of one role.
- A unit has at most one seat on a node, and all of its seats are of one generation.
"""

from collections import Counter

from elaunch.launcher.roles.rules.records import Board, NodeInfo, RoleSpec, RoleState, Seat, Site, UnitState

Offer = tuple[NodeInfo, tuple[int, ...]]  # a node, and the GPUs that a role would get there


def usable_nodes(board: Board) -> list[NodeInfo]:
    nodes = (node for node in board.nodes.values() if not node.leaving and node.absent_since_s is None)
    return sorted((node.info for node in nodes), key=lambda node: node.order)


def place(board: Board) -> None:
    """Seats what can be seated. The roles with the least choice go first."""

    def choice(role: RoleState) -> tuple[bool, bool, int, int]:
        spec = role.spec
        return not isinstance(spec.gpus, tuple), spec.shares_gpus, spec.size.max_nodes, -spec.size.min_nodes

    for role in sorted(board.roles.values(), key=choice):
        add_units(role)
        if role.spec.restart == "worker":
            _place_workers(board, role)
        else:
            for unit in role.active:
                if not (unit.ended or unit.resetting):
                    _place_group(board, role.spec, unit)


def add_units(role: RoleState) -> None:
    spec = role.spec
    for index in range(len(role.units), role.count):
        role.units.append(
            UnitState(f"{spec.name}:{index}" if spec.has_many_units else spec.name, spec.name, index)
        )


def open_sites(board: Board) -> list[str]:
    """Puts each site where its rank 0 is, and returns the keys of those that have moved."""
    moved = []
    for unit in board.units():
        seats = [seat for seat in unit.seats if not seat.stopping]
        if unit.ended or not seats or not (key := board.site_key(unit)):
            continue
        site = board.sites.get(key)
        is_first = unit.index == 0 or key == unit.name
        may_be_at = [seat.node for seat in unit.seats] if is_first else board.nodes
        if not site or site.node not in may_be_at:
            node = board.nodes[seats[0].node].info
            board.sites[key] = Site(board.new_id(), node.id, node.address)
            moved += [key] if site else []
    return moved


def _place_group(board: Board, spec: RoleSpec, unit: UnitState) -> None:
    if len(unit.seats) >= spec.size.fit(spec.size.max_nodes):
        return
    offers = _offers(board, spec, unit, {seat.node for seat in unit.seats})
    wanted = spec.size.fit(len(unit.seats) + len(offers)) - len(unit.seats)
    for node, gpus in _in_rank_order(board, unit, offers[: max(0, wanted)]):
        _seat(board, unit, node, _lowest_free({seat.index for seat in unit.seats}), gpus)


def _place_workers(board: Board, role: RoleState) -> None:
    """Fills the nodes that the role has or can get. Only a role that nobody has scaled grows with them."""
    spec, usable = role.spec, {node.id: node for node in usable_nodes(board)}
    seats: dict[str, list[Seat]] = {}
    for seat in (seat for unit in role.units for seat in unit.seats):
        seats.setdefault(seat.node, []).append(seat)
    room = [(usable[node], found[0].gpus) for node, found in seats.items() if node in usable]
    if len(seats) < spec.size.max_nodes:
        offers = _offers(board, spec, role.units[0], set(seats))
        has_run = any(unit.generation for unit in role.units)
        reach = min(len(seats) + len(offers), spec.size.max_nodes)
        wanted = (spec.size.fit(reach) or (reach if has_run else 0)) - len(seats)
        room += _in_rank_order(board, role.units[0], offers[: max(0, wanted)])
    if not room:
        return
    if not role.is_scaled and not any(unit.ended for unit in role.units):
        role.count = max(role.count, spec.workers * len(room))
        add_units(role)
    most = max(spec.workers, -(-role.count // len(room))) if role.is_scaled else spec.workers
    for unit in role.active:
        if unit.seats or unit.ended:
            continue
        free = [offer for offer in room if len(seats.get(offer[0].id, ())) < _most_at(spec, offer, most)]
        if not free:
            return
        node, gpus = min(free, key=lambda offer: len(seats.get(offer[0].id, ())) if role.is_scaled else 0)
        here = seats.setdefault(node.id, [])
        here.append(_seat(board, unit, node, _lowest_free({seat.index for seat in here}), gpus))


def _most_at(spec: RoleSpec, offer: Offer, most: int) -> int:
    """Returns how many lone workers a node takes. If each is to have a GPU, one more would find none at its place."""
    return spec.workers if spec.gpus is None and offer[1] else most


def _in_rank_order(board: Board, unit: UnitState, offers: list[Offer]) -> list[Offer]:
    """Ranks follow the order of the nodes, unless a site says where rank 0 was."""
    site = board.sites.get(board.site_key(unit) or "")
    return sorted(offers, key=lambda offer: (not site or site.node != offer[0].id, offer[0].order))


def _seat(board: Board, unit: UnitState, node: NodeInfo, index: int, gpus: tuple[int, ...]) -> Seat:
    if not unit.seats:
        unit.generation += 1
        if unit.amendment:
            (replaced, earlier), (replaces, words) = unit.arguments, unit.amendment
            unit.arguments = unit.amendment if replaces else (replaced, [*earlier, *words])
            unit.amendment = None
    unit.seats.append(seat := Seat(board.new_id(), node.id, index, gpus))
    return seat


def _offers(board: Board, spec: RoleSpec, unit: UnitState, taken: set[str]) -> list[Offer]:
    """Returns the other nodes that have the GPUs, the best first: the unit's site, and then the least busy."""
    nodes = [node for node in usable_nodes(board) if node.id not in taken]
    load: Counter[str] = Counter()
    holders: dict[str, list[tuple[RoleSpec, Seat]]] = {node.id: [] for node in nodes}
    for other, seat in board.seats() if nodes else ():
        holder = board.roles[other.role].spec
        load[seat.node] += 1 if holder.restart == "worker" else holder.workers
        holders.get(seat.node, []).append((holder, seat))
    site = board.sites.get(board.site_key(unit) or "")
    nodes.sort(key=lambda node: (not site or site.node != node.id, load[node.id]))
    offers = ((node, _free_gpus(spec, node, holders[node.id])) for node in nodes)
    return [(node, gpus) for node, gpus in offers if gpus is not None]


def _free_gpus(
    spec: RoleSpec, node: NodeInfo, holders: list[tuple[RoleSpec, Seat]]
) -> tuple[int, ...] | None:
    users = Counter(gpu for _, seat in holders for gpu in seat.gpus)
    barred = {
        gpu for holder, seat in holders for gpu in seat.gpus if not (spec.shares_gpus and holder.shares_gpus)
    }
    free = [gpu for gpu in range(node.gpus) if gpu not in barred]
    if isinstance(spec.gpus, tuple):
        return spec.gpus if set(spec.gpus) <= set(free) else None
    wanted = gpus_wanted(spec, node)
    return tuple(sorted(sorted(free, key=users.__getitem__)[:wanted])) if wanted <= len(free) else None


def gpus_wanted(spec: RoleSpec, node: NodeInfo) -> int:
    if spec.gpus is None:
        return min(spec.workers, node.gpus) if spec.shares_gpus or not node.gpus else spec.workers
    return len(spec.gpus) if isinstance(spec.gpus, tuple) else spec.gpus


def _lowest_free(taken: set[int]) -> int:
    return min(set(range(len(taken) + 1)) - taken)
