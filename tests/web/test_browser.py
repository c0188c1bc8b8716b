"""The dashboard as an operator uses it: by mouse and by touch, on one host and on a fleet."""

import re
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.harness import Site, wait_for
from tests.web.browsing import Visitor
from tests.web.proxy import proxy
from tests.web.served import Served

MARKUP = "<img src=x onerror=alert(1)>\"'</title><script>alert(2)</script>"
APP = f"""
    def charge():
        if not told("mended"):
            raise ConnectionError("the bank is away")
        print("charged for", current_run().scheduled_for.year)

    def talk():
        print("first\\n" + "a line of output\\n" * 5000, end="")
        wait_until_told("more")
        print("another line\\n" * 900 + "10%\\r100% \\x1b[32mdone\\x1b[0m")
        wait_until_told("never")

    def mark_up(*args, **kwargs):
        print("\\x1b[31m" + {MARKUP!r} + "\\x1b]8;;javascript:alert(3)\\x07")
        raise ValueError({MARKUP!r})

    def flaky():
        raise OSError(f"attempt {{current_run().attempt}} broke")

    def stay():
        wait_until_told("never")

    @app.schedule
    def tasks(schedule):
        schedule.call(talk).name("talk").yearly()
        schedule.call(charge).name("billing").yearly()
        schedule.call(mark_up).name({MARKUP!r}).description({MARKUP!r}).on_demand()
        schedule.call(stay).name("queued").yearly().without_overlapping("queue")
        schedule.call(stay).name("replaced").yearly().without_overlapping("replace")
        schedule.call(flaky).name("flaky").yearly().retry(2, backoff="1ms")
        schedule.call(int).name("twice").yearly()
        schedule.call(int).name("many").yearly()
        schedule.call(int).name("drawn").every_fifteen_minutes().timezone("Asia/Tokyo")
        schedule.call(print).name("remind").on_demand()
        schedule.call(int).name("extract").daily()
        schedule.call(lambda: wait_until_told("loaded")).name("load").follows("extract")
        schedule.call(int).name("report").follows("load")
"""
SETTINGS = [
    "desk",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("phone", "desk-fleet", "phone-fleet")
    ),
]


@pytest.fixture(scope="module", params=SETTINGS)
def setting(request):
    return request.param


@pytest.fixture(scope="module")
def web(request, setting, tmp_path_factory):
    """A fleet has two hosts, and is reached through nginx, by TLS and under a path."""
    with ExitStack() as stack:

        def host(name, *args):
            site = stack.enter_context(closing(Site(tmp_path_factory.mktemp(name))))
            site.write(APP)
            site.env["NEXRUN_HOST"] = name
            return stack.enter_context(Served(site, *args))

        if "fleet" in setting:
            ledger = "--ledger", request.getfixturevalue("postgres").new_database()
            near, far = host("near", *ledger), host("far", *ledger)
            near.public_url = stack.enter_context(proxy(near.site.folder, near.url))
            near.sites = [near.site, far.site]
        else:
            near = host("near")
            near.public_url, near.sites = f"{near.url}/", [near.site]
        yield near


@pytest.fixture
def visitor(browser, web, setting):
    with Visitor(browser, web.public_url, "phone" in setting) as visitor:
        visitor.sign_in(web.token)
        yield visitor


def test_from_a_failure_to_its_traceback_a_new_run_and_a_pause(visitor, web):
    page = visitor.page
    failed = web.ended(web.act("run", task="billing", **{"for": "2020-01-01"})["id"])
    visitor.refresh()
    row = page.locator("tr[data-key=billing]")
    expect(row).to_contain_text(re.compile(r"In trouble for .* no success"))
    visitor.follow("ConnectionError: the bank is away")
    expect(page.locator("#traceback")).to_contain_text("in charge")
    assert page.url == f"{visitor.url}runs/{failed['id']}"

    web.site.tell("mended")
    visitor.press(visitor.button("Run again"))
    expect(visitor.dialog).to_contain_text("For the same slot, 2020-01-01 00:00:00 UTC")
    visitor.answer("Run")
    expect(page.locator("#output")).to_have_text("charged for 2020")
    expect(page.locator("h1")).to_contain_text("succeeded")

    visitor.follow("billing")
    expect(page.locator(".plot rect")).to_have_count(2)
    visitor.press(visitor.button("Pause"))
    page.get_by_label("Reason").fill("the bank is flaky")
    page.get_by_label("For how long").fill("whenever")
    visitor.answer("Pause")
    expect(visitor.dialog.get_by_role("alert")).to_contain_text("whenever")
    page.get_by_label("For how long").fill("2099-01-01 09:30")
    page.keyboard.press("Enter")
    expect(page.locator(".why")).to_contain_text("until 2099-01-01 09:30 UTC: the bank is flaky")
    expect(page.locator(".facts")).to_contain_text("2100-01-01 00:00:00 UTC")
    visitor.press(visitor.button("Resume"))
    expect(page.locator("h1")).to_contain_text("active")


