"""Holding, pausing, notifying and ending in time, as an operator does them."""

import http.server
import json
import re
import signal
import sys

import pytest

from elaunch.errors import ConfigError
from elaunch.parsing import parse_duration
from tests.support.agents import ROOT, UNTIL_DONE, etcd_flags
from tests.support.waiting import wait_until

RECORD = "--on-event=cat >> events"
STEPS = """
    from elaunch.worker import should_stop
    should_stop(); tell("up")
    while not should_stop():
        if os.path.exists("done"):
            sys.exit()
        time.sleep(0.01)
    tell("saved")
"""


def events_of(lab):
    path = lab.folder / "events"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def kinds_of(lab):
    return [event["event"] for event in events_of(lab)]


@pytest.mark.slow("embedded")
def test_a_typo_holds_the_job_early_and_resume_runs_the_edited_code(lab, ctl, rendezvous):
    script = lab.script("if RANK: trian('$(touch owned)')\n" + UNTIL_DONE)
    flags = ["--nnodes=2", "--max-restarts=50", "--hold-on-failure=1h", RECORD, *rendezvous, script]
    agents = [lab.start(*flags) for _ in range(2)]
    for agent in agents:
        agent.wait_said("(?s)would fail in round 2 .*NameError.*is held for up to 3600 s")
    status = ctl.status()
    assert status["standby"]["state"] == "held" and "NameError" in status["last_failure"]["summary"]
    assert "is held on 2 nodes until about" in ctl("status").stdout
    assert "is held" in ctl("restart", status=1).stderr
    lab.script(UNTIL_DONE)
    ctl("resume")
    assert [agent.wait_told("up", round=3)[0]["restarts"] for agent in agents] == [3, 3]
    assert ctl.status()["restarts_left"] == 50
    assert "neither held nor paused" in ctl("resume", status=1).stderr
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0, 0]
    assert kinds_of(lab) == ["restart", "restart", "hold", "verdict"]
    hold = events_of(lab)[2]
    assert (hold["version"], hold["round"], hold["status"], hold["root_cause"]["rank"]) == (1, 2, 1, 1)
    assert "NameError" in hold["root_cause"]["message"] and "$(touch owned)" in hold["root_cause"]["detail"]
    assert not (lab.folder / "owned").exists()


def test_rounds_that_make_progress_are_not_held_early(lab):
    script = lab.script("from elaunch.worker import heartbeat; heartbeat(); sys.exit(3 * (ROUND < 4))")
    lab.run("--max-restarts=4", "--hold-on-failure=100", "--warm=off", script)


@pytest.mark.parametrize("hold_s", [0.3, 1000])
def test_stop_or_the_deadline_ends_a_hold_with_the_failures_status(lab, ctl, hold_s):
    agent = lab.start(f"--hold-on-failure={hold_s}", "--log-dir=logs", lab.script("sys.exit(7)"))
    if hold_s > 1:
        agent.wait_said("would fail")
        ctl("stop")
    assert agent.wait() == 7 and agent.stderr.endswith("exited with code 7\n")
    result = json.loads(next(lab.folder.glob("logs/*/result.json")).read_text())
    assert (result["verdict"], result["restarts"], result["root_cause"]["exitcode"]) == ("failed", 0, 7)


@pytest.mark.slow
def test_a_pause_is_polite_and_outlasts_the_lead_which_is_reported_once(lab, ctl, etcd):
    flags = ["--nnodes=1:2", "--rdzv-conf=lease_ttl=3", RECORD, *etcd_flags(etcd), lab.script(STEPS)]
    lead = lab.start(*flags)
    lead.wait_told("up")
    other = lab.start(*flags)
    for agent in (lead, other):
        agent.wait_told("up", world=2)
    ctl("pause")
    for agent in (lead, other):
        agent.wait_told("saved", world=2)
        agent.wait_said("is paused")
    lead.signal_node(signal.SIGKILL)
    ctl.status(until=lambda status: len(status["spares"]) == 1)
    wait_until(lambda: "lost_node" in kinds_of(lab))
    ctl("resume")
    assert other.wait_told("up", world=1)[0]["restarts"] == 0
    third = lab.start(*flags)
    third.wait_told("up")
    other.signal_node(signal.SIGKILL)  # the lead again
    third.wait_told("up", world=1)
    ctl("stop")
    assert third.wait() == 143
    assert kinds_of(lab) == ["restart", "hold", "lost_node", "restart", "lost_node", "restart", "verdict"]


