"""What a run prints and logs: its start and its end are kept, and its lines go to the log."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

from nexrun.system.logs import LEVELS, Fields, log
from nexrun.text import shorten

HEAD_LEN = 16_000
TAIL_LEN = 48_000
MAX_LINES_A_SECOND = 2000
_MAX_LINE_LEN = 4000
_GAP = "\n[... {:,} characters left out ...]\n"
_GAP_PATTERN = re.compile(r"\n\[\.\.\. ([\d,]+) characters left out \.\.\.\]\n")
_RESERVED = ("timestamp", "level", "task", "run")


class Excerpt(NamedTuple):
    head: str
    left_out: int = 0
    tail: str = ""


class RunOutput:
    """`on_text(stream, text)` hears of each addition. `tags` name the run in the log."""

    def __init__(self, tags: Callable[[], Fields], on_text: Callable[[str, str], object]) -> None:
        self._tags, self._on_text = tags, on_text
        self._head = ""
        self._parts: list[str] = []
        self._kept = self._left_out = 0
        self._unended: dict[str, str] = {}  # by stream, a line that is not yet logged
        self._second = self._budget = 0  # how many lines may still be logged in that second

    def __str__(self) -> str:
        head, left_out, tail = self._excerpt()
        return head + _GAP.format(left_out) + tail if left_out else head + tail

    def printed(self, stream: str, text: str) -> None:
        self.add(stream, text)
        if log.level > LEVELS["info"] or not self._has_budget():
            return
        *lines, rest = (self._unended.pop(stream, "") + text).split("\n", self._budget)
        if len(lines) < self._budget and rest:
            if len(rest) < _MAX_LINE_LEN:
                self._unended[stream] = rest
            else:
                lines.append(rest)
        for line in lines:
            self._log("info", line, {"stream": stream})

    def logged(self, level: str, event: str, fields: Fields) -> None:
        fields = without_reserved(fields)
        exception = fields.get("exception")
        pairs = "".join(f" {key}={value!r}" for key, value in fields.items() if key != "exception")
        trace = f"{exception}\n" if exception else ""
        self.add("stderr", f"[{level}] {event}{pairs}\n{trace}")
        if LEVELS[level] >= log.level and self._has_budget():
            self._log(level, event, fields)

    def flush(self) -> None:
        """Log the lines that never ended."""
        while self._unended:
            stream, line = self._unended.popitem()
            self._log("info", line, {"stream": stream})

    def add(self, stream: str, text: str) -> None:
        """Keep text without logging it."""
        self._parts.append(text)
        self._kept += len(text)
        if self._kept > 2 * (HEAD_LEN + TAIL_LEN):
            self._head, self._left_out, tail = self._excerpt()
            self._parts, self._kept = [tail], len(tail)
        self._on_text(stream, text)

    def take(self) -> Excerpt:
        """What was added since the last call, for `extend` in another process."""
        excerpt = self._excerpt()
        self._head, self._parts, self._kept, self._left_out = "", [], 0, 0
        return excerpt

    def extend(self, stream: str, excerpt: Excerpt) -> None:
        head, left_out, tail = excerpt
        if left_out:  # then its head and tail are full, and its tail pushes out ours
            self.add(stream, head)
            self._head, before, pushed_out = self._excerpt()
            self._parts, self._kept, self._left_out = [], 0, before + len(pushed_out) + left_out
            self.add(stream, tail)
        elif head:
            self.add(stream, head + tail)

    def _excerpt(self) -> Excerpt:
        head, rest = self._head, "".join(self._parts)
        if not head:
            head, rest = rest[:HEAD_LEN], rest[HEAD_LEN:]
        return Excerpt(head, self._left_out + max(0, len(rest) - TAIL_LEN), rest[-TAIL_LEN:])

    def _has_budget(self) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._budget = second, MAX_LINES_A_SECOND
        return self._budget > 0

    def _log(self, level: str, event: str, fields: Fields) -> None:
        tags = self._tags()
        log.write(level, shorten(event, _MAX_LINE_LEN), {**fields, **tags})
        self._budget -= 1 + min(len(event), _MAX_LINE_LEN) // 200
        if self._budget <= 0:
            log.warning("the run prints too fast for the log: some lines are left out", **tags)


def without_reserved(fields: Fields) -> Fields:
    """A user's field gets a `_` where it has the name of one of the log's own."""
    return {f"{key}_" if key in _RESERVED else key: value for key, value in fields.items()}


def beyond(output: str, position: int) -> tuple[str, int]:
    """What recorded output holds past a position in all that was printed; and the new position."""
    if (gap := _GAP_PATTERN.search(output)) is None:
        return output[position:], len(output)
    resumes = gap.start() + int(gap[1].replace(",", ""))
    tail = output[gap.end() :]
    lost = _GAP.format(resumes - max(position, gap.start())) if position < resumes else ""
    new = output[position : gap.start()] + lost + tail[max(0, position - resumes) :]
    return new, resumes + len(tail)
