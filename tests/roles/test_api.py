import subprocess
import sys
import sysconfig

import pytest

from elaunch import ConfigError, LaunchConfig, Role, elastic_launch

PROGRAM = """
    import os, signal, time
    import elaunch
    from elaunch import metrics, roles

    def learn(offset):
        return offset + int(roles.job_store().get("from the actor")) + int(os.environ["RANK"])

    def act():
        if os.environ["ELAUNCH_ROUND"] == "0":
            raise ValueError("a first try")
        metrics.put_metric("episodes", 3)
        roles.job_store().set("from the actor", os.environ["VALUE"])
        time.sleep(100)

    class Handler(metrics.MetricHandler):
        def emit(self, data):
            if data.name == "episodes":
                print("metric of", data.role, data.rank)

    metrics.configure(Handler())
    config = elaunch.LaunchConfig(1, 1, 1, rdzv_backend="c10d", max_restarts=0, warm="off")
    actor = elaunch.Role(act, restart="worker", service=True, max_restarts=1, env={"VALUE": 20})
    print(elaunch.elastic_launch(config, {"learner": elaunch.Role(learn, 100, nproc_per_node=2), "actor": actor})())
    try:
        elaunch.elastic_launch(config, {"actor": elaunch.Role(act)})()
    except elaunch.ChildFailedError as error:
        print(str(error).splitlines()[0])
    try:
        elaunch.elastic_launch(config, {"tool": elaunch.Role("no-such-program")})()
    except elaunch.ConfigError as error:
        print(error)
    """


@pytest.mark.slow
def test_elastic_launch_runs_roles(lab):
    program = lab.spawn(sys.executable, lab.script(PROGRAM, prelude=""))
    assert program.wait() == 0, program
    assert "{'learner': {0: 120, 1: 121}}" in program.stdout and "metric of actor 0" in program.stdout
    assert "role actor failed (rank 0 exited with code 1): " in program.stdout
    assert "role tool: there is no program no-such-program" in program.stdout


@pytest.mark.slow
def test_a_role_may_have_another_python(lab):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab.folder / "other"], check=True)
    (packages,) = lab.folder.glob("other/lib/*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    (packages / "iniconfig.py").write_text(
        "__version__ = 'of the other'\n"
    )  # The caller has such a package too.
    lab.script("import iniconfig; print('script', iniconfig.__version__)", "tool.py", prelude="")
    lab.script("VALUE = 3", "own.py", prelude="")
    body = """
        from elaunch import LaunchConfig, Role, elastic_launch

        def version():
            import iniconfig, own
            return iniconfig.__version__, own.VALUE

        roles = {"a": Role(version, python="other/bin/python"), "b": Role("tool.py", python="other/bin/python")}
        print(elastic_launch(LaunchConfig(1, 1, 1, rdzv_backend="c10d", max_restarts=0), roles)())
        """
    program = lab.spawn(sys.executable, lab.script(body, prelude=""))
    assert program.wait() == 0, program
    assert "'a': {0: ('of the other', 3)}" in program.stdout and "script of the other" in program.stdout


def test_mistakes_are_named_before_anything_runs():
    with pytest.raises(ConfigError, match="Did you mean max_restarts"):
        Role(print, max_restart=1)
    with pytest.raises(ConfigError, match="whole job"):
        Role(print, rdzv_endpoint="a")
    config = LaunchConfig(1, 1, 1, rdzv_backend="c10d")
    for roles, args in [({"a": print}, ()), ({"a": Role(print)}, (1,))]:
        with pytest.raises(ConfigError, match=r"dict of elaunch\.Role"):
            elastic_launch(config, roles)(*args)
    for python, words in [
        (3, "path of an interpreter"),
        ("nothing", "cannot be run"),
        ("false", "cannot run a function"),
    ]:
        with pytest.raises(ConfigError, match=f"role a: .*{words}"):
            elastic_launch(config, {"a": Role(print, python=python)})()
    with pytest.raises(ConfigError, match="a role is named 'a b'"):
        elastic_launch(config, {"a b": Role(print)})()
