import builtins
import hashlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from types import SimpleNamespace

import pytest

from elaunch import ChildFailedError, ConfigError, LaunchConfig, elastic_launch
from elaunch.rendezvous import RendezvousTimeoutError, rendezvous_handler_registry
from tests.support.waiting import free_port


def config(**values):
    return LaunchConfig(**{"min_nodes": 1, "max_nodes": 1, "nproc_per_node": 2, "max_restarts": 0} | values)


@pytest.mark.parametrize("start_method", ["spawn", "fork", "forkserver"])
def test_a_closure_returns_values_by_rank(start_method):
    offset = 10

    def work(factor, label):
        return offset + factor * int(os.environ["RANK"]), label

    values = elastic_launch(config(start_method=start_method), work)(3, "shard ${local_rank}")
    assert values == {0: (10, "shard 0"), 1: (13, "shard 1")}


def test_a_command_gives_none_and_its_output_reaches_replaced_streams(capsys):
    assert elastic_launch(config(), "sh")("-c", "echo é$RANK; echo oops >&2") == {0: None, 1: None}
    out, err = capsys.readouterr()
    assert (sorted(out.split()), err) == (["é0", "é1"], "oops\noops\n")


@pytest.mark.slow
def test_two_nodes_from_two_threads_each_get_their_own_ranks():
    shared = config(min_nodes=2, max_nodes=2, rdzv_backend="c10d", rdzv_endpoint=f"127.0.0.1:{free_port()}")
    handler = signal.getsignal(signal.SIGTERM)
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(lambda _: elastic_launch(shared, lambda: int(os.environ["RANK"]))(), range(2))
        )
    assert sorted(results, key=min) == [{0: 0, 1: 1}, {2: 2, 3: 3}]
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.slow
def test_a_200_mb_result_arrives_whole():
    def work():
        data = os.urandom(1000) * 200_000
        return data, hashlib.sha256(data).digest()

    data, digest = elastic_launch(config(nproc_per_node=1), work)()[0]
    assert (len(data), hashlib.sha256(data).digest()) == (200_000_000, digest)


@pytest.mark.slow
def test_a_failure_is_retried_and_then_raised_with_its_traceback():
    def work(bad_rounds):
        if os.environ["RANK"] == "1" and int(os.environ["ELAUNCH_ROUND"]) < bad_rounds:
            raise KeyError("no such shard")
        return os.environ["TORCHELASTIC_RESTART_COUNT"]

    assert elastic_launch(config(max_restarts=1), work)(1) == {0: "1", 1: "1"}
    with pytest.raises(
        ChildFailedError, match=r"(?s)rank 1 exited with code 1.*in work.*no such shard"
    ) as caught:
        elastic_launch(config(max_restarts=1), work)(2)
    rank, failure = caught.value.get_first_failure()
    assert (rank, failure.local_rank, failure.exitcode) == (1, 1, 1)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("threading.Lock()", "cannot be sent back: TypeError"),
        ("os._exit(0)", "exited before its function returned"),
        ("type('Bad', (), {'__reduce__': lambda self: (int, ('x',))})()", "cannot be unpickled"),
    ],
)
def test_a_result_that_cannot_arrive_names_its_rank_and_spends_no_restart(tmp_path, ending, words):
    def work():
        (tmp_path / os.environ["ELAUNCH_ROUND"]).touch()
        return eval(ending, {"os": os, "threading": threading}) if os.environ["RANK"] == "1" else None

    with pytest.raises(ChildFailedError, match=f"rank 1 .*{words}"):
        elastic_launch(config(max_restarts=3), work)()
    assert os.listdir(tmp_path) == ["0"]


def test_a_result_whose_file_cannot_be_made_says_why():
    def work():
        real = builtins.open

        def refuse(path, *args, **kwargs):
            if str(path).endswith("/partial"):
                raise OSError("no room")
            return real(path, *args, **kwargs)

        builtins.open = refuse

    with pytest.raises(ChildFailedError, match="cannot be sent back: OSError: no room"):
        elastic_launch(config(nproc_per_node=1), work)()


def test_bad_input_and_time_outs_are_raised_in_the_caller():
    with pytest.raises(ConfigError, match="cannot be sent to the workers"):
        elastic_launch(config(), print)(threading.Lock())
    with pytest.raises(ConfigError, match="there is no program"):
        elastic_launch(config(), "no-such-program")()
    lonely = config(min_nodes=2, max_nodes=2, rdzv_endpoint=f"127.0.0.1:{free_port()}", rdzv_backend="c10d")
    lonely.rdzv_configs["join_timeout"] = 1
    with pytest.raises(RendezvousTimeoutError, match="gave up after 1 s"):
        elastic_launch(lonely, "true")()


def test_a_job_id_may_be_a_number_or_none_but_filters_come_in_a_list():
    launch = elastic_launch(config(nproc_per_node=1, run_id=4711), os.getenv)
    assert launch("TORCHELASTIC_RUN_ID") == {0: "4711"}
    assert config(run_id=None) == config()
    with pytest.raises(ConfigError, match=r"Give a list, such as \['loss'\]"):
        config(duplicate_stdout_filters="loss")


