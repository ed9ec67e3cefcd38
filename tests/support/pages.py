"""Reading a report: its packed figures, or the page itself in Chromium."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest


def packed(path):
    return json.loads(re.search(r'id="packed">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def opened(browser, path, width=1280, height=800):
    """Offline. Fails if the page logs anything, asks for anything, or is wider than its window."""
    context, said = browser.new_context(viewport={"width": width, "height": height}, offline=True), []
    try:
        page = context.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: said.append(what))
        page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or said.append(request))
        page.goto(path.as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert said == []
    finally:
        context.close()
