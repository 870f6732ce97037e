"""The main job with other releases of torch, whose private hooks warm starts use. Run bin/test-package torch."""

import subprocess
import sys

import pytest

from tests.support.agents import ROOT
from tests.support.main_job import run_main_job

pytestmark = [pytest.mark.optin, pytest.mark.timeout(3600)]

RELEASES = {"older": "torch==2.4.1", "newest": "torch"}  # 2.4 has wheels up to Python 3.12


@pytest.fixture(scope="module", params=RELEASES)
def programs(request):
    """The environment is kept, since it takes gigabytes."""
    folder = ROOT / f".venv/torch-{request.param}"
    if not (folder / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--upgrade", "--config-settings=editable_mode=compat"]
    subprocess.run([*pip, RELEASES[request.param], "--editable", ROOT], check=True)
    return folder / "bin"


def test_the_main_job(lab, etcd, programs):
    run_main_job(lab, etcd, programs / "elaunch")