def test_a_hang_is_an_event_of_its_own(lab):
    lab.run("--hang-timeout=0.5", RECORD, lab.script(UNTIL_DONE), status=124)
    assert kinds_of(lab) == ["hang", "verdict"]


def test_a_crash_loop_does_not_flood(lab):
    lab.run("--max-restarts=20", RECORD, "--no-python", "sh", "-c", "kill -9 $$", status=137)
    assert kinds_of(lab) == ["restart"] * 5 + ["verdict"]
    assert events_of(lab)[-1]["skipped"] == 15


def test_a_slow_or_failing_command_harms_nothing(lab):
    command = (
        "--on-event=touch begun; until [ -e release ]; do sleep 0.02; done; echo no such channel; exit 9"
    )
    agent = lab.start("--max-restarts=2", command, lab.script(f"ROUND < 2 and sys.exit(3)\n{UNTIL_DONE}"))
    agent.wait_told("up", round=2)
    wait_until((lab.folder / "begun").exists)
    lab.touch("release"), lab.touch("done")
    assert agent.wait() == 0
    assert agent.stderr.count("the --on-event command exited with code 9:\nno such channel") == 1


@pytest.mark.parametrize("warm", ["off", "always"])
def test_restart_args_arrive_in_every_round_after_the_first(lab, warm):
    script = lab.script("tell('up', argv=sys.argv[1:]); ROUND < 2 and os.kill(os.getpid(), 9)")
    agent = lab.run(
        "--max-restarts=2", f"--warm={warm}", "--restart-args", "--resume 'a b'", script, "--lr=1"
    )
    assert [line["argv"] for line in agent.told("up")] == [["--lr=1"], *[["--lr=1", "--resume", "a b"]] * 2]


def test_a_time_limit_stops_every_node_politely_with_75(lab, rendezvous):
    flags = ["--nnodes=2", "--shutdown-timeout=60", *rendezvous, lab.script(STEPS)]
    agents = [lab.start("--time-limit=1h", *flags)]
    agents[0].wait_said("waiting")
    agents.append(lab.start("--time-limit=1m4s", *flags))
    for agent in agents:
        assert agent.wait() == 75 and "reached its --time-limit" in agent.stderr
        assert len(agent.told("saved")) == len(agent.told("up")) <= 1  # a busy machine may not get so far


def test_the_same_settings_work_from_launch_config(lab):
    program = """
        import sys
        from elaunch import ChildFailedError, LaunchConfig, elastic_launch
        config = LaunchConfig(1, 1, 1, rdzv_backend="c10d", max_restarts=1, time_limit=1000)
        config.hold_on_failure, config.on_event, config.restart_args = 0.1, "cat >> events", "5"
        try:
            elastic_launch(config, "sh")("-c", "exit ${1:-4}", "sh")
        except ChildFailedError as error:
            sys.exit(error.get_first_failure()[1].exitcode)
    """
    assert lab.spawn(sys.executable, lab.script(program, prelude="")).wait() == 5
    assert kinds_of(lab) == ["restart", "hold", "verdict"]


@pytest.mark.parametrize(
    "text", ["3h50m", "03:50:00", "13800", " 3H 50M ", "0-3:50:0", "230 min", "3.5h20m0s"]
)
def test_durations_as_people_type_them(text):
    assert parse_duration(text, "--time-limit") == 13800


@pytest.mark.parametrize("text", ["", "3:50", "3h50", "1 30", "-5", "nan", "1:99:00", "9" * 5000])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(ConfigError, match=r"--time-limit is .* such as 3h50m"):
        parse_duration(text, "--time-limit")


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--time-limit=30", "includes the --shutdown-timeout"), ("--restart-args='a", "no closing quotation")],
)
def test_settings_that_cannot_work_get_one_line(lab, flag, message):
    assert re.fullmatch(f"elaunch: .*{message}.*\n", lab.run(flag, lab.script(""), status=2).stderr)


def test_the_example_posts_to_a_webhook(lab):
    posted = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        env = {"WEBHOOK_URL": f"http://127.0.0.1:{server.server_port}/", "no_proxy": "*"}
        command = f"--on-event={sys.executable} {ROOT}/examples/notify.py"
        agent = lab.start(command, lab.script("raise KeyError('<!channel>')"), env=env)
        server.timeout = 60
        server.handle_request()
    assert agent.wait() == 1 and posted[0].endswith("KeyError: '&lt;!channel&gt;'")
