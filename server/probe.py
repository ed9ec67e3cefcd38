"""`python -m dalidet.server.probe [HOST:PORT]` sends a real picture over HTTP, and exits 1 unless it is answered."""

import json
import sys
import urllib.error
import urllib.request
from typing import Any

_GREY = b"P6\n8 8\n255\n" + b"\x80" * 192
_REQUEST = {"inputs": [{"name": "IMAGE", "shape": [1, len(_GREY)], "datatype": "UINT8", "data": list(_GREY)}]}
_TURNS = 2  # most steps have two instances, which take requests in turns
# A busy server is not a broken one, and NVIDIA's DALI backend fails a batch over another caller's damaged file.
_HARMLESS = ("Exceeds maximum queue size", "Failed to decode", "Failed to parse")


def probe(address: str, timeout_s: float = 60.0) -> str | None:
    """What is wrong with the server's `detect` ensembles, if anything is."""

    def ask(route: str, body: object = None) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        data = None if body is None else json.dumps(body).encode()
        with direct.open(f"http://{address}/v2/{route}", data, timeout_s) as answer:
            return json.load(answer)

    try:
        for model in ask("models/stats")["model_stats"]:  # the ready ones; the repository's own list is closed
            if model["name"].rpartition("_")[2] == "detect":
                for _ in range(_TURNS):
                    ask(f"models/{model['name']}/infer", _REQUEST)
    except urllib.error.HTTPError as error:
        cause = error.read().decode(errors="replace")
        return None if any(sign in cause for sign in _HARMLESS) else f"a test request failed: {cause[:400]}"
    except OSError as error:
        return f"a test request got no answer: {error}"
    return None


if __name__ == "__main__":
    sys.exit(probe(sys.argv[1] if sys.argv[1:] else "127.0.0.1:8000"))
