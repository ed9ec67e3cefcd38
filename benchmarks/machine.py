"""What a benchmark ran on, and what its processes used."""

import os
import platform
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import distributions
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import pynvml

from dalidet.machine import gpu_count

_LIBRARIES = r"nvidia-(dali.*|pytriton)|onnxruntime.*|torch|transformers|litserve|ultralytics.*|webdataset|pillow"


def describe() -> dict[str, object]:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {found.name: found.version for found in reversed(list(distributions()))}
    return {
        "gpu": pynvml.nvmlDeviceGetName(_gpu()) if gpu_count() else None,
        "cpu": cpu[0] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "libraries": {name: versions[name] for name in sorted(versions) if re.fullmatch(_LIBRARIES, name.lower())},
    }


def family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    total = 0.0
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


@contextmanager
def gpu_memory_mib() -> Iterator[list[float]]:
    """Samples of the GPU's memory in use beyond what was in use at the start, ten a second.

    It ends when that memory is free: a killed process holds it for seconds, which would hide the next one's.
    """
    samples, stop = [0.0], threading.Event()
    if not gpu_count():
        yield samples
        return
    gpu = _gpu()
    baseline = pynvml.nvmlDeviceGetMemoryInfo(gpu).used

    def added_mib() -> float:
        return float(pynvml.nvmlDeviceGetMemoryInfo(gpu).used - baseline) / 2**20

    def watch() -> None:
        while not stop.wait(0.1):
            samples.append(added_mib())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()
        deadline = time.monotonic() + 20
        while added_mib() > 100 and time.monotonic() < deadline:
            time.sleep(0.1)


def _gpu() -> object:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def peak_mib() -> int:
    return (
        int(next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line).split()[1])
        // 1024
    )


def in_fresh_process(function: Any, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
