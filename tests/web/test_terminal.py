import pytest

from nexrun.web.terminal import pieces


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        (
            "a\x1b[1;31mb\nc\x1b[0md",
            [("a", ""), ("b\n", "bold colour-1"), ("c", "bold colour-1"), ("d", "")],
        ),
        ("\x1b[38;2;0;200;0mok\x1b[39m.", [("ok", "colour-2"), (".", "")]),
        ("10%\r50%\r100%\r\ndone\r\n", [("100%\ndone\n", "")]),
        ("\x1b[33m1\r2", [("2", "colour-3")]),
        ("\x1b[2J\x1b]0;title\x07\x1b]8;;http://a.test\x1b\\link\x1b(B", [("link", "")]),
        ("\x1b[99999999999;;38;5m<b>", [("<b>", "")]),
    ],
)
def test_output_looks_as_in_a_terminal(output, shown):
    assert [piece for piece in pieces(output) if piece[0]] == shown


def test_a_colour_for_each_character_loses_no_text():
    found = list(pieces("".join(f"\x1b[3{n % 8}m{n % 10}" for n in range(9000))))
    assert "".join(text for text, _ in found) == "0123456789" * 900
    assert sum(bool(classes) for _, classes in found) <= 4001
