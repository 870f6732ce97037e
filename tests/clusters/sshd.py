"""A real sshd on loopback, with keys of its own, and an ssh configuration in which every alias leads to it."""

import os
import shutil
import socket
import subprocess

from tests.support.agents import MARK
from tests.support.waiting import free_port, wait_until


def program(name):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    assert path, f"{name} is not on PATH; bin/test fetches it"
    return path


class Sshd:
    """Aliases: `dead*` has nothing listening, and `mute` is a port for the test to hold."""

    def __init__(self, folder):
        self.folder, self.port, self.mute_port = folder, free_port(), free_port()

    def __enter__(self):
        folder = self.folder
        for key in ("host", "user"):
            subprocess.run(
                [program("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "known_hosts").write_text("test " + (folder / "host.pub").read_text())
        (folder / "sshd_config").write_text(f"""
            ListenAddress 127.0.0.1:{self.port}
            HostKey {folder}/host
            AuthorizedKeysFile {folder}/user.pub
            AuthenticationMethods publickey
            PidFile none
            StrictModes no
            UsePAM no
            PermitUserRC no
            AcceptEnv {MARK} HOME XDG_CACHE_HOME
            """)
        (folder / "ssh_config").write_text(f"""
            Host dead*
                Port {free_port()}
            Host mute
                Port {self.mute_port}
            Host *
                HostName 127.0.0.1
                Port {self.port}
                HostKeyAlias test
                UserKnownHostsFile {folder}/known_hosts
                IdentityFile {folder}/user
                IdentitiesOnly yes
                IdentityAgent none
                KexAlgorithms curve25519-sha256
            """)
        command = [program("sshd"), "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        wait_until(self._listening, "sshd")
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def command(self, lab):
        """Logins get the lab's mark, and its folder as their home."""
        variables = f"{MARK}={lab.mark} HOME={lab.folder} XDG_CACHE_HOME={lab.env['XDG_CACHE_HOME']}"
        return f"{program('ssh')} -F {self.folder}/ssh_config -o 'SetEnv {variables}'"

    def _listening(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
