"""What jobs may do inside the daemon."""

import http.server
import os
import shutil
import ssl
import subprocess
import threading

import psutil
import pytest
import trustme

from tests.harness import free_port, need, wait_for


@pytest.mark.slow
def test_each_runs_output_is_its_own(site):
    site.write("""
        import logging, structlog

        def talk(word):
            for n in range(3):
                print(word, n)
                time.sleep(0.01)
            print(word, "unended", end="", file=sys.stderr)
            gevent.spawn(click.echo, f"{word} child").join()
            logging.getLogger("lib").info("%s logged", word)
            structlog.get_logger().warning("structured", word=word)
            sys.stdout.buffer.write(b"\\xff https://user:hunter2@example.com/\\n")

        tick(50, lambda id: (print("from a timer"), clear(id)))

        @app.schedule
        def tasks(s):
            for word in ("ant", "bee"):
                s.call(talk, word).name(word).at_start()
    """)
    daemon = site.serve()
    for word in ("ant", "bee"):
        id = daemon.finished(word)["run"]
        assert [line["event"] for line in daemon.log(task=word, run=id)] == [
            *(f"{word} 0", f"{word} 1", f"{word} 2", f"{word} child", f"{word} logged"),
            *(
                "structured",
                "\ufffd https://user:***@example.com/",
                f"{word} unended",
                "run finished",
            ),
        ]
        output = wait_for(lambda word=word: site.json("schedule:logs", word)["output"])
        assert output.count(word) == 7 and "hunter2" not in output
    wait_for(lambda: "from a timer" in daemon.text().splitlines())


@pytest.mark.slow
def test_nothing_a_run_does_ends_the_daemon(site):
    site.write("""
        import asyncio

        class Mute(Exception):
            def __str__(self): raise RuntimeError

        def throw(kind): raise kind
        def recurse(): recurse()
        async def async_exit(): sys.exit(4)
        def flood():
            for _ in range(1000):
                print("x" * 999_999)

        @app.schedule
        def tasks(s):
            with s.group().at_start():
                s.call(sys.exit, 2).name("exit")
                s.call(async_exit)
                s.call(lambda: gevent.spawn(sys.exit, 1).join()).name("child")
                s.call(throw, KeyboardInterrupt).name("interrupt")
                s.call(throw, gevent.GreenletExit).name("greenlet")
                s.call(throw, Mute).name("mute")
                s.call(throw, ValueError("\\0\\udcff")).name("unstorable")
                s.call(sys.stdout.close).name("close")
                s.call(recurse)
                s.call(flood)
    """)
    daemon = site.serve()
    daemon.wait_for_log("run finished", 10)
    assert psutil.Process(daemon.worker).memory_info().rss < 300 * 2**20
    assert daemon.stop() == 0 and not daemon.log("worker died")
    assert {run["task"]: run["reason"] for run in site.history()} == {
        "exit": "exit code 2",
        "async_exit": "exit code 4",
        "child": None,
        "close": None,
        "interrupt": "KeyboardInterrupt",
        "greenlet": "GreenletExit",
        "flood": None,
        "mute": "Mute: <its __str__ failed>",
        "unstorable": "ValueError: \\x00\\udcff",
        "recurse": "RecursionError: maximum recursion depth exceeded",
    }


@pytest.mark.slow
def test_async_work_is_awaited_everywhere_and_runs_side_by_side(site):
    site.write("""
        import asyncio
        arrived = asyncio.Barrier(2)

        async def meet():
            await arrived.wait()
            note(await asyncio.to_thread(lambda: current_run().task))

        class Meet(Job):
            async def handle(self):
                await meet()
                for _ in range(20):
                    child = await asyncio.create_subprocess_exec("false")
                    assert await child.wait() == 1

        async def later(word):
            await asyncio.sleep(0.01)
            note(word)

        async def hook(run): await later("hook")

        @app.on_start
        async def start(): after(1, later, "timer")

        @app.command("wait")
        async def wait(): await later("command")

        @app.schedule
        def tasks(s):
            with s.group().at_start():
                s.call(meet).after(hook)
                s.job(Meet())
                s.command("wait")
                for name in ("own loop", "another loop"):
                    s.call(lambda name=name: asyncio.run(later(name))).name(name)
    """)
    daemon = site.serve()
    daemon.wait_for_log("run finished", 5)
    assert [line.get("exception") for line in daemon.log("run finished")] == [None] * 5
    site.run("wait")
    assert sorted(site.wait_for_notes(8)) == [
        *("Meet", "another loop", "command", "command", "hook", "meet", "own loop", "timer")
    ]


def test_only_greenlets_started_through_the_run_end_with_it(site):
    site.write("""
        def child(word):
            try:
                wait_until_told()
                note(f"{word} went on")
            finally:
                note(f"{word} ended")

        def parent():
            current_run().spawn(child, "own")
            gevent.spawn(child, "shared")
            time.sleep(0.01)

        app.schedule(lambda s: s.call(parent).at_start())
    """)
    site.serve().finished("parent")
    site.tell()
    assert site.wait_for_notes(3) == ["own ended", "shared went on", "shared ended"]


@pytest.mark.slow
def test_a_log_pipe_that_nobody_reads_stops_nothing(site):
    site.write("""
        def shout():
            for _ in range(100):
                current_run().log.info("x" * 3000)
            note(1)
        tick(10, lambda: print("y" * 100_000))
        app.schedule(lambda s: s.call(shout).every("10ms"))
    """)
    unread, pipe = os.pipe()
    daemon = site.serve(wait=False, stdout=pipe, stderr=pipe)
    site.wait_for_notes(60)
    assert site.json("status")["state"] == "healthy"
    assert daemon.stop() == 0
    os.close(pipe), os.close(unread)


