"""The same load for every contender, from the sending processes of `dalidet capacity`."""

import base64
import functools
import http.client
import io
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import machine
import numpy as np

from dalidet.client.rpc.connection import Connection, outputs_in
from dalidet.client.sizing.senders import Senders
from dalidet.client.sizing.trials import Point, Timings, in_ms, percentile, random_arrivals
from dalidet.detections import Detections
from dalidet.machine import core_count

PROCESSES = max(1, min(5, core_count() // 2))
_TIMEOUT_S = 60


@dataclass(frozen=True)
class Target:
    protocol: str  # grpc: Triton's `detect`; http: a POST of JSON, answered with (n, 6) float32 rows
    address: str


@functools.cache
def _connection(address: str) -> Connection:
    return Connection(address)


def caller(target: Target) -> Callable[[bytes], Detections]:
    """A function for one thread to call."""
    if target.protocol == "grpc":
        channel = _connection(target.address)
        return lambda file: Detections.from_outputs(
            outputs_in(channel.infer("detect", {"IMAGE": file}, _TIMEOUT_S).result()), {}
        )
    session = http.client.HTTPConnection(target.address, timeout=_TIMEOUT_S)

    def post(file: bytes) -> Detections:
        body = b'{"image": "%s"}' % base64.b64encode(file)
        session.request("POST", "/predict", body, {"Content-Type": "application/json"})
        rows = np.load(io.BytesIO(session.getresponse().read()))
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int32))

    return post


@functools.cache
def read_files(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(folder.iterdir())]


def _flat_out_over_http(target: Target, folder: Path, in_flight: int, seconds: float) -> Timings:
    """For a contender that has no gRPC. Threads are enough for its few hundred requests a second."""
    files, began = read_files(folder), time.monotonic()

    def lane(number: int) -> Iterator[float]:
        call = caller(target)
        for file in itertools.islice(itertools.cycle(files), number * 7 % len(files), None):
            sent = time.monotonic()
            call(file)
            yield time.monotonic() - sent
            if time.monotonic() >= began + seconds:
                return

    with ThreadPoolExecutor(in_flight) as threads:
        latencies_s = np.concatenate(list(threads.map(list, map(lane, range(in_flight)))))
    return Timings(latencies_s, np.zeros_like(latencies_s), time.monotonic() - began)


class Load:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._senders: dict[tuple[Target, Path], Senders] = {}

    def measure(
        self, target: Target, pid: int, folder: Path, concurrency: int, *, warm_up_s: float, seconds: float
    ) -> dict[str, float]:
        """Each answer makes room for the next request. The rate is over the time until the last answer."""
        http = target.protocol == "http"
        run = functools.partial(_flat_out_over_http, target, folder) if http else self.senders(target, folder).flat_out
        run(concurrency, warm_up_s)
        cpu_s = machine.cpu_seconds(pid)
        timings = run(concurrency, seconds)
        cpu_s = machine.cpu_seconds(pid) - cpu_s
        if timings.error:
            raise RuntimeError(timings.error)
        return {
            "concurrency": concurrency,
            "requests": len(timings),
            "images_per_s": round(len(timings) / timings.seconds, 2),
            **{f"p{rank}_ms": in_ms(percentile(timings.latencies_s, rank)) for rank in (50, 99)},
            "cpu_s_per_image": round(cpu_s / len(timings), 6),
        }

    def at_random(self, target: Target, folder: Path, images_per_s: float, p99_ms: float, seconds: float) -> dict:
        """One point of the curve that `dalidet capacity` draws."""
        due_s = random_arrivals(np.random.default_rng(0), images_per_s, round(images_per_s * seconds))
        timings = self.senders(target, folder).at_random(due_s, p99_ms / 1000)
        return asdict(Point.of(images_per_s, timings, p99_ms / 1000))

    def senders(self, target: Target, folder: Path) -> Senders:
        if (target, folder) not in self._senders:
            connection = _connection(target.address)
            senders = Senders(PROCESSES, read_files(folder), connection, connection.card())
            self._senders[target, folder] = self._stack.enter_context(senders)
        return self._senders[target, folder]


@contextmanager
def load_generator() -> Iterator[Load]:
    with ExitStack() as stack:
        yield Load(stack)
