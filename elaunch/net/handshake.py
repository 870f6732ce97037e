"""How both ends of a connection prove a key without sending it. Agents and the store share it, and it does no I/O.

The server greets with a nonce. The caller answers with a nonce and its proof, and only a caller whose proof is
right gets the server's. So a stranger learns nothing against which it could test guesses of the key.

A proof also says whether its end wants encryption, so nobody on the way can switch that off. One end's wish is
enough, since a proxy on the other end's host makes the connection look local there.
"""

import hmac
import os
import socket
import struct
from collections.abc import Callable

from elaunch.auth import derive_key

MAGIC_BYTES = 16
NONCE_BYTES = 16
PROOF_BYTES = 32
# The magic, whether the server has a key, its nonce, and a note for the caller.
GREETING = struct.Struct(f"!{MAGIC_BYTES}s?{NONCE_BYTES}s{NONCE_BYTES}s")
# The magic, the caller's nonce and its proof.
HELLO = struct.Struct(f"!{MAGIC_BYTES}s{NONCE_BYTES}s{PROOF_BYTES}s")
# In place of the server's proof, so that a wrong key is told from a lost connection.
REFUSAL = bytes(PROOF_BYTES)

MAX_STRANGERS = 256  # connections to one server that have yet to prove the key


def notice_key(job_id: str) -> bytes:
    """Returns the public key by which a running job tells a node with a found secret that it is shut out."""
    return derive_key(b"", "runs elsewhere", job_id)


class FoundSecret(bytes):
    """A secret that was not given, so that the job's other nodes may lack it. It is empty if none was found.

    A node that has none proves the public `request_key` instead, which asks the server to give its secret up.
    Anybody who knows the job's id can prove that key and `notice_key`, so neither is obeyed at once.
    """

    def __new__(cls, secret: bytes, job_id: str, *, is_final: bool = False) -> "FoundSecret":
        return super().__new__(cls, secret)

    def __init__(self, secret: bytes, job_id: str, *, is_final: bool = False) -> None:
        self.request_key = derive_key(b"", "no secret", job_id)
        self.notice_key = notice_key(job_id)
        self.is_final = is_final or not secret
        self.is_disputed = False
        self.replaces_another = False  # Its folder has an earlier one, which a running job may still use.
        # The endpoint's socket outlasts a change of secrets here, or a caller on this machine could take its port.
        self.kept_sockets: list[socket.socket] | None = None
        self.on_notice: Callable[[], None] = lambda: None
        self.on_request: Callable[[], None] = lambda: None
        self.give_up: Callable[[], None] = lambda: None  # It may make the secret final instead.

    def dispute(self) -> bool:
        """Notes that the coordinator has another secret or none. Returns whether this one is given up."""
        self.is_disputed = True
        if not self.is_final:
            self.give_up()
        return not self.is_final


class Handshake:
    """Computes one end's messages. `magic` names the service and the version of its protocol."""

    def __init__(self, magic: bytes, key: bytes | None, between_hosts: bool = False) -> None:
        self._magic, self._key = magic, key
        self.encrypts = (
            bool(key) and between_hosts
        )  # It is final once the other end's proof has been checked.
        self._server_nonce = self._caller_nonce = b""

    def greet(self, note: bytes = b"") -> bytes:
        self._server_nonce = os.urandom(NONCE_BYTES)
        return GREETING.pack(self._magic, bool(self._key), self._server_nonce, note)

    def answer_greeting(self, server_nonce: bytes) -> bytes:
        self._server_nonce, self._caller_nonce = server_nonce, os.urandom(NONCE_BYTES)
        return HELLO.pack(self._magic, self._caller_nonce, self._proof(b"client", self.encrypts))

    def answer_hello(self, hello: bytes | bytearray) -> bytes:
        """Returns the server's proof, or `REFUSAL` if the caller's is wrong."""
        _, self._caller_nonce, proof = HELLO.unpack(hello)
        return self._proof(b"server", self.encrypts) if self._accepts(b"client", proof) else REFUSAL

    def may_give_key_up(self, hello: bytes) -> bool:
        """Hears a caller that proves a found secret's public keys. Returns whether it should call again."""
        if not isinstance(key := self._key, FoundSecret):
            return False
        if self._proves(hello, key.notice_key):
            key.on_notice()
        if key.is_final or not self._proves(hello, key.request_key):
            return False
        key.on_request()
        return not key.is_final

    def _proves(self, hello: bytes, key: bytes) -> bool:
        public = Handshake(self._magic, key)
        public._server_nonce = self._server_nonce
        return public.answer_hello(hello) != REFUSAL

    def is_servers_proof(self, proof: bytes | bytearray) -> bool:
        return self._accepts(b"server", proof)

    def keys(self, *, dialled: bool) -> tuple[bytes, bytes]:
        """Returns this end's keys to send and to receive."""
        to_server, to_caller = self._derive(b"to server"), self._derive(b"to caller")
        return (to_server, to_caller) if dialled else (to_caller, to_server)

    def _accepts(self, side: bytes, proof: bytes | bytearray) -> bool:
        if hmac.compare_digest(proof, self._proof(side, encrypts=False)):
            return side == b"client" or not self.encrypts
        if self._key and hmac.compare_digest(proof, self._proof(side, encrypts=True)):
            self.encrypts = True
            return True
        return False

    def _proof(self, side: bytes, encrypts: bool) -> bytes:
        return self._derive(side + b", encrypted" if encrypts else side)

    def _derive(self, purpose: bytes) -> bytes:
        """Returns a value for this connection alone, which only holders of the key can compute."""
        message = self._magic + purpose + self._server_nonce + self._caller_nonce
        return hmac.digest(self._key or b"", message, "sha256")