@pytest.mark.slow
def test_long_live_output_stays_still_while_it_is_read(visitor, web):
    page, output = visitor.page, visitor.page.locator("#output")
    id = web.act("run", task="talk")["id"]
    wait_for(lambda: web.ask(f"/api/runs/{id}")["output"].count("\n") > 3000)
    page.goto(f"runs/{id}")
    output.select_text()
    selected = page.evaluate("String(getSelection())")
    web.site.tell("more")
    expect(page.get_by_text("More has come")).to_be_visible()
    assert page.evaluate("String(getSelection())") == selected != ""

    page.evaluate("getSelection().empty()")
    output.evaluate("output => output.scrollTo(0, output.scrollHeight)")
    expect(output.locator(".colour-2")).to_have_text("done")
    assert output.text_content().endswith("another line\n100% done\n")
    visitor.press(visitor.button("Kill"))
    expect(visitor.dialog).to_contain_text(f"It will cancel run {id}, which is running.")
    visitor.answer("Kill")
    expect(page.locator("h1")).to_contain_text("cancelled")


@pytest.mark.slow
def test_dialogs_say_what_will_happen_and_a_waiting_run_says_why(visitor, web):
    page = visitor.page
    holder, doomed = (web.act("run", task=name)["id"] for name in ("queued", "replaced"))
    page.goto("task?name=replaced")
    visitor.press(visitor.button("Run now"))
    expect(visitor.dialog).to_contain_text(f"It will cancel run {doomed}, and take its place.")
    visitor.answer("Back")

    page.goto("task?name=queued")
    visitor.press(visitor.button("Run now"))
    expect(visitor.dialog).to_contain_text(f"It will wait for run {holder} to end.")
    visitor.answer("Run")
    expect(page.locator("h1")).to_contain_text("waiting")
    expect(page.locator(".verdict")).to_contain_text(str(holder))

    page.goto("./?show=waiting")
    expect(page.locator("tbody .what .name")).to_have_text(["queued"])
    visitor.press(visitor.button("Kill"))
    expect(visitor.dialog).to_contain_text("It will cancel 2 runs (1 of them waiting).")
    visitor.answer("Kill")
    expect(page.get_by_role("status")).to_have_text("2 runs have stopped")
    assert [run["id"] for run in web.act("kill", task="replaced")["runs"]] == [doomed]


@pytest.mark.slow
def test_a_double_press_acts_once(visitor, web):
    page = visitor.page
    page.goto("./?q=twice")
    visitor.press(visitor.button("Pause"))
    visitor.press_twice(visitor.dialog.get_by_role("button", name="Pause"))
    expect(page.locator("#toast")).to_contain_text("paused")
    visitor.press_twice(visitor.button("Resume"))
    expect(visitor.button("Pause")).to_be_focused()
    expect(visitor.dialog).to_be_hidden()
    visitor.press(visitor.button("Run"))
    visitor.press_twice(visitor.dialog.get_by_role("button", name="Run"))
    expect(page.locator("h1")).to_contain_text("succeeded")
    assert len(web.ask("/api/runs", task="twice")) == 1


@pytest.mark.slow
def test_each_attempt_has_its_traceback(visitor, web):
    page = visitor.page
    page.goto(f"runs/{web.run('flaky')['id']}")
    visitor.press(page.get_by_text("Attempt 2", exact=False).first)
    visitor.refresh()
    expect(page.locator("details[open] pre")).to_contain_text(re.compile("in flaky.*2 broke", re.S))
    expect(page.locator("#traceback")).to_contain_text("attempt 3 broke")


@pytest.mark.slow
def test_older_runs_are_reached_by_pages_and_filters(visitor, web):
    page, ids = visitor.page, [web.act("run", task="many")["id"] for _ in range(27)]
    web.ended(ids[-1])
    visitor.follow("Runs")
    page.get_by_label("Task", exact=True).fill("many")
    visitor.press(visitor.button("Filter"))
    expect(page).to_have_title(re.compile("Runs of many"))
    visitor.follow("Older")
    expect(page.locator("td.id")).to_have_text([f"#{ids[1]}", f"#{ids[0]}"])
    expect(visitor.main).to_contain_text("No older run is kept")
    page.get_by_label("To", exact=True).fill("yesterday at 2pm")
    page.keyboard.press("Enter")
    expect(visitor.main).to_contain_text("No such run is recorded")


