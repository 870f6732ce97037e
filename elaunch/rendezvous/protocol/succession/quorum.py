"""When some voters may act for all."""

from collections.abc import Container, Iterable

from elaunch.rendezvous.protocol.succession.messages import Voters


def is_quorum(electorates: Iterable[Voters], agreeing: Container[str], ended: Container[str]) -> bool:
    """Returns whether, in each electorate, the silent voters cannot be a quorum of their own.

    Voters that have provably ended count on neither side. A tie goes to the side of the first voter that is left,
    which is the host while it lives.
    """
    for voters in electorates:
        left = [member.id for member in voters if member.id not in ended]
        lead = sum(1 if id in agreeing else -1 for id in left)
        if lead < 0 or (lead == 0 and left and left[0] not in agreeing):
            return False
    return True


def sole_rivals(electorates: Iterable[Voters], agreeing: Container[str], ended: Container[str]) -> set[str]:
    """Returns the silent voters of those electorates in which only two are left."""
    remainders = ([member.id for member in voters if member.id not in ended] for voters in electorates)
    return {id for left in remainders if len(left) == 2 for id in left if id not in agreeing}
