"""Where a test says "as cron", the expected value is what Debian's cron 3.0pl1-162 gives."""

import os
import pwd
import random
from datetime import UTC
from itertools import permutations
from types import SimpleNamespace

import pytest

from nexrun import ScheduleError
from nexrun.crontab import host
from nexrun.crontab.reader import read_crontabs
from nexrun.tasks.builder import collect
from nexrun.tasks.work import Mail, Shell
from nexrun.triggers.trigger import AtStart

PATH = "/usr/bin:/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin:/snap/bin"
SAMPLE = """\
# m h dom mon dow command
MAILTO="ops@a.test"
CRON_TZ=Asia/Tokyo

*/5 *\t* * *\t/bin/poll --all
  @daily  /bin/report é%first%second
"""


@pytest.fixture(autouse=True)
def accounts(monkeypatch, tmp_path):
    homes = {"ann": str(tmp_path), "root": "/", "www-data": "/no/such", "mail": "/", "sync": "/"}
    users = {
        name: pwd.struct_passwd((name, "x", 1, 1, "", home, "")) for name, home in homes.items()
    }
    monkeypatch.setattr(pwd, "getpwnam", users.__getitem__)
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: users["ann"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "crontab"


@pytest.fixture
def read(file):
    def read(text, system=False):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_crontabs(str(file), system)

    return read


@pytest.fixture
def refused(read, file):
    def refused(text, system=False):
        with pytest.raises(ScheduleError) as caught:
            read(text, system)
        return str(caught.value).replace(f"{file}:", "").splitlines()

    return refused


def test_a_line_gets_crons_environment_and_nothing_of_ours(read, file, tmp_path):
    (line,) = read("# comment\n\n5 4 * * sun  echo hi  # part of the command\n")
    command, home = "echo hi  # part of the command", str(tmp_path)
    subject = f"Cron <ann@{os.uname().nodename.split('.')[0]}> echo hi # part of the command"
    assert line.work == Shell(
        argv=("/bin/sh", "-c", command),
        cwd=home,
        env={"SHELL": "/bin/sh", "PATH": PATH, "HOME": home, "LOGNAME": "ann"},
        inherit=False,
        mail=Mail("ann", "ann", subject, asked=False),
    )
    assert (line.origin, line.zone) == ((str(file), 3), None)
    assert line.frequency.cron == ("5", "4", "*", "*", "sun")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A = b c  ", "b c"),
        ("  A\t=\tk", "k"),
        ('A="  x "', "  x "),
        ("A='y'  ", "y"),
        ('A=""', ""),
        ("A=", ""),
        ("A=a # c", "a # c"),
        ("A=$HOME:~", "$HOME:~"),
        ('A=a"b"', 'a"b"'),
        ("A=b=50%", "b=50%"),
        ('"A"=1', "1"),
    ],
)
def test_variables(read, text, value):
    assert read(f"{text}\n@daily x\n")[0].work.env["A"] == value


def test_variables_hold_for_the_lines_below(read):
    first, second, third = read(
        "@daily a\nSHELL=/bin/bash\nHOME=/srv\nLOGNAME=bob\nCRON_TZ=Asia/Tokyo\n@daily B=1 b\n"
        "CRON_TZ=\nTZ=Asia/Dubai\n@daily c\n"
    )
    assert (first.work.argv[0], first.work.env["SHELL"], first.zone) == ("/bin/sh", "/bin/sh", None)
    assert (second.work.argv, second.work.cwd) == (("/bin/bash", "-c", "B=1 b"), "/srv")
    assert (second.work.env["LOGNAME"], str(second.zone)) == ("ann", "Asia/Tokyo")
    assert (third.zone, third.work.env["TZ"]) == (None, "Asia/Dubai")


@pytest.mark.parametrize(
    ("text", "command", "stdin"),
    [
        (r"date +\%F", "date +%F", b""),
        (r"a\%b \\%in\%x%two\\%three\n", "a%b \\", b"in%x\ntwo\\%three\\n\n"),
        ("a\\\\b \\x \\\\\\% c\\", "a\\b \\x \\% c\\", b""),
        (r"date +\%F | mail joe%Hello", "date +%F | mail joe", b"Hello\n"),
        ("x%", "x", b""),
        ("x%an%", "x", b"an\n"),
        ("x%an%%b", "x", b"an\n\nb\n"),
        ("x%an\\", "x", b"an\\\n"),
        ("fsck%y%n", "fsck", b"y\nn\n"),
        ("mail ann%I am late", "mail ann", b"I am late\n"),
        ("x # it's 50% done", "x # it's 50", b" done\n"),
        ("x 'a' $(b)%(in", "x 'a' $(b)", b"(in\n"),
    ],
)
def test_percent_and_backslash_as_cron(read, text, command, stdin):
    work = read(f"* * * * * {text}\n")[0].work
    assert (work.argv[2], work.stdin) == (command, stdin)


