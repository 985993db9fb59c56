"""The system's Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def launch_chromium():
    """Yield a browser whose resolver rejects every host but 127.0.0.1, so that it cannot leave loopback."""
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def wait_until_drawn(page):
    """Wait until every chart of `page` is drawn, and return `page`."""
    page.locator("body[aria-busy=false]").wait_for()
    return page


def locate_card(page, name):
    """Return the locator of the fragment `name` of `page`."""
    return page.locator(f'[data-name="{name}"]')