@pytest.mark.slow
def test_a_mark_of_the_timeline_lists_its_slot_by_pointer_and_by_key(visitor):
    page = visitor.page
    slot = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) + timedelta(hours=5)
    page.goto(f"timeline?q=drawn&span=2h&middle={slot.timestamp() * 1000:.0f}")
    visitor.press(track := page.locator(".marks"))  # in its middle
    expect(page.locator(".near li")).to_have_text([f"{slot:%F %T} UTC is due"])
    track.press("ArrowRight")
    expect(page.locator(".near li")).to_have_text([f"{slot:%F %H}:15:00 UTC is due"])


@pytest.mark.slow
def test_an_entry_is_found_by_its_key_and_cancelled(visitor, web):
    page = visitor.page
    for key in ("order-41", "order-42", "user-7"):
        web.act("entries/add", task="remind", key=key, args=[key], kwargs={"end": ""}, delay="9d")
    visitor.follow("Entries")
    page.get_by_label("Key begins with").fill("order-")
    page.keyboard.press("Enter")
    expect(page.locator("a.key")).to_have_text(["order-41", "order-42"])
    visitor.follow("order-42")
    expect(page.locator("#arguments")).to_have_text('"order-42" end=""')
    visitor.follow("Entries")
    visitor.press(page.locator("tr", has_text="order-42").get_by_role("button"))
    visitor.answer("Cancel the entry")
    expect(page.locator("a.key", has_text="order-")).to_have_text(["order-41"])
    assert web.get("/api/entry?task=remind&key=order-42").status_code == 404


@pytest.mark.slow
def test_a_backfill_shows_its_progress_and_a_run_its_pipeline(visitor, web):
    page = visitor.page
    days = "--from", "2020-01-01", "--to", "2020-01-03"
    backfill = web.site.popen("schedule:backfill", "extract", *days)
    (load,) = wait_for(lambda: web.ask("/api/runs", task="load", show="running"))
    visitor.refresh()
    expect(page.locator("progress")).to_have_attribute("max", "3")
    page.goto(f"runs/{load['id']}")
    expect(page.locator(".steps .name")).to_have_text(["extract", "load", "report"])
    expect(page.locator(".steps .badge")).to_have_text(["succeeded", "running", "not begun"])
    for site in web.sites:
        site.tell("loaded")
    assert backfill.wait(40) == 0
    assert web.ask("/api/backfills")[0]["done"] == 3
    visitor.refresh()
    expect(page.locator(".steps .badge")).to_have_text(["succeeded"] * 3)


@pytest.mark.slow
def test_markup_stays_text_and_fits_a_phone(visitor, web):
    page = visitor.page
    entry = {"task": MARKUP, "args": [MARKUP], "kwargs": {"x": "\x1b[2J"}}
    web.act("entries/add", key=MARKUP, **entry)
    web.act("entries/add", key=f"later{MARKUP}", delay="9d", **entry)
    (run,) = wait_for(lambda: web.ask("/api/runs", task=MARKUP, show="failed"))
    page.set_viewport_size({"width": 360, "height": 700})
    for path, query in {
        "": {"q": MARKUP},
        "timeline": {"pick": MARKUP},
        "runs": {"task": MARKUP, "since": MARKUP},
        "runs?show=failed": None,
        "entries": {"prefix": f"later{MARKUP}"},
        "entry": {"task": MARKUP, "key": MARKUP},
        "task": {"name": MARKUP, "at": MARKUP},
        f"runs/{run['id']}": None,
    }.items():
        page.goto("." + web.build_request("GET", f"/{path}", params=query).url.raw_path.decode())
        expect(visitor.main).to_contain_text(MARKUP[:28])
        assert page.locator("main img, body script, [href^=javascript]").count() == 0
        assert page.locator("html").evaluate("html => html.scrollWidth") == 360, path
    expect(page.locator("#output .colour-1")).to_have_text(MARKUP)
    expect(page.locator("#arguments")).to_contain_text(r'x="\u001b[2J"')
    visitor.press(visitor.button("Pause"))
    expect(page.locator("#question")).to_have_text(f"Pause {MARKUP}?")


@pytest.mark.slow
def test_the_keyboard_the_theme_and_signing_out(visitor, web):
    page = visitor.page
    page.keyboard.type("/tal")
    expect(page.locator("tbody .name")).to_have_text(["talk"])
    page.keyboard.press("Escape")
    expect(page.get_by_label("Search tasks")).to_have_value("tal")
    for key in ("j", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url("task?name=talk")
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    visitor.press(page.get_by_label("Switch between light and dark"))
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")

    (cookie,) = page.context.cookies()
    is_proxied = visitor.url.startswith("https")
    assert (cookie["secure"], cookie["path"]) == (is_proxied, "/nexrun" if is_proxied else "/")
    visitor.press(page.get_by_role("button", name="Sign out"))
    expect(page).to_have_title("Sign in · nexrun")
    assert web.token not in str(page.context.storage_state()) and not page.context.cookies()
