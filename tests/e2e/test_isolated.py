"""Isolated runs are plain Python, started ahead of their slots, or forked from a loaded process."""

import shutil
import socket
import subprocess
import sys
from datetime import datetime

import psutil
import pytest

from tests.harness import is_gone, wait_for

BOTH = pytest.mark.parametrize("preload", [False, True])


@BOTH
@pytest.mark.slow
def test_it_is_plain_python(site, preload):
    site.write(f"""
        import argparse, asyncio, atexit, gevent.monkey, multiprocessing, signal, threading
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        def job():
            global kept
            argparse.ArgumentParser().parse_args()
            assert not gevent.monkey.is_anything_patched()
            with multiprocessing.Pool(2) as pool, ProcessPoolExecutor(2) as executor:
                assert pool.map(abs, [-1, -2]) == [1, 2]
                assert list(executor.map(len, [b"x" * 300_000] * 4)) == [300_000] * 4
            child = multiprocessing.get_context("spawn").Process(target=sys.exit, args=(3,))
            child.start(), child.join()
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01), time.sleep(99)
            except ZeroDivisionError:
                note("alarm")
            note(ThreadPoolExecutor().submit(lambda: current_run().task).result())
            note(asyncio.run(asyncio.sleep(0, child.exitcode)))
            threading.Timer(0.1, note, ["thread"]).start()
            atexit.register(note, "atexit")
            kept = open("unclosed", "w")
            kept.write("flushed\\n")

        app.schedule(lambda s: s.call(job).at_start().isolated(preload={preload}))
    """)
    done = site.serve().finished("job")
    assert done["outcome"] == "succeeded", done
    assert site.notes() == ["alarm", "job", "3", "thread", "atexit"]
    assert site.notes("unclosed") == ["flushed"]


@pytest.mark.slow
@BOTH
def test_an_app_that_patches_itself_keeps_cooperative_isolated_runs(site, preload):
    site.write(f"""
        from gevent import monkey; monkey.patch_all()

        def job():
            current_run().spawn(note, "spawned")
            time.sleep(0.01)
            note("slept")
            time.sleep(600)

        @app.schedule
        def tasks(s):
            s.call(job).at_start().isolated(preload={preload}).timeout(2)
            s.call(int).at_start().isolated(preload={preload})
    """)
    daemon = site.serve()
    done = daemon.finished("job")
    assert daemon.finished("int")["outcome"] == "succeeded" and "of 2s" in done["exception"]
    assert done["outcome"] == "timed_out" and "in job" in done["exception"]
    assert site.notes() == ["spawned", "slept"]


@BOTH
@pytest.mark.slow
def test_the_process_has_loaded_before_its_slot_and_serves_one_run(site, preload):
    site.write(f"""
        print("imported")
        loaded = time.time()

        def job():
            slot = current_run().scheduled_for.timestamp()
            note(f"{{os.getpid()}} {{loaded < slot <= time.time()}}")

        app.schedule(lambda s: s.call(job).every("500ms").isolated(preload={preload}))
    """)
    daemon = site.serve()
    wait_for(lambda: sum(line.endswith("True") for line in site.notes()) >= 3)
    assert daemon.stop() == 0
    pids = [line.split()[0] for line in site.notes()]
    assert len(set(pids)) == len(pids) and all(map(is_gone, pids))
    assert ("imported" in site.json("schedule:logs", "job")["output"]) != preload


@BOTH
@pytest.mark.slow
def test_a_failure_counts_even_if_the_job_is_careless_with_the_channel(site, preload):
    site.write(f"""
        import logging, threading

        def chatter():
            while True: logging.warning("again")

        def chatty():
            threading.Thread(target=chatter, daemon=True).start()
            time.sleep(0.02)
            raise KeyError

        @app.schedule
        def tasks(s):
            with s.group().at_start().isolated(preload={preload}):
                s.call(chatty), s.call(lambda: os.closerange(3, 256) or 1 / 0).name("closes")
    """)
    daemon = site.serve()
    assert daemon.finished("chatty")["reason"] == "KeyError"
    assert daemon.finished("closes")["outcome"] == "failed"


def test_an_embedded_apps_isolated_runs_are_wrapped_too(site):
    (site.folder / "jobs.py").write_text(
        "def wrapper(run):\n    open('notes', 'a').write(run.task + '\\n')\n    yield"
    )
    site.write("""
        import gevent.monkey, jobs
        gevent.monkey.patch_all()
        app.around_run(jobs.wrapper)
        app.schedule(lambda s: s.call(int).name("job").at_start().isolated())
        app.start(), wait_until_told("notes"), app.stop()
    """)
    subprocess.run(
        [sys.executable, "app.py"], cwd=site.folder, env=site.env, timeout=60, check=True
    )
    assert site.notes() == ["job"]


@pytest.mark.slow
def test_a_slot_that_is_skipped_leaves_its_process_to_a_later_one(site):
    site.write("""
        note(os.getpid(), "loads")
        app.schedule(lambda s: s.call(int).every("500ms").isolated().when(lambda: note("")))
    """)
    site.serve()
    wait_for(lambda: len(site.notes()) - 2 > len(site.notes("loads")) > 1)


