"""Stacks read from outside equal Python's own, and reading them changes nothing."""

import contextlib
import errno
import json
import os
import random
import sys
import types

import pytest

from elaunch.agent.slowness.sampling.reader import StackReader, Unreadable, line_runs, open_python
from tests.support.pythons import conda_python
from tests.support.waiting import wait_until

PYTHONS = [
    "ours",
    "3.11",
    pytest.param("3.12", marks=pytest.mark.optin),
    pytest.param("3.13", marks=pytest.mark.optin),
    "3.14",
]
RESTING = """
    import gc, json, os, sys, threading, time, traceback

    def rest():
        frames = [[each.filename, each.lineno, each.name] for each in traceback.extract_stack()[:-1]]
        os.write(1, json.dumps(frames[::-1]).encode() + b"\\n"); sys.stdin.readline()

    class Größe:
        def __init__(self):
            deep(150)

        def __del__(self):
            rest()

    def deep(depth):
        return deep(depth - 1) if depth else sorted([1], key=lambda _: next(数据()))

    def 数据():
        yield (
            rest()
        )

    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
    gc.disable()
    cycle = Größe()
    cycle.itself = cycle
    del cycle
    gc.collect()
"""
CHANGING = """
    import ctypes, os, threading

    def deep(depth):
        return deep(depth - 1) + 1 if depth else sum(each for each in range(5))

    print(ctypes.CDLL(None).usleep(300_000), flush=True)  # A signal would cut it short.
    while not os.path.exists("done"):
        for depth in range(0, 400, 7):
            assert eval(compile(f"deep({depth})", "made", "eval")) == depth + 10
        threading.Thread(target=deep, args=[50]).start()
"""


def python_of(version):
    return sys.executable if version == "ours" else conda_python(version)


def opened(pid, open=StackReader):
    def attempt():
        with contextlib.suppress(Unreadable):
            return open(pid)

    return contextlib.closing(wait_until(attempt, "the interpreter to start"))


@pytest.mark.parametrize("version", PYTHONS)
def test_a_stack_is_what_python_says_and_the_collector_is_seen(lab, version):
    script = lab.script(RESTING, "trainé 🙂.py", prelude="")
    process = lab.spawn(python_of(version), script, stdin=-1)
    with process.process.stdin as stdin:
        for stop, is_collecting in enumerate((False, True)):
            wait_until(lambda: process.stdout.count("\n") > stop, process)  # noqa: B023
            with opened(process.pid) as reader:
                sample = wait_until(lambda: (found := reader.sample()).state == "S" and found)
            frames = [[frame.file, frame.line, frame.function] for frame in sample.stack]
            assert frames[0][2] == "rest" and frames[1:] == json.loads(process.stdout.split("\n")[stop])
            assert sample.is_collecting == is_collecting
            os.write(stdin.fileno(), b"\n")
    assert process.wait() == 0


@pytest.mark.parametrize("version", PYTHONS)
def test_a_stack_that_keeps_changing_is_read_without_harm(lab, version):
    process = lab.spawn(python_of(version), lab.script(CHANGING, prelude=""))
    with opened(process.pid) as reader:
        wait_until(lambda: reader.sample() and process.stdout, process)
        samples = []

        def has_seen_it_move():
            samples.extend(reader.sample() for _ in range(50))
            return (
                len({len(each.stack) for each in samples if each.stack and each.stack[0].function == "deep"})
                > 3
            )

        wait_until(has_seen_it_move, "stacks of several depths")
        lab.touch("done")
        assert process.wait() == 0 and process.stdout == "0\n"
        assert reader.sample() is None


def test_code_that_takes_the_address_of_freed_code_is_not_taken_for_it(lab):
    body = """
        import sys
        for number in range(20):
            code = compile("\\n" * number + "print(id(code), flush=True); sys.stdin.readline()", "made", "exec")
            exec(code)
            del code
    """
    process = lab.spawn(sys.executable, lab.script(body, prelude=""), stdin=-1)
    with process.process.stdin as stdin, opened(process.pid) as reader:
        for number in range(20):
            wait_until(lambda: process.stdout.count("\n") > number, process)  # noqa: B023
            assert reader.sample().stack[0].line == number + 1
            os.write(stdin.fileno(), b"\n")
    assert process.wait() == 0 and len(set(process.stdout.split())) < 20


