"""What a dialog says of a run is what then happens to it."""

import pytest

from tests.harness import wait_for

APP = """
    def stay():
        wait_until_told("never")

    @app.schedule
    def tasks(s):
        for policy in ("skip", "queue", "replace"):
            s.call(stay).name(policy).daily().without_overlapping(policy)
            s.call(stay).name(f"{policy}, in a backfill").daily().without_overlapping(policy)
        s.call(int).name("root").daily()
        s.call(int).name("follower").follows("root")
        s.call(abs).name("entry").on_demand()
        s.call(stay).name("plain").daily()
        s.call(lambda: 1 / 0).name("retrying").daily().max_copies(1).retry(1, backoff="1h")
"""


@pytest.mark.parametrize(
    ("task", "said", "state"),
    [
        ("plain", "start beside", "running"),
        ("skip", "be skipped", "skipped"),
        ("queue", "wait for", "waiting"),
        ("replace", "cancel run", "running"),
        ("retrying", "be skipped", "skipped"),
        ("skip, in a backfill", "wait for", "waiting"),
        ("replace, in a backfill", "wait for", "waiting"),
    ],
)
@pytest.mark.slow
def test_a_second_run(web, task, said, state):
    def states():
        runs = web.ask("/api/runs", task=task)
        return ["waiting" if run["waiting"] else run["outcome"] for run in runs]

    if "backfill" in task:
        first = web.site.popen(
            "schedule:backfill", task, "--from", "2020-01-01", "--to", "2020-01-01"
        )
    else:
        web.act("run", task=task)
    wait_for(lambda: states() == ["waiting" if task == "retrying" else "running"])
    assert f"It will {said}" in web.ask("/api/preview", action="run", target=task)["text"]
    web.act("run", task=task)
    wait_for(lambda: states()[0] == state and ("cancelled" in states()) == ("cancel" in said))
    web.act("kill", task=task)
    if "backfill" in task:
        assert first.wait(40) == 1


@pytest.mark.parametrize(
    ("task", "slot", "said"),
    [
        ("root", "", "Its followers will not run."),
        ("root", "2020-01-01", "If it succeeds, its followers run."),
        ("follower", "2020-01-01", "It runs whether or not 'root' succeeded."),
        ("entry", "", "It gets no entry's arguments."),
    ],
)
def test_what_a_run_by_hand_lacks(web, task, slot, said):
    assert web.ask("/api/preview", action="run", target=task, **{"for": slot})["text"].endswith(
        said
    )


def test_a_run_alone_shows_no_pipeline_and_what_a_pause_holds_is_listed(web):
    assert web.run("root")["steps"] == []
    for task in ("follower", "entry"):
        web.act("pause", task=task)
    web.act("entries/add", task="entry", args=[1])
    run = web.ended(web.act("run", task="root", **{"for": "2020-02-02"})["id"])
    assert [step["state"] for step in run["steps"]] == ["succeeded", "queued"]
    assert "1 step queued" in (page := web.page("/")) and "wait for the pause to end" in page
