"""The cameras' Prometheus metrics, and the port that they are read from."""

import errno
import logging
import typing
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from dalidet.client.cameras.account import Cause, Fields
from dalidet.errors import InputError

log = logging.getLogger(__name__)

_DEFAULT_PORT = 8003
_DELAYS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Meters:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"dalidet_camera_{name}", meaning, ["camera", *labels], registry=registry)

        self._up = Gauge("dalidet_camera_up", "1 while its frames get lines", ["camera"], registry=registry)
        self._received = counter("received_frames", "Frames that it sent")
        self._frames = counter("frames", "Frames that got a line")
        self._dropped = counter("dropped_frames", "Frames that were due and got no line", "cause")
        self._crossings = counter("crossings", "Crossings of a line", "line", "direction", "class")
        self._visits = counter("zone_events", "Entries to and exits from a zone", "zone", "direction", "class")
        meaning = "From a frame's arrival to its line"
        self._delay = Histogram(
            "dalidet_camera_delay_seconds", meaning, ["camera"], buckets=_DELAYS_S, registry=registry
        )
        self.share = Gauge(
            "dalidet_cameras_share", "Of the frames that are sent; below 1 in overload", registry=registry
        )
        self.wrong_edit = Gauge("dalidet_cameras_wrong_edit", "1 while the file is ignored", registry=registry)
        self.share.set(1)

    @contextmanager
    def served(self, host: str, port: int | None) -> Iterator[None]:
        """Without a `port`, a second service on one machine takes any that is free."""
        host = host.strip("[]")
        try:
            server, _ = start_http_server(_DEFAULT_PORT if port is None else port, host, self._registry)
        except OSError as error:
            if port is not None or error.errno != errno.EADDRINUSE:
                raise InputError(f"cannot serve the metrics on {host}: {error.strerror}") from None
            server, _ = start_http_server(0, host, self._registry)
        log.info("Metrics: http://%s:%d/metrics", f"[{host}]" if ":" in host else host, server.server_port)
        with server:
            try:
                yield
            finally:
                server.shutdown()

    def add(self, camera: str) -> None:
        """A rate needs the 0 before the first."""
        for meter in (self._up, self._received, self._frames, self._delay):
            meter.labels(camera)
        for cause in typing.get_args(Cause):
            if cause != "camera":
                self._dropped.labels(camera, cause)

    def remove(self, camera: str) -> None:
        """So that a camera which has left the file raises no alarm."""
        self._up.remove(camera)

    def received(self, camera: str, frames: int) -> None:
        self._received.labels(camera).inc(frames)

    def frame(self, camera: str, delay_s: float) -> None:
        self._frames.labels(camera).inc()
        self._delay.labels(camera).observe(delay_s)

    def event(self, line: Fields) -> None:
        meter, name = (self._crossings, line["line"]) if "line" in line else (self._visits, line["zone"])
        meter.labels(line["camera"], name, line["direction"], line["class_name"]).inc()

    def gap(self, line: Fields) -> None:
        if line["gap"] == "dropped":
            self._dropped.labels(line["camera"], line["cause"]).inc(line["frames"])
        if line["gap"] != "dropped" or line["cause"] == "disk":
            self._up.labels(line["camera"]).set(line["gap"] == "up")
