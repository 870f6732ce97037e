import pytest

from elaunch.text import printable


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[1;31mred\x1b[0m\r\n\tné\xa0日本", "red\n\tné\xa0日本"),
        ("\x1b]0;title\x07 \x9b2J a\rb", r"\x1b]0;title\x07 \x9b2J a\rb"),
        ("\x1b\x1b[0m[2J", r"\x1b[2J"),
        ("txt\u202e.exe \udcff", r"txt\u202e.exe \udcff"),
    ],
)
def test_colours_go_and_other_controls_are_shown(text, shown):
    assert printable(text) == shown
