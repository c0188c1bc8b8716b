"""How a run stands, or how it ended."""

from typing import Literal, get_args

Outcome = Literal[
    "running", "succeeded", "failed", "timed_out", "cancelled", "interrupted", "skipped", "missed"
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