@pytest.mark.parametrize("name", [field.name for field in fields(LaunchConfig) if field.name != "run_id"])
def test_every_field_refuses_a_wrong_type_by_name(name):
    with pytest.raises(ConfigError, match=f"^{name} is "):
        config(**{name: object()})


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("rdzv_endpoint", None, "Give a string."),
        ("hang_timeout", "60", "Give a number or None."),
        ("fatal_exit_codes", 3, "Give a list, such as [3]."),
        ("preload", [os], "Give a list (each item a string)."),
        ("rdzv_configs", {1: 2}, "Give a dict (each key a string)."),
    ],
)
def test_a_wrong_type_that_is_set_later_is_named_too(name, value, advice):
    changed = config(fatal_exit_codes={3}, hang_timeout=60)
    setattr(changed, name, value)
    with pytest.raises(ConfigError, match=f"^{name} is .*{re.escape(advice)}$"):
        elastic_launch(changed, "true")()


def test_a_script_given_as_the_command_is_shown_how_to_run(tmp_path):
    (script := tmp_path / "train.py").touch()
    with pytest.raises(
        ConfigError, match=re.escape(f"elastic_launch(config, sys.executable)('{script}', ...)")
    ):
        elastic_launch(config(), str(script))()


def test_an_error_that_cannot_be_unpickled_still_arrives(monkeypatch):
    def broken_back_end(params):
        raise urllib.error.HTTPError("url", 503, "busy", None, None)

    monkeypatch.setitem(rendezvous_handler_registry._creators, "broken", broken_back_end)
    with pytest.raises(RuntimeError, match="HTTP Error 503"):
        elastic_launch(config(rdzv_backend="broken"), "true")()


def test_torchs_own_logs_specs_are_understood(tmp_path):
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

    elastic_launch(config(logs_specs=DefaultLogsSpecs(str(tmp_path), redirects={1: Std.OUT})), "echo")(
        "hello"
    )
    assert [(log.parent.name, log.read_text()) for log in tmp_path.rglob("std*.log")] == [
        ("rank_1", "hello\n")
    ]


def test_a_running_health_check_server_keeps_its_port_and_is_stopped_afterwards(monkeypatch):
    with socket.create_server(("127.0.0.1", free_port())) as listener:
        monkeypatch.setenv("TORCHELASTIC_HEALTH_CHECK_PORT", str(listener.getsockname()[1]))
        elastic_launch(config(), "true", SimpleNamespace(stop=listener.close))()
        assert listener.fileno() == -1


def test_the_callers_other_children_are_left_alone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        elastic_launch(config(), "true")()
        assert other.poll() is None
    assert other.returncode == 0


CALLER = """
import os, pickle, signal, time
from dataclasses import dataclass
from elaunch import LaunchConfig, elastic_launch

@dataclass
class Score:
    value: int

def save(*_):
    os.write(1, b"interrupted\\n")
    time.sleep(0.3)  # the work that a second, wrongly counted Ctrl-C would cut short
    os.write(1, b"saved\\n")
    os._exit(0)

def work(forever):
    signal.signal(signal.SIGINT, save)
    os.write(2, b"ready\\n")
    while forever:
        time.sleep(0.01)
    return pickle.loads(pickle.dumps(Score(7)))  # as torch.save does

launch = elastic_launch(LaunchConfig(1, 1, 1), work)
"""


def test_functions_and_classes_of_the_main_script_need_no_guard(lab):
    caller = lab.spawn(
        sys.executable, lab.script(CALLER + "print(launch(False) == {0: Score(7)})", prelude="")
    )
    assert (caller.wait(), caller.stdout) == (0, "True\n")


to_the_caller_or_its_group = pytest.mark.parametrize(
    "send", [os.kill, os.killpg], ids=["to the caller", "to its group, as a terminal does"]
)


@to_the_caller_or_its_group
def test_ctrl_c_reaches_the_workers_once_and_is_raised(lab, send):
    caller = lab.spawn(sys.executable, lab.script(CALLER + "launch(True)", prelude=""))
    caller.wait_said("ready")
    send(caller.pid, signal.SIGINT)
    assert caller.wait() == -signal.SIGINT
    assert caller.stdout == "interrupted\nsaved\n"
    assert caller.stderr.endswith("KeyboardInterrupt\n")


def caller_with_a_slow_child(lab):
    """The agent's interpreter pauses in its start-up, and the caller has more to send it than a socket holds."""
    pause = """
        import os, time
        os.write(2, b"importing\\n")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    lab.script(pause, "sitecustomize.py", prelude="")
    script = lab.script(CALLER + "os.environ['PYTHONPATH'] = '.'; launch(bytes(2**24))", prelude="")
    caller = lab.spawn(sys.executable, script)
    caller.wait_said("importing")
    return caller


@to_the_caller_or_its_group
def test_ctrl_c_while_the_agent_starts_is_raised_in_the_caller_alone(lab, send):
    caller = caller_with_a_slow_child(lab)
    send(caller.pid, signal.SIGINT)
    lab.touch("go")
    assert caller.wait() == -signal.SIGINT
    lab.wait_empty()
    assert caller.stderr.count("KeyboardInterrupt") == 1 and "Error" not in caller.stderr


def test_an_agent_whose_caller_died_while_it_started_ends_quietly(lab):
    caller = caller_with_a_slow_child(lab)
    caller.signal(signal.SIGKILL)
    caller.wait()
    lab.touch("go")
    lab.wait_empty()
    assert caller.stderr == "importing\n"


def test_the_callers_death_ends_the_job(lab):
    caller = lab.spawn(sys.executable, lab.script(CALLER + "launch(True)", prelude=""))
    caller.wait_said("ready")
    assert len(lab.survivors()) >= 4
    caller.signal(signal.SIGKILL)
    caller.wait()
    lab.wait_empty()
