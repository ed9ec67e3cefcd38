"""What the gateway adds to one request, and the rate that it carries.

python benchmarks/gateway.py SHARDS --model yolov8n.onnx
"""

import argparse
import http.client
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import contenders
import machine
import numpy as np
from load import PROCESSES, Target, caller, read_files
from photos import Photos

from dalidet.client.gateway.processes import default_processes
from dalidet.pipelines import Recipe, build_repository


def poster(address: str) -> Callable[[bytes], bool]:
    connection = http.client.HTTPConnection(address, timeout=30)

    def post(file: bytes) -> bool:
        connection.request("POST", "/detect", file)
        return "detections" in json.load(connection.getresponse())

    return post


def answers_between(address: str, folder: Path, start: float, end: float, lanes: int) -> int:
    def lane(_: int) -> int:
        post, files = poster(address), itertools.cycle(read_files(folder))
        sent = itertools.takewhile(lambda _: time.monotonic() < end, files)
        return sum(post(file) and start <= time.monotonic() < end for file in sent)

    with ThreadPoolExecutor(lanes) as threads:
        return sum(threads.map(lane, range(lanes)))


def in_turns(calls: dict[str, Callable[[bytes], object]], files: list[bytes]) -> dict[str, float]:
    times = np.zeros((len(files), len(calls)))
    for (row, file), (column, call) in itertools.product(enumerate(files), enumerate(calls.values())):
        began = time.perf_counter()
        call(file)
        times[row, column] = 1000 * (time.perf_counter() - began)
    medians = {f"{name}_p50_ms": value for name, value in zip(calls, np.median(times, axis=0), strict=True)}
    return {name: round(value, 2) for name, value in (medians | {"added_ms": np.median(np.diff(times))}).items()}


def measure(target: Target, folder: Path, processes: int, lanes: int, seconds: float, turns: int = 200) -> dict:
    command = [Path(sys.executable).with_name("dalidet"), "gateway", "--url", target.address, "--port", "0"]
    with (
        subprocess.Popen([*command, "--processes", str(processes)], stdout=subprocess.PIPE, text=True) as gateway,
        ProcessPoolExecutor(PROCESSES, get_context("spawn")) as pool,
    ):
        try:
            list(pool.map(read_files, [folder] * PROCESSES))
            address = re.search(r"http://([^/]+)", gateway.stdout.readline())[1]
            report = in_turns({"grpc": caller(target), "gateway": poster(address)}, read_files(folder)[:turns])
            start = time.monotonic() + 1
            counts = pool.map(partial(answers_between, address, folder, start, start + seconds), [lanes] * PROCESSES)
            time.sleep(1)
            cpu_s = machine.cpu_seconds(gateway.pid)
            count, cpu_s = sum(counts), machine.cpu_seconds(gateway.pid) - cpu_s
        finally:
            gateway.terminate()
    return report | {"images_per_s": round(count / seconds, 1), "gateway_cpu_ms": round(1000 * cpu_s / count, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--model", required=True)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--lanes", type=int, default=12, help="requests in flight from each client process")
    parser.add_argument("--processes", type=int, default=default_processes(), help="of the gateway")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "gateway.json")
    options = parser.parse_args()
    report = {"machine": machine.describe(), "model": Path(options.model).name, "processes": options.processes}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Photos(options.shards, Path(scratch), 200).folders["coco"]
        with contenders.triton(build_repository(Recipe(model=options.model), Path(scratch) / "r")) as (target, _):
            report |= measure(target, folder, options.processes, options.lanes, options.seconds)
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
