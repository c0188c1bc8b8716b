"""Whatever a job does to its own process, the schedule and the ledger are unharmed."""

import os

import psutil
import pytest

from tests.harness import is_gone, wait_for
from tests.ledger.audit import NOTE_SLOT, audit


@pytest.mark.slow
def test_a_job_that_copies_the_state_folder_drops_no_lock(site):
    site.write(f"""{NOTE_SLOT}
import shutil

def back_up():
    app.cache.set("before", 1)
    shutil.copytree(".nexrun", "../copy", ignore=shutil.ignore_patterns("*.sock"))
    note("copied")
    wait_until_told()
    app.cache.set("after", 2)

@app.command("peek")
def peek():
    print(app.cache.get("before"), app.cache.get("after"))

@app.schedule
def tasks(s):
    s.call(note_slot).name("fast").every("100ms").catch_up("1h", every=True)
    s.call(back_up).every("200ms").without_overlapping()
""")
    daemon = site.serve()
    site.wait_for_notes()
    site.history()  # with no lock in its way, SQLite would now delete the live WAL
    assert site.run("peek").stdout == "1 None\n"
    assert "another daemon" in site.refuses("serve")
    site.run("reload")
    daemon.finished("back_up", len(daemon.log(task="back_up")) + 3)
    assert site.notes() == ["copied"]
    site.run("schedule:pause", "back_up")
    site.tell()
    daemon.wait_for_log("run finished", task="back_up", outcome="succeeded")
    site.more_notes("fast")
    daemon.kill()
    assert site.run("peek").stdout == "1 2\n"
    daemon = site.serve()
    site.more_notes("fast")
    daemon.stop()
    audit(site.history("fast"), site.notes("fast"), 100)


@pytest.mark.slow
def test_a_task_that_crashes_the_worker_is_named_and_alone_backed_off(site):
    site.setup = "from nexrun.scheduler import admission; admission.FIRST_BACKOFF_SECONDS = 600"
    site.write(f"""{NOTE_SLOT}
import ctypes

def crash():
    wait_until_told("armed")
    ctypes.string_at(0)

@app.schedule
def tasks(s):
    s.call(note_slot).name("fast").every("50ms")
    s.call(crash).every("200ms").without_overlapping()
    s.call(wait_until_told).name("bystander").at_start()
    s.call(wait_until_told).name("isolated").at_start().isolated()
    line = s.shell("until [ -e go ]; do sleep 0.05; done").name("shell").at_start()
    line.after(lambda run: note(run.outcome))
""")
    daemon = site.serve()
    site.more_notes("fast", 6)
    site.tell("armed")
    crash = daemon.wait_for_log("run finished", task="crash", outcome="interrupted")
    assert "SIGSEGV" in crash["reason"]
    assert f"died in run {crash['run']} of 'crash'" in daemon.finished("bystander")["reason"]
    backed_off = f"run {crash['run']} crashed the worker, so the task was backed off for 10m"
    daemon.wait_for_log("run finished", 3, reason=backed_off)
    site.more_notes("fast", 20)
    site.tell()
    assert [daemon.finished(task)["outcome"] for task in ("shell", "isolated")] == ["succeeded"] * 2
    daemon.stop()
    assert site.notes() == ["succeeded"] and len(daemon.log("the worker died")) == 1
    assert not audit(site.history("fast"), site.notes("fast"), 50)["interrupted"]


@pytest.mark.parametrize(("value", "outcome"), [("1", "succeeded"), ("x", "failed")])
@pytest.mark.slow
def test_a_hook_that_crashes_the_worker_changes_no_outcome(site, value, outcome):
    site.setup = "from nexrun.scheduler import admission; admission.FIRST_BACKOFF_SECONDS = 600"
    site.write(f"""
        def job():
            note("ran")
            int({value!r})

        @app.schedule
        def tasks(s):
            task = s.call(job).every("200ms").without_overlapping().after(os.abort)
            task.retry(1, 0, on=KeyError)
    """)
    daemon = site.serve(wait=False)
    run = daemon.wait_for_log("the last hooks were cut short")["run"]
    assert daemon.wait_for_log("run finished", run=run)["outcome"] == outcome
    wait_for(lambda: any("backed off" in line.get("reason", "") for line in daemon.log(task="job")))
    assert site.notes() == ["ran"]


def test_a_forked_child_exits_where_it_leaves_the_job(site):
    site.write("""
        def job():
            for leave in (sys.exit, lambda: sys.exit(3), lambda: 1 / 0, int):
                if not (pid := os.fork()):
                    return leave()
                note(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        app.schedule(lambda s: s.call(job).at_start().after(lambda run: note(run.outcome)))
    """)
    site.serve().finished("job")
    assert site.notes() == ["0", "3", "1", "0", "succeeded"]


