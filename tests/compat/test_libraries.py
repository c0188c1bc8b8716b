"""What is particular to one library."""

import re
import socket
import subprocess
import sys

import pytest

from tests.harness import ROOT, wait_for

ANYWHERE = pytest.mark.parametrize("where", ["", ".isolated()"])


def recipe(word):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/libraries.md").read_text(), re.S)
    return next(block for block in blocks if word in block)


@ANYWHERE
def test_a_cut_query_is_cancelled_and_its_connection_stays_usable(site, sessions, where):
    site.write(f"""
        import psycopg
        shared = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
        shared.execute("CREATE TABLE IF NOT EXISTS done (slept text)")
        count = lambda: print(shared.execute("SELECT count(*) FROM done").fetchone()[0])

        @app.schedule
        def tasks(s):
            slow = "INSERT INTO done SELECT pg_sleep(3)::text"
            s.call(shared.execute, slow).name("cut").yearly().timeout(0.5){where}
            s.call(count).name("count").yearly()
    """)
    site.serve()
    assert site.json("schedule:run", "cut", code=1)["outcome"] == "timed_out"
    wait_for(lambda: sessions() == ["idle"])
    assert site.run("schedule:run", "count").stdout == "0\n"


def test_django_closes_the_connections_of_filters_hooks_timers_and_threads(site, sessions):
    site.write("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from django_sync import Activity
        pool = ThreadPoolExecutor(1)

        def query(name):
            Activity.objects.count()
            note(name)

        def threads():
            pool.submit(query, "pool").result()
            threading.Thread(target=query, args=["thread"]).start()

        after(1, query, "timer")

        @app.schedule
        def tasks(s):
            with s.group().at_start():
                s.call(int).name("skipped").when(lambda: query("filter"))
                s.shell("true").after(lambda: query("hook"))
                s.call(lambda: query("attempt") / 0).name("waits").retry(1, backoff="1h")
                s.call(threads)
    """)
    site.serve()
    site.wait_for_notes(6)
    wait_for(lambda: not sessions())


@pytest.mark.parametrize("module", ["django_sync", "django_async"])
def test_django_gets_over_a_dropped_connection(site, postgres, postgres_url, sessions, module):
    site.write(f"""
        from {module} import job

        @app.schedule
        def tasks(s):
            s.call(job, 600, int).name("dropped").at_start()
            s.call(job, 0, int).name("next").yearly()
    """)
    daemon = site.serve()
    mine = f"datname = '{postgres_url.rpartition('/')[2]}' AND wait_event = 'PgSleep'"
    wait_for(lambda: postgres.sql(f"SELECT 1 FROM pg_stat_activity WHERE {mine}"))
    site.run("schedule:run", "next")  # it does not wait for the other's query
    postgres.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {mine}")
    assert "OperationalError" in daemon.finished("dropped")["reason"]
    site.run("schedule:run", "next")
    wait_for(lambda: not sessions())


def test_a_simulation_leaves_djangos_connections_alone(site):
    site.write("""
        from django_sync import Activity, connection
        opened = []

        def job():
            note([wrapper.connection is not None for wrapper in opened])
            Activity.objects.count()
            opened.append(connection.cursor().db)

        app.schedule(lambda s: s.call(job).hourly())
    """)
    source = "from app import app; from nexrun.testing import simulate\n"
    source += "with simulate(app, execute=True) as sim: sim.advance('2h')"
    subprocess.run([sys.executable, "-c", source], cwd=site.folder, env=site.env, check=True)
    assert site.notes() == ["[]", "[True]"]


@ANYWHERE
def test_sentry_hears_of_a_failure_with_the_real_exception(site, web, where):
    site.write(f"""import sentry_job
{recipe("sentry_sdk")}
def job():
    invoice = 2**10
    raise LookupError("no such customer")

app.schedule(lambda s: s.call(job).name("billing").at_start(){where})
""")
    site.serve()
    (event,) = wait_for(lambda: [post for post in web.posts if b'"exception"' in post])
    for part in ('"type":"LookupError"', '"invoice":"1024"', '"task":"billing"'):
        assert part.encode() in event


@ANYWHERE
def test_sentry_hears_of_it_with_no_set_up(site, web, where):
    site.write(f"""
        import sentry_job
        app.schedule(lambda s: s.call(int, "ten").at_start(){where})
    """)
    site.serve()
    wait_for(lambda: any(b'"type":"ValueError"' in post for post in web.posts))


@ANYWHERE
def test_each_attempt_is_a_trace(site, web, where):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    site.write(f"""from opentelemetry_job import job
{recipe("opentelemetry")}
app.schedule(lambda s: s.call(job, 0, lambda: 1 / 0).name("billing").at_start(){where})
""")
    site.serve()

    def spans():
        requests = map(ExportTraceServiceRequest.FromString, web.posts)
        scopes = [s for r in requests for each in r.resource_spans for s in each.scope_spans]
        found = {span.name: span for scope in scopes for span in scope.spans}
        return len(found) == 2 and found

    found = wait_for(spans)
    assert found["query"].parent_span_id == found["billing"].span_id
    assert "ZeroDivisionError" in found["billing"].status.message


@pytest.mark.parametrize("mended", [False, True])
def test_the_hint_for_grpc_names_its_remedy_and_that_works(site, mended):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        site.write(f"""
            if {mended}:
                import grpc.experimental.gevent; grpc.experimental.gevent.init_gevent()
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            exporter = OTLPSpanExporter("http://127.0.0.1:{silent.getsockname()[1]}", timeout=2)
            app.schedule(lambda s: s.call(exporter.export, []).name("export").at_start())
        """)
        daemon = site.serve()
        daemon.finished("export")
    hints = [line["hint"] for line in daemon.log("the loop is held")]
    assert ["init_gevent" in hint and "isolated" not in hint for hint in hints] == [True] * (
        not mended
    )


def test_thousands_of_deadlines_inside_redis_leak_no_connection(site):
    site.write("""
        import random, redis
        store, rng = redis.from_url(os.environ["REDIS_URL"]), random.Random(1)
        store.ping()

        def job():
            while True:
                store.incr("count")

        def leaked(run):
            note(f"{run.attempt} {len(store.connection_pool._in_use_connections)}")

        @app.schedule
        def tasks(s):
            s.call(job).at_start().timeout("3ms").retry(2999, backoff=0).after(leaked)
    """)
    site.serve("--log-level", "error", wait=False)
    assert wait_for(site.notes, 180) == ["3000 0"]


@ANYWHERE
def test_loguru_writes_through_its_queue(site, where):
    site.write(f"""
        from loguru_job import job
        app.schedule(lambda s: s.call(job, 0, int).at_start(){where})
    """)
    site.serve()
    assert site.wait_for_notes(1, "loguru.log") == ["working"]
