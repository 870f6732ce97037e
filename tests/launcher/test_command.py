import json
import os
import signal
import socket
import sys

import pytest

from elaunch.auth import load_secret
from elaunch.errors import ConfigError
from elaunch.launcher.cli import command
from elaunch.launcher.translate import config_of
from elaunch.launcher.unused import unused_flags

SHOW = "tell('up', argv=sys.argv, env=dict(os.environ), name=__name__, exe=sys.executable, path=sys.path[0])"


def parse(*arguments):
    flags = command.make_context("elaunch", [*arguments, "script.py"]).params
    return config_of(flags)


def test_every_torchrun_flag_is_known_in_each_of_its_spellings():
    from torch.distributed.run import get_args_parser

    ours = {name for param in command.params for name in param.opts} | {"-h", "--help"}
    theirs = {name for action in get_args_parser()._actions for name in action.option_strings}
    assert len(theirs) > 40
    assert {name.replace("_", "-") for name in theirs} <= ours


def test_flags_beat_variables_which_beat_defaults(monkeypatch):
    assert parse().max_restarts == 0
    monkeypatch.setenv("PET_MAX_RESTARTS", "4")
    monkeypatch.setenv("PET_VIRTUAL_LOCAL_RANK", "True")
    assert (parse().max_restarts, parse().virtual_local_rank) == (4, True)
    assert parse("--max_restarts=7").max_restarts == parse("--max-restarts", "7").max_restarts == 7


def test_torchruns_flags_may_be_abbreviated_but_the_scripts_stay():
    context = command.make_context("elaunch", ["--nnode=2", "--max_r", "5", "script.py", "--nnode"])
    assert (context.params["nnodes"], context.params["max_restarts"], context.params["args"]) == (
        "2",
        5,
        ("--nnode",),
    )


@pytest.mark.parametrize(
    ("arguments", "words"), [(["-m", "absent"], "No module named absent"), (["."], "can't find '__main__'")]
)
def test_a_missing_module_is_bad_usage_and_spends_no_restart(lab, arguments, words):
    agent = lab.run("--max-restarts=2", *arguments, status=2)
    assert "failed in round 0" in agent.stderr and f"cannot be run: {words}" in agent.stderr


def test_a_filter_that_hides_every_rank_is_pointed_out(lab):
    flags = ["--nproc-per-node=2", "--no-python", "echo", "hello"]
    agent = lab.run("--local-ranks-filter=2,3", *flags)
    assert agent.stdout == "" and "--local-ranks-filter names none of this node's" in agent.stderr
    agent = lab.run("--local-ranks-filter=1,2", *flags)
    assert (agent.stdout, agent.stderr) == ("hello\n", "")


def test_streams_and_input_for_ranks_that_do_not_exist_are_pointed_out(lab):
    flags = ["--nproc-per-node=2", "--log-dir=logs", "--no-python", "true"]
    said = lab.run("--tee=5:3", "--redirects=2:1", "--stdin-rank=2", "--export=HOME", *flags).stderr
    assert [line.split()[1] for line in said.splitlines()] == [
        "--export",
        "--redirects",
        "--tee",
        "--stdin-rank",
    ]
    assert lab.run("--tee=1:3,5:3", "--redirects=0:1", "--stdin-rank=1", *flags).stderr == ""