def test_mail(read):
    asked, silent = read(
        "MAILTO=a@a.test, b@a.test\nMAILFROM=me@a.test\n@daily mysql -phunter2\n"
        'MAILTO=""\n@daily quiet\n'
    )
    to, sender, subject, was_asked, _ = asked.work.mail
    assert (to, sender, was_asked) == ("a@a.test,b@a.test", "me@a.test", True)
    assert subject.endswith("> mysql -p***")
    assert silent.work.mail is None


def test_the_user_column(read, tmp_path):
    lines = read("@daily ann a\n1 2 * * *\twww-data\tb\n@daily stranger c\n", system=True)
    assert [(w.user, w.argv[2], w.cwd, w.env["HOME"], w.mail.to) for _, w, *_ in lines] == [
        ("ann", "a", str(tmp_path), str(tmp_path), "ann"),
        ("www-data", "b", "/", "/no/such", "www-data"),
        ("stranger", "c", "/", "/", "stranger"),
    ]


def test_a_user_id_without_an_account(read, monkeypatch, tmp_path):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setenv("HOME", str(tmp_path))
    work = read("@daily a")[0].work
    assert (work.cwd, work.env["LOGNAME"]) == (str(tmp_path), str(os.geteuid()))


def test_reboot_is_tied_to_the_boot(read, file, build, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "readlink", lambda _: "pid:[4026531836]")
    monkeypatch.setattr(host, "boot_id", str)
    assert read("@reboot warm")[0].frequency.untimed == AtStart()
    monkeypatch.setattr(host, "boot_id", lambda: "abc")
    task = build(lambda schedule: schedule.crontab(file).spread("5m"))
    assert task.trigger == AtStart(boot="abc")
    assert task.policy.on_every_server


@pytest.mark.parametrize(
    "variant",
    [
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("\n", " \t\n"),
        SAMPLE.rstrip(),
        "\ufeff" + SAMPLE,
        SAMPLE.encode().replace(b"# m", b"# \xe9"),
    ],
    ids=["crlf", "cr", "trailing spaces", "no final newline", "bom", "latin-1 comment"],
)
def test_however_it_is_saved(read, variant):
    expected = read(SAMPLE)
    assert len(expected) == 2
    assert read(variant) == expected


def test_bytes_that_are_not_utf8_reach_the_command(read):
    (line,) = read(b"@daily ls caf\xe9%\xff")
    assert (os.fsencode(line.work.argv[2]), line.work.stdin) == (b"ls caf\xe9", b"\xff\n")
    assert line.name.isprintable()


@pytest.mark.parametrize("is_debians", [True, False])
def test_a_folder_follows_the_rule_of_the_machines_cron(tmp_path, monkeypatch, is_debians):
    monkeypatch.setattr(host, "has_debians_cron", lambda: is_debians)
    monkeypatch.setattr(host, "log", SimpleNamespace(warning=(warnings := []).append))
    for name in ("b_2", "A-1", "a.dpkg-old", "a.rpmnew", "a~", "#a#", ".placeholder", "c.cron"):
        (tmp_path / name).write_text(f"@daily root run {name}\nLEAK=1\n")
    (tmp_path / "folder").mkdir()
    lines = read_crontabs(str(tmp_path), True)
    assert [line.name for line in lines] == ["run A-1", "run b_2", "run c.cron"][: 3 - is_debians]
    assert ["c.cron is left out" in text for text in warnings] == [True] * is_debians
    assert "LEAK" not in lines[1].work.env


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "*/2 * * * * * * echo hi",
            '7 time fields, not 5; it has seconds first and a year last, so use .every("2s")',
        ),
        ("0 30 2 * * * * backup", "write 30 2 * * *"),
        ("30 2 * * * 2030 backup", "if the last is a year, write 30 2 * * *"),
        ("0 0 12 ? * MON-FRI report", "if the first is seconds, write 0 12 ? * MON-FRI"),
        ("@every 5m poll", 'write */5 * * * *, or use .every("5m")'),
        ("@every 1h30m poll", '; use .every("1h30m")'),
        ("@300 poll", '.every("300s")'),
        ("@every_second poll", '.every("1s")'),
        ("? 3 * * * fetch", "random time"),
        ("0 ?2-5 * * * fetch", "random time"),
        ("0~30 * * * * fetch", "RANDOM_DELAY"),
        ("*/90 * * * * poll", '.every("90m")'),
        ("0 */48 * * * poll", '.every("48h")'),
        ("0 0 LW * * pay", 'last_day_of_month().business_days(roll="backward")'),
        ("0 0 15W * * pay", "monthly_on(15)"),
        ("@reboot -u ann sing", "only the options -n, -q and -s"),
        ("@daily tar\xa0czf a b", "no-break space (U+00A0)"),
        ("@daily \u200bbackup", "zero width space"),
        ("@daily date +%F", "bare %"),
        ("@daily tar czf $(date -I)-$(stat -c%s a) b", "bare %"),
        ('@daily echo "a%b"', "bare %"),
        ("@daily echo `date +week-%-V`", "bare %"),
        ("@daily rm -r /srv/cache/%Y-old", "bare %"),
        ("@daily check -w 80% -c 90%", "bare %"),
        ("@daily amixer set Master 50% && play", "bare %"),
        ("@daily curl -w %{http_code} a.test", "bare %"),
        ("0 9 * * mon, wed job", "remove the space"),
        ("0 9 * * 1 ,3 job", "remove the space"),
        ("0 30 2 * * * job", "not 5; if the first is seconds, write 30 2 * * *"),
        ("@daily 03:00 job", "not both"),
        ("@daily printf %s a", "bare %"),
        ("@daily echo ${a%b}", "bare %"),
        ("@daily curl http://a.test/a%20b", "bare %"),
        ("TZ=Europe/Berlin 0 5 * * mon report", "would only set 'TZ'"),
        ("RANDOM_DELAY=soon", "whole number of minutes"),
        ("CONTENT_TYPE=a\rBcc: b", "plain ASCII"),
    ],
)
def test_what_another_cron_reads_otherwise_is_refused_with_its_cause(refused, line, words):
    (message,) = refused(f"@daily fine\n{line}\n")
    assert message.startswith("2: ") and words in message


