"""What a benchmark ran on, and what its processes used."""

import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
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


def gpu_mib(pid: int) -> int:
    """What a process and those under it hold of the GPU's memory. DALI and PyTorch keep what they have once used."""
    if not gpu_count():
        return 0
    own = {process.pid for process in family(pid)}
    return sum(one.usedGpuMemory for one in pynvml.nvmlDeviceGetComputeRunningProcesses(_gpu()) if one.pid in own) >> 20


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