FATAL = {
    "exits": "os._exit(0)",
    "aborts": "os.abort()",
    "kills its group": "os.killpg(0, signal.SIGKILL)",
    "becomes another program": "os.execv('/bin/sleep', ['sleep', '600'])",
    "closes every file": "os.closerange(3, 999); time.sleep(600)",
    "scribbles on every socket": "scribble(); time.sleep(600)",
    "runs out of CPU time": "resource.setrlimit(resource.RLIMIT_CPU, (0, 0)); sum(range(10**12))",
}
SURVIVABLE = {
    "asks its group to stop": "os.killpg(0, signal.SIGTERM)",
    "limits file sizes": "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))",
    "limits open files": "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))",
    "closes its streams": "os.closerange(0, 3)",
    "reaps any child": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "blocks every signal": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "clears the environment": "os.environ.clear()",
    "changes the zone": "os.environ['TZ'] = 'Asia/Tokyo'; time.tzset()",
    "freezes the clock": "time.time = lambda: 0.0",
    "breaks sqlite3": "import sqlite3; sqlite3.connect = None",
    "becomes nice": "os.nice(5)",
    "daemonizes": "os.fork() or (os.setsid(), time.sleep(600), os._exit(0))",
}


QUICK = ("kills its group", "closes every file", "limits file sizes")


@pytest.mark.parametrize(
    "harm",
    [h if h in QUICK else pytest.param(h, marks=pytest.mark.slow) for h in FATAL | SURVIVABLE],
)
@pytest.mark.slow
def test_the_schedule_goes_on_after_a_job_that(site, harm):
    site.env["KEPT"] = "kept"
    site.write(f"""{NOTE_SLOT}
import resource, signal

def scribble():
    for fd in os.listdir("/proc/self/fd"):
        if os.path.exists(link := f"/proc/self/fd/{{fd}}") and "socket" in os.readlink(link):
            os.write(int(fd), b"\\xff" * 100)

def harm():
    {(FATAL | SURVIVABLE)[harm]}

@app.schedule
def tasks(s):
    s.call(harm).yearly()
    s.call(note_slot).name("fast").every("100ms")
    s.shell("echo $KEPT $(ulimit -f) $(nice); sleep 0.01; exit 7").name("shell").yearly()
""")
    daemon = site.serve()
    site.run("schedule:run", "harm", code=int(harm in FATAL))
    assert daemon.finished("harm")["outcome"] == ("interrupted" if harm in FATAL else "succeeded")
    site.more_notes("fast")
    assert site.run("schedule:run", "shell", code=7).stdout == f"kept unlimited {os.nice(0)}\n"
    family = psutil.Process(daemon.pid).children(recursive=True)
    assert daemon.stop() == 0
    wait_for(lambda: all(is_gone(process.pid) for process in family))
    cut = audit(site.history("fast"), site.notes("fast"), 100)["interrupted"]
    assert cut <= (harm in FATAL)  # the death may come a moment later, in another run


@pytest.mark.slow
def test_a_jobs_folder_and_umask_are_its_own(site):
    site.write("""
        import asyncio
        from os import chdir

        def look():
            mask = os.umask(0)
            os.umask(mask)
            return f"{os.getcwd()} {mask:04o}"

        def moves():
            chdir("/usr"), os.umask(0o777)
            note("moved")
            wait_until_told()
            print(look())

        async def async_moves():
            os.chdir("/etc")
            note("moved")
            while not told("go"):
                await asyncio.sleep(0.01)
            print(os.getcwd())

        async def async_looks():
            print(look())

        @app.schedule
        def tasks(s):
            s.call(moves).at_start()
            s.call(async_moves).at_start()
            with s.group().yearly():
                s.call(lambda: print(look())).name("function")
                s.call(lambda: print(look())).name("isolated").isolated()
                s.call(async_looks)
                s.shell("echo $(pwd -P) $(umask)").name("shell")
    """)
    daemon = site.serve(umask=0o027)
    site.wait_for_notes(2)
    for _ in ("while they run", "afterwards"):
        for task in ("function", "async_looks", "isolated", "shell"):
            assert site.run("schedule:run", task).stdout == f"{site.folder} 0027\n"
        site.tell()
        daemon.wait_for_log("/usr 0777", task="moves")
        daemon.wait_for_log("/etc", task="async_moves")


@pytest.mark.slow
def test_loading_and_hooks_set_the_variables_of_child_processes_and_jobs_do_not(site):
    source = """
        os.environ["LOADED"] = os.environ.get("LOADED", "") + "hunter2"
        app.on_start(lambda: os.environ.update(STARTED="yes"))

        @app.schedule
        def tasks(s):
            s.call(os.environ.update, JOB="leaked").name("job").yearly()
            line = s.shell('test "$LOADED $STARTED $HOOKED $JOB" = "$(cat expected)"')
            line.name("shell").yearly().before(lambda: os.environ.update(HOOKED="yes"))
    """
    site.write(source)
    (site.folder / "expected").write_text("hunter2 yes yes ")
    daemon = site.serve()
    for _ in range(2):  # the second worker starts from the original variables again
        site.run("schedule:run", "job")
        site.run("schedule:run", "shell")
        site.run("reload")
    stored = b"".join(path.read_bytes() for path in site.state.iterdir() if path.is_file())
    assert b"hunter2" not in stored and "hunter2" not in daemon.text()
