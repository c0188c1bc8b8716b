"""Several hosts on one PostgreSQL. A host is a folder with its own state."""

import signal
import time

import pytest

from tests.harness import wait_for
from tests.ledger.audit import NOTE_SLOT, audit
from tests.postgres import PASSWORD, Cable, Server

SHORT_LEASE = "from nexrun.ledger import models; models.LEASE_SECONDS = 12"
TICKING = """
schedule.call(note_slot).name("shared").every("100ms")
schedule.call(note_slot).name("local").every("100ms").on_every_server()
"""
HOLDING = """
schedule.call(hold).name("held").every("500ms").without_overlapping()
"""
APP = f"""{NOTE_SLOT}
def hold():
    note(time.time(), "entered")
    try:
        wait_until_told()
    finally:
        note(time.time(), "left")

def spin():
    note(time.time(), "entered")
    while not told("go"):
        gevent.monkey.get_original("time", "sleep")(0.05)

@app.schedule
def tasks(schedule):
"""


@pytest.fixture
def host(sites, postgres_url):
    """Makes a host, whose daemon is `.daemon`."""

    def make(name, tasks, url=postgres_url, serve=True, wait=True, setup=SHORT_LEASE):
        site = sites(name)
        site.setup = setup
        site.env |= {"NEXRUN_HOST": name, "NEXRUN_LEDGER": url}
        site.write(APP + tasks.replace("\n", "\n    "))
        site.daemon = site.serve(wait=wait) if serve else None
        return site

    return make


def stop_and_audit(*hosts):
    for site in hosts:
        site.daemon.stop()
    history = hosts[0].history()
    shared = [row for row in history if row["task"] == "shared"]
    audit(shared, [slot for site in hosts for slot in site.notes("shared")], 100)
    for site in hosts:
        own = [r for r in history if (r["task"], r["host"]) == ("local", site.folder.name)]
        audit(own, site.notes("local"), 100)
    return shared


def test_hosts_that_start_together_share_the_slots(host):
    hosts = [host(name, TICKING, wait=False) for name in "abc"]
    for site in hosts:
        site.daemon.wait_for_log("started")
    for site in hosts:
        site.more_notes("shared")
    daemons = hosts[0].json("status", code=None)["daemons"]
    assert sorted(daemon["host"] for daemon in daemons) == ["a", "b", "c"]
    assert {row["host"] for row in stop_and_audit(*hosts)} == {"a", "b", "c"}


@pytest.mark.slow
def test_locks_pauses_and_kills_reach_across_hosts(host):
    a = host("a", HOLDING.replace("()\n", '().lock("db")\n'))
    a.wait_for_notes(file="entered")
    rival = 'schedule.call(note_slot).name("rival").every("200ms").lock("db")\n'
    own = 'schedule.call(note_slot).name("own").every("200ms").lock("db").on_every_server()\n'
    b = host("b", HOLDING + rival + own)
    [run] = [row["id"] for row in b.history("held") if row["outcome"] == "running"][:1]
    b.daemon.wait_for_log("run finished", task="held", reason=f"run {run} was still running")
    b.daemon.wait_for_log("run finished", task="rival", reason=f"run {run} held the lock 'db'")
    b.wait_for_notes(file="own")  # its lock is local to b
    assert b.notes("entered") == b.notes("rival") == []

    b.run("schedule:pause", "held", "--reason", "deploy")
    a.daemon.wait_for_log("run finished", task="held", reason="paused: deploy")
    [killed] = b.json("schedule:kill", run)
    assert (killed["outcome"], killed["host"]) == ("cancelled", "a")
    assert "wait_until_told" in killed["stack"]
    b.wait_for_notes(file="rival")


@pytest.mark.slow
def test_a_dead_hosts_lock_is_freed_and_its_run_retried(host):
    tasks = HOLDING.replace("()\n", "().retry(1)\n") + TICKING
    a = host("a", tasks)
    a.wait_for_notes(file="entered")
    b = host("b", tasks)
    b.tell()
    a.daemon.kill()
    b.more_notes("shared")
    retried = b.daemon.wait_for_log("run finished", task="held", attempt=2)
    assert retried["outcome"] == "succeeded"
    assert b.json("schedule:logs", retried["run"])["attempts"][0]["outcome"] == "interrupted"
    stop_and_audit(b, a)


@pytest.mark.slow
def test_a_host_that_is_cut_off_lets_go_first_and_recovers(host, postgres_url):
    with Cable(postgres_url) as cable:
        a = host("a", HOLDING + TICKING, cable.url)
        a.wait_for_notes(file="entered")
        b = host("b", HOLDING + TICKING)
        cable.cut()
        a.daemon.wait_for_log("the ledger is down")
        a.more_notes("local")
        before = a.notes("shared")
        status = a.run("status", code=1)
        assert "the ledger is down" in status.stdout
        [entered] = b.wait_for_notes(file="entered")
        assert float(a.notes("left")[0]) < float(entered)
        a.more_notes("local")
        assert a.notes("shared") == before
        cable.mend()
        a.more_notes("shared")
        a.tell(), b.tell()
        stop_and_audit(b, a)
    assert "could not reach the ledger" in b.history("held")[0]["reason"]
    assert PASSWORD not in a.daemon.text() + status.stdout + status.stderr


