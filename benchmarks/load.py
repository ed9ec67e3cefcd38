"""A closed-loop load from several processes, the same for every contender, so that no client is the limit."""

import base64
import functools
import http.client
import io
import itertools
import multiprocessing
import os
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import machine
import numpy as np
from tritonclient.grpc import service_pb2

from dalidet.client.rpc.connection import Connection, outputs_in
from dalidet.detections import Detections

PROCESSES = max(1, min(5, len(os.sched_getaffinity(0)) // 2))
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


def _drive(target: Target, folder: Path, lanes: range, end: float) -> list[tuple[float, float]]:
    """The start and end of every request that the lanes sent."""
    if target.protocol == "grpc":
        return _drive_grpc(target.address, folder, lanes, end)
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


@functools.cache
def _requests(folder: Path) -> list[bytes]:
    messages = [
        service_pb2.ModelInferRequest(model_name="detect", raw_input_contents=[one]) for one in read_files(folder)
    ]
    for message in messages:
        message.inputs.add(name="IMAGE", datatype="UINT8", shape=(1, len(message.raw_input_contents[0])))
    return [message.SerializeToString() for message in messages]


@functools.cache
def _infer(address: str) -> grpc.UnaryUnaryMultiCallable:
    channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    parse = service_pb2.ModelInferResponse.FromString
    return channel.unary_unary("/inference.GRPCInferenceService/ModelInfer", response_deserializer=parse)


def _drive_grpc(address: str, folder: Path, lanes: range, end: float) -> list[tuple[float, float]]:
    """One thread keeps all the lanes busy, with requests that are serialized already."""
    infer, answered, spans = _infer(address), queue.SimpleQueue(), []
    requests = itertools.islice(itertools.cycle(_requests(folder)), lanes[0] * 37, None)

    def start() -> None:
        began = time.monotonic()
        call = infer.future(next(requests), _TIMEOUT_S)
        call.add_done_callback(lambda _: answered.put((call, began, time.monotonic())))

    for _ in lanes:
        start()
    in_flight = len(lanes)
    while in_flight:
        call, began, ended = answered.get()
        if error := call.exception():
            raise RuntimeError(repr(error))  # gRPC's own cannot be pickled
        spans.append((began, ended))
        if ended < end:
            start()
        else:
            in_flight -= 1
    return spans


def _preload(folders: list[Path]) -> None:
    for folder in folders:
        _requests(folder)


class Load:
    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool

    def measure(
        self, target: Target, pid: int, folder: Path, concurrency: int, *, warm_up_s: float, seconds: float
    ) -> dict[str, float]:
        """Each lane sends its next request when the last is answered.

        The answers within `seconds` after the warm-up count. The load does not pause between the two, since
        filling and draining the queues would count against a server with long latencies.
        """
        start = time.monotonic() + warm_up_s
        end = start + seconds
        shares = [range(first, concurrency, PROCESSES) for first in range(min(PROCESSES, concurrency))]
        work = [self._pool.submit(_drive, target, folder, lanes, end) for lanes in shares]
        cpu_at_start, cpu_at_end = (_cpu_seconds_at(moment, pid) for moment in (start, end))
        spans = [span for share in work for span in share.result()]
        latencies_ms = [1000 * (answered - sent) for sent, answered in spans if start <= answered < end]
        count = len(latencies_ms)
        run = {"concurrency": concurrency, "requests": count, "images_per_s": round(count / seconds, 2)}
        if count:
            run |= {f"p{rank}_ms": round(float(np.percentile(latencies_ms, rank)), 2) for rank in (50, 99)}
            run["cpu_s_per_image"] = round((cpu_at_end - cpu_at_start) / count, 6)
        return run


def _cpu_seconds_at(moment: float, pid: int) -> float:
    time.sleep(max(0.0, moment - time.monotonic()))
    return machine.cpu_seconds(pid)


@contextmanager
def load_generator(folders: list[Path]) -> Iterator[Load]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(PROCESSES, context, _preload, (folders,)) as pool:
        list(pool.map(time.sleep, [1.0] * PROCESSES))  # starts every process before anything is timed
        yield Load(pool)
