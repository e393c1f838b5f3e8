"""A report's page in Chromium, used as a reader uses it."""

import shutil
from contextlib import contextmanager

import pytest

PHONE = {"width": 390, "height": 844}
LAPTOP = {"width": 1280, "height": 720}


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def opened(browser, file, screen=LAPTOP):
    """Fails on a script's error, an alert, or a request for anything but a local page."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport=screen, permissions=permissions, offline=True) as context:
        context.set_default_timeout(120_000)
        page, faults, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        yield page
        assert not faults
        assert all(url.startswith("file:") and url.endswith(".html") for url in requests)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def copied(page, words, place=0):
    button = page.get_by_role("button", name=words).nth(place)
    button.click()
    button.and_(page.locator("[data-outcome=copied]")).wait_for()
    return clipboard(page)


@contextmanager
def pair_dialog(page, place):
    page.locator("#rows td.open button").nth(place).click()
    yield page.locator("#pair")
    page.keyboard.press("Escape")


def column(page, name):
    return page.locator(f"#rows td.{name}").all_text_contents()


def choose(page, **labels):
    for name, label in labels.items():
        page.select_option(f"#filters [name={name}]", label=label)


def is_on_screen(page, selector):
    box, screen = page.locator(selector).first.bounding_box(), page.viewport_size
    return (
        min(box["x"], box["y"]) >= 0
        and box["x"] + box["width"] <= screen["width"]
        and box["y"] + box["height"] <= screen["height"]
    )