@pytest.mark.slow
def test_common_clients_work_inside_jobs(site, tmp_path):
    need(shutil.which("redis-server"), "redis-server")
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(site.folder / "ca.pem")
    together = threading.Barrier(3, timeout=30)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            together.wait()  # only clients that wait side by side get an answer
            self.send_response(204)
            self.end_headers()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    site.env["NO_PROXY"] = site.env["no_proxy"] = "127.0.0.1"
    site.write(f"""
        import httpx, redis, requests, ssl
        url = "https://127.0.0.1:{server.server_port}"
        trust = ssl.create_default_context(cafile="ca.pem")
        store = redis.Redis("127.0.0.1", {port})

        async def fetch():
            async with httpx.AsyncClient(verify=trust, timeout=30) as client:
                note((await client.get(url)).status_code)

        @app.schedule
        def tasks(s):
            with s.group().at_start():
                s.call(lambda: note(requests.get(url, verify="ca.pem").status_code))
                s.call(lambda: note(httpx.get(url, verify=trust, timeout=30).status_code))
                s.call(fetch)
                s.call(lambda: note(store.blpop("list")[1].decode())).retry(99, 0.1, cap=0.1)
                s.call(store.rpush, "list", "pushed").retry(99, 0.1, cap=0.1)
    """)
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as redis:
        try:
            site.serve()
            assert sorted(site.wait_for_notes(4)) == ["204", "204", "204", "pushed"]
        finally:
            redis.kill()
            server.shutdown()


@pytest.mark.slow
def test_no_run_inherits_anything_from_the_greenlet_of_the_one_before(site):
    site.write("""
        import contextvars, itertools, threading, weakref

        variable, local, kept = contextvars.ContextVar("v"), threading.local(), []
        leave_behind = itertools.cycle([
            lambda: variable.set(1),
            lambda: setattr(local, "left", 1),
            lambda: setattr(gevent.getcurrent(), "left", 1),
            lambda: kept.append(weakref.ref(gevent.getcurrent())),
            lambda: kept.append(lambda me=gevent.getcurrent(): me),
            lambda: gevent.Timeout(0.005).start(),
        ])

        waits = itertools.cycle([False] * 6 + [True] * 6)

        def job():
            me = gevent.getcurrent()
            assert not (variable.get(0) or hasattr(me, "left") or hasattr(local, "left"))
            assert me not in [other() for other in kept]
            time.sleep(0.01)

        def careless():
            if next(waits):
                current_run().sleep(0.001)
            next(leave_behind)()

        @app.schedule
        def tasks(s):
            for n in range(30):
                s.call(careless if n % 2 else job).name(f"t{n}").at_start().lock("l", wait=99)
    """)
    daemon = site.serve()
    daemon.wait_for_log("run finished", 30)
    assert not daemon.log(level="error")


@pytest.mark.parametrize("where", ["", ".isolated()"], ids=["in the worker", "isolated"])
@pytest.mark.slow
def test_around_run_wraps_each_attempt_where_it_runs(site, where):
    site.write(f"""
        import asyncio, contextvars
        span = contextvars.ContextVar("span")

        @app.around_run
        def outer(run):
            span.set((os.getpid(), run.attempt))
            try:
                yield
            except BaseException as error:
                note(f"outer saw {{type(error).__name__}}", run.task)
                raise
            note("outer ended", run.task)

        @app.around_run
        def inner(run):
            note(f"inner began {{span.get()[1]}}", run.task)
            yield

        async def flaky():
            await asyncio.sleep(0.001)
            assert span.get() == (os.getpid(), 2)

        def spins():
            while True:
                pass

        @app.schedule
        def tasks(s):
            s.call(flaky).yearly().retry(1, backoff=0){where}
            s.call(spins).yearly(){where}
            s.shell("true").yearly()
    """)
    site.serve()
    site.run("schedule:run", "flaky"), site.run("schedule:run", "true")
    attempts = ["inner began 1", "outer saw AssertionError", "inner began 2", "outer ended"]
    assert site.notes("flaky") == attempts and site.notes("true") == []
    by_hand = site.popen("schedule:run", "spins")
    site.wait_for_notes(file="spins")
    site.run("schedule:kill", "spins", code=None)
    assert by_hand.wait(40) == 1 and site.notes("spins")[1:] == ["outer saw Cancelled"]


@pytest.mark.slow
def test_a_generator_function_in_disguise_fails_and_an_async_subcommand_runs(site):
    site.write("""
        def rows():
            yield

        async def async_rows():
            yield

        @app.command("db")
        @click.group()
        def db():
            pass

        @db.command()
        async def seed():
            print("seeded")

        @app.schedule
        def tasks(s):
            with s.group().at_start():
                s.call(lambda: rows()).name("plain")
                s.call(lambda: async_rows()).name("async")
                s.call(lambda: (n for n in [note("worked")])).name("expression")
    """)
    assert site.run("db", "seed").stdout == "seeded\n"
    daemon = site.serve()
    for task in ("plain", "async"):
        assert "rows is a generator function" in daemon.finished(task)["reason"]
    assert daemon.finished("expression")["outcome"] == "succeeded"
