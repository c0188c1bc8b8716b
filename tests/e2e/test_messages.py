"""What the commands say about a newcomer's slips, and how they treat a terminal."""

import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from nexrun.cli.display import table
from nexrun.cli.live_output import Screen
from nexrun.cli.root import nexrun
from tests.harness import need


def test_printing_at_load_goes_to_stderr_and_a_handler_keeps_stdout(site):
    site.write("""
        import json, logging
        print("loading")
        os.system("echo from a program")
        logging.basicConfig(stream=sys.stdout, format="%(message)s")

        @app.command("speak")
        def speak():
            logging.warning("spoken")
    """)
    done = site.run("speak")
    assert done.stdout == "spoken\n"
    assert {"loading", "from a program"} == set(done.stderr.splitlines())
    (warning,) = site.json("check")["warnings"]
    assert "no tasks" in warning and "@app.schedule" in warning


def test_check_of_a_crontab_notes_the_app(site):
    site.write("")
    (site.folder / "crontab").write_text("\n@daily touch /tmp/done\n")
    done = site.run("check", "--crontab", "crontab")
    assert done.stderr.count("--app app.py") == 1


@pytest.mark.slow
def test_code_that_the_daemon_has_not_loaded(site):
    source = """
        @app.command("wait", in_daemon=True)
        def wait():
            print("waiting")
            wait_until_told()

        app.schedule(lambda s: s.call(print).yearly().isolated().name("old"))
    """
    site.write(source)
    site.serve()

    with site.popen("wait", stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as command:
        command.stdout.readline()
        command.send_signal(signal.SIGINT)
        said = command.stderr.read()
    assert "goes on in the daemon" in said and "KeyboardInterrupt" not in said
    assert command.returncode == 130

    site.write(source + "    app.schedule(lambda s: s.call(print).yearly().name('new'))")
    assert "`nexrun reload`: new\n" in site.run("schedule:list").stderr
    assert "nexrun reload" in site.refuses("schedule:run", "new")

    site.write("def broken(:")
    run = site.json("schedule:run", "old", code=1)
    assert run["reason"].startswith("the app failed to load: SyntaxError: ")
    assert run["traceback"].count('File "') == 1 and "def broken(:" in run["traceback"]


def test_a_full_disk_gives_one_line(site):
    need(os.path.exists("/dev/full"), "/dev/full")
    with open("/dev/full", "w") as full:
        status = site.popen("status", stdout=full, stderr=subprocess.PIPE, text=True)
    said = status.communicate()[1]
    assert said == "Error: the output cannot be written: No space left on device\n"


@pytest.mark.parametrize("option", ["--app", "--state-dir"])
def test_a_root_option_after_the_command(option):
    done = CliRunner().invoke(nexrun, ["schedule:list", option, "x"])
    assert done.exit_code == 2 and f"{option} goes before the command" in done.stderr


def test_serve_needs_a_real_crontab(site):
    assert "needs a real file" in site.refuses("serve", "--crontab", "/dev/fd/63")


@pytest.mark.parametrize("terminal", [True, False])
def test_a_runs_output_is_made_safe_only_for_a_terminal(monkeypatch, terminal):
    shown, output = [], "\x1b[2J db://ann:hunter2@host\r\nGET /?token=abc"
    monkeypatch.setattr(os, "isatty", lambda _: terminal)
    monkeypatch.setattr("nexrun.cli.live_output.relay", lambda _, text: shown.append(text))
    screen = Screen()
    for piece in output:  # wherever it is split
        screen.show("stdout", piece)
    screen.finish()
    safe = "\\x1b[2J db://ann:***@host\nGET /?token=***"
    assert "".join(shown) == (safe if terminal else output)


def test_a_table_fits_a_terminal_and_stays_whole_in_a_pipe(monkeypatch, capsys):
    headings, row = ("Task", "Next", "Reason"), ("t" * 120, "2027-01-04 12:00:00", "r" * 400)
    monkeypatch.setenv("COLUMNS", "50")
    table(headings, [row])
    assert capsys.readouterr().out.splitlines()[1] == "  ".join(row)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    table(headings, [row])
    line = capsys.readouterr().out.splitlines()[1]
    assert len(line) == 50 and "t…  2027-01-04 12:00:00  r" in line
