import asyncio
import os
import subprocess
import sys
import termios
import threading
import time
import tty
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elaunch.agent.output import Console, console, lines, overflow, stream, writer
from tests.output.rig import Rig, Screen, until


def terminal(size=(31, 97)):
    far, near = os.openpty()
    tty.setraw(near)
    termios.tcsetwinsize(near, size)
    return Screen((far, near)).watch()


def test_lines_written_in_pieces_stay_whole(monkeypatch):
    monkeypatch.setattr(lines, "BRIEF_HOLD_S", 60)
    monkeypatch.setattr(lines, "LONG_HOLD_S", 60)
    rig = Rig()
    asyncio.run(rig.run("for i in range(200): print(me, str(me) * (i * 50), me)", ranks=range(4)))
    expected = [f"{me} {str(me) * (i * 50)} {me}" for me in range(4) for i in range(200)]
    assert Counter(rig.finish()[0].decode().splitlines()) == Counter(expected)


def test_prompt_appears_live_and_nobody_continues_its_line():
    async def scenario():
        output = await rig.open(ranks=(0, 1))
        (first, _), (second, _) = fds = output.child_fds(0), output.child_fds(1)
        os.write(first, b"(Pdb) ")
        await until(lambda: screen.data == b"(Pdb) ")
        os.write(second, b"step 1\nloading")
        await until(lambda: screen.data.endswith(b"loading"))
        rig.console.say("restarting\n  because")
        os.write(second, b"\ndone\n")
        await output.close()
        for fd in sum(fds, ()):
            os.close(fd)

    screen = Screen().watch()
    rig = Rig(screen, screen)
    asyncio.run(scenario())
    assert rig.finish()[0] == b"(Pdb) \nstep 1\nloading\nelaunch: restarting\n  because\ndone\n"


def test_progress_bar_is_live_and_keeps_its_prefix(tmp_path):
    async def scenario():
        output = await rig.open()
        stdout, stderr = output.child_fds(0)
        for frame in (b"\r10%", b"\r20%"):
            os.write(stderr, frame)
            await until(lambda frame=frame: rig.err.data.endswith(frame[1:]))
        os.write(stderr, b"\r\nend\n")
        await output.close()
        os.close(stdout)
        os.close(stderr)
        assert output.stderr_tail(0) == "20%\nend\n"

    rig = Rig(log_dir=tmp_path, tee=3)
    asyncio.run(scenario())
    assert rig.finish()[1] == b"\r[trainer0]:10%\r[trainer0]:20%\r\n[trainer0]:end\n"


@given(st.lists(st.tuples(st.sampled_from("ab"), st.text("x\r\n", min_size=1, max_size=6)), max_size=20))
def test_any_interleaving_keeps_sources_apart_and_loses_no_text(writes):
    screen = Screen().watch()
    shared = Console(screen.fd, screen.fd)
    mid_line = {"a": False, "b": False}
    for source, text in writes:
        shared.stdout.show(
            source, text.replace("x", source).encode(), source.upper().encode(), mid_line[source]
        )
        mid_line[source] = not text.endswith("\n")
    shared.close(60)
    shown = screen.finish().decode()
    for source in "ab":
        assert shown.count(source) == sum(text.count("x") for who, text in writes if who == source)
    for line in shown.split("\n"):
        assert len(set(line.lower()) - {"\r"}) <= 1
        assert all(row[0].isupper() and row[1:] == row[1:].lower() for row in line.split("\r") if row)


def test_bars_of_two_ranks_share_a_terminal_row():
    screen = terminal()
    shared = Console(screen.fd, screen.fd)
    shared.stderr.show("a", b"\r10%", b"", False)
    shared.stderr.show("b", b"\r20%", b"", False)
    shared.close(60)
    assert screen.finish() == b"\r10%\r\x1b[K\r20%"


def test_worker_sees_a_terminal_unless_the_stream_goes_to_a_file(tmp_path):
    rig = Rig(terminal(), terminal(), log_dir=tmp_path, tee=2)
    asyncio.run(
        rig.run("print(os.isatty(1), os.isatty(2), tuple(os.get_terminal_size(1)), '\\t' + 'x' * 9000)")
    )
    assert rig.finish()[0] == b"True False (97, 31) \t" + b"x" * 9000 + b"\n"


