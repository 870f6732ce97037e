from pathlib import Path

import pytest

from elaunch.agent.output import DefaultLogsSpecs, Std
from elaunch.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0", Std.NONE),
        (" 3\r\n", Std.ALL),
        ("0:1,1:2", {0: Std.OUT, 1: Std.ERR}),
        ("127: 3, 10:0,", {127: Std.ALL, 10: Std.NONE}),
    ],
)
def test_streams_are_read_from_text(text, expected):
    assert Std.from_str(text) == expected


@pytest.mark.parametrize(
    "text", ["", "4", "-1", "all", "0:4", "-1:1", "0:1:2", "0:1,2", "1,2", "0:1,0:2", ":"]
)
def test_bad_text_is_quoted_in_the_refusal(text):
    with pytest.raises(ConfigError, match=repr(text)):
        Std.from_str(text)


def test_specs_accept_plain_values():
    specs = DefaultLogsSpecs(Path("logs"), 3, {0: 1}, [1, 2])
    assert specs == DefaultLogsSpecs("logs", Std.ALL, {0: Std.OUT}, {1, 2})
    assert specs.redirects is Std.ALL and specs.tee[0] is Std.OUT


@pytest.mark.parametrize("bad", [{"tee": 7}, {"redirects": {"a": 1}}, {"local_ranks_filter": "0,1"}])
def test_bad_specs_are_refused(bad):
    with pytest.raises(ConfigError):
        DefaultLogsSpecs(**bad)
