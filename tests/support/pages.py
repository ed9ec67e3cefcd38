"""Reading a report: its packed figures, or the page itself in Chromium or Firefox."""

import itertools
import json
import re
import shutil
import subprocess
import tempfile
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
def opened(browser, path, width=1280, height=800, **options):
    """Offline. Fails if the page logs anything, asks for anything, or is wider than its window."""
    context, said = browser.new_context(viewport={"width": width, "height": height}, offline=True, **options), []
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


@contextmanager
def firefox():
    """The system's own, by WebDriver BiDi. Playwright needs commands that Firefox's long-term release lacks."""
    from websockets.sync.client import connect

    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("there is no Firefox on PATH")
    with tempfile.TemporaryDirectory() as profile:
        command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            try:
                url = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
                with connect(f"{url}/session", max_size=None, proxy=None, ping_interval=None) as socket:
                    yield Firefox(socket)
            finally:
                process.terminate()
                process.communicate(timeout=60)


class Firefox:
    """One tab."""

    def __init__(self, socket):
        self._socket, self._ids, self._logged = socket, itertools.count(), []
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.tab = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(timeout=120)))["type"] == "event":
            self._logged.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def evaluate(self, function, argument=None):
        expression = f"(async () => JSON.stringify(await ({function})({json.dumps(argument)}) ?? null))()"
        done = self.send("script.evaluate", expression=expression, target={"context": self.tab}, awaitPromise=True)
        assert done["type"] == "success", done
        return json.loads(done["result"]["value"])

    @contextmanager
    def opened(self, path, width=1280, height=800):
        """Fails if the page logs anything, or is wider than its window."""
        self._logged.clear()
        self.send("browsingContext.setViewport", context=self.tab, viewport={"width": width, "height": height})
        self.send("browsingContext.navigate", context=self.tab, url=path.as_uri(), wait="complete")
        yield self
        assert self.evaluate("() => document.documentElement.scrollWidth") <= width
        assert self._logged == []
