import subprocess
from pathlib import Path

import pytest

from tests.support.agents import ELAUNCH

SCRIPT = """
eval "$(_ELAUNCH_COMPLETE=bash_source elaunch)"
compopt() { echo "$2"; }
COMP_WORDS=(elaunch "$@") COMP_CWORD=$#
_elaunch_completion elaunch
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        (["--nproc"], "--nproc-per-node"),
        (["--warm", "a"], "auto always"),
        (["--hostfile", ""], "default"),  # bash's own file names
        (["--log-dir", ""], "dirnames"),
        (["--nnodes", "2", "tr"], "default"),
    ],
)
def test_bash_completes(typed, offered):
    env = {"PATH": f"{Path(ELAUNCH).parent}:/usr/bin:/bin"}
    done = subprocess.run(["bash", "-c", SCRIPT, "-", *typed], env=env, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (offered, "")
