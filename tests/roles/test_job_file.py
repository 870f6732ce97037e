import pytest

from elaunch.errors import ConfigError
from elaunch.launcher.cli import command
from elaunch.launcher.roles.definition import specs_of
from elaunch.launcher.roles.job_file import plans_of, read_job_file
from elaunch.rendezvous.protocol.records import Size

ROLE = '[roles.a]\nscript = "a.py"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, *arguments, typed=()):
        (path := tmp_path / "job.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        with command.make_context("elaunch", [f"--job={path}", *arguments]) as context:
            flags = context.params | read_job_file(str(path), typed)
        plans = plans_of(flags)
        return flags, plans, specs_of(plans, Size(2, 4))

    return read


def test_a_roles_key_beats_the_command_line_which_beats_the_top_of_the_file(read):
    text = f"max_restarts = 1\nhang_timeout = 7\n{ROLE}[roles.b]\nscript = 'b.py'\nmax_restarts = 3"
    _, plans, _ = read(text, "--max-restarts=2", typed={"max_restarts"})
    assert [(plan.config.max_restarts, plan.config.hang_timeout) for plan in plans] == [(2, 7), (3, 7)]


def test_keys_and_values_may_be_written_as_flags_are(read, tmp_path):
    (tmp_path / "beside.py").touch()
    flags, (plan,), (spec,) = read(
        "\ufeffrdzv-conf = { join_timeout = 9 }\r\n[roles.a]\r\nscript = \"beside.py\xa0--name 'x y'\"\r\n"
        'Nproc-Per-Node = "gpu"\r\nGPUS = "0,3"\r\nfatal_exit_codes = [3, 4]\r\nrestart = "Worker"\r\n'
        'service = "yes"\r\npreload = ["json", "re"]\r\nnnodes = "1:9"\r\nenv = { N = 1, ON = true }'
    )
    assert flags["rdzv_conf"] == "join_timeout=9"
    assert plan.args == ["-u", str(tmp_path / "beside.py"), "--name", "x y"]
    assert (plan.config.fatal_exit_codes, plan.config.preload) == ([3, 4], ["json", "re"])
    assert plan.variables == {"N": "1", "ON": "true"}
    assert (spec.workers, spec.gpus, spec.restart, spec.service, spec.size) == (
        2,
        (0, 3),
        "worker",
        True,
        Size(1, 4),
    )


def test_a_role_has_the_jobs_sizes_unless_its_parts_restart_alone(read):
    text = f"{ROLE}[roles.b]\nscript = 'b'\nrestart = 'worker'\n[roles.c]\nscript = 'c'\nreplicas = 2"
    assert [spec.size for spec in read(text)[2]] == [Size(2, 4), Size(1, 4), Size(1, 1)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ROLE + "max_restart = 1", "[roles.a] there is no key 'max_restart'. Did you mean max_restarts?"),
        ("[role.a]\nscript = 'a'", "there is no key 'role'. Did you mean roles?"),
        (ROLE + "max_restarts = 1\nmax-restarts = 2", "sets max_restarts twice"),
        (ROLE + "rdzv_id = 'x'", "about the whole job"),
        ("script = 'a'\n" + ROLE, "script is about one role"),
        ("", "its roles are missing"),
        ("[[roles]]\nscript = 'a'", "are no tables"),
        ("[roles.a]\nrestart = 'job'", "has no script"),
        ("[roles.a]\nscript = a.py", "no TOML (Invalid value (at line 2"),
        ("x = " + "[" * 5000, "no TOML"),
        (ROLE.encode("utf-16"), "UTF-8"),
        ("#" * 70_000, "too long"),
        ("[roles.'a/b']\nscript = 'a'", "a role is named 'a/b'"),
        ('[roles.a]\nscript = "a \'b"', "Quote it as for a shell"),
        (ROLE + "max_restarts = 'many'", "max_restarts: 'many' is not a valid integer"),
        (ROLE + "max_restarts = 1.5", "not a valid integer"),
        (ROLE + "max_restarts = -1", "role a: max_restarts is -1"),
        (ROLE + "nproc_per_node = 0", "role a: --nproc-per-node is '0'"),
        (ROLE + "restart = 'always'", "Choose from worker, role, job"),
        (ROLE + "service = 'maybe'", "service is 'maybe'"),
        (ROLE + "replicas = 0", "replicas is 0"),
        (ROLE + "replicas = 2\nrestart = 'worker'", "restarts as one"),
        (ROLE + "nnodes = 5", "raise the job's --nnodes"),
        (ROLE + "nnodes = 0", "fits no size"),
        (ROLE + "gpus = '1'", "without quotes"),
        (ROLE + "gpus = 0.5", "Give how many"),
        (ROLE + "gpus = [-1]", "a GPU in gpus"),
        (ROLE + "env = 'A=1'", "Give a table"),
        (ROLE + "env = { CUDA_VISIBLE_DEVICES = 1 }", "Give gpus instead"),
        (ROLE + "env = { URL = '${b.address}' }", "address of b, which is no role"),
        (ROLE + "env = { URL = '${a.adress}' }", "Did you mean ${a.address}?"),
        (ROLE + "env = { ELAUNCH_CHECKPOINT_DIR = 'saved' }", "Give checkpoint_dir instead"),
        (ROLE + "restart = 'worker'\nhold_on_failure = 60", "hold_on_failure is only for"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_mistake_gets_one_line(read, text, words):
    with pytest.raises(ConfigError) as refusal:
        read(text)
    assert words in str(refusal.value) and "\n" not in str(refusal.value)


def test_the_command_takes_a_job_or_a_script(lab):
    assert "Leave a.py out" in lab.run("--job=job.toml", "a.py", status=2).stderr
    assert "cannot read the job file" in lab.run("--job=job.toml", status=2).stderr
