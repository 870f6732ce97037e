"""One process calls another on the same host, through `elaunch.rpc` and then through `torch.distributed.rpc`.

Both run the same code with 16 handler threads, and every result is checked. elaunch authenticates its links;
torch does not. The two take three turns each, in fresh processes. A turn gives the median over 2 s after a
warm-up, and a figure is the median of its turns.

The small call adds two integers. "Pipelined" makes 2,000 such calls with `rpc_async` and then waits for all.
The array is a 64 MiB tensor, sent as an argument to a function that returns its last element.

The training step runs two layers of 256 by 256, one on each worker, on a batch of 32 with one compute thread:
forward, distributed backward, and SGD through the distributed optimizer. After 20 steps the weights of both sides
must equal, bit for bit, those of the same model in one process.

On one host torch uses its default channels. "TCP only" gives it the `uv` transport and the `basic` channel,
and turns off elaunch's shared memory, Unix sockets and encryption. The encrypted rows turn encryption back on, as
it is by default between hosts; torch's side of them is its unencrypted TCP.

Idle CPU is the callee's over one second without traffic. The kill is a SIGKILL of the callee, on TCP.
"""

import contextlib
import json
import os
import secrets
import signal
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.results import Row
from elaunch.rendezvous.ports import PortClaim

OURS, TORCH = "elaunch.rpc", "torch.distributed.rpc"
PIPELINED_CALLS = 2000
TURNS = 3
WORKS = ("round_trip", "pipelined", "remote", "array", "training", "idle")
TCP_WORKS = ("round_trip", "array")


def measure(module, works, **options):
    """Seconds for each piece of work."""
    claim = PortClaim.take()
    environment = os.environ | {
        "ELAUNCH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
        "PYTHONWARNINGS": "ignore",
    }
    command = [sys.executable, str(Path(__file__).with_name("rpc_worker.py")), module]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "01":
            arguments = [rank, str(claim.port), json.dumps(options), *works]
            process = subprocess.Popen(command + arguments, env=environment, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=120)[0] for process in processes]
        statuses = [process.returncode for process in processes]
        assert statuses == [0, -signal.SIGKILL if "kill" in works else 0], f"{module} ended with {statuses}"
    return json.loads(outputs[0])


def in_turns(*sides):
    """The figures of each side. They alternate, so that a slow spell of the machine falls on all of them."""
    turns = [[side() for side in sides] for _ in range(TURNS)]
    return [
        {work: statistics.median(turn[work] for turn in side) for work in side[0]}
        for side in zip(*turns, strict=True)
    ]


def run():
    def row(title, work, ours, peer, min_ratio=None):
        unit, scale = ("ms", 1e3) if work in ("array", "training") else ("µs", 1e6)
        return Row(title, unit, ours[work] * scale, peer[work] * scale, "torch RPC", min_ratio=min_ratio)

    ours, peer = in_turns(lambda: measure(OURS, WORKS), lambda: measure(TORCH, WORKS))
    yield row("RPC round trip, small call", "round_trip", ours, peer, 2)
    rates = (PIPELINED_CALLS / side["pipelined"] for side in (ours, peer))
    yield Row("RPC, pipelined calls", "calls/s", *rates, "torch RPC", higher_is_better=True, min_ratio=10)
    yield row("RPC, remote + to_here", "remote", ours, peer, 1.5)
    yield row("RPC, 64 MiB array, one host", "array", ours, peer, 2)
    yield row("RPC, training step over two workers", "training", ours, peer, 1.5)
    yield Row(
        "RPC, CPU of an idle worker",
        "% of a core",
        100 * ours["idle"],
        100 * peer["idle"],
        "torch RPC",
        limit=1,
    )

    ours, peer, encrypted = in_turns(
        lambda: measure(OURS, TCP_WORKS, tcp_only=True, encrypt=False),
        lambda: measure(TORCH, TCP_WORKS, _transports=["uv"], _channels=["basic"]),
        lambda: measure(OURS, (*TCP_WORKS, "kill"), tcp_only=True, encrypt=True),
    )
    yield row("RPC round trip, TCP only", "round_trip", ours, peer)
    yield row("RPC, 64 MiB array, TCP only", "array", ours, peer, 1.25)
    yield row("RPC round trip, encrypted TCP", "round_trip", encrypted, peer)
    yield row("RPC, 64 MiB array, encrypted TCP", "array", encrypted, peer, 1)
    yield Row("RPC, killed callee to failed call", "ms", 1e3 * encrypted["kill"], limit=1000)
