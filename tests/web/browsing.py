"""A real Chromium, at a desk or on a phone."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.harness import need

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    need(path := shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Visitor:
    """Script errors, blocked content and requests outside `url` fail the test."""

    def __init__(self, browser, url, on_phone=False):
        self.url, self.on_phone, self._faults = url, on_phone, []
        options = PHONE if on_phone else {}
        self.page = page = browser.new_page(base_url=url, ignore_https_errors=True, **options)
        self.dialog, self.main = page.get_by_role("dialog"), page.locator("main")
        fault = self._faults.append
        page.on("pageerror", lambda error: fault(error))
        page.on("console", lambda said: "Security Policy" in said.text and fault(said.text))
        page.on("request", lambda sent: sent.url.startswith(url) or fault(sent.url))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.close()
        assert not self._faults

    def sign_in(self, token):
        self.page.goto(f"./#token={token}")
        expect(self.page).to_have_title(re.compile("Tasks"))
        self.page.wait_for_load_state()

    def press(self, target, **options):
        (target.tap if self.on_phone else target.click)(**options)

    def press_twice(self, target):
        """On one spot, whatever is there by the second time."""
        self.press(target, trial=True)
        box = target.bounding_box()
        at = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for _ in range(2):
            (self.page.touchscreen.tap if self.on_phone else self.page.mouse.click)(*at)

    def follow(self, name):
        self.press(self.page.get_by_role("link", name=name, exact=True).first)
        self.page.wait_for_load_state()

    def button(self, name):
        return self.main.get_by_role("button", name=name, exact=True).first

    def answer(self, name):
        self.press(self.dialog.get_by_role("button", name=name, exact=True))

    def refresh(self):
        """What the page does by itself every few seconds."""
        self.page.evaluate("refresh()")
