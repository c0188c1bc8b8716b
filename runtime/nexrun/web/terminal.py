"""A run's output as a terminal would show it: with its colours, and lines redrawn by `\\r`.

Colours become a few fixed classes, so nothing that a job prints reaches an attribute.
"""

import re
from collections.abc import Iterator

from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.style import Style

_CHUNK_LEN = 2000
_MAX_STYLED = 4000  # pieces, after which the rest is plain: each takes time to render
_MAX_CARRIED = 8  # colour codes, from the text that a `\r` has drawn over
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,60}m")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-Z])")
_REDRAWN = re.compile(r"^[^\n]*\r(?=[^\r\n])|\r", re.M)


def pieces(output: str) -> Iterator[tuple[str, str]]:
    """Text a little at a time, each with its classes."""
    output = _ESCAPE.sub(lambda found: found[0] if _COLOUR.fullmatch(found[0]) else "", output)
    lines = _REDRAWN.sub(
        lambda found: "".join(_COLOUR.findall(found[0])[-_MAX_CARRIED:]), output
    ).split("\n")
    decoder, plain, styled = AnsiDecoder(), "", 0
    for number, line in enumerate(lines, 1):
        for part in re.split(f"({_COLOUR.pattern})", line + "\n" * (number < len(lines))):
            if _COLOUR.fullmatch(part):
                decoder.decode_line(part if styled < _MAX_STYLED else "\x1b[0m")
                yield "", ""  # which lets the caller give way, though no text follows
            elif part and (classes := _classes(decoder.style)):
                yield from ((plain, ""), (part, classes))
                plain, styled = "", styled + 1
            elif len(plain := plain + part) > _CHUNK_LEN:
                yield plain, ""
                plain = ""
    yield plain, ""


def _classes(style: Style) -> str:
    if not style:
        return ""
    names = [name for name in ("bold", "dim", "italic", "underline") if getattr(style, name)]
    if style.color is not None and not style.color.is_default:
        names.append(f"colour-{(style.color.downgrade(ColorSystem.STANDARD).number or 0) % 8}")
    return " ".join(names)
