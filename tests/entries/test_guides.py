"""The guides' web apps, each with several processes, beside a real daemon."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.harness import free_port, wait_for
from tests.test_docs import write_files

SETTINGS = """
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"]
ROOT_URLCONF, SECRET_KEY, ALLOWED_HOSTS = "mysite.urls", "x", ["*"]
DATABASES = {{"default": {}}}
"""
SERVERS = {
    "fastapi": "uvicorn web:api --workers 2 --port {}",
    "django": "gunicorn django.core.wsgi:get_wsgi_application() --preload -w 2 -b 127.0.0.1:{}",
}


def django_database(url):
    if url == "sqlite":
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    options = conninfo_to_dict(url)
    engine = "django.db.backends.postgresql"
    return {"ENGINE": engine, "NAME": options.pop("dbname"), "OPTIONS": options}


@contextmanager
def web_server(site, framework, url):
    command = [sys.executable, "-m", *SERVERS[framework].format(port := free_port()).split()]
    env = site.env | {"DJANGO_SETTINGS_MODULE": "mysite.settings"}
    if url != "sqlite":
        env["DATABASE_URL"] = url.replace("postgresql:", "postgresql+asyncpg:")
    options = {"headers": {"Connection": "close"}, "trust_env": False, "timeout": 40}

    def answers():
        with suppress(httpx.ConnectError):
            return web.get("/reminders").is_success

    with (
        subprocess.Popen(command, cwd=site.folder, env=env) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as web,
    ):
        try:
            wait_for(answers)
            yield web
        finally:
            for process in [(master := psutil.Process(server.pid)), *master.children()]:
                process.kill()


@pytest.mark.parametrize("framework", SERVERS)
@pytest.mark.parametrize("ledger", ["postgres", pytest.param("sqlite", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_web_app_creates_replaces_cancels_and_lists(site, framework, ledger, request):
    url = request.getfixturevalue("postgres_url") if ledger == "postgres" else ledger
    write_files(f"guides/{framework}.md", site.folder)
    if framework == "django":
        (site.folder / "mysite/settings.py").write_text(SETTINGS.format(django_database(url)))
    daemon = site.serve("--ledger", url)

    def put(user, **fields):
        if framework == "django":
            return web.post(f"/reminders/{user}", data=fields)
        return web.put(f"/reminders/{user}", params=fields)

    with web_server(site, framework, url) as web:
        for user in range(6):
            assert put(user, text="old", delay=f"{9 - user}d").is_success
        assert "'soon' is not a duration" in put(1, text="", delay="soon").json()["detail"]
        assert [web.delete("/reminders/2").json()["cancelled"] for _ in "12"] == [True, False]
        put(3, text="new", delay="50ms")
        assert daemon.finished("remind")["key"] == "3"
        assert site.json("schedule:logs", "remind")["output"] == "To user 3: new\n"
        assert list(web.get("/reminders").json()) == ["5", "4", "1", "0"]
        if ledger == "postgres":
            with psycopg.connect(url) as connection:
                connection.execute("CREATE TABLE trials (id int CHECK (id > 0))")
            assert [web.post(f"/trials/{user}").status_code for user in (0, 7)] == [500, 200]
            assert list(web.get("/reminders").json())[4:] == ["trial:7"]