def test_data_that_takes_the_place_of_freed_code_is_never_shown(lab, monkeypatch):
    body = """
        import sys
        wait = lambda: (print(flush=True), sys.stdin.readline())
        while True:
            number = len(sys.argv)
            eval(wait.__code__.replace(co_name=f"made{number:016}", co_filename=f"file{number:016}"))
            data = [f"DATA{each:016}" for each in range(20_000)]
            wait()
            del data
    """
    process = lab.spawn(sys.executable, lab.script(body, prelude=""), stdin=-1)
    pread, lines, reads = os.pread, 1, 0

    def go_on():
        nonlocal lines
        os.write(process.process.stdin.fileno(), b"\n")
        lines += 1
        wait_until(lambda: process.stdout.count("\n") == lines, process)

    def frees_the_code_first(*arguments):
        nonlocal reads
        if (reads := reads - 1) == 0:
            go_on()
        return pread(*arguments)

    wait_until(lambda: process.stdout, process)
    monkeypatch.setattr(os, "pread", frees_the_code_first)
    with process.process.stdin:
        for number in range(1, 16):
            with opened(process.pid) as reader:
                reads = number
                assert "DATA" not in repr(reader.sample()), number
            go_on()
        process.process.kill()


def test_a_read_that_fails_or_gives_rubbish_costs_only_that_sample(lab, monkeypatch):
    process = lab.spawn(sys.executable, lab.script(RESTING.replace("150", "3"), prelude=""), stdin=-1)
    wait_until(lambda: process.stdout, process)
    chance, pread, reads = random.Random(0), os.pread, 0

    def sample(bad_read=None, is_error=False):
        def faulty(fd, size, offset):
            nonlocal reads
            if (reads := reads + 1) != bad_read:
                return pread(fd, size, offset)
            if is_error:
                raise OSError(errno.EIO, "Input/output error")
            return bytes(
                chance.choice((0, byte, byte, byte, chance.randrange(256)))
                for byte in pread(fd, size, offset)
            )

        nonlocal reads
        reads = 0
        with monkeypatch.context() as patch, contextlib.suppress(Unreadable):
            patch.setattr(os, "pread", faulty)
            with contextlib.closing(StackReader(process.pid)) as reader:
                return reader.sample()

    with process.process.stdin:
        right = wait_until(lambda: (found := sample()).state == "S" and found)
        assert sample() == right and len(right.stack) > 5
        for number in range(1, reads + 1):
            assert sample(number, is_error=True) in (right, None)
            sample(number)
        assert sample() == right


def test_the_python_beneath_a_shell_is_found(lab):
    script = lab.script("import time\nprint(flush=True)\ntime.sleep(1000)", prelude="")
    shell = lab.spawn("sh", "-c", f"{sys.executable} {script}; true")
    wait_until(lambda: shell.stdout, shell)
    with opened(shell.pid, open_python) as reader:
        wait_until(lambda: [frame.line for frame in reader.sample().stack] == [3])


@pytest.mark.parametrize("program", ["an old Python", "another program"])
def test_what_cannot_be_read_is_refused(lab, program):
    old = [conda_python("3.8"), "-c", "import time; print(flush=True); time.sleep(1000)"]
    process = lab.spawn(*(old if "old" in program else ["sh", "-c", "echo; sleep 1000"]))
    wait_until(lambda: process.stdout, process)
    with pytest.raises(Unreadable, match=r"not an ordinary build of CPython 3\.11 to"):
        open_python(process.pid)


def test_lines_agree_with_pythons_own_table():
    with open(json.decoder.__file__) as file:
        codes = [compile(file.read() + "\n" * 5000 + "far = 1", "decoder", "exec")]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        runs = list(line_runs(code.co_linetable, code.co_firstlineno))
        assert runs[-1][0] == len(code.co_code)
        for start, _, line in code.co_lines():
            assert line in (None, next(ours for end, ours in runs if end > start))
