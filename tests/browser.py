"""Headless Chromium for the web page's tests and benchmarks, with no network access beyond 127.0.0.1."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from compose_cluster import require_executable

CHROMIUM_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--enable-unsafe-swiftshader",  # WebGL without a GPU
]


@contextmanager
def launch_browser():
    expect.set_options(timeout=90_000)
    executable_path = require_executable("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


def create_page(browser):
    """Return a blank Playwright page that has its own storage and may use the clipboard."""
    page = browser.new_page(
        viewport={"width": 1280, "height": 800}, permissions=["clipboard-read", "clipboard-write"]
    )
    page.set_default_timeout(90_000)
    return page


@contextmanager
def open_page():
    """Launch Chromium and yield a blank page."""
    with launch_browser() as browser:
        yield create_page(browser)