@pytest.mark.parametrize(
    ("flag", "idle_with", "working_with"),
    [
        ("--export=A", "", "--hostfile=hosts"),
        ("--stdin-rank=1", "--hosts=a", ""),
        ("--master-port=1", "--rdzv-endpoint=a:2", ""),
        ("--master-addr=a", "--rdzv-backend=c10d", "--rdzv-backend=c10d --hosts=a"),
        ("--node-rank=1", "--rdzv-backend=other", "--rdzv-backend=ETCD"),
        ("--node-rank=1", "--standalone", ""),
        ("--rdzv-conf=ssl_cert=a.pem", "--rdzv-backend=c10d", "--rdzv-backend=etcd"),
        ("--rdzv-conf=CACert=a.pem", "--rdzv-backend=c10d", "--rdzv-backend=etcd"),
        ("--restart-window=9", "", "--max-restarts=1"),
        ("--health-check-timeout=9", "", "--health-check=true"),
        ("--preload=json", "--warm=off", ""),
        ("--metrics-addr=::", "", "--metrics-port=0"),
        ("--metrics-cfg=a=b", "", "--metrics-handler=otel"),
    ],
)
def test_a_flag_that_the_others_leave_idle_is_pointed_out(flag, idle_with, working_with):
    name = flag.partition("=")[0]

    def messages(others, typed=True):
        flags = command.make_context("elaunch", [flag, *others.split(), "script.py"]).params
        return unused_flags(flags, [name[2:].replace("-", "_")] if typed else [])

    [message] = messages(idle_with)
    assert message.startswith(name) and "has no effect" in message
    assert messages(working_with) == messages(idle_with, typed=False) == []


def test_a_module_that_goes_missing_in_a_running_job_is_tried_again(lab):
    lab.script("ROUND or (os.remove(__file__), sys.exit(1))", "fickle.py")
    agent = lab.run("--max-restarts=2", "-m", "fickle", status=2)
    assert "failed in round 2" in agent.stderr and "No module named fickle" in agent.stderr


