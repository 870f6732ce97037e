"""A feature is its folder and its lines in features.py, and costs a job that does not use it next to nothing."""

import re
import shutil
import sys

import pytest

from elaunch.agent.features import FEATURES
from tests.support.agents import ROOT

# Words that the two commands' help must have with the feature, and must not have without it.
TRACES = {
    "checkpoints": ["checkpoint", "74", "--resume-from", "rollback", "safetensors"],
    "checks": ["--health-check COMMAND"],
    "control": [],
    "flight_recorder": [],
    "hangs": ["--hang"],
    "job_store": [],
    "notifications": ["--on-event"],
    "preflight": ["preflight"],
    "reporting": ["--metrics-port", "--metrics-addr", "report"],
    "slowness": ["profile"],
    "torch_store": [],
    "warm": ["warm", "preload"],
}
OTHER_ENDS = {"control": "ctl", "reporting": "report"}  # These packages serve one feature, and go with it.

# One process prints both helps and then runs a job, which is quicker than three.
HELP_AND_JOB = """
    import importlib.util
    from elaunch.launcher import cli

    cli.command.main(["--help"], standalone_mode=False)
    if importlib.util.find_spec("elaunch.ctl"):
        import elaunch.ctl.cli, elaunch.ctl.render
        elaunch.ctl.cli.command.main(["--help"], standalone_mode=False)
    if importlib.util.find_spec("elaunch.report"):
        import elaunch.report.accounting, elaunch.report.page, elaunch.report.text
    cli.main()
"""


def help_after_a_job_with_a_restart(lab):
    launcher = lab.script(HELP_AND_JOB, "launcher.py", prelude="")
    script = lab.script("tell('up'); sys.exit(ROUND == 0)")
    agent = lab.spawn(sys.executable, launcher, "--max-restarts=1", "--log-dir=logs", script)
    assert agent.wait() == 0 and agent.told("up", round=1) and "failed with" not in agent.stderr, agent
    return agent.stdout.partition("TOLD")[0].lower()


def test_help_shows_what_every_feature_declares(lab):
    assert {feature.parts.__module__.rpartition(".")[2] for feature in FEATURES} == TRACES.keys()
    text = help_after_a_job_with_a_restart(lab)
    assert [word for words in TRACES.values() for word in words if word.lower() not in text] == []


@pytest.mark.parametrize("feature", TRACES)
def test_a_deleted_feature_leaves_a_working_launcher_and_no_trace(lab, feature):
    package = shutil.copytree(
        ROOT / "elaunch", lab.folder / "elaunch"
    )  # beside the launcher, so it comes first
    shutil.rmtree(package / "agent" / feature)
    if feature in OTHER_ENDS:
        shutil.rmtree(package / OTHER_ENDS[feature])
    listing = package / "agent/features.py"
    listing.write_text(re.sub(rf"(?m)^ +{feature}\b.*\n", "", listing.read_text()))
    text = help_after_a_job_with_a_restart(lab)
    assert "--nnodes" in text and ("drain" in text) == (feature != "control")
    assert [word for word in TRACES[feature] if word.lower() in text] == []


def imported_by(lab, *arguments):
    agent = lab.spawn(sys.executable, "-X", "importtime", *arguments)
    assert agent.wait() == 0
    return set(re.findall(r"\| +([\w.]+)\n", agent.stderr))


def of_features(modules, features):
    return {name for name in modules if re.match(rf"elaunch\.agent\.({'|'.join(features)})\.", name)}


def test_the_declarations_import_no_working_code(lab):
    modules = imported_by(lab, "-c", "import elaunch.agent.features")
    assert of_features(modules, TRACES) == {"elaunch.agent.checkpoints.status"}
    assert not modules & {"click", "rich"}


def test_a_plain_job_imports_nothing_of_the_features_that_it_did_not_ask_for(lab):
    modules = imported_by(lab, "-m", "elaunch", lab.script(""))
    assert of_features(modules, ["notifications", "preflight", "warm"]) == set()
    assert of_features(modules, ["checks"]) == {"elaunch.agent.checks.release"}
    assert of_features(modules, ["job_store"]) == {"elaunch.agent.job_store.service"}
    assert [name for name in modules if "roles" in name] == []


def test_a_workers_imports_load_nothing_of_the_agent(lab):
    assert "elaunch.agent" not in imported_by(lab, "-c", "import elaunch.worker")
