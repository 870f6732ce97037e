"""Keeps a learned list for later jobs, and hands it to the job's other nodes."""

import contextlib
import hashlib
import os
import random
import re
import shutil
from typing import Annotated

import msgspec

from elaunch import codec
from elaunch.agent import user_cache
from elaunch.agent.service import LocalNode, Service
from elaunch.agent.warm.imports import MAX_MODULES, Changes, Imports, Learner
from elaunch.net.calls import PeerError
from elaunch.rendezvous.protocol.records import Job, peer_endpoint
from elaunch.worker.template.process.surroundings import FOLDER, PATH, VARIES

FORMAT_VERSION = 2

_VERB = "imports"
_CALL_TIMEOUT_S = 5.0
_MAX_FILE_BYTES = 8 * 2**20
_SECRET_NAME = re.compile(rb"KEY|TOKEN(?!IZ)|SECRET|PASS|PWD|CRED|AUTH", re.IGNORECASE)
_PLAIN_VALUE = re.compile(rb"[\w.,:=+ -]{0,16}|[/.~].*|[a-z_]+:\w{1,8}(,[a-z_]+:\w{1,8})*", re.DOTALL)


class _Stored(msgspec.Struct):
    version: int
    changes: list[Changes]
    modules: Annotated[list[tuple[str, int]], msgspec.Meta(max_length=MAX_MODULES)]  # each indexes `changes`


def encode(imports: Imports) -> bytes:
    """Encodes the list. Only values that look like settings or paths leave, since others may be credentials."""
    numbers: dict[tuple[tuple[bytes, bytes | None], ...], int] = {}
    distinct = {id(changes): changes for changes in imports.values()}
    number_of = {key: numbers.setdefault(tuple(c.items()), len(numbers)) for key, c in distinct.items()}
    modules = [(name, number_of[id(changes)]) for name, changes in imports.items()]
    changes = [{key: value if _may_leave(key, value) else VARIES for key, value in c} for c in numbers]
    return codec.encode(_Stored(FORMAT_VERSION, changes, modules))


def _may_leave(key: bytes, value: bytes | None) -> bool:
    if key.startswith(b"=") and key not in (PATH, FOLDER):  # a fingerprint, or a setting of the interpreter's
        return True
    return value is None or bool(not _SECRET_NAME.search(key) and _PLAIN_VALUE.fullmatch(value))


def decode(data: bytes) -> Imports:
    """Returns the list, or an empty one if it is damaged or of another version: it is then learned again."""
    with contextlib.suppress(codec.Malformed, IndexError):
        stored = codec.decode(data, _Stored)
        if stored.version == FORMAT_VERSION:
            return {name: stored.changes[number] for name, number in stored.modules}
    return {}


def script_of(node: LocalNode) -> str:
    program, spec = node.host.program, node.host.group.spec
    if program.returns_value:
        return f"function {getattr(spec.entrypoint, 'name', spec.get_entrypoint_name())}"
    return f"-m {program.arguments[1]}" if program.arguments[0] == "-m" else program.arguments[0]


class Cache:
    """The file that holds the list of one interpreter and script. Its methods block."""

    def __init__(self, interpreter: str, script: str) -> None:
        key = "\0".join(map(os.path.abspath, (shutil.which(interpreter) or interpreter, script)))
        self._folder = user_cache.folder("warm")
        self._path = os.path.join(self._folder, hashlib.sha256(os.fsencode(key)).hexdigest()[:32])

    def load(self) -> Imports:
        """Returns the cached list. It decides what code runs, so it counts only if nobody else can have written it."""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                return decode(file.read(_MAX_FILE_BYTES))
        return {}

    def save(self, imports: Imports) -> None:
        """Writes the list if it can. A home that is read-only or full only costs the next job its head start."""
        partial = f"{self._path}.{os.urandom(4).hex()}"
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(encode(imports))
            os.replace(partial, self._path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)
        user_cache.remove_oldest(self._folder)


class ListSharing:
    """Gives the list to nodes that run the same script, in a job with a secret, which authenticates each message."""

    def __init__(self, service: Service, learner: Learner) -> None:
        self._node, self._learner = service.node, learner
        self._encoded = (-1, b"")  # with the learner's version, since spares keep asking
        script = os.path.basename(script_of(self._node))
        self._subject = os.fsencode(f"{self._node.facts.settings.job_id}\0{script}")
        service.serve(_VERB, bytes, self._answer)

    async def fetch(self, job: Job) -> Imports:
        """Returns a member's list, or an empty one. It asks a random member, so that spares do not all ask the same."""
        node = self._node
        ourselves, role = node.record.id, node.record.role
        members = [member for member in job.some_members if member.role == role and member.id != ourselves]
        if members:
            endpoint = peer_endpoint(random.choice(members))
            with contextlib.suppress(OSError, PeerError):
                return decode(await node.peers.call(endpoint, _VERB, self._subject, bytes, _CALL_TIMEOUT_S))
        return {}

    async def _answer(self, subject: bytes) -> bytes:
        if self._encoded[0] != self._learner.version:
            self._encoded = (self._learner.version, encode(self._learner.imports))
        return self._encoded[1] if subject == self._subject else b""