@pytest.mark.parametrize("name", ["elaunch", "elaunchctl"])
def test_ctrl_c_during_the_imports_prints_nothing(lab, name):
    lab.script("import signal; signal.raise_signal(signal.SIGINT)", "click.py", prelude="")
    process = lab.spawn(
        os.path.join(os.path.dirname(sys.executable), name),
        env={"PYTHONPATH": str(lab.folder)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (process.wait(), process.stderr) == (130, "")


def test_values_as_people_type_them():
    config = parse(
        *(
            "--nnodes",
            " 2 : 4",
            "--rdzv_backend",
            "ETCD",
            "--rdzv_conf",
            " join_timeout = 9 ;lease_ttl=3,\r\n",
        ),
        *("--fatal-exit-codes", "3, 4;5", "--duplicate_stdout_filters", "a,,b,c", "--stdin-rank", "None"),
    )
    assert (config.min_nodes, config.max_nodes, config.rdzv_backend) == (2, 4, "etcd")
    assert config.rdzv_configs == {"join_timeout": "9", "lease_ttl": "3"}
    assert config.fatal_exit_codes == [3, 4, 5]
    assert (config.duplicate_stdout_filters, config.stdin_rank) == (["a,b", "c"], None)


def test_help_is_grouped_and_has_examples(lab):
    text = lab.run("--help").stdout
    assert (
        text.index("Size:")
        < text.index("--nnodes")
        < text.index("Restarts:")
        < text.index("--max-restarts N")
    )
    assert "Examples:" in text


def test_arguments_after_the_script_arrive_as_typed(lab):
    arguments = ["--nnodes", "--help", "--my_flag", "$$", "$local_rank", "a b", "", "--", "r${local_rank}"]
    agent = lab.run("--nproc_per_node=2", lab.script(SHOW), *arguments)
    assert [told["argv"] for told in agent.told("up")] == [
        ["script.py", *arguments[:-1], f"r{n}"] for n in (0, 1)
    ]


def test_python_dash_m_elaunch_runs_a_module(lab):
    lab.script(SHOW, "job.py")
    agent = lab.spawn(sys.executable, "-m", "elaunch", "-m", "job", "x")
    assert agent.wait() == 0
    [told] = agent.told("up")
    assert (told["name"], told["argv"], told["path"]) == (
        "__main__",
        [str(lab.folder / "job.py"), "x"],
        str(lab.folder),
    )


def test_no_python_runs_any_program(lab):
    agent = lab.run("--nproc-per-node=2", "--no_python", "sh", "-c", 'echo "$RANK/$WORLD_SIZE"')
    assert sorted(agent.stdout.split()) == ["0/2", "1/2"]
    assert agent.stderr == ""


def test_python_exec_picks_the_interpreter_unless_run_path_is_given(lab):
    other = lab.folder / "python3"
    other.symlink_to(os.path.realpath(sys.executable))  # outside the venv, so it lacks elaunch
    script, env = lab.script(SHOW), {"PYTHON_EXEC": str(other)}
    assert lab.run(script, env=env).told("up")[0]["exe"] == str(other)
    assert lab.run("--run-path", "--no-python", script, env=env).told("up")[0]["exe"] == sys.executable


@pytest.mark.slow
def test_workers_get_what_torchrun_gives_them(lab):
    flags, script = ["--nproc_per_node=2", "--max_restarts=2", "--role=trainer"], "script.py"
    lab.script("import json, os; os.write(1, json.dumps(dict(os.environ)).encode() + b'\\n')", prelude="")
    lab.env.pop("OMP_NUM_THREADS", None)
    torchrun = lab.spawn(
        sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *flags, script
    )
    agents = [lab.run(*flags, script), torchrun]
    assert torchrun.wait() == 0
    ours, theirs = (
        sorted(map(json.loads, a.stdout.splitlines()), key=lambda env: env["RANK"]) for a in agents
    )
    own_values = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    for got, wanted in zip(ours, theirs, strict=True):
        wanted["TORCHELASTIC_USE_AGENT_STORE"] = "False"
        wanted["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
        names = wanted.keys() - lab.env.keys()
        assert {"RANK", "ROLE_RANK", "OMP_NUM_THREADS"} <= names <= got.keys()
        assert {n: got[n] for n in names - own_values} == {n: wanted[n] for n in names - own_values}


def test_the_secret_stays_with_the_agent_and_each_round_gets_its_own_key_and_port(lab):
    script = lab.script(f"{SHOW}; sys.exit(ROUND < 2)")
    agent = lab.run("--max-restarts=2", script, env={"ELAUNCH_TOKEN": "very secret"})
    assert "very secret" not in agent.stdout + agent.stderr
    envs = [told["env"] for told in agent.told("up")]
    assert len({env["ELAUNCH_ROUND_KEY"] for env in envs}) == 3
    assert envs[0]["MASTER_PORT"] != envs[1]["MASTER_PORT"] != envs[2]["MASTER_PORT"]


def test_worker_counts_numa_binding_and_virtual_ranks(lab):
    cpu = min(os.sched_getaffinity(0))
    script = lab.script(f"{SHOW}; tell('cpus', cpus=sorted(os.sched_getaffinity(0)))")
    pinned = lab.run("--nproc_per_node=cpu", script, preexec_fn=lambda: os.sched_setaffinity(0, [cpu]))
    assert [told["world"] for told in pinned.told("up")] == [1]
    bound = lab.run("--numa-binding=node", script).told("cpus")[0]["cpus"]
    assert bound and set(bound) <= os.sched_getaffinity(0)
    virtual = lab.run(
        "--nproc_per_node=2", "--virtual-local-rank", script, env={"CUDA_VISIBLE_DEVICES": "4,7"}
    )
    seen = [(told["env"]["LOCAL_RANK"], told["env"]["CUDA_VISIBLE_DEVICES"]) for told in virtual.told("up")]
    assert seen == [("0", "4"), ("0", "7")]


def test_a_single_node_job_listens_on_loopback_only_and_loads_nothing_heavy(lab):
    agent = lab.start(lab.script("tell('up'); wait_for('done')"))
    agent.wait_told("up")
    process = agent.tree()[0]
    listening = {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    libraries = " ".join(region.path for region in process.memory_maps())
    lab.touch("done")
    assert listening == {"127.0.0.1"}
    assert not [name for name in ("torch", "numpy", "zmq") if f"/{name}/" in libraries]
    assert "/_ssl." not in libraries and "/_hashlib." not in libraries
    assert agent.wait() == 0


def test_openssl_works_in_full_once_it_is_loaded_after_all(lab):
    code = """
        from elaunch.launcher import openssl
        openssl.postpone()
        import asyncio, hashlib, hmac
        digest = hmac.digest(b"key", b"text", "sha256")
        openssl.load()
        assert digest == hmac.digest(b"key", b"text", "sha256") and "openssl" in hashlib.sha256.__name__

        import ssl, trustme
        async def main():
            authority, served = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(served)
            authority.configure_trust(trusting := ssl.create_default_context())
            server = await asyncio.start_server(lambda _, out: out.write(b"hello"), "127.0.0.1", 0, ssl=served)
            reader, _ = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=trusting)
            print(await reader.readexactly(5))
        asyncio.run(main())
    """
    process = lab.spawn(sys.executable, lab.script(code, prelude=""))
    assert (process.wait(), process.stdout) == (0, "b'hello'\n"), process


@pytest.mark.slow
def test_twenty_jobs_at_once_do_not_collide(lab):
    script = lab.script("""
        import socket
        with socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
            tell("up"); wait_for("done")
    """)
    flag_sets = [[], ["--standalone"], ["--rdzv-backend=c10d"], ["--master-port=29500"]]
    agents = [lab.start(*flag_sets[n % 4], script) for n in range(20)]
    for agent in agents:
        agent.wait_told("up")
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0] * 20


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["--no-python", "no-such-program"], "there is no program no-such-program"),
        (["--no-python", "./script.py"], "leave --no-python out"),
        (["--no-python", "./agent0.out"], "chmod +x"),
        (["--rdzv-backend=other", "--node-unit=2", "script.py"], "picks the nodes itself"),
        (["--no-python", "-m", "script"], "exclude each other"),
        ([], "Missing argument"),
        (["--nodes=2", "script.py"], "--nnodes"),
        (["--role=\udcff", "script.py"], "printable"),
        (["--nnodes=two", "script.py"], "Give N or MIN:MAX"),
        (["--nnodes=3:2", "script.py"], "1 <= MIN <= MAX"),
        (["--nnodes=2", "--node-rank=2", "script.py"], "--node-rank is 2. Give a whole number from 0 to 1"),
        (["--nnodes=3", "--node-unit=2", "script.py"], "multiple of 2"),
        (["--nproc-per-node=0", "script.py"], "--nproc-per-node"),
        (["--nproc-per-node=99999999", "script.py"], "from 1 to 4096"),
        (["--max-restarts=-1", "script.py"], "--max-restarts is -1"),
        (["--shutdown-timeout=nan", "script.py"], "--shutdown-timeout"),
        (["--nnodes=2", "--master-port=65536", "script.py"], "--master-port is 65536"),
        (["--nnodes=2", "--master-addr=localhost:1", "script.py"], "--master-addr is 'localhost:1'"),
        (["--rdzv-conf=join_timeout=soon", "script.py"], "number of seconds"),
        (["--rdzv-backend=zookeeper", "script.py"], "Choose from c10d, etcd"),
        (["--rdzv-backend=etcd", "script.py"], "Give --rdzv-id"),
        (["--rdzv-endpoint=a:b:c", "script.py"], "is not an endpoint"),
        (["--logs-specs=custom", "script.py"], "--redirects"),
        (["--log-dir=/proc/nowhere", "script.py"], "/proc/nowhere"),
        (["--token-file=absent", "script.py"], "cannot read the token file"),
        (["--ports=5-6", "script.py"], "--ports"),
        (["--tee=9", "script.py"], "not a choice of streams"),
        (["--event-log-handler=nothing", "script.py"], "nothing"),
    ],
)
def test_bad_input_gets_one_line_and_starts_no_worker(lab, arguments, words):
    lab.script("tell('up')")
    agent = lab.run(*arguments, status=2)
    [line] = agent.stderr.splitlines()
    assert line.startswith("elaunch: ") and words in line
    assert agent.stdout == ""


