"""Who we are and who owns a file are faked, so that these run the same for root and for others."""

import os
import pwd
from datetime import UTC

import pytest

from nexrun import ScheduleError
from nexrun.crontab.permissions import check_permissions
from nexrun.tasks.builder import collect

UIDS = {"root": 0, "ann": 1000, "bob": 1001}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "cron.d").mkdir(0o755)
    file = tmp_path / "cron.d" / "jobs"
    file.write_text("@daily root a\n@daily ann b\n")
    file.chmod(0o644)
    return file


@pytest.fixture
def problems(monkeypatch):
    def problems(me, file, owned_by_ann=None):
        users = {n: pwd.struct_passwd((n, "x", uid, uid, "", "/", "")) for n, uid in UIDS.items()}
        lstat = os.lstat

        def fake_lstat(path, **options):
            fields = list(lstat(path, **options))
            fields[4] = UIDS["ann"] if str(path) == str(owned_by_ann) else 0
            return os.stat_result(fields)

        with monkeypatch.context() as patch:
            patch.setattr(pwd, "getpwnam", users.__getitem__)
            patch.setattr(pwd, "getpwuid", lambda uid: users[me])
            patch.setattr(os, "geteuid", lambda: UIDS[me])
            patch.setattr(os, "lstat", fake_lstat)
            tasks = collect(lambda schedule: schedule.crontab(file, system=True), UTC)
            try:
                check_permissions(tasks)
            except ScheduleError as error:
                return str(error).splitlines()
            return []

    return problems


def test_root_runs_lines_for_anyone(problems, file):
    assert problems("root", file) == []


def test_others_run_only_their_own(problems, file):
    (message,) = problems("ann", file)
    assert message.startswith(
        f"{file}:1: task 'a': it must run as 'root', but nexrun runs as 'ann'"
    )
    assert len(problems("bob", file)) == 2


@pytest.mark.parametrize("me", ["root", "ann"])
def test_an_unknown_user(problems, file, me):
    file.write_text("@daily ann a\n@daily php index.php\n")
    (message,) = problems(me, file)
    assert message.startswith(f"{file}:2: ")
    assert "no user 'php'" in message
    assert "--crontab" in message


@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_root_refuses_a_file_that_others_can_write(problems, file, mode):
    file.chmod(mode)
    (message,) = problems("root", file)
    assert message.startswith(f"{file}:1: ")
    assert message.endswith(f"chmod go-w {file}")


def test_only_root_minds(problems, file):
    file.write_text("@daily ann a\n")
    file.chmod(0o666)
    assert problems("ann", file) == []


def test_root_refuses_a_folder_in_which_others_can_replace_it(problems, file):
    file.parent.chmod(0o777)
    assert problems("root", file)[0].endswith(f"chmod go-w {file.parent}")
    file.parent.chmod(0o1777)
    assert problems("root", file) == []


def test_root_must_own_the_file_its_link_and_their_folders(problems, file, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(file)
    assert problems("root", link) == []
    for path in (file, link, file.parent, tmp_path):
        assert f"{path} belongs to another user" in problems("root", link, owned_by_ann=path)[0]


def test_an_apps_own_tasks_are_not_judged(monkeypatch, file):
    file.chmod(0o666)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    source = "lambda s: (s.shell('a').daily(), s.call(print).daily())"
    check_permissions(collect(eval(compile(source, str(file), "eval")), UTC))
