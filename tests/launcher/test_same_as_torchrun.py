"""Gives the same lines to the real torchrun and to elaunch, and compares what the workers see."""

import json
import py_compile
import shlex
import subprocess
import sys
import zipfile

import pytest

from tests.support.agents import ELAUNCH, Lab, etcd_flags
from tests.support.waiting import free_port, wait_until

# Importing torch takes seconds, so one process does that, and forks a torchrun for each line of its input.
TORCHRUN_SERVER = """
import json, os, sys, traceback
from torch.distributed.run import main

for request in iter(sys.stdin.readline, ""):
    name, words, env = json.loads(request)
    if os.fork() == 0:
        os.environ.update(env)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT), 2)
        status = 0
        try:
            main(words)
        except BaseException:
            traceback.print_exc()
            status = 1
        os.symlink(str(status), f"{name}.status")
        os._exit(status)
"""

SHOW = """\
import json, os, sys
main = sys.modules["__main__"]
seen = {
    "argv": sys.argv,
    "name": __name__,
    "file": os.path.abspath(__file__),
    "env": {name: os.environ.get(name) for name in '''RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK
        GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK TORCHELASTIC_MAX_RESTARTS OMP_NUM_THREADS'''.split()},
}
if not os.environ.get("RUN_PATH"):  # under which torchrun's own __main__ and sys.path show through
    seen.update(
        file=__file__,
        path=sys.path,
        package=__package__,
        spec=__spec__ and __spec__.name,
        loader=type(__loader__).__name__,
        globals=sorted(vars(main)),
        orig_argv=sys.orig_argv[1:],
        unbuffered=sys.stdout.write_through,
    )
with open(os.path.join(os.environ["SEEN"], os.environ["RANK"]), "w") as file:
    json.dump(seen, file)
"""

ARGUMENTS = [
    "-m train -- --depth=20",
    "train.py -- -- a",
    "train.py a -- b --",
    "-- train.py -- a",
    "--standalone -m -- train --",
    "train.py --help -h --version -m --nnodes 3 '' 'a b' -1 é",
    "--nproc_per_node 2 train.py 'shard-${local_rank}'",
    "--no-python {python} -- -u train.py x",
    "--nnode=1 --nproc_per=2 --max_r 4 --role=trainer train.py",
    "-t=3 -r0 train.py",
    "-mt3 train",
    "--nproc-per-node=3 --nproc_per_node=+2 --nnodes=1:1 train.py",
    "PET_NPROC_PER_NODE=2 PET_MODULE=1 PET_MAX_RESTARTS=junk --max_restarts=9223372036854775807 train",
    "RUN_PATH=1 --run-path --no-python -m train.py -- x",
]
SCRIPTS = [
    "./package/../train.py",
    "link.py",
    "package",
    "package/",
    "app.zip",
    "compiled.pyc",
    "no_suffix",
    "latin1.py",
    "windows.py",
    "-m package",
    "-m package.train",
    "./-train.py",
]
# Each with the start of elaunch's warning, if the line deserves one.
IGNORED = {
    "--node_rank 3 train.py": "--node-rank is 3",
    "--rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{port} --node_rank=-1 train.py": "--node-rank is -1",
    "--rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{port} --master_port 99999 train.py": "--master-port has no",
    "--master_addr 'not a host' train.py": None,
    "--standalone --rdzv_backend none --rdzv_endpoint a:b:c --master_port=-1 train.py": "--rdzv-backend has no",
    "--rdzv_conf use_libuv=0 train.py": "--rdzv-conf has no key 'use_libuv'",
    "--rdzv_conf timeout=-1 train.py": "timeout in --rdzv-conf is '-1'",
    "--master_port {port} --rdzv_conf join_timeout=10m train.py": "join_timeout in --rdzv-conf is '10m'",
    "--master_port {port} --rdzv_conf is_host=auto train.py": "is_host in --rdzv-conf is 'auto'",
    "--master_port {port} --local_addr 'not a host' train.py": "--local-addr is 'not a host'",
    "--signals_to_handle SIGTERM,SIGBREAK train.py": "--signals-to-handle has 'SIGBREAK'",
    "--local_ranks_filter=-1 train.py": "--local-ranks-filter names none",
    "--redirects 0:1,0:2 train.py": None,
    "--nnodes 1:2 --rdzv_backend c10d --rdzv_endpoint localhost:0 "
    "--rdzv_conf last_call_timeout=1 train.py": None,
    "PET_START_METHOD=thread train.py": None,
}


