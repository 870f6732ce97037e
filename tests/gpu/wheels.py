"""Gathers the wheels that a bare CUDA image lacks, and unpacks them there. It needs only the standard library."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".gpu-wheels"
MAX_MIB = 48  # which leaves room for the source within 64 MiB

_WITH_NEEDS = ["transformers", "lightning-utilities"]
_WITHOUT_NEEDS = ["accelerate", "pytorch-lightning", "torchmetrics"]  # or pip would fetch torch
_PLATFORMS = [f"--platform=manylinux{each}_x86_64" for each in ("_2_28", "_2_27", "_2_17", "2014")]


def gather(version="3.12"):
    if not re.fullmatch(r"3\.\d+", version):
        sys.exit(f"{version!r} is no version of Python. Give that of the GPU machine, such as 3.12.")
    shutil.rmtree(FOLDER, ignore_errors=True)
    own = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", FOLDER]
    download += [f"--python-version={version}", *_PLATFORMS]
    for arguments in ([*own, *_WITH_NEEDS], ["--no-deps", *_WITHOUT_NEEDS]):
        if subprocess.run([*download, *arguments], check=False).returncode:
            shutil.rmtree(FOLDER, ignore_errors=True)
            sys.exit("pip could not fetch the wheels. Run this where PyPI can be reached.")
    for wheel in FOLDER.glob("numpy-*"):  # The machine's torch was tested with its own.
        wheel.unlink()
    (FOLDER / "python-version").write_text(version)
    mib = sum(wheel.stat().st_size for wheel in FOLDER.iterdir()) / 2**20
    print(
        f"{FOLDER.name} has {mib:.0f} MiB of wheels for Python {version} on x86-64. Copy it with the source."
    )
    if mib > MAX_MIB:
        sys.exit(f"That is over the limit of {MAX_MIB} MiB. Remove a package from {Path(__file__).name}.")


def unpack(site):
    version = "{}.{}".format(*sys.version_info)
    if (gathered := (FOLDER / "python-version").read_text()) != version:
        sys.exit(
            f"{FOLDER.name} is for Python {gathered}, and this is {version}. Gather again, or remove it."
        )
    for wheel in FOLDER.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)


if __name__ == "__main__":
    {"gather": gather, "unpack": unpack}[sys.argv[1]](*sys.argv[2:3])
