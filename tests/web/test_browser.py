"""The dashboard in a real Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import need

MARKUP = "<img src=x onerror=alert(1)>\"'</title><script>alert(2)</script>"
APP = f"""
    def charge():
        if not told("mended"):
            raise ConnectionError("the bank is away")
        print("charged for", current_run().scheduled_for.year)

    def talk():
        print("first")
        wait_until_told()
        print("second")
        wait_until_told("never")

    def mark_up():
        print({MARKUP!r}, "\\x1b[31m")
        raise ValueError({MARKUP!r})

    @app.schedule
    def tasks(schedule):
        schedule.call(talk).name("talk").yearly()
        schedule.call(charge).name("billing").yearly()
        schedule.call(mark_up).name({MARKUP!r}).description({MARKUP!r}).yearly()
"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    need(chromium := shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, web):
    """Not yet signed in. Script errors, blocked content and other hosts fail the test."""
    page, faults = browser.new_page(base_url=web.url), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda sent: sent.url.startswith(web.url) or faults.append(sent.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def signed_in(page, web):
    page.goto(f"/#token={web.token}")
    expect(page).to_have_title(re.compile("Tasks"))
    return page


def confirm(page, button, confirmation):
    page.locator("main").get_by_role("button", name=button).click()
    page.get_by_role("dialog").get_by_role("button", name=confirmation).click()


def test_from_the_link_to_a_traceback_a_new_run_and_a_pause(page, web):
    failed = web.ended(web.act("run", task="billing", **{"for": "2020-01-01"})["id"])
    page.goto(web.site.run("dashboard").stdout.strip())
    page.get_by_role("link", name="ConnectionError: the bank is away").click()
    expect(page.locator("#traceback")).to_contain_text("in charge")
    assert page.url == f"{web.url}/runs/{failed['id']}"

    web.site.tell("mended")
    page.get_by_role("button", name="Run again").click()
    page.get_by_label("With the same").check()
    page.get_by_role("dialog").get_by_role("button", name="Run").click()
    expect(page.locator("#output")).to_have_text("charged for 2020")
    expect(page.locator("h1")).to_contain_text("succeeded")

    page.get_by_role("link", name="billing").click()
    expect(page.locator(".plot rect")).to_have_count(2)
    page.get_by_role("button", name="Pause").click()
    page.get_by_label("Reason").fill("the bank is flaky")
    page.keyboard.press("Enter")
    expect(page.locator(".why")).to_contain_text("It is paused: the bank is flaky")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1")).to_contain_text("active")


def test_output_is_live_and_a_run_can_be_killed(signed_in, web):
    page = signed_in
    page.get_by_role("link", name="talk").click()
    confirm(page, "Run now", "Cancel")
    confirm(page, "Run now", "Run")
    expect(page.locator("#output")).to_have_text("first")
    web.site.tell()
    expect(page.locator("#output")).to_have_text("first second")
    confirm(page, "Kill", "Kill")
    expect(page.locator("h1")).to_contain_text("cancelled")
    assert len(web.ask("/api/runs", task="talk")) == 1


def test_markup_stays_text_and_fits_a_phone(signed_in, web):
    page, id = signed_in, web.run(MARKUP)["id"]
    page.set_viewport_size({"width": 360, "height": 700})
    task = web.build_request("GET", "/task", params={"name": MARKUP, "at": MARKUP}).url
    for path in ("/", "/timeline", "/runs", str(task), f"/runs/{id}"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, body script").count() == 0
        assert page.locator("html").evaluate("html => html.scrollWidth") == 360
    expect(page.locator("#output")).to_have_text(rf"{MARKUP} \x1b[31m")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#question")).to_have_text(f"Pause {MARKUP}?")


def test_the_keyboard_and_the_theme(signed_in):
    page = signed_in
    page.wait_for_load_state()
    page.keyboard.type("/tal")
    expect(page.locator("tbody .name")).to_have_text(["talk"])
    for key in ("Escape", "j", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url("/task?name=talk")
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")


def test_signing_in_by_hand_losing_touch_and_signing_out(page, web):
    page.goto("/timeline")
    page.get_by_label("Link or token").fill(web.metrics_token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That is not the token.")
    page.get_by_label("Link or token").fill(web.token)
    page.keyboard.press("Enter")
    expect(page).to_have_title("Timeline · nexrun")
    page.wait_for_load_state()

    for offline, key in ((True, "t"), (False, "a")):
        page.context.set_offline(offline)
        page.get_by_label("Search tasks").press(key)  # which asks at once
        expect(page.locator("#offline")).to_be_visible(visible=offline)

    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_title("Sign in · nexrun")
    assert web.token not in str(page.context.storage_state())
