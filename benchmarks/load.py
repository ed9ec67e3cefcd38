"""A closed-loop load from several processes, the same for every contender, so that no client is the limit."""

import base64
import functools
import http.client
import io
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dalidet.client.connection import Connection, outputs_in
from dalidet.client.detections import Detections, detections_in

PROCESSES = max(1, min(4, len(os.sched_getaffinity(0)) // 2))
_TIMEOUT_S = 20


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
        return lambda file: detections_in(outputs_in(channel.infer("detect", {"IMAGE": file}, _TIMEOUT_S).result()))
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


def _drive(target: Target, folder: Path, lanes: range, end: float) -> list[tuple[float, float]]:
    """The start and end of every request that the lanes sent."""
    files = read_files(folder)

    def lane(number: int) -> list[tuple[float, float]]:
        call, spans = caller(target), []
        for file in itertools.islice(itertools.cycle(files), number * 7 % len(files), None):
            if (start := time.monotonic()) >= end:
                break
            call(file)
            spans.append((start, time.monotonic()))
        return spans

    with ThreadPoolExecutor(len(lanes)) as threads:
        try:
            return [span for spans in threads.map(lane, lanes) for span in spans]
        except Exception as error:  # gRPC's own cannot be pickled
            raise RuntimeError(repr(error)) from None


def _preload(folders: list[Path]) -> None:
    for folder in folders:
        read_files(folder)


class Load:
    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool

    def measure(self, target: Target, folder: Path, concurrency: int, seconds: float) -> dict[str, float]:
        """Each lane sends its next request when the last is answered, until `seconds` have passed."""
        end = time.monotonic() + seconds
        shares = [range(first, concurrency, PROCESSES) for first in range(min(PROCESSES, concurrency))]
        work = [self._pool.submit(_drive, target, folder, lanes, end) for lanes in shares]
        spans = np.array([span for share in work for span in share.result()])
        latencies_ms = 1000 * (spans[:, 1] - spans[:, 0])
        return {
            "concurrency": concurrency,
            "requests": len(spans),
            "images_per_s": round(len(spans) / float(spans.max() - spans.min()), 2),
            "p50_ms": round(float(np.percentile(latencies_ms, 50)), 2),
            "p99_ms": round(float(np.percentile(latencies_ms, 99)), 2),
        }


@contextmanager
def load_generator(folders: list[Path]) -> Iterator[Load]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(PROCESSES, context, _preload, (folders,)) as pool:
        list(pool.map(time.sleep, [1.0] * PROCESSES))  # starts every process before anything is timed
        yield Load(pool)
