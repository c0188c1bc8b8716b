"""The promise, checked from outside: what tasks wrote down against `schedule:history`."""

from collections import Counter
from datetime import datetime

# For an app file. A task that calls it writes its slots to a file of its own name.
NOTE_SLOT = """
def note_slot():
    run = current_run()
    note(round(run.scheduled_for.timestamp() * 1000), run.task)
"""


def slot_of(row):
    return round(datetime.fromisoformat(row["scheduled_for"]).timestamp() * 1000)


def audit(history, notes, period):
    """Counts a task's slots by outcome, once it is sure that each is there once, and ran once."""
    started = Counter(map(int, notes))
    twice = [slot for slot, times in started.items() if times > 1]
    assert not twice, f"these slots ran twice: {twice}"
    slots = sorted(
        (slot_of(row) + index * period, row["outcome"])
        for row in history
        for index in range(row["count"])
    )
    expected = range(slots[0][0], slots[-1][0] + 1, period)
    assert [slot for slot, _ in slots] == list(expected), "a slot is missing, or is there twice"
    succeeded = {slot for slot, outcome in slots if outcome == "succeeded"}
    begun = {slot for slot, outcome in slots if outcome not in ("missed", "skipped")}
    assert succeeded <= set(started) <= begun, "the ledger and the task disagree on what ran"
    return Counter(outcome for _, outcome in slots)
