"""The Prefect UI in a real browser."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.services import require

_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def logged_in(server, last_page):
    """A page that reaches this server alone. What it last showed is saved as `last_page`."""
    require("apt-get install chromium", "chromium")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        try:
            page.goto(server.url)
            page.locator("input[type=password]").fill(server.password)
            page.keyboard.press("Enter")
            expect(page.get_by_role("link", name="Deployments").first).to_be_visible()
            yield page
        finally:
            page.screenshot(path=last_page)


def choose(page, item, confirmation):
    """From a flow run's menu."""
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=item).click()
    page.get_by_role("button", name=confirmation, exact=True).click()
