"""A web page calls the gateway, in Chromium."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dalidet import InputError
from dalidet.client.gateway.cors import origin_in
from tests.support.gateways import gateway_for
from tests.support.pages import chromium
from tests.support.samples import jpeg
from tests.support.servers import blocks

GET = "([url, headers]) => fetch(url, {headers}).then(answer => answer.status, error => error.name)"


@pytest.fixture
def site(tmp_path):
    """The port of an application's own web server."""
    (tmp_path / "index.html").write_text("<input type=file>")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


def test_the_manuals_script_works_from_the_named_origin_alone(server, detector, site, tmp_path):
    (tmp_path / "token").write_text("TOKEN")
    (tmp_path / "photo.jpg").write_bytes(jpeg())
    flags = "--cors", "https://a.example", "--cors", f"HTTP://127.0.0.1:{site}/", "--token-file", tmp_path / "token"
    with gateway_for(server.grpc_url, *flags, "--processes", "2") as gateway, chromium() as browser:
        page, [script] = browser.new_page(), blocks("gateway.md", "js")
        page.goto(f"http://127.0.0.1:{site}/")
        page.set_input_files("input", tmp_path / "photo.jpg")
        answer = page.evaluate(f"async () => {{ {script.replace('127.0.0.1:8080', gateway)}; return answer }}")
        assert (answer["model"], len(answer["detections"])) == ("default", len(detector.detect(jpeg()).above(0.5)))

        def statuses():
            tokens = [{"Authorization": "Bearer TOKEN"}, {"Authorization": "Bearer wrong"}, {}]
            return [page.evaluate(GET, [f"http://{gateway}/models", headers]) for headers in tokens]

        assert statuses() == [200, 401, 401]
        page.goto(f"http://localhost:{site}/")  # another origin
        assert statuses() == ["TypeError"] * 3


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("https://App.Example.com:443/", "https://app.example.com"),
        ("http://localhost:443", "http://localhost:443"),
        ("http://[::1]:3000", "http://[::1]:3000"),
        ("capacitor://localhost", "capacitor://localhost"),
        ("*", "*"),
    ],
)
def test_an_origin_is_read_as_a_browser_sends_it(typed, sent):
    assert origin_in(typed) == sent


@pytest.mark.parametrize("typed", ["localhost:3000", "https://a.example/page", "https://*.example", "null", "a,b", ""])
def test_what_no_browser_would_send_is_refused(typed):
    with pytest.raises(InputError, match="scheme, host and port"):
        origin_in(typed)
