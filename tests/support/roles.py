"""Job files, and what the workers of a job of roles tell."""

import json
import textwrap

from tests.support.agents import PRELUDE

# Each line that a worker tells also names its role and its unit.
ROLE_PRELUDE = (
    PRELUDE
    + """\
import functools
ROLE, UNIT = os.environ["ROLE_NAME"], os.environ["ELAUNCH_UNIT"]
tell = functools.partial(tell, role=ROLE, unit=UNIT)
"""
)


def job_file(lab, body="tell('up'); wait_for('done')", top="", **roles):
    """Writes a job whose roles all run this script, and returns its flag."""
    script, lines = lab.script(body, prelude=ROLE_PRELUDE), [textwrap.dedent(top)]
    for name, keys in roles.items():
        lines += [
            f"[roles.{name}]",
            *(f"{key} = {toml(value)}" for key, value in ({"script": script} | keys).items()),
        ]
    (lab.folder / "job.toml").write_text("\n".join(lines) + "\n")
    return "--job=job.toml"


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def actors(**keys):
    return {
        "nproc_per_node": 2,
        "restart": "worker",
        "service": True,
        "max_restarts": 5,
        "warm": "off",
    } | keys