@pytest.mark.parametrize(
    ("line", "fields", "command"),
    [
        ("-5 * * * * quiet", "5 * * * *", "quiet"),
        ("@every_minute -q poll", "* * * * *", "poll"),
        ("*/60\xa0*/24 ? * 1 7z a b", "*/60 */24 * * 1", "7z a b"),
        ("1 2 * * * 2>/dev/null ls 'a\xa0b'", "1 2 * * *", "2>/dev/null ls 'a\xa0b'"),
        (
            "PORTS=80 443 8080 8443 9000 9001 9002\n@hourly echo 完了\u3000です",
            "0 * * * *",
            "echo 完了\u3000です",
        ),
        (
            "@hourly curl -d @- https://a.test/hook%backup done",
            "0 * * * *",
            "curl -d @- https://a.test/hook",
        ),
        ("WHEN=0 5 * * *\n@hourly sunrise", "0 * * * *", "sunrise"),
    ],
)
def test_lines_that_only_resemble_those_load(read, line, fields, command):
    (entry,) = read(line)
    assert (" ".join(entry.frequency.cron), entry.work.argv[2]) == (fields, command)


def test_options_and_variables_of_other_crons_take_effect(file):
    file.write_text(
        "0 9 * * * ann -n -s a\nRANDOM_DELAY=45\nCRON_WITHIN=30\nPATH=/opt:$PATH\n"
        "0 9 * * * ann b\n@reboot ann c\nRANDOM_DELAY=0\n0 9 * * * ann d\n"
    )
    a, b, _, d = collect(lambda s: s.crontab(file, system=True), UTC)
    assert (a.name, a.policy.overlap, a.work.mail.only_failures) == ("a", "skip", True)
    assert (b.policy.overlap, b.policy.catch_up, b.work.env["PATH"]) == (None, 30, f"/opt:{PATH}")
    assert 0 < b.trigger.after(0) - a.trigger.after(0) < 45 * 60_000
    assert d.trigger.after(0) == a.trigger.after(0)


def test_every_bad_line_is_reported_with_its_field(refused):
    bad = {
        "60 * * * * a": "the minute",
        "* 24 * * * a": "the hour",
        "* * 0 * * a": "the day of the month",
        "* * * 13 * a": "the month",
        "* * * * /bin/a b": "the day of the week",
        "* * * * *": "the command is missing",
        "@daily %input": "the command is missing",
        "* * *": "3 fields",
        "0 0 30 2 * a": "never run",
        "@dayly a": "'@daily'?",
        "CRON_TZ=Mars/Olympus": "CRON_TZ: unknown time zone",
        'KEY="hunter2': "closing quote",
        'KEY="hunter2" # why': "closing quote",
        "export KEY=hunter2": "drop 'export'",
        "MAILTO=-oQ/tmp": "MAILTO must be plain addresses",
        "MAILFROM=a\rBcc: b": "MAILFROM must be plain addresses",
        "TOKEN hunter2 a b c 1 x": "the minute",
        "SHELL=": "SHELL is empty",
        "@daily " + "a" * 30_000: "30,000 characters",
    }
    messages = refused("@daily fine\n" + "\n".join(bad))
    for number, (message, words) in enumerate(zip(messages, bad.values(), strict=True), 2):
        assert message.startswith(f"{number}: ")
        assert words in message
        assert "hunter2" not in message


