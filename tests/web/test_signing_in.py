"""Signing in and out in a real Chromium, on a phone."""

import re

import pytest
from playwright.sync_api import expect

from tests.web.browsing import Visitor

pytestmark = pytest.mark.slow
APP = 'app.schedule(lambda schedule: schedule.call(int).name("sync").yearly())'


@pytest.fixture
def visitor(browser, web):
    with Visitor(browser, f"{web.url}/", on_phone=True) as visitor:
        yield visitor


def test_a_token_of_your_own_works_in_the_link_and_by_hand(browser, site, serve):
    site.write(APP)
    web, token = serve(site), "a+b/c%41d" * 4 + "=="
    (site.state / "http-token").write_text(f"{token}\r\n")
    site.run("reload")
    with Visitor(browser, f"{web.url}/") as visitor:
        page = visitor.page
        page.goto(site.run("dashboard").stdout.strip())
        expect(page).to_have_title("Tasks · nexrun")
        page.get_by_role("button", name="Sign out").click()
        expect(page).to_have_title("Sign in · nexrun")
        page.goto("timeline")
        page.get_by_label("Link or token").fill(web.metrics_token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That is not the token.")
        page.get_by_label("Link or token").fill(token)
        page.keyboard.press("Enter")
        expect(page).to_have_title("Timeline · nexrun")


def test_a_browser_that_lost_its_token_asks_for_it_and_then_acts(visitor, web):
    visitor.sign_in(web.token)
    visitor.page.evaluate("localStorage.clear()")
    visitor.press(visitor.button("Pause"))
    visitor.dialog.get_by_label("This browser can only read").fill(web.token)
    visitor.answer("Pause")
    expect(visitor.button("Resume")).to_be_visible()
    assert web.ask("/api/tasks")["counts"]["paused"] == 1


def test_without_the_daemon_the_page_says_its_age_and_signs_out_later(visitor, web):
    page, banner = visitor.page, visitor.page.locator("#offline")
    visitor.sign_in(web.token)
    page.context.set_offline(True)
    visitor.refresh()
    expect(banner).to_contain_text(re.compile(r"This page is from 20.* UTC"))
    visitor.press(page.get_by_role("button", name="Sign out"))
    expect(banner).to_contain_text("signed out as soon as the daemon is back")
    expect(visitor.main).to_be_hidden()
    assert web.token not in str(page.context.storage_state())
    page.context.set_offline(False)
    expect(page).to_have_title("Sign in · nexrun")
    assert not page.context.cookies()
