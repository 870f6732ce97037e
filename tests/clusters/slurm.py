"""A real Slurm with three nodes on loopback: munged, slurmctld and a slurmd for each, all our own children."""

import os
import platform
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.waiting import free_port, wait_until

NODES = ("node1", "node2", "node3")


class Slurm:
    """`tracking` is the ProctrackType. With pgid a signal reaches the task alone; with linuxproc, all beneath it."""

    def __init__(self, folder, tracking):
        assert "ELAUNCH_TEST_SLURM" in os.environ, "run this through bin/test-slurm"
        self.folder, self.tracking, self.daemons = folder, tracking, []
        self.tree = tree = Path(os.environ["ELAUNCH_TEST_SLURM"])
        libraries = tree / f"usr/lib/{platform.machine()}-linux-gnu"
        self.plugins = libraries / "slurm-wlm"
        self.env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LD_LIBRARY_PATH": f"{libraries}:{self.plugins}",
            "PATH": f"{Path(sys.executable).parent}:{tree}/usr/bin:{tree}/bin:{os.environ['PATH']}",
        }

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for daemon in reversed(self.daemons):
            for process in [*psutil.Process(daemon.pid).children(recursive=True), daemon]:
                process.kill()
            daemon.wait()

    def run(self, *command):
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, timeout=60)
        return done.stdout.strip()

    def job(self, job_id):
        """The fields of `scontrol show job`."""
        words = self.run("scontrol", "--oneliner", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def clear(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.run("squeue", "--noheader"), "an empty queue")

    def _start(self):
        folder = self.folder
        self.run("ip", "link", "set", "lo", "up")
        # glibc resolves nothing for Slurm (AI_ADDRCONFIG) while 127.0.0.1 is the only address.
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        (folder / "slurm.conf").write_text(self._configuration())
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        self._spawn("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged")
        self._spawn("slurmctld", "-D")
        for node in NODES:
            (folder / node).mkdir()
            self._spawn("slurmd", "-D", "-N", node, "-d", self._program("slurmstepd"))
        wait_until(
            lambda: self.run("sinfo", "--noheader", "--format=%D %t") == f"{len(NODES)} idle",
            lambda: "idle nodes\n" + (folder / "daemons.log").read_text()[-4000:],
        )

    def _program(self, name):
        return next(self.tree.glob(f"usr/sbin/{name}*"))  # some carry a suffix for update-alternatives

    def _spawn(self, name, *arguments):
        with open(self.folder / "daemons.log", "ab") as log:
            command, env = [self._program(name), *arguments], os.environ | self.env
            self.daemons.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))

    def _configuration(self):
        folder, host = self.folder, socket.gethostname().split(".")[0]
        nodes = [
            f"NodeName={n} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2" for n in NODES
        ]
        return "\n".join(
            [
                "ClusterName=test",
                f"SlurmctldHost={host}(127.0.0.1)",
                f"SlurmctldPort={free_port()}",
                f"PluginDir={self.plugins}",
                f"PlugStackConfig={folder}/plugstack.conf",
                f"AuthInfo=socket={folder}/munge.socket,cred_expire=5",  # a requeued job waits that long
                f"StateSaveLocation={folder}",
                f"SlurmdSpoolDir={folder}/%n",
                f"SlurmctldPidFile={folder}/slurmctld.pid",
                f"SlurmdPidFile={folder}/%n.pid",
                f"ProctrackType=proctrack/{self.tracking}",
                "SelectType=select/cons_tres",
                "SlurmdParameters=config_overrides",
                "SchedulerParameters=batch_sched_delay=0,sched_interval=1",
                "LaunchParameters=use_interactive_step",
                "MailProg=/bin/true",
                *nodes,
                "PartitionName=all Nodes=ALL Default=YES",
                "",
            ]
        )