def test_files_that_cannot_be_crontabs(refused):
    assert "save it as UTF-8" in refused(SAMPLE.encode("utf-16"))[0]
    assert "at most 4 MiB" in refused("#" * (4 * 2**20 + 1))[0]


def test_the_mistakes_of_all_files_and_tasks_come_together(refusal, file):
    file.write_text("99 * * * * a\n")
    message = refusal(lambda s: (s.crontab(file), s.crontab(f"{file}2"), s.shell("b")))
    first, second, third = message.splitlines()
    assert first.startswith(f"{file}:1: the minute")
    assert second == f"{file}2: the crontab cannot be read: No such file or directory"
    assert "no frequency" in third


@pytest.mark.parametrize(
    "rest", ["root cd / && x", "www-data php a.php", "munin if [ -x a ]; then a; fi"]
)
def test_a_user_column_in_a_plain_crontab(refused, rest):
    (message,) = refused(f"17 * * * * {rest}")
    assert "user column" in message
    assert "--system-crontab" in message


@pytest.mark.parametrize("command", ["mail ann%hi", "sync /srv", "ann --all", "npm test", "root"])
def test_commands_that_only_resemble_one(read, command):
    assert read(f"@daily {command}")[0].work.user is None


@pytest.mark.parametrize("rest", ["/bin/backup --all", "backup", "cd /srv && x", "A=1 backup"])
def test_no_user_column_in_a_system_crontab(refused, rest):
    assert "no user column, read it with --crontab" in refused(f"@daily {rest}", system=True)[0]


def test_names_stay_when_lines_move(read):
    names = {
        "@daily root solo": "solo",
        "0  1 * * * root sync": "sync (0 1 * * *)",
        "@daily root sync": "sync (@daily, as root)",
        "@daily ann sync%one": "sync (@daily, as ann)",
        "@daily ann sync%two": "sync (@daily, as ann, #2)",
    }
    for order in permutations(names):
        lines = read("\n".join(order), system=True)
        assert [line.name for line in lines] == [names[text] for text in order]


def test_identical_lines_all_run(read):
    names = [line.name for line in read("@daily a\n" * 3)]
    assert names == ["a (@daily)", "a (@daily, #2)", "a (@daily, #3)"]


def test_one_command_in_several_files(tmp_path, refusal):
    one, two = tmp_path / "one", tmp_path / "two"
    for file in (one, two):
        file.write_text("@daily a\n")
    together = collect(lambda s: s.crontab(tmp_path), UTC)
    assert [task.name for task in together] == ["a (@daily, in one)", "a (@daily, in two)"]
    apart = collect(lambda s: (s.crontab(one), s.crontab(two)), UTC)
    assert [task.name for task in apart] == ["a", f"a (in {two})"]
    assert "same name" in refusal(lambda s: (s.crontab(one), s.crontab(one)))


def test_a_crontab_is_a_group(file):
    file.write_text("0 9 * * * a\nCRON_TZ=Asia/Tokyo\n0 9 * * * b\n")
    tasks = collect(lambda s: s.crontab(file).timeout(5).timezone("Europe/Berlin"), UTC)
    hours = [task.trigger.after(-1) / 3_600_000 for task in tasks]
    assert hours == [8, 0]
    assert [task.policy.timeout for task in tasks] == [5, 5]


def test_damaged_files_load_or_are_refused_by_line(read, file):
    rng = random.Random(0)
    pieces = [bytes([byte]) for byte in b"%\\\"'=#@*,-/ \t\r\n\x0c\x1b\x85\xff09a"]
    pieces += [b"root ", b"\xc2\xa0", b"\xe2\x80\xa8"]
    outcomes = set()
    for _ in range(600):
        data = bytearray(SAMPLE.replace("CRON_TZ", "ZONE").replace("/bin/", "root ").encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 9)] = rng.choice(pieces)
        try:
            lines = read(bytes(data), system=rng.random() < 0.7)
        except ScheduleError as error:
            outcomes.add("refused")
            assert all(line.startswith(f"{file}:") for line in str(error).splitlines())
            assert "unpack" not in str(error)
        else:
            outcomes.add("loaded")
            assert all(line.name and line.name.isprintable() for line in lines)
    assert outcomes == {"loaded", "refused"}


def test_a_continued_line_and_a_users_group_are_named(refused):
    assert refused("@daily a \\\n  --flag\n") == [
        "2: a line cannot be continued with \\; join the two"
    ]
    assert "give only the user" in refused("@daily root:wheel a", system=True)[0]
