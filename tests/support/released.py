"""The released elaunch, unpacked from this repository's history."""

import io
import subprocess
import sys
import tarfile

from tests.support.agents import ROOT

RELEASE = "1ea4530"


def unpack_release(folder):
    """Returns the command that runs it."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, "elaunch"], capture_output=True, check=False
    )
    assert archive.returncode == 0, f"this test needs a clone with the commit {RELEASE}: {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder)
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-m", "elaunch"]
