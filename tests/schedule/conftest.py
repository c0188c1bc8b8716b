from datetime import UTC

import pytest

from nexrun import ScheduleError
from nexrun.tasks.builder import collect


@pytest.fixture
def build():
    """The one task that `define(schedule)` makes."""

    def build(define):
        (task,) = collect(define, UTC)
        return task

    return build


@pytest.fixture
def refusal():
    """The message with which `define(schedule)` is refused."""

    def refusal(define):
        with pytest.raises(ScheduleError) as caught:
            collect(define, UTC)
        return str(caught.value)

    return refusal