@pytest.mark.slow
def test_a_variable_from_a_hook_reaches_the_import_or_the_forked_child(site):
    site.write("""
        imported = os.environ.get("TOKEN")
        renew = lambda run: os.environ.update(TOKEN=str(run.id))

        @app.schedule
        def tasks(s):
            with s.group().every("1s").before(renew).lock("one", wait=99):
                s.call(lambda: note(imported == str(current_run().id))).name("a").isolated()
                forked = lambda: note(os.environ["TOKEN"] == str(current_run().id))
                s.call(forked).name("b").isolated(preload=True)
    """)
    site.serve()
    assert set(site.wait_for_notes(4)) == {"True"}


@pytest.mark.slow
def test_loading_has_a_limit_of_its_own_and_is_outside_the_deadline(site):
    site.setup = "from nexrun.scheduler import isolated_process as p; p.LOAD_TIMEOUT_SECONDS = 6"
    site.write("""
        import gevent.monkey
        if not gevent.monkey.is_anything_patched():
            time.sleep(600 if told("hang") else 1.5)
        app.schedule(lambda s: s.call(int).name("job").yearly().isolated().timeout(1.4))
    """)
    site.serve()
    site.run("schedule:run", "job")
    site.tell("hang")
    assert "the app did not load within 6s" in site.run("schedule:run", "job", code=1).stderr


@pytest.mark.slow
def test_a_preloaded_run_has_the_code_of_the_last_reload_and_outlives_its_parent(site):
    source = """
        def job():
            note(f"VERSION {os.getppid()}")
            wait_until_told()
            sys.exit(3)

        app.schedule(lambda s: s.call(job).yearly().isolated(preload=True))
    """
    site.write(source.replace("VERSION", "old"))
    site.serve()
    site.write(source.replace("VERSION", "new"))
    runs = []
    for step in (
        lambda: None,
        lambda: site.run("reload"),
        lambda: psutil.Process(int(site.notes()[-1].split()[1])).kill(),
    ):
        step()
        runs.append(site.popen("schedule:run", "job"))
        site.wait_for_notes(len(runs))
    site.tell()
    assert [run.wait(40) for run in runs] == [3, 3, 3]
    versions, parents = zip(*map(str.split, site.notes()), strict=True)
    assert versions == ("old", "new", "new") and len(set(parents)) == 3
    wait_for(lambda: is_gone(parents[0]))


@pytest.mark.slow
def test_forked_children_have_their_own_random_numbers_unless_the_app_gave_a_seed(site):
    site.write("""
        import numpy, random, tempfile
        own = [random, random.Random(), numpy.random, numpy.random.default_rng()]
        own.append(numpy.random.RandomState())
        seeded = [random.Random(1), numpy.random.default_rng(2**127 + 1)]
        source = open(__file__)
        folder = tempfile.TemporaryDirectory(dir=".")
        app.cache.set("used while loading", 1)

        def job():
            assert os.path.isdir(folder.name) and app.cache.get("used while loading")
            assert source.read().startswith("import os")
            note(" ".join(str(generator.random()) for generator in own + seeded))

        app.schedule(lambda s: s.call(job).every("50ms").isolated(preload=True))
    """)
    site.serve()
    columns = zip(*map(str.split, site.wait_for_notes(3)[:3]), strict=True)
    assert [len(set(column)) for column in columns] == [3, 3, 3, 3, 3, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "threading.Thread(target=time.sleep, args=[99], name='poll', daemon=True).start()",
            "'poll'",
        ),
        ("kept = socket.create_connection(('127.0.0.1', PORT))", "a connection to 127.0.0.1:"),
        ("kept = sqlite3.connect('shop.db')", "shop.db"),
    ],
)
def test_an_app_that_cannot_be_forked_is_refused(site, source, cause):
    with socket.create_server(("127.0.0.1", 0)) as server:
        site.write(f"""
            import socket, sqlite3, threading
            {source.replace("PORT", str(server.getsockname()[1]))}
            app.schedule(lambda s: s.call(int).name("job").daily().isolated(preload=True))
        """)
        for command in ("check", "serve"):
            message = site.refuses(command)
            assert cause in message and "task 'job'" in message and "preload=True" in message


def test_a_task_added_later_fails_with_the_cause_if_the_app_cannot_be_forked(site):
    site.write("""
        import sqlite3
        kept = sqlite3.connect("shop.db")

        @app.on_start
        def more():
            app.schedule(lambda s: s.call(int).name("job").at_start().isolated(preload=True))
    """)
    assert "shop.db, which a forked child" in site.serve().finished("job")["reason"]


@pytest.mark.slow
@BOTH
def test_a_machine_zone_with_no_name_is_kept(site, tmp_path, preload):
    site.env["TZ"] = f":{shutil.copy('/usr/share/zoneinfo/Asia/Tokyo', tmp_path / 'localtime')}"
    site.write(f"""
        job = lambda: note(current_run().scheduled_for.isoformat())
        app.schedule(lambda s: s.call(job).name("job").yearly().isolated(preload={preload}))
    """)
    site.run("schedule:run", "job")
    assert datetime.fromisoformat(site.notes()[0]).utcoffset().seconds == 9 * 3600
