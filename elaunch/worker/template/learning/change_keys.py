"""The keys of an import's changes that are no variables, and the other words that a journal shares with the agent."""

from __future__ import annotations

import os

from ..hints import Changes

# Each of these is followed by a name.
STATE = b"=state "  # an attribute or a container, with its fingerprint
SETTING = b"=setting "
SEEDED = b"=seeded "
MODULE = b"=module "  # in sys.modules without having been imported from a package
BY_LIBRARY = b"=by a library "  # a variable, or the folder, that the user's code did not set itself

SIGNALS = b"=the signal handlers"
IMPORT_HOOK = b"=the import hooks"  # one of them is the user's
LOADER = b"=the module's loader"  # if it is not one of Python's own
RANK_READER = b"=a reader of the rank"  # a variable, and the module that read it during this import
CODE = b"=the user's code"  # a hash of what has been loaded

# What a warm worker did when the script reached an import otherwise than the list says.
STARTED_AGAIN, IMPORTED_AFRESH, KEPT, STUCK = "started again", "imported afresh", "kept", "stuck"


def names_under(prefix: bytes, changes: Changes) -> dict[str, bytes | None]:
    return {
        os.fsdecode(key[len(prefix) :]): value for key, value in changes.items() if key.startswith(prefix)
    }
