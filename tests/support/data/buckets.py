"""Object stores on loopback: moto's S3 server, and as much of Google's JSON API as reading takes."""

import contextlib
import http.server
import json
import os
import re
import threading
import urllib.parse
from typing import NamedTuple

from werkzeug.serving import WSGIRequestHandler, make_server


class Request(NamedTuple):
    method: str
    path: str
    size: int  # of the answer


def isolate(monkeypatch):
    """Leaves no credential of the user's in reach, and no reason to look for a metadata server."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "NO_GCE_CHECK": "true",
    }.items():
        monkeypatch.setenv(name, value)


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class S3:
    """Its objects outlast `stop`. The next requests are answered with `faults`: a status, or "cut" for half a body."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        self._moto = create_backend_app("s3")
        self.requests, self.faults, self.port = [], [], 0
        self._starter = None
        self.start()

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True, request_handler=_Quiet)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def restart(self):
        """Returns while it is down."""
        self.stop()
        self._starter = threading.Timer(0.5, self.start)
        self._starter.start()

    def wait(self):
        if self._starter:
            self._starter.join()

    def _answer(self, request, respond):
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            respond(f"{fault} {http.HTTPStatus(fault).phrase}", [("Content-Length", "0")])
            return []
        body = b"".join(self._moto(request, respond))
        self.requests.append(Request(request["REQUEST_METHOD"], request["PATH_INFO"], len(body)))
        return [body[: len(body) // 2] if fault == "cut" else body]


@contextlib.contextmanager
def gcs(objects):
    """Yields the address of a bucket `data` that holds `objects`, a dict of names and bytes that may change."""

    def facts(name):
        size, generation = str(len(objects[name])), str(abs(hash(objects[name])))
        return {"bucket": "data", "name": name, "size": size, "generation": generation}

    def answer(path, query, span):
        name = path.partition("/b/data/o/")[2]
        if path.endswith("/b/data"):
            return {"name": "data"}
        if path.endswith("/b/data/o"):
            prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "\0")
            names = [one.removeprefix(prefix).partition(delimiter) for one in sorted(objects) if one.startswith(prefix)]
            folders = sorted({prefix + first + mark for first, mark, _ in names if mark})
            return {"items": [facts(prefix + first) for first, mark, _ in names if not mark], "prefixes": folders}
        if name not in objects or query.get("generation") not in (None, facts(name)["generation"]):
            return None
        return objects[name][int(span[0]) : int(span[1]) + 1] if query.get("alt") == "media" else facts(name)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            span = re.findall(r"\d+", self.headers.get("Range", ""))
            found = answer(urllib.parse.unquote(path).rstrip("/"), dict(urllib.parse.parse_qsl(query)), span)
            body = found if isinstance(found, bytes) else json.dumps(found).encode()
            self.send_response_only(404 if found is None else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}"
        web.shutdown()
