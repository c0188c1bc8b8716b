import json
import runpy
from datetime import UTC
from functools import partial

import pytest

from nexrun import Job
from nexrun.tasks.builder import collect
from nexrun.tasks.naming import name_of_text


def report(kind=None):
    pass


class Cleanup(Job):
    def handle(self):
        pass

    def __call__(self):
        pass


@pytest.mark.parametrize(
    ("what", "name"),
    [
        (lambda s: s.call(report), "report"),
        (lambda s: s.call(partial(report, "daily")), "report"),
        (lambda s: s.call(json.dumps, 1), "json.dumps"),
        (lambda s: s.call(Cleanup().handle), "Cleanup.handle"),
        (lambda s: s.call(Cleanup()), "Cleanup"),
        (lambda s: s.job(Cleanup()), "Cleanup"),
        (lambda s: s.command("mail:send   --all"), "mail:send --all"),
        (lambda s: s.shell(["echo", "a b"]), "echo 'a b'"),
        (lambda s: s.call(lambda: report("x")), "lambda: report('x')"),
    ],
)
def test_default_names(build, what, name):
    task = build(lambda schedule: what(schedule).daily())
    assert (task.name, task.named) == (name, False)


def test_a_given_name(build):
    task = build(lambda schedule: schedule.call(report).daily().name(" nächtlich 1 "))
    assert (task.name, task.named) == ("nächtlich 1", True)


def names_in(file, source):
    file.write_text(source, encoding="utf-8")
    return [task.name for task in collect(runpy.run_path(str(file))["tasks"], UTC)]


def test_a_lambdas_name_survives_moving_and_reformatting(tmp_path):
    before = "def tasks(s):\n    s.call(lambda: print('a',1)).daily()\n"
    after = """
def tasks(s):
    s.call(lambda: None).hourly()
    s.call(
        lambda: print(  # why
            "a",
            1,
        )
    ).daily()
"""
    assert names_in(tmp_path / "app.py", before) == ["lambda: print('a', 1)"]
    assert names_in(tmp_path / "app.py", after) == ["lambda: None", "lambda: print('a', 1)"]


def test_lambdas_on_one_line_are_told_apart(tmp_path):
    lambdas = [
        "lambda: 'é'",
        "lambda: None",
        "lambda: s",
        "lambda: lambda: 2",
        "lambda a=1: a or [b for b in s]",
        "lambda: print(1) if s else 2",
    ]
    source = f"def tasks(s):\n    for fn in [{', '.join(lambdas)}]: s.call(fn).daily()\n"
    assert names_in(tmp_path / "app.py", source) == lambdas


def test_a_lambda_without_source_still_loads(build, tmp_path):
    (tmp_path / "notes.md").write_text("not ) python")
    for file in ("<string>", str(tmp_path / "notes.md")):
        fn = eval(compile("lambda: 1", file, "eval"))
        assert build(lambda schedule, fn=fn: schedule.call(fn).daily()).name == "lambda"


def test_long_commands_stay_short_and_distinct():
    first, second = (name_of_text("x" * 500 + end) for end in "ab")
    assert first != second
    assert len(first) < 100


@pytest.mark.parametrize(
    "command",
    [
        "psql postgres://ann:{}@db/shop",
        "curl 'https://a.test/?x=1&token={}'",
        "curl -s -u ann:{} https://a.test",
        "curl -H 'Authorization: Bearer {}' https://a.test",
        'curl -H "X-Api-Key: {}" https://a.test',
        "mysqldump -u root -p{} shop",
        "mysqldump -p'{} too' shop",
        "PGPASSWORD={} pg_dump shop",
        "AWS_SECRET_ACCESS_KEY={} aws s3 ls",
        "backup --password={}",
        "backup --db-password {} --all",
        "sshpass -p {} ssh db",
        "redis-cli -a {} save",
    ],
)
def test_a_password_leaves_no_trace_in_a_name(command):
    name = name_of_text(command.format("hunter2"))
    assert "***" in name
    assert name == name_of_text(command.format("swordfish"))


def test_long_tokens_are_hidden_but_keep_tasks_apart():
    first, second = (name_of_text(f"curl https://a.test/{digit * 32}") for digit in "12")
    assert first.startswith("curl https://a.test/*** [")
    assert first != second


@pytest.mark.parametrize("command", ["mkdir -p /a", "mysql -e x; cp -p a b", "rotate --token -v"])
def test_ordinary_options_stay(command):
    assert name_of_text(command) == command
