"""A compiled script runs, or is refused, as under plain Python, whatever its name."""

import py_compile
import sys

import pytest

DAMAGE = {
    "none": lambda data: data,
    "another version's": lambda data: b"\x01" + data[1:],
    "half a magic number": lambda data: data[:2] + b"xx" + data[4:],
    "cut short": lambda data: data[:30],
}


@pytest.mark.parametrize(
    ("name", "damage", "warm"),
    [
        ("compiled", "none", "off"),
        ("compiled.py", "none", "always"),
        ("compiled.pyc", "another version's", "off"),
        ("compiled.bin", "half a magic number", "off"),
        ("compiled", "cut short", "off"),
    ],
)
def test_it_ends_as_under_plain_python(lab, name, damage, warm):
    source = lab.script("import sys; print(__file__, type(__loader__), sys.argv, sys.path[0])", prelude="")
    path = lab.folder / name
    py_compile.compile(lab.folder / source, path)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    plain = lab.spawn(sys.executable, name, "argument")
    agent = lab.run(f"--warm={warm}", name, "argument", status=plain.wait())
    assert (plain.wait() == 0) == (damage == "none")
    assert agent.stdout == plain.stdout and plain.stderr in agent.stderr