def test_worker_terminal_follows_a_resize(monkeypatch):
    async def scenario():
        output = await rig.open()
        stdout, stderr = output.child_fds(0)
        termios.tcsetwinsize(rig.out.fd, (50, 200))
        os.write(stdout, b"x\n")
        await until(lambda: termios.tcgetwinsize(stdout) == (50, 200))
        assert not os.isatty(stderr)
        await output.close()
        os.close(stdout)
        os.close(stderr)

    monkeypatch.setattr(stream, "_RESIZE_INTERVAL_S", 0)
    rig = Rig(terminal())
    asyncio.run(scenario())
    rig.finish()


@pytest.mark.parametrize("blocking", [True, False])
def test_slow_console_loses_nothing_and_keeps_its_mode(monkeypatch, blocking):
    monkeypatch.setattr(writer, "STALL_S", 60)
    monkeypatch.setattr(writer, "PAUSE_BYTES", 1000)
    monkeypatch.setattr(console, "BUFFER_BYTES", 2000)
    screen = Screen().watch(pause_s=0.001, size=8192)
    os.set_blocking(screen.fd, blocking)
    rig = Rig(screen)
    asyncio.run(rig.run("for i in range(400): os.write(1, b'%999d\\n' % (me * 400 + i))", ranks=range(3)))
    assert os.get_blocking(screen.fd) == blocking
    out, err = rig.finish()
    assert sorted(map(int, out.split())) == list(range(1200))
    assert err == b""


def test_held_back_worker_waits_but_does_not_look_silent(monkeypatch):
    async def scenario():
        output = await rig.open()
        stdout, stderr = output.child_fds(0)
        os.set_blocking(stdout, False)
        assert output.last_output_at(0) is None
        accepted = refusals = 0
        while refusals < 50:
            try:
                accepted += os.write(stdout, b"x" * 4095 + b"\n")
                refusals = 0
            except BlockingIOError:
                refusals += 1
                await asyncio.sleep(0)
            assert accepted < 2 * writer.PAUSE_BYTES
        now = time.monotonic()
        assert output.last_output_at(0) >= now
        await output.close()
        os.close(stdout)
        os.close(stderr)
        return accepted

    monkeypatch.setattr(writer, "STALL_S", 60)
    rig = Rig(Screen())
    accepted = asyncio.run(scenario())
    rig.out.watch()
    assert len(rig.finish()[0]) == accepted


NUMBERED = "for i in range(120): os.write(1, b'%99999d\\n' % i)"


def stall_soon(monkeypatch):
    monkeypatch.setattr(writer, "STALL_S", 0.3)
    monkeypatch.setattr(lines, "BRIEF_HOLD_S", 60)
    monkeypatch.setattr(lines, "LONG_HOLD_S", 60)


def stalled_rig(monkeypatch, **specs):
    stall_soon(monkeypatch)
    screen = Screen()
    rig = Rig(screen, screen, **specs)
    asyncio.run(rig.run(NUMBERED))
    rig.console.say("the root cause")
    assert rig.console.stdout.writer._queued_bytes < console.BUFFER_BYTES + 1_000_000
    return rig


def numbers_in(data):
    return [int(line.split()[-1]) for line in data.splitlines() if not line.startswith(b"elaunch:")]


def test_a_stalled_console_gets_all_its_output_in_order_once_it_reads_again(
    monkeypatch, tmp_path, overflow_base
):
    rig = stalled_rig(monkeypatch, log_dir=tmp_path, tee=3)
    rig.job.close(60)
    assert (tmp_path / "job_run/round_0/rank_0/stdout.log").stat().st_size == 12_000_000
    rig.out.watch()
    out = rig.finish()[0]
    assert numbers_in(out) == list(range(120))
    assert out.count(b"\nelaunch: nothing is reading the console") == 1
    assert out.endswith(b"\nelaunch: the root cause\n")
    assert not list(overflow_base.iterdir())


