"""Long input takes linear time. These are so long that quadratic time would run into the tests' time limit."""

import pytest

from elaunch.agent.options import parse_signals, split_restart_args
from elaunch.errors import ConfigError
from elaunch.launcher.ssh.hosts import parse_hosts
from elaunch.parsing import collecting_warnings
from elaunch.text import printable

MILLION = 10**6


@pytest.mark.parametrize(
    "text",
    ["[" * MILLION, "a[1" * MILLION, "u" * MILLION + "@a[1-16000]", f"a[1-17000][1{' ' * 10 * MILLION}]"],
    ids=["brackets", "ranges", "user", "spaces"],
)
def test_hosts_are_refused(text):
    with pytest.raises(ConfigError, match=r"too (many|long)"):
        parse_hosts(text)


def test_restart_args_are_refused():
    with pytest.raises(ConfigError, match="too long"):
        split_restart_args("'" + "a" * 10 * MILLION)


def test_each_of_many_warnings_is_taken_once():
    with collecting_warnings() as messages:
        parse_signals(",".join(f"x{number % 20_000}" for number in range(30_000)))
    assert len(messages) == 20_000


def test_carriage_returns_are_shown_unless_they_end_a_line():
    assert printable("\r" * MILLION + "a\r\r\n") == "\\r" * MILLION + "a\n"