@pytest.mark.slow
def test_a_run_that_only_holds_the_loop_keeps_its_lock(host):
    a = host("a", HOLDING.replace("hold", "spin"))
    a.wait_for_notes(file="entered")
    b = host("b", HOLDING)
    b.daemon.finished("held", 30)  # 15 seconds' worth, which is more than a lease
    assert b.notes("entered") == [] and not b.daemon.log("had died")
    a.tell()
    a.daemon.wait_for_log("run finished", task="held", outcome="succeeded")


@pytest.mark.slow
def test_the_fleet_rides_out_a_crash_of_postgresql(host):
    with Server() as server:
        url = server.new_database()
        hosts = [host(name, TICKING, url) for name in "ab"]
        server.stop(signal.SIGQUIT)
        for site in hosts:
            site.daemon.wait_for_log("the ledger is down")
            site.more_notes("local")
        server.start()
        for site in hosts:
            site.more_notes("shared")
        stop_and_audit(*hosts)


@pytest.mark.slow
def test_a_daily_job_with_retry_and_a_lock_survives_a_30_second_restart_of_postgresql(host):
    tasks = """
soon = time.strftime("%H:%M:%S", time.gmtime(time.time() + 4))
schedule.call(hold).name("daily").daily_at(soon).retry(2).lock("db")
"""
    with Server() as server:
        site = host("a", tasks, server.new_database(), setup="")
        site.wait_for_notes(file="entered")
        server.stop()
        time.sleep(30)
        server.start()
        site.daemon.wait_for_log("the ledger is back")
        assert site.notes("left") == []
        site.tell()
        wait_for(lambda: site.history("daily")[0]["outcome"] == "succeeded")
        assert site.history("daily")[0]["attempt"] == 1 and len(site.notes("entered")) == 1


@pytest.mark.slow
def test_apps_and_environments_that_share_a_database_stay_apart(host):
    production, staging = host("a", TICKING), host("b", TICKING, serve=False)
    staging.env["NEXRUN_ENV"] = "staging"
    for command in (["serve"], ["schedule:pause"], ["schedule:run", "shared"]):
        message = staging.refuses(*command)
        assert "belongs to the environment 'production'" in message and "NEXRUN_NAME" in message
    source = staging.folder / "app.py"
    source.write_text(source.read_text().replace("App()", 'App(name="Shop-Staging")'))
    staging.daemon = staging.serve()
    slots = staging.wait_for_notes(5, "shared")
    wait_for(lambda: set(slots) <= set(production.notes("shared")))
    stranger = host("c", TICKING, serve=False)
    (stranger.folder / "app.py").write_text(source.read_text())
    for site, name in ((production, "a"), (staging, "b"), (stranger, "b")):
        assert {row["host"] for row in site.history("shared")} == {name}


@pytest.mark.slow
def test_hosts_that_disagree_are_named(host):
    a = host("a", '\nschedule.call(int).name("report").daily_at("02:00")' + TICKING)
    host("b", '\nschedule.call(int).name("report").daily_at("03:00")')
    status = a.json("status")
    assert status["disagreeing"] == {"report": ["a"]}
    assert status["lacking"] == {"local": ["b"], "shared": ["b"]}
    assert "report has a schedule that is not in force on a" in a.run("status").stdout


@pytest.mark.slow
def test_a_publication_of_all_tables_has_no_effect(host, postgres, postgres_url):
    postgres.sql("CREATE PUBLICATION p FOR ALL TABLES", postgres_url.rpartition("/")[2])
    site = host("a", TICKING + '\nschedule.call(int, "x").every("1s").retry(1, 0.3).lock("l")')
    site.daemon.wait_for_log("task is failing")
    assert not site.daemon.log("the ledger is down")
    stop_and_audit(site)


@pytest.mark.slow
def test_a_wrong_password_stops_the_start_and_is_not_shown(host, postgres_url):
    site = host("a", TICKING, postgres_url.replace(PASSWORD, "wr0ng%40word"), serve=False)
    for command in ("serve", "schedule:history"):
        message = site.refuses(command)
        assert "authentication failed" in message and "wr0ng" not in message


def test_an_unnamed_lambda_is_refused(host):
    site = host("a", "\nschedule.call(lambda: None).daily()", serve=False)
    assert ".name()" in site.refuses("serve")


def test_psycopg_in_a_job_does_not_hold_the_loop(site, postgres, postgres_url):
    import psycopg

    site.write(f"""
        import psycopg

        def query():
            with psycopg.connect({postgres_url!r}) as connection:
                connection.execute("SELECT pg_advisory_lock(1)")

        app.schedule(lambda schedule: schedule.call(query).at_start())
        app.on_start(lambda: tick(20, lambda: note("", "ticks")))
    """)
    with psycopg.connect(postgres_url, autocommit=True) as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        daemon = site.serve()
        wait_for(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        site.more_notes("ticks")
        assert not daemon.log("run finished")
    assert daemon.finished("query")["outcome"] == "succeeded"


@pytest.mark.slow
def test_a_locked_task_that_waits_behind_a_hold_still_runs(host):
    tasks = """
import datetime
soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2)
schedule.call(os.system, "sleep 9").name("hold").at_start()
schedule.call(int).name("locked").once_at(soon).lock("db")
"""
    assert host("a", tasks).daemon.finished("locked")["outcome"] == "succeeded"
