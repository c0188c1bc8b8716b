"""Crontabs in a real daemon, with no app. No test waits for a minute to come round."""

import grp
import os
import pwd
from email import message_from_bytes, policy

import pytest

from nexrun.observers.mail import sendmail
from tests.crontab.test_reader import PATH
from tests.harness import is_gone, need, wait_for

ME = pwd.getpwuid(os.geteuid())
# It keeps what it is given where the line's variables say.
SENDMAIL = """\
#!/bin/sh
{ echo "X-Arguments: $*"; echo "X-Leak: ${DAEMON_ONLY:-none}"; cat; } > "$OUTBOX/$$.draft"
mv "$OUTBOX/$$.draft" "$OUTBOX/$$.mail"
"""


@pytest.fixture
def site(site):
    """With a sendmail of its own, so that the machine's is never reached."""
    (programs := site.folder / "bin").mkdir()
    (programs / "sendmail").write_text(SENDMAIL)
    (programs / "sendmail").chmod(0o755)
    site.env |= {"PATH": f"{programs}:{site.env['PATH']}", "DAEMON_ONLY": "secret"}
    site.folder.chmod(0o755)
    return site


def crontab(site, text, name="crontab"):
    path = site.folder / name
    path.write_text(f"OUTBOX={site.folder}\n{text}")
    path.chmod(0o644)
    return path


def printed(daemon, task):
    daemon.finished(task)
    return [line["event"] for line in daemon.log(task=task, stream="stdout")]


@pytest.mark.slow
def test_lines_get_crons_input_variables_and_folder_and_leave_a_history(site):
    path = crontab(
        site,
        f"""\
MAILTO=""
@reboot env
@reboot pwd
GREETING = " hello $USER "
HOME={site.folder}
SHELL=/bin/bash
@reboot echo "[$GREETING]" ${{BASH_VERSION:+bash}} 100\\%; pwd -P
@reboot cat%one%%two \\% three
CRON_TZ=Asia/Tokyo
30 2 1 1 * exit 3
""",
    )
    listed = site.json("schedule:list", "--crontab", path)
    assert listed[-1]["next"][0].endswith("-01-01T02:30:00+09:00")
    daemon = site.serve("--crontab", path)

    variables = dict(line.split("=", 1) for line in printed(daemon, "env"))
    expected = {"HOME": ME.pw_dir, "LOGNAME": ME.pw_name}
    expected |= {"PATH": PATH, "SHELL": "/bin/sh"}
    assert expected.items() <= variables.items()
    assert not {"DAEMON_ONLY", "GREETING"} & variables.keys()
    assert printed(daemon, "pwd") == [os.path.realpath(ME.pw_dir)]
    assert printed(daemon, listed[2]["name"]) == ["[ hello $USER ] bash 100%", str(site.folder)]
    assert printed(daemon, "cat") == ["one", "", "two % three"]

    site.run("schedule:run", "exit 3", code=3)
    daemon.stop()
    rows = site.history()
    assert [row["task"] for row in rows] == [task["name"] for task in listed]
    assert [row["outcome"] for row in rows] == ["succeeded"] * 4 + ["failed"]
    assert "two % three" in site.run("schedule:logs", "cat").stdout
    assert (site.folder / "xdg/nexrun").is_dir() and not list(site.folder.glob("*.mail"))


@pytest.mark.slow
def test_reboot_lines_run_once_for_each_boot_and_a_reload_reads_edits(site):
    site.write(f"""
        from pathlib import Path
        from nexrun.crontab import host

        host.boot_id = Path({str(site.folder / "boot")!r}).read_text
        app.schedule(lambda schedule: schedule.crontab("crontab"))
    """)
    (site.folder / "boot").write_text("first")
    crontab(site, "@reboot true\n")
    daemon = site.serve()
    daemon.finished("true")
    crontab(site, "@yearly false\n@reboot true\n")
    assert "2 tasks" in site.run("reload").stdout
    daemon.kill()
    site.serve().stop()
    assert len(site.history("true")) == 1

    (site.folder / "boot").write_text("second")
    daemon = site.serve()
    daemon.finished("true")
    daemon.stop()
    assert [row["outcome"] for row in site.history("true")] == ["succeeded"] * 2


@pytest.mark.slow
def test_what_a_line_leaves_running_outlasts_a_reload_and_ends_at_a_stop(site):
    daemon = site.serve("--crontab", crontab(site, 'MAILTO=""\n@reboot sleep 600 & echo $!\n'))
    [pid] = printed(daemon, "sleep 600 & echo $!")
    site.run("reload")
    wait_for(lambda: len(site.json("status")["daemons"]) == 1)
    site.run("reload")
    assert not is_gone(pid)
    assert daemon.stop() == 0 and is_gone(pid)


def test_output_is_mailed_as_cron_mails_it(site):
    path = crontab(
        site,
        """\
@reboot echo to the owner
MAILTO=ann@example.com, bob@example.com
MAILFROM=cron@example.com
@reboot echo café; echo .; echo trouble >&2; exit 1
@reboot true
MAILTO=""
@reboot echo unsent
""",
    )
    daemon = site.serve("--crontab", path)
    daemon.wait_for_log("run finished", 4)
    wait_for(lambda: len(list(site.folder.glob("*.mail"))) >= 2)
    daemon.stop()
    files = site.folder.glob("*.mail")
    mails = [message_from_bytes(file.read_bytes(), policy=policy.default) for file in files]
    asked, default = sorted(mails, key=lambda mail: mail["To"] == ME.pw_name)
    assert default["X-Arguments"] == f"-i -- {ME.pw_name}"
    assert default["Subject"].startswith(f"Cron <{ME.pw_name}@")
    assert default["Subject"].endswith("> echo to the owner")
    assert asked["X-Arguments"] == "-i -f cron@example.com -- ann@example.com bob@example.com"
    assert (asked["From"], asked["X-Leak"]) == ("cron@example.com", "none")
    assert asked.get_content() == "café\n.\ntrouble\n"