class Launchers:
    def __init__(self, lab):
        self.lab, self._launches = lab, 0
        self._server = lab.spawn(sys.executable, "-c", TORCHRUN_SERVER, stdin=subprocess.PIPE)

    def compare(self, *lines):
        """Takes one line for each node. Gives what the workers saw, and what elaunch said."""
        self._launches += 1
        ours, theirs = (self.lab.folder / f"{name}{self._launches}" for name in ("ours", "theirs"))
        ours.mkdir()
        theirs.mkdir()
        agents = [self.lab.spawn(ELAUNCH, *words, env=env) for words, env in self._split(lines, ours)]
        for node, (words, env) in enumerate(self._split(lines, theirs)):
            self._server.process.stdin.write(json.dumps([f"{theirs}.{node}", words, env]).encode() + b"\n")
            self._server.process.stdin.flush()
        for node, agent in enumerate(agents):
            status = theirs.with_suffix(f".{node}.status")
            wait_until(status.is_symlink, lambda: f"torchrun in {self._server}", 120)
            assert str(status.readlink()) == "0", status.with_suffix(".log").read_text()
            assert agent.wait() == 0, agent
        seen, wanted = ({p.name: json.loads(p.read_text()) for p in at.iterdir()} for at in (ours, theirs))
        assert wanted and seen == wanted
        return seen, "".join(agent.stderr for agent in agents)

    def close(self):
        self._server.process.stdin.close()
        self.lab.close()

    def _split(self, lines, seen):
        port = str(free_port())
        for line in lines:
            words = shlex.split(line.replace("{port}", port).replace("{python}", sys.executable))
            env = {"SEEN": str(seen), "PET_LOCAL_ADDR": "127.0.0.1", "PET_MONITOR_INTERVAL": "0.02"}
            while words[0].partition("=")[0].isidentifier() and "=" in words[0]:
                env.update([words.pop(0).split("=")])
            yield words, env


@pytest.fixture(scope="module")
def launchers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    (folder / "package").mkdir()
    for name in "train.py -train.py no_suffix package/train.py package/__main__.py".split():  # noqa: SIM905
        (folder / name).write_text(SHOW)
    (folder / "link.py").symlink_to("package/train.py")
    (folder / "latin1.py").write_bytes(f"# coding: latin-1\n{SHOW}assert ord('é') == 233".encode("latin-1"))
    (folder / "windows.py").write_bytes(SHOW.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in ("compiled.pyc", "compiled"):
        py_compile.compile(folder / "train.py", folder / name)
    with zipfile.ZipFile(folder / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SHOW)
    lab = Lab(folder)
    lab.env.pop("OMP_NUM_THREADS", None)
    launchers = Launchers(lab)
    yield launchers
    launchers.close()


@pytest.mark.slow
@pytest.mark.parametrize("line", ARGUMENTS + SCRIPTS)
def test_workers_see_the_same(launchers, line):
    launchers.compare(line)


@pytest.mark.slow
@pytest.mark.parametrize("line", IGNORED)
def test_what_torchrun_ignores_stops_no_job(launchers, line):
    _, said = launchers.compare(line)
    if IGNORED[line]:
        assert said.count(f"elaunch: {IGNORED[line]}") == 1, said


def test_a_static_job_on_two_nodes_with_settings_that_torchrun_ignores(launchers):
    line = "--nnodes 2 --node_rank {} --master_addr 127.0.0.1 --master_port {{port}} --rdzv_conf is_host=0"
    seen, said = launchers.compare(*(line.format(n) + f" train.py node{n}" for n in range(2)))
    assert [seen[rank]["argv"][1] for rank in "01"] == ["node0", "node1"]
    assert said.count("is_host in --rdzv-conf") == 1


@pytest.mark.slow
def test_node_rank_0_on_every_node_under_c10d(launchers):
    line = (
        "--nnodes 2 --node_rank 0 --rdzv_id job --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{port} train.py"
    )
    seen, said = launchers.compare(line, line)
    assert seen.keys() == {"0", "1"} and said.count("--node-rank 0") == 1


@pytest.mark.slow
def test_node_rank_0_on_every_node_under_etcd(lab, etcd):
    flags = ["--nnodes=3", "--node_rank=0", *etcd_flags(etcd), lab.script("tell('up')")]
    agents = [lab.start(*flags) for _ in range(3)]
    assert [agent.wait() for agent in agents] == [0, 0, 0]
    assert sorted(agent.told("up")[0]["rank"] for agent in agents) == [0, 1, 2]
