"""What a run printed: its start and its end."""

import re
from collections.abc import Callable

HEAD = 16_000
TAIL = 48_000
_GAP = "\n[... {:,} characters left out ...]\n"
_GAP_PATTERN = re.compile(r"\n\[\.\.\. ([\d,]+) characters left out \.\.\.\]\n")


class Output:
    __slots__ = (
        "_head",
        "_kept",
        "_left_out",
        "_parts",
        "budget",
        "followers",
        "second",
        "unended",
    )

    def __init__(self) -> None:
        self._head = ""
        self._parts: list[str] = []
        self._kept = self._left_out = 0
        self.followers: tuple[Callable[[str, str], object], ...] = ()
        self.unended: dict[str, str] = {}  # by stream, a line that is not yet logged
        self.second = self.budget = 0  # how many lines may still be logged in that second

    def add(self, stream: str, text: str) -> None:
        for follower in self.followers:
            follower(stream, text)
        self._parts.append(text)
        self._kept += len(text)
        if self._kept > 2 * (HEAD + TAIL):
            self._head, tail, self._left_out = self._trimmed()
            self._parts, self._kept = [tail], len(tail)

    def __str__(self) -> str:
        head, tail, left_out = self._trimmed()
        return head + _GAP.format(left_out) + tail if left_out else head + tail

    def _trimmed(self) -> tuple[str, str, int]:
        head, rest = self._head, "".join(self._parts)
        if not head:
            head, rest = rest[:HEAD], rest[HEAD:]
        return head, rest[-TAIL:], self._left_out + max(0, len(rest) - TAIL)


def beyond(output: str, position: int) -> tuple[str, int]:
    """What recorded output holds past a position in all that was printed; and the new position."""
    if (gap := _GAP_PATTERN.search(output)) is None:
        return output[position:], len(output)
    resumes = gap.start() + int(gap[1].replace(",", ""))
    tail = output[gap.end() :]
    lost = _GAP.format(resumes - max(position, gap.start())) if position < resumes else ""
    new = output[position : gap.start()] + lost + tail[max(0, position - resumes) :]
    return new, resumes + len(tail)
