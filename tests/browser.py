"""Opening a page in a real Chromium, which .ci/run installs."""

import shutil
from contextlib import contextmanager

import pytest

DESK = {"width": 1280, "height": 800}
WIDE = {"width": 1920, "height": 1080}
PHONE = {"width": 390, "height": 844}
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE)


@contextmanager
def opened(browser, path, screen=DESK):
    """Fails if the page's script does, or if the page asks for any other file."""
    page = browser.new_page(viewport=screen)
    page.set_default_timeout(20_000)
    errors = []
    requests = []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(("data:", path.as_uri()))] == []


def is_on_screen(locator):
    box = locator.bounding_box()
    screen = locator.page.viewport_size
    return all(0 <= box[start] <= screen[size] - box[size] for start, size in (("x", "width"), ("y", "height")))


def scrolls_sideways(page):
    parts = "[document.documentElement, ...document.querySelectorAll('dialog, pre')]"
    return page.evaluate(f"{parts}.some(part => part.scrollWidth > part.clientWidth)")
