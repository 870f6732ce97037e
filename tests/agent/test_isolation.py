"""An observer or service that raises or never returns is named once, and the job goes on."""

import re
import sys

import pytest

LAUNCHER = """
    import asyncio, importlib, sys
    from elaunch.agent import isolation, local
    from elaunch.agent.declaration import Feature
    from elaunch.agent.observer import Observer
    from elaunch.agent.service import Service
    from elaunch.launcher.cli import main

    kind, hook, fault = sys.argv[1:4]
    del sys.argv[1:4]
    isolation.RESTART_PAUSE_S = 0

    def raises(*_):
        raise KeyError("planted")

    async def raises_later(*_):
        raises()

    async def hangs(*_):
        await asyncio.Event().wait()

    def starts_task(self, *_):
        self.scope.start(raises_later())

    members = {"title": "the planted part", "check_timeout_s": 0.1, "start_timeout_s": 0.1, hook: globals()[fault]}
    local.LocalElasticAgent._features += (Feature(lambda node: [type("Part", (globals()[kind],), members)]),)
    main()
"""
FAILS_ONCE = "tell('up'); RANK and time.sleep(100 * (ROUND == 0)); sys.exit(ROUND == 0)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "hook", "fault"),
    [
        ("Observer", "__init__", "raises"),
        ("Observer", "read", "raises"),
        ("Observer", "read", "starts_task"),
        ("Observer", "close", "raises_later"),
        ("Service", "open", "raises_later"),
        ("Service", "read", "raises"),
        ("Service", "round_started", "starts_task"),
        ("Service", "check_node", "hangs"),
        ("Service", "start_workers", "hangs"),
        ("Service", "before_stop", "raises_later"),
    ],
)
def test_a_failing_part_is_named_once_and_the_job_goes_on(lab, kind, hook, fault):
    launcher = lab.script(LAUNCHER, "launcher.py", prelude="")
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--warm=off", lab.script(FAILS_ONCE)]
    agent = lab.spawn(sys.executable, launcher, kind, hook, fault, *flags)
    assert agent.wait() == 0 and len(agent.told("up", round=1)) == 2
    assert len(re.findall("failed with (KeyError|TimeoutError)", agent.stderr)) == 1
    assert "Traceback" not in agent.stderr