def test_mail_has_its_content_type_and_is_sent_only_when_wanted(site):
    site.env |= {"LC_ALL": "POSIX", "PYTHONCOERCECLOCALE": "0"}
    lines = "@yearly true\n@yearly -n echo fine\nCONTENT_TYPE=text/html\n@yearly -n echo é; false\n"
    site.serve("--crontab", path := crontab(site, lines))
    for name in ("true", "echo fine", "echo é; false"):  # mail is sent in this order
        site.run("schedule:run", name, "--crontab", path, code=int("false" in name))
    wait_for(lambda: any(b"html" in file.read_bytes() for file in site.folder.glob("*.mail")))
    (file,) = site.folder.glob("*.mail")
    mail = message_from_bytes(file.read_bytes(), policy=policy.default)
    assert (mail.get_content_type(), mail.get_content()) == ("text/html", "é\n")


def test_a_failing_sendmail_is_logged_and_fails_no_run(site):
    (site.folder / "bin/sendmail").write_text("#!/bin/sh\necho queue is full; exit 75\n")
    daemon = site.serve("--crontab", crontab(site, "@reboot echo hello\n"))
    assert "queue is full" in daemon.wait_for_log("sendmail failed")["output"]
    assert daemon.finished("echo hello")["outcome"] == "succeeded"


def test_check_says_when_mailto_cannot_be_honoured(site, monkeypatch):
    path = crontab(site, "MAILTO=ops@example.com\n@daily true\n")
    assert site.json("check", "--crontab", path)["warnings"] == []
    (site.folder / "bin/sendmail").unlink()
    monkeypatch.setenv("PATH", site.env["PATH"])
    warned = "no sendmail" in site.run("check", "--crontab", path).stdout
    assert warned == (sendmail() is None)


def test_root_runs_each_line_of_a_folder_as_its_user(site):
    need(os.geteuid() == 0, "root")
    members = {name for group in grp.getgrall() for name in group.gr_mem}
    others = [user for user in pwd.getpwall() if user.pw_uid and os.path.isdir(user.pw_dir)]
    user = max(others, key=lambda user: user.pw_name in members)
    (site.folder / "cron.d").mkdir(0o755)
    ask = "id -u; id -g; id -G; echo $HOME $LOGNAME; pwd -P"
    crontab(site, f'MAILTO=""\n@reboot {user.pw_name} {ask}\n', "cron.d/first")
    crontab(
        site,
        'MAILTO=""\n@reboot nobody id -un >/dev/stdout; pwd\n@reboot root id -u\n',
        "cron.d/second",
    )
    crontab(site, "not a crontab\n", "cron.d/second.dpkg-old")
    daemon = site.serve("--system-crontab", "cron.d")

    uid, gid, groups, names, folder = printed(daemon, ask)
    assert (int(uid), int(gid)) == (user.pw_uid, user.pw_gid)
    assert set(map(int, groups.split())) == set(os.getgrouplist(user.pw_name, user.pw_gid))
    assert (names, folder) == (f"{user.pw_dir} {user.pw_name}", os.path.realpath(user.pw_dir))
    assert printed(daemon, "id -un >/dev/stdout; pwd") == ["nobody", "/"]
    assert printed(daemon, "id -u") == ["0"]


@pytest.mark.slow
def test_an_unknown_user_stops_everything_but_the_listing(site):
    path = crontab(site, f"@reboot {ME.pw_name} touch $OUTBOX/ran\n@daily no-such-user true\n")
    for command in (["serve"], ["check"], ["schedule:run", "true"]):
        message = site.refuses(*command, "--system-crontab", path)
        assert f"{path}:3" in message and "no user 'no-such-user'" in message
    assert len(site.json("schedule:list", "--system-crontab", path)) == 2
    assert not (site.folder / "ran").exists()


def test_only_root_runs_lines_of_another_user(site):
    site.write("""
        app.schedule(lambda schedule: schedule.crontab("crontab", system=True))
        os.geteuid = lambda: 65534  # nobody else may be able to read this Python
    """)
    path = crontab(site, "@daily root true\n")
    message = site.refuses("check")
    assert f"{path}:2" in message and "must run as 'root'" in message


def test_root_refuses_a_file_that_others_can_write(site):
    need(os.geteuid() == 0, "root")
    path = crontab(site, "@reboot touch $OUTBOX/ran\n")
    path.chmod(0o666)
    assert f"chmod go-w {path}" in site.refuses("serve", "--crontab", path)
    assert not (site.folder / "ran").exists()


def test_every_bad_line_is_reported_before_anything_starts(site):
    path = crontab(site, "@reboot touch $OUTBOX/ran\n0 24 * * * true\n@daily root true\n")
    message = site.refuses("serve", "--crontab", path)
    assert f"{path}:3: the hour" in message
    assert f"{path}:4" in message and "--system-crontab" in message
    assert not (site.folder / "ran").exists()


def test_a_shell_that_is_not_there_is_refused(site):
    path = crontab(site, "SHELL=/bin/bash -l\n@daily true\n")
    assert "crontab:3: SHELL is '/bin/bash -l'" in site.refuses("check", "--crontab", path)


def test_a_file_that_names_itself_as_its_shell_is_checked_all_the_same(site):
    need(os.geteuid() == 0, "root")
    (path := crontab(site, f"SHELL={site.folder}/crontab\n@daily true\n")).chmod(0o777)
    assert "others can write" in site.refuses("check", "--crontab", path)
