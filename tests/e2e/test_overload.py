import pytest

from tests.harness import wait_for

# Forty tasks of 5 ms, due every 100 ms: twice what one core can do.
APP = """
def work():
    end = time.monotonic() + (0 if told("go") else 0.005)
    while time.monotonic() < end:
        pass

@app.schedule
def tasks(s):
    s.call(note, "up").at_start()
    for number in range(40):
        s.call(work).name(f"t{number}").every("100ms")
"""


@pytest.mark.slow
def test_overload_sheds_slots_with_a_reason_and_recovers(site):
    site.write(APP)
    daemon = site.serve()
    assert "too busy" in daemon.wait_for_log("task missed a slot", task="t0")["reason"]
    wait_for(lambda: site.json("status", code=None).get("tasks") == 41)
    site.tell()
    wait_for(lambda: {run["outcome"] for run in site.history("t0")[-15:-3]} == {"succeeded"})
    daemon.stop()
    assert {run["outcome"] for run in site.history()} == {"succeeded", "missed"}
