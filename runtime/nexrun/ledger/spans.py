"""Arithmetic on spans of time, and how a list of them is stored."""

import json
from collections.abc import Iterable, Sequence

from nexrun.ledger.models import Span


def without(span: Span, holes: Iterable[Span]) -> list[Span]:
    after, through = span
    parts = []
    for start, end in sorted(holes):
        parts.append((after, min(start, through)))
        after = max(after, end)
    return [(a, b) for a, b in [*parts, (after, through)] if a < b]


def within(spans: Sequence[Span], slot: int) -> bool:
    return any(after < slot <= through for after, through in spans)


def read_spans(text: str) -> Sequence[Span]:
    return [(after, through) for after, through in json.loads(text)] if text else ()


def write_spans(spans: Sequence[Span]) -> str:
    return json.dumps(spans) if spans else ""
