"""The released elaunch, unpacked from this repository's history."""

import io
import subprocess
import sys
import tarfile

from tests.support.agents import ROOT

RELEASE = "ab5715b"
# The release needs two calls that conda-forge's Pythons lack.
_ON_ANY_PYTHON = """
import ctypes, os, runpy
os.memfd_create = lambda name, flags=1: ctypes.CDLL(None).memfd_create(name.encode(), flags)
os.posix_spawn = lambda *arguments, setsid, spawn=os.posix_spawn, **options: spawn(*arguments, setpgroup=0, **options)
runpy.run_module("elaunch", run_name="__main__")
"""


def unpack_release(folder):
    """Returns the command that runs it."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, "elaunch"], capture_output=True, check=False
    )
    assert archive.returncode == 0, f"this test needs a clone with the commit {RELEASE}: {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder)
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-c", _ON_ANY_PYTHON]
