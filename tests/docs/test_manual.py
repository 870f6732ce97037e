"""The manual's examples run, and its references are whole."""

import dataclasses
import importlib
import re
import sys
from xml.etree import ElementTree

import click
import pytest

from elaunch import LaunchConfig
from elaunch.launcher.cli import command
from elaunch.rendezvous import conf
from tests.support.agents import ROOT

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
EXAMPLES = {
    f"{path.stem}-{number}": code
    for path, text in PAGES.items()
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE), 1)
}
PUBLIC = [
    "",
    ".rendezvous",
    ".worker",
    ".roles",
    ".checkpoint",
    ".training",
    ".store",
    ".collectives",
    ".rpc",
    ".rpc.autograd",
    ".rpc.optim",
    ".rpc.nn",
    ".metrics",
    ".metrics.events",
]


def marks_of(code):
    return [pytest.mark.optin] if "import jax" in code else [pytest.mark.slow] * ("import torch" in code)


@pytest.mark.slow("training", "api-", "rpc-2", "rpc-3")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=marks_of(code)) for name, code in EXAMPLES.items()],
)
def test_python_examples_run(lab, name):
    script = lab.script(EXAMPLES[name], prelude="")
    launches = re.search("elastic_launch|LocalElasticAgent", EXAMPLES[name])
    agent = lab.spawn(sys.executable, script) if launches else lab.start("--nproc-per-node=2", script)
    assert agent.wait() == 0


def test_the_readmes_job_crashes_and_recovers_as_its_picture_shows(lab):
    def lines(picture):
        texts = ElementTree.parse(picture).iterfind(".//{*}text")
        return [" ".join(text.text.split()) for text in texts if text.text]

    def workers_lines(picture):
        return [line for line in lines(picture) if re.match(r"step \d|rank 3 crashes|resuming|done:", line)]

    shown, drawn = ROOT / "docs/recovery.svg", lab.folder / "drawn.svg"
    # A busy machine may be late with its template.
    assert lab.spawn(sys.executable, ROOT / "docs/picture.py", drawn, env={"PET_WARM": "always"}).wait() == 0
    assert len(workers_lines(shown)) == 9 and workers_lines(drawn) == workers_lines(shown)
    command_line = re.search(r"^bin/elaunch .*", PAGES[ROOT / "README.md"], re.MULTILINE)[0]
    assert f"$ {command_line}" in lines(shown) and f"$ {command_line}" in lines(drawn)


def test_commands_in_the_manual_use_flags_that_exist():
    known = {name for param in command.params for name in param.opts}
    text = "\n".join(PAGES.values()).replace("\\\n", " ")
    lines = re.findall(r"(?:^|[\s`/])elaunch ((?:--\S+ +(?:[^-\s]\S* +)??)+)\S+\.py", text, re.MULTILINE)
    used = {flag.replace("_", "-") for line in lines for flag in re.findall(r"(?<!\S)--[\w-]+", line)}
    assert len(used) > 5 and used <= known


def test_the_command_reference_is_the_commands_own_help():
    context = click.Context(command, info_name="elaunch", terminal_width=110, **command.context_settings)
    page = PAGES[ROOT / "docs/reference/command.md"]
    assert " ".join(command.get_help(context).split()) in " ".join(page.split())
    assert not [key for key in (*conf._KEYS, *conf._ALIASES) if f"`{key}`" not in page]


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", "\n".join(PAGES.values())))
    names = {field.name for field in dataclasses.fields(LaunchConfig)}
    for package in PUBLIC:
        module = importlib.import_module(f"elaunch{package}")
        assert all(hasattr(module, name) for name in module.__all__)
        names.update(module.__all__)
    assert names - words == set()
