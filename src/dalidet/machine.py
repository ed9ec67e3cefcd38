"""What this machine offers."""

import ctypes
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import distributions
from typing import NamedTuple

_OLDEST_CUDA, _OLDEST_CAPABILITY = 13_000, (7, 5)  # scripts/extra.sh checks the same before installing


class Gpu(NamedTuple):
    address: str  # on the PCI bus
    ordinal: int  # CUDA's number for it in this process
    name: str
    capability: tuple[int, int]
    memory_bytes: int


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_count() -> int:
    """The GPUs that CUDA shows to this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


def gpus() -> list[Gpu]:
    """In the order of nvidia-smi, which is not always CUDA's."""
    found = []
    for ordinal in range(gpu_count()):
        driver = ctypes.CDLL("libcuda.so.1")
        name, address = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
        major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
        driver.cuDeviceGetName(name, len(name), ordinal)
        driver.cuDeviceGetPCIBusId(address, len(address), ordinal)
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), ordinal)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), ordinal)
        found.append(
            Gpu(address.value.decode(), ordinal, name.value.decode(), (major.value, minor.value), memory.value)
        )
    return sorted(found)


def gpu_memory_bytes() -> int | None:
    """Of the smallest GPU, since Triton loads a model onto each. None without one."""
    return min((gpu.memory_bytes for gpu in gpus()), default=None)


def too_old(found: Sequence[Gpu]) -> str | None:
    """Why the installed PyTorch cannot use these GPUs, if it is one for CUDA 13 and cannot."""
    if not found or not any(distributions(name="nvidia-cudnn-cu13")):
        return None
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    if version.value < _OLDEST_CUDA:
        cuda = f"{version.value // 1000}.{version.value % 1000 // 10}"
        return f"the NVIDIA driver has CUDA {cuda}, and dalidet needs CUDA 13.0, which is driver 580 or later"
    for gpu in found:
        if gpu.capability < _OLDEST_CAPABILITY:
            return "the {} has compute capability {}.{}, and dalidet needs 7.5".format(gpu.name, *gpu.capability)
    return None


def usable_gpus() -> list[Gpu]:
    return [gpu for gpu in gpus() if not too_old([gpu])]


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


@contextmanager
def holding(host: str, ports: Iterable[int]) -> Iterator[None]:
    """Keeps Linux from giving these ports to a connection or to whoever asks for any. A server can still name them."""
    with ExitStack() as holders:
        for port in ports:
            holder = holders.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((host, port))
        yield


def free_ports(host: str, count: int) -> list[int]:
    with ExitStack() as listeners:  # all are open at once, so that the ports differ
        return [listeners.enter_context(listen(host, 0)).getsockname()[1] for _ in range(count)]
