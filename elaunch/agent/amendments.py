"""Signs and applies an operator's change to the script's arguments, which reaches the nodes in the job's record.

Whoever can write to the coordinator must not gain a way to run commands. So arguments count only with the signature
of the job's secret, or, in a job of one node, of that agent's own key.
"""

import os

from msgspec.structs import replace

from elaunch import auth, codec
from elaunch.agent.options import MAX_RESTART_ARGS_LENGTH
from elaunch.agent.processes.program import Program
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.records import Amendment, Job

_OWN_KEY = os.urandom(32)

Words = tuple[bool, list[bytes]]  # whether they replace the script's arguments, and the words


def amended(job: Job, program: Program, secret: bytes | None, words: Words, rollback: str) -> Amendment:
    """Returns the job's amendment with these changes too. Raises `ConfigError` if the job cannot take them."""
    before = job.amendment or Amendment("")
    after = Amendment(os.urandom(4).hex(), before.arguments, before.rollback)
    if rollback:
        after = Amendment(after.id, before.arguments, f"{rollback} {after.id}")
    replaces, added = words
    if not (replaces or added):
        return after
    if program.returns_value:
        raise ConfigError("this job runs a function, which has no arguments to change")
    if not secret and job.size.max_nodes > 1:
        raise ConfigError(
            f"a job of several nodes takes new arguments only if it has a secret. Stop it, and start it with the "
            f"new arguments and the same {auth.TOKEN_VARIABLE} on every node"
        )
    if not replaces and (earlier := words_of(job, secret)):
        replaces, added = earlier[0], [*earlier[1], *added]
    if sum(map(len, added)) + len(added) > MAX_RESTART_ARGS_LENGTH or any(b"\0" in word for word in added):
        raise ConfigError(
            f"the new arguments must be text of up to {MAX_RESTART_ARGS_LENGTH} characters in all"
        )
    signed = auth.sign(_key(job, secret), codec.encode((replaces, added)))
    return Amendment(after.id, signed, after.rollback)


def why_unfit(job: Job, program: Program, secret: bytes | None) -> str:
    """Says why this node cannot run the job's new arguments. It must then leave, or its ranks would differ."""
    if not (job.amendment and job.amendment.arguments):
        return ""
    if program.returns_value:
        return "the job was given new arguments, and this node runs a function. Give it another --rdzv-id."
    if words_of(job, secret):
        return ""
    return (
        "the job was given new arguments that this node cannot verify. Start it again with those arguments, "
        f"another --rdzv-id and the same {auth.TOKEN_VARIABLE} on every node."
    )


def program_of(job: Job, program: Program, secret: bytes | None) -> Program:
    """Returns the program with the arguments that the job has now. Ask `why_unfit` before running it."""
    if not (job.amendment and job.amendment.arguments):
        return program
    words = words_of(job, secret)
    return with_words(program, words) if words and not program.returns_value else program


def with_words(program: Program, words: Words) -> Program:
    kept = program.arguments[: 2 if program.arguments[0] == "-m" else 1] if words[0] else program.arguments
    return replace(program, arguments=(*kept, *map(os.fsdecode, words[1])))


def words_of(job: Job, secret: bytes | None) -> Words | None:
    data = auth.verify(_key(job, secret), job.amendment.arguments) if job.amendment else None
    return None if data is None else codec.decode(data, Words)


def _key(job: Job, secret: bytes | None) -> bytes:
    return auth.derive_key(secret or _OWN_KEY, "arguments", job.run)
