"""A run's output as it comes: untouched in a pipe, and made safe on a terminal."""

import os
import re
import sys

from nexrun.text import printable, redact

# The start of what may turn out to be a URL's secret, or a CRLF, when the rest arrives.
_UNFINISHED = re.compile(r"(?:[:?&]\S*+|\r)\Z")
_MAX_HELD_LEN = 2000


def sanitize(output: str) -> str:
    return printable(redact(output).replace("\r\n", "\n"), "\n\t")


class Screen:
    def __init__(self) -> None:
        self._held = {name: "" for name, fd in (("stdout", 1), ("stderr", 2)) if os.isatty(fd)}

    def show(self, stream: str, text: str) -> None:
        if stream in self._held:
            text = self._held[stream] + text
            found = _UNFINISHED.search(text, max(0, len(text) - _MAX_HELD_LEN))
            self._held[stream] = rest = found[0] if found else ""
            text = sanitize(text.removesuffix(rest))
        relay(stream, text)

    def finish(self) -> None:
        for stream, text in self._held.items():
            relay(stream, sanitize(text))


def relay(stream: str, text: str) -> None:
    if stream in ("stdout", "stderr"):
        file = getattr(sys, f"__{stream}__")
        file.buffer.write(text.encode(errors="backslashreplace"))
        file.flush()
