import pytest

from nexrun.system.logs import Log


@pytest.mark.parametrize("as_json", [True, False])
def test_no_value_shows_a_password_or_an_escape(as_json, capfd):
    log, url, loop = Log(), "postgresql://u:hunter2@db/x", []
    log.as_json = as_json
    loop.append(loop)
    log.info(f"to {url}\x1b[2J", urls=[url], by={"url": url}, error=OSError(url), loop=loop)
    line = capfd.readouterr().err
    assert line.count("u:***@db") == 4 and "hunter2" not in line and "\x1b" not in line
