"""Checks what .pth files and `sitecustomize` have done, since they run once for all of a template's workers."""

from __future__ import annotations

import sys

from ..process import resources, surroundings
from . import wire

_RANDOMNESS = (b"seed(", b"Random(", b"default_rng(")


def hazard(per_worker: set[bytes]) -> str:
    """Returns why this interpreter must not be forked, or nothing. No probe was watching, so it reads the source."""
    if opened := [target for fd, target in resources.descriptors() if fd > wire.AGENT_FD]:
        return resources.describe_open(opened)
    if len(resources.threads()) > 1:
        return "starts a thread"
    for name, module in list(sys.modules.items()):
        place = surroundings.place_of(getattr(module, "__spec__", None))
        if name.startswith("_elaunch") or (surroundings.is_standard(place) and name != "sitecustomize"):
            continue
        source = resources.read(place).replace(b"'", b'"')
        if named := [variable for variable in sorted(per_worker) if b'"%s"' % variable in source]:
            return f"imports {name}, which may read {named[0].decode()},"
        if any(call in source for call in _RANDOMNESS):
            return f"imports {name}, which may seed a random generator,"
    return ""