def test_a_bad_value_from_the_environment_names_its_variable(lab):
    agent = lab.run("script.py", env={"PET_MAX_RESTARTS": "many"}, status=2)
    assert agent.stderr.endswith(" It comes from PET_MAX_RESTARTS. See elaunch --help.\n")


def test_a_bad_value_that_is_found_later_names_its_variable_too(lab):
    agent = lab.run("script.py", env={"PET_NPROC_PER_NODE": "5000"}, status=2)
    assert agent.stderr.endswith("from 1 to 4096. It comes from PET_NPROC_PER_NODE.\n")


def test_a_misspelt_setting_and_a_short_secret_get_one_warning_each(lab):
    flags = ["--rdzv-conf=join_timout=3", "--max-restarts=1", lab.script("sys.exit(ROUND == 0)")]
    said = lab.run(*flags, env={"ELAUNCH_TOKEN": "hunter2"}).stderr
    assert said.count("Did you mean 'join_timeout'?") == said.count("secret is shorter than 16") == 1
    assert "hunter2" not in said
    assert lab.run("--no-python", "true", env={"ELAUNCH_TOKEN": "x" * 16}).stderr == ""


@pytest.mark.parametrize("flags", [["--nproc-per-node=gpu"], ["--virtual-local-rank"]])
def test_a_missing_gpu_is_the_nodes_fault(lab, flags):
    agent = lab.run(*flags, "--no-python", "true", env={"CUDA_VISIBLE_DEVICES": ""}, status=75)
    [line] = agent.stderr.splitlines()
    assert "GPU" in line


