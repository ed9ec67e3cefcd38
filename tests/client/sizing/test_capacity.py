"""`dalidet capacity` against the live server, and its senders against one that refuses. Nothing here needs speed."""

import json
import math
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from dalidet import ServerError
from dalidet.client.rpc.connection import Connection
from dalidet.client.sizing import search, sending
from dalidet.client.sizing.senders import Senders
from tests.support.pages import chromium, opened
from tests.support.samples import jpeg, png
from tests.support.servers import dalidet


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name, content in {"a.jpg": jpeg(), "b.png": png(), "notes.txt": b"no picture"}.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def measure(server, monkeypatch):
    """The command with short steps."""
    short = {"MIN_REQUESTS": 20, "_ENOUGH_REQUESTS": 20, "_ENOUGH_S": 0.2, "_PROBE_S": 0.3}
    for name, value in short.items():
        monkeypatch.setattr(search, name, value)
    return lambda *arguments: dalidet("capacity", *arguments, "--url", server.grpc_url)


def test_the_command_its_file_and_its_page(measure, photos, shards, tmp_path):
    (tmp_path / "<b>cut.jpg").write_bytes(jpeg()[:-99])
    out = tmp_path / "out"
    sources = photos, shards / "val-00.tar", tmp_path / "*.jpg"
    done = measure(*sources, "--p99-ms", 60_000, "--rate", 100_000, "--processes", 2, "--out", out)
    result = json.loads((out / "capacity.json").read_text())
    assert (done.status, "cut short" in done.err) == (1, True)
    assert (result["version"], result["images"], len(result["failures"]), result["processes"]) == (1, 11, 1, 2)
    assert 0 < result["images_per_s"] == result["curve"][-1]["images_per_s"] < result["saturation_images_per_s"]
    assert result["servers"] == math.ceil(round(100_000 / result["images_per_s"] / 0.8, 6))
    assert f"run {result['servers']:,} servers" in done.out
    assert all(one["holds"] and one["refused"] == 0 < one["p50_ms"] <= one["p99_ms"] for one in result["curve"])
    with chromium() as browser, opened(browser, out / "report.html", width=390) as page:
        assert page.inner_text("h1") in done.out
        assert page.locator(".chart path").count() == 2 * len(result["curve"])
        assert {"0", "20,000", "target: 60,000 ms"} <= set(page.locator(".chart text").all_text_contents())
        for row, one in zip(page.locator(".changes tr").all()[1:], result["curve"], strict=True):
            shown = [float(text.replace(",", "")) for text in row.locator("td").all_text_contents()[:6]]
            keys = ("images_per_s", "requests", "p50_ms", "p99_ms", "late", "refused")
            assert shown == pytest.approx([one[key] for key in keys], rel=0.01, abs=0.06)
        assert "<b>cut.jpg" in page.inner_text("body")

    done = measure(photos, "--p99-ms", 0.001, "--rate", 5, "--out", out)
    result = json.loads((out / "capacity.json").read_text())
    assert (done.status, result["images_per_s"], result["servers"], result["failures"]) == (1, 0, None, [])
    assert "At no rate that was tried" in done.out
    assert "More servers would not help" in (out / "report.html").read_text()

    (out / "report.html").write_text("mine")
    done = measure(photos, "--p99-ms", 100, "--out", out)
    assert (done.status, "not written by dalidet capacity" in done.err) == (2, True)
    assert (out / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--p99-ms", 0), ("--p99-ms", "nan"), ("--rate", "inf"), ("--headroom", 20), ("--max-seconds", -1)],
)
def test_a_bad_number_is_named(measure, photos, tmp_path, flag, value):
    done = measure(photos, "--p99-ms", 100, flag, value, "--out", tmp_path)
    assert (done.status, done.err.startswith(f"error: {flag} is")) == (2, True)


def test_sources_without_a_usable_image(measure, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg()[:-99])
    done = measure(tmp_path / "a.jpg", "--p99-ms", 100, "--out", tmp_path / "out")
    assert (done.status, "answered none of the images" in done.err) == (2, True)


def test_a_latency_counts_from_when_the_request_was_due(monkeypatch):
    clock = SimpleNamespace(now=0.0, process_time=lambda: 0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(sending, "time", clock)

    def infer_packed(*_):
        clock.sleep(3)
        call = Future()
        call.code = lambda: grpc.StatusCode.OK
        call.set_result(b"")
        return call

    calls = sending.Calls(SimpleNamespace(infer_packed=infer_packed), [b"request"], 60)
    timings = sending.AtRandom(np.array([1.0, 2, 3, 20]), 60).run(calls, 0)
    assert (timings.latencies_s.tolist(), timings.delays_s.tolist()) == ([3, 5, 7, 3], [0, 2, 4, 0])


class Refusing(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Has a real build's configuration, and a full queue for one file."""

    def __init__(self, config):
        self.config, self.files = config, []

    def ModelConfig(self, request, context):
        return service_pb2.ModelConfigResponse(config=self.config)

    def ModelInfer(self, request, context):
        self.files += request.raw_input_contents
        if request.raw_input_contents == [b"refused"]:
            context.abort(grpc.StatusCode.UNAVAILABLE, "Exceeds maximum queue size")
        return service_pb2.ModelInferResponse()


def test_refusals_are_sent_once_a_hopeless_rate_is_given_up_and_a_lost_server_is_an_error(detector):
    service, server = Refusing(detector._connection.config()), grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(service, server)
    url = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with closing(Connection(url)) as connection, Senders(2, [b"fine", b"refused"], connection, detector.card) as load:
        timings = load.at_random(np.linspace(0, 0.1, 40), 60)
        assert (len(timings), timings.answered, timings.error) == (40, 20, "Exceeds maximum queue size")
        assert sorted(service.files) == [b"fine"] * 20 + [b"refused"] * 20
        timings = load.at_random(np.linspace(0, 5, 2000), 1e-6)
        assert (timings.was_given_up, len(timings) < 1000) == (True, True)
        server.stop(0).wait()
        with pytest.raises(ServerError, match=url):
            load.at_random(np.zeros(4), 60)
