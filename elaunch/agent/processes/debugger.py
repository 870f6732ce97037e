"""Lets debugpy follow the agent into its workers, as it follows torchrun.

debugpy's engine, pydevd, rewrites the command of each Python that a debugged process starts. It cannot see what the
keeper starts, so the agent has it rewrite those commands beforehand.
"""

import os
import sys

_PATCHES = "_pydev_bundle.pydev_monkey"


def follows_children() -> bool:
    """Returns whether a debugger follows this process's children. An editor's `subProcess: false` stops that."""
    # pydevd's stand-in for `os.execv` has this name only if it does.
    return _PATCHES in sys.modules and os.execv.__name__ == "new_execv"


def with_debugger(command: list[str]) -> list[str]:
    """Returns the command as the debugger would run it. One that does not run Python stays as it is."""
    return list(sys.modules[_PATCHES].patch_args(command)) if follows_children() else command
