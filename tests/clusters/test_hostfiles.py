import pytest

from elaunch.errors import ConfigError
from elaunch.launcher.ssh.hosts import parse_hosts, read_hostfile


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "hosts").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_hostfile(str(tmp_path / "hosts"))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=1\n",
        "\ufeffa slots=2\r\n\r\nb slots=1",
        "a slots=2\rb slots=1\r",
        "# rack 7\n  a\tSLOTS = 2   # fast\nb\u00a0slots=1\n\n\n",
        "a:2\nb:1\n",
        '"a","slots=2"\n,\n"b";1\n',
        "a slots=2 max_slots=8\nb max-slots=1\n",
        "a\nb cpu=1\nA\n",
    ],
)
def test_a_hostfile_as_people_save_it(read, text):
    assert read(text) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a, b;c  d,", [(name, None) for name in "abcd"]),
        ("gpu[08-10,3]:4", [(f"gpu{number}", 4) for number in ("08", "09", "10", "3")]),
        ("r[1-2]n[1-2]", [(name, None) for name in ("r1n1", "r1n2", "r2n1", "r2n2")]),
        ("me@10.0.0.1:2,fe80::1,[::1]:3", [("me@10.0.0.1", 2), ("fe80::1", None), ("::1", 3)]),
    ],
)
def test_hosts_on_the_command_line(text, hosts):
    assert parse_hosts(text) == hosts


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "names no host"),
        ("a\nb c\n", "line 2 of .* has 'c' after the host"),
        ("host,slots\na,2\n", "line 1 of .* has 'slots'"),
        ("a slots=0", "0 slots"),
        ("a slots=two", "'slots=two'"),
        ("a slots=2 slots=3", "'slots=3'"),
        ("a:2222", "ssh port belongs"),
        ("a:22 slots=8", "slots twice"),
        ("-V", "not a host"),
        ("a$b", "not a host"),
        ("a\n8\n", "line 2 .* not a host"),
        ("n[5-1]", "bad range"),
        ("n[1-999999999]", "too many hosts"),
        pytest.param("n" + "[1]" * 1000, "too many ranges", id="ranges"),
        pytest.param("#" * (1 << 21), "too long", id="size"),
        ("a slots=2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_hostfile_is_refused(read, text, words):
    with pytest.raises(ConfigError, match=words):
        read(text)
