import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from nexrun import Schedule, ScheduleError

LINES = Path(__file__).with_name("cron-cases.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]


def upcoming(expression, zone, after, count):
    builder = Schedule().call(print).cron(expression).timezone(zone)
    return [slot.isoformat() for slot in builder.upcoming(datetime.fromisoformat(after), count)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    if case.get("error"):
        with pytest.raises(ScheduleError):
            upcoming(case["expr"], "UTC", "2027-01-01", 1)
    else:
        assert upcoming(case["expr"], case["tz"], case["after"], len(case["next"])) == case["next"]


@pytest.mark.parametrize(
    ("expression", "days"),
    [
        ("0 0 29 2 */7", ["2032-02-29", "2060-02-29", "2088-02-29", "2128-02-29"]),
        ("0 0 * 2 1#5", ["2044-02-29", "2072-02-29", "2112-02-29"]),
        ("0 0 29 2 *", ["2028-02-29", "2032-02-29"]),
        ("0 0 30 2 mon", ["2027-02-01", "2027-02-08"]),
        ("0 0 30,31 2,4 *", ["2027-04-30", "2028-04-30"]),
        ("0 0 L 2 */7", ["2027-02-28", "2032-02-29"]),
        ("0 0 * JANUARY FridayL", ["2027-01-29", "2028-01-28"]),
    ],
)
def test_rare_days(expression, days):
    found = upcoming(expression, "UTC", "2027-01-01", len(days))
    assert [slot[:10] for slot in found] == days


def test_slots_end_before_datetime_overflows():
    yearly = Schedule(UTC).call(print).yearly()
    assert [slot.year for slot in yearly.upcoming(datetime(9996, 6, 1), 9)][:2] == [9997, 9998]