@pytest.mark.parametrize(
    ("platform", "entry"), [("darwin", "main"), ("win32", "main"), ("win32", "ctl_main")]
)
def test_other_systems_are_told_in_one_line(lab, platform, entry):
    """Without the modules that only Unix has."""
    code = (
        f"import sys; sys.platform = {platform!r}; sys.modules.update(fcntl=None, resource=None, termios=None);"
        f"from elaunch.__main__ import {entry}; {entry}()"
    )
    agent = lab.spawn(sys.executable, "-c", code, "--help")
    assert agent.wait() == 2
    [line] = agent.stderr.splitlines()
    assert "needs Linux" in line


def test_a_port_that_another_program_holds(lab):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        agent = lab.start(
            "--nnodes=2", f"--master-port={stranger.getsockname()[1]}", lab.script("tell('up')")
        )
        stranger.settimeout(60)
        with stranger.accept()[0] as connection:
            connection.sendall(b"SSH-2.0\r\n")
            assert agent.wait() == 2
    assert "is busy, and not with an elaunch coordinator" in agent.stderr


def test_a_program_that_cannot_be_executed_spends_no_restart(lab):
    (lab.folder / "program").write_bytes(b"\0\1\2")
    (lab.folder / "program").chmod(0o755)
    agent = lab.run("--max-restarts=5", "--no-python", "./program", status=127)
    assert "failed in round 0" in agent.stderr
    assert "could not be started: Exec format error" in agent.stderr


@pytest.mark.parametrize("saved", [b"s3cret", b"s3cret\n", b"\xef\xbb\xbf s3cret \r\n\r\n"])
def test_token_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "token").write_bytes(saved)
    assert load_secret(str(tmp_path / "token")) == b"s3cret"


@pytest.mark.parametrize(("path", "words"), [("/dev/null", "is empty"), ("/dev/zero", "is too long")])
def test_a_token_file_that_holds_no_token_is_refused(path, words):
    with pytest.raises(ConfigError, match=words):
        load_secret(path)