def test_what_a_stalled_console_has_not_taken_at_the_end_is_left_in_a_private_file(
    monkeypatch, overflow_base
):
    rig = stalled_rig(monkeypatch)
    rig.console.close(0.05)  # It returns although nobody reads.
    assert rig.console.stdout._overflow.writer.drain(60)
    (file,) = overflow_base.glob("*/*")
    assert file.name == "console.log" and file.parent.stat().st_mode & 0o077 == 0
    assert numbers_in(file.read_bytes()) == list(range(120))
    assert file.read_bytes().endswith(b"\nelaunch: the root cause\n")
    rig.out.watch()
    assert f"the rest of its output goes to {file}".encode() in rig.finish()[0]


@pytest.mark.parametrize("trouble", ["limit", "no folder"])
def test_a_worker_waits_once_the_disk_cannot_hold_its_output_either(monkeypatch, overflow_base, trouble):
    async def scenario():
        running = asyncio.create_task(rig.run(NUMBERED))
        await until(lambda: rig.console.stdout.writer._unstored_bytes > console.BUFFER_BYTES)
        assert not (await asyncio.wait([running], timeout=0.3))[0]
        assert rig.console.stdout.writer._unstored_bytes < console.BUFFER_BYTES + 300_000
        screen.watch()
        await running

    monkeypatch.setattr(overflow, "MAX_BYTES", 1_000_000) if trouble == "limit" else overflow_base.rmdir()
    stall_soon(monkeypatch)
    screen = Screen()
    rig = Rig(screen, screen)
    asyncio.run(scenario())
    assert numbers_in(rig.finish()[0]) == list(range(120))


def test_what_is_left_at_the_end_is_kept_even_past_the_limit(monkeypatch, overflow_base):
    monkeypatch.setattr(overflow, "MAX_BYTES", 5_000_000)
    rig = stalled_rig(monkeypatch)
    rig.console.close(0.05)
    (file,) = overflow_base.glob("*/*")
    assert numbers_in(file.read_bytes()) == list(range(120))
    rig.out.watch()
    rig.finish()


def test_the_agent_waits_at_the_end_for_a_console_whose_output_no_disk_takes(overflow_base):
    overflow_base.rmdir()
    rig = Rig(Screen())
    rig.console.stdout.show("a", b"x\n" * 100_000, b"", False)
    closing = threading.Thread(target=rig.console.close, args=[0.05], daemon=True)
    closing.start()
    asyncio.run(until(lambda: b"waiting for a reader of stdout" in rig.err.data))
    assert closing.is_alive()
    rig.out.watch()
    closing.join(60)
    assert not closing.is_alive() and len(rig.finish()[0]) == 200_000


def test_stalled_stdout_does_not_hold_up_messages():
    rig = Rig(Screen())
    rig.console.stdout.show("a", b"x\n" * 100_000, b"", False)
    rig.console.say("still here")
    asyncio.run(until(lambda: rig.err.data == b"elaunch: still here\n"))
    rig.out.watch()
    assert len(rig.finish()[0]) == 200_000


def test_closed_console_gets_one_notice(tmp_path):
    rig = Rig(Screen(), log_dir=tmp_path)
    os.close(rig.out.far_fd)
    asyncio.run(rig.run("for i in range(30): print('x' * 99_999)"))
    rig.console.close(60)
    rig.job.close(60)
    os.close(rig.out.fd)
    (notice,) = rig.err.finish().splitlines()
    assert notice.startswith(b"elaunch: cannot write to stdout (Broken pipe)")
    assert (tmp_path / "job_run/round_0/rank_0/stdout.log").stat().st_size == 3_000_000


def test_a_silent_job_starts_no_thread_and_imports_nothing_heavy():
    code = """
import asyncio, sys, threading
before = set(sys.modules)
import elaunch.agent.hardware.counting, elaunch.agent.hardware.numa, elaunch.metrics.events
from elaunch.agent.output import *
async def main():
    console = Console()
    output = await JobOutput(console, DefaultLogsSpecs()).open_round("job", "run", 0, "role", [0])
    output.child_fds(0)
    await output.close()
    console.close(1)
asyncio.run(main())
heavy = {"json", "rich", "prometheus_client", "psutil", "importlib.metadata"}
print(threading.active_count(), heavy & set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b"1 set()\n"
