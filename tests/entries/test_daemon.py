"""Entries under a real daemon."""

import json
import time

import psutil
import psycopg
import pytest

from nexrun import Client
from tests.harness import wait_for

ECHO = """
def echo(*args, **kwargs):
    note(repr((current_run().key, args, kwargs)))
"""


def client_for(site):
    return Client(state_dir=site.state)


@pytest.mark.slow
def test_every_kind_of_work_gets_its_arguments_as_data(site):
    site.write(f"""{ECHO}
class Mail(Job):
    def handle(self, to):
        echo(to)

@app.command("greet")
@click.argument("name")
@click.option("--times", type=int, required=True)
def greet(name, times):
    echo(name, times)

@app.schedule
def tasks(s):
    with s.group().on_demand():
        s.call(echo, "first").name("call")
        s.call(echo).name("isolated").isolated()
        s.job(Mail()).name("job")
        s.command("greet --times").name("command")
        s.shell(["sh", "-c", 'printf "%s|" "$NEXRUN_KEY" "$@"', "-"]).name("words")
        s.shell("echo").name("line")
""")
    daemon, client, odd = site.serve(), client_for(site), "$(touch owned); `id` *"
    given = {"command": [2, odd], "words": [odd, {"a": None}]}
    for task in ("call", "isolated", "job", "command", "words", "line"):
        client.schedule(task, key="k", args=given.get(task, [odd]))
    daemon.wait_for_log("run finished", 6)
    expected = [("first", odd), (odd,), (odd,), (odd, 2)]
    assert sorted(site.notes()) == sorted(repr(("k", args, {})) for args in expected)
    wait_for(lambda: all(run["outcome"] != "running" for run in site.history()))
    assert site.json("schedule:logs", "words")["output"] == f'k|{odd}|{{"a": null}}|'
    assert "give shell() a list" in client.get("line", "k").last.reason
    assert not (site.folder / "owned").exists()


@pytest.mark.slow
def test_the_commands_add_list_and_cancel(site):
    site.write(f"{ECHO}\napp.schedule(lambda s: s.call(echo).name('jobs.echo').on_demand())")
    assert "no daemon has run there" in site.refuses("entry:add", "echo")
    site.serve().stop()
    site.run("entry:add", "echo", "a b", "--key", "now", "--kwargs", '{"n": 1}')
    weekly = "--cron", "0 9 * * mon", "--timezone", "asia/tokyo"
    added = site.json("entry:add", "ECHO", "--key", "weekly", "--args", '["\\u001b[2J"]', *weekly)
    assert added["next"].endswith("T09:00:00+09:00") and added["task"] == "jobs.echo"
    listed = site.run("entry:list").stdout
    assert listed.index('"a b", n=1') < listed.index("only on Monday") and "\x1b" not in listed
    assert "is not JSON" in site.refuses("entry:add", "echo", "--args", "[1")
    site.run("entry:cancel", "echo", "weekly")
    site.run("entry:cancel", "echo", "weekly", code=1)
    site.serve().finished("jobs.echo")
    assert site.notes() == ["('now', ('a b',), {'n': 1})"]
    assert "  now  " in site.run("schedule:history").stdout
    assert site.json("schedule:list")[0]["schedule"] == "On demand"


def test_jobs_store_entries_through_the_daemon_from_on_start_on(site):
    site.write("""
        from nexrun import Client

        def step(left):
            note(current_run().key)
            Client().schedule_many("never", [{"key": n, "delay": "1d"} for n in range(300)])
            assert len(list(Client().list("never"))) == 300 and app.client.cancel("never", 1)
            assert app.client.get("step", "start").last.id
            if left:
                app.client.schedule("isolated" if left % 2 else "step", key=left, args=[left - 1])

        app.schedule(lambda s: s.call(step).name("step").on_demand())
        app.schedule(lambda s: s.call(step).name("isolated").on_demand().isolated())
        app.on_start(lambda: app.client.schedule("step", key="start", args=[2]))
    """)
    daemon = site.serve()
    assert daemon.finished("isolated")["outcome"] == "succeeded"
    assert site.notes() == ["start", "2", "1"]
    assert not [
        file for file in psutil.Process(daemon.worker).open_files() if "ledger" in file.path
    ]


@pytest.mark.slow
def test_an_entry_of_an_unknown_task_is_reported_and_runs_after_a_reload(site, listen):
    receiver = listen()
    source = f"{ECHO}\napp.schedule(lambda s: s.call(echo).name('{{}}').on_demand())"
    app = f"App(alerts='json://{receiver.address}')"
    site.write(source.replace("{}", "remind"), app)
    site.serve()
    assert "Did you mean 'remind'?" in site.run("entry:add", "remnd", "--key", "k").stderr
    wait_for(lambda: receiver.got)
    assert "remnd is not defined" in str(receiver.got) and "Did you mean" in str(receiver.got)
    assert "Did you mean 'remind'?" in site.run("status", code=1).stdout
    site.write(source.replace("{}", "remnd"), app)
    site.run("reload")
    assert site.wait_for_notes() == ["('k', (), {})"] and site.run("status")


@pytest.mark.slow
def test_open_transactions_hold_up_no_daemon_and_may_commit_in_any_order(site, postgres_url):
    site.write(f"""{ECHO}
def flaky():
    note(current_run().attempt, "attempts")
    wait_until_told()
    raise OSError

app.schedule(lambda s: s.call(echo).name("echo").on_demand())
app.schedule(lambda s: s.call(flaky).name("flaky").on_demand().retry(1, backoff="10ms"))
app.schedule(lambda s: s.call(note, "", "ticks").name("tick").every("200ms"))
""")
    site.serve("--ledger", postgres_url).stop()
    client = client_for(site)
    client.schedule_many("echo", [{"key": "cancelled"}, {"key": "replaced"}])
    client.schedule("flaky", key="k")
    with psycopg.connect(postgres_url) as early, psycopg.connect(postgres_url) as undone:
        client.schedule("echo", key="early", connection=early)
        client.schedule("echo", key="replaced", args=["new"], connection=early)
        assert client.cancel("echo", "cancelled", undone)
        daemon = site.serve("--ledger", postgres_url)
        site.wait_for_notes(1, "attempts")
        assert not client.cancel("flaky", "k", undone)  # its attempt has begun
        site.tell()
        client.schedule("echo", key="late")
        wait_for(lambda: client.get("flaky", "k").last.waiting)
        site.more_notes("ticks")
        assert site.wait_for_notes() == ["('late', (), {})"] and site.notes("attempts") == ["1"]
        undone.rollback()
    assert sorted(site.wait_for_notes(4)) == [
        *("('cancelled', (), {})", "('early', (), {})"),
        *("('late', (), {})", "('replaced', ('new',), {})"),
    ]
    assert daemon.finished("flaky")["attempt"] == 2
    client.close()


@pytest.mark.slow
def test_a_cancel_just_before_the_slot_is_true_only_if_nothing_runs(site, url):
    site.write("""
        def job():
            note(f'["{current_run().key}", {time.time()}]')

        app.schedule(lambda s: s.call(job).name("job").on_demand())
    """)
    daemon, client, answers = site.serve("--ledger", url), client_for(site), {}
    for n in range(150):
        client.schedule("job", key=n, delay=0.03)
        time.sleep(n % 50 / 1000)
        answers[str(n)] = client.cancel("job", n)
    daemon.stop()
    ran = [json.loads(line)[0] for line in site.notes()]
    assert ran == [key for key, cancelled in answers.items() if not cancelled]
    assert ran and [run for run in site.history() if run["outcome"] == "cancelled"]
    client.close()
