"""What this machine offers."""

import ctypes
import os
import socket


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


def gpu_memory_bytes() -> int | None:
    """Of the smallest GPU, since Triton loads a model onto each. None without one."""
    sizes = []
    for index in range(gpu_count()):
        size = ctypes.c_size_t(0)
        if not ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(size), index):
            sizes.append(size.value)
    return min(sizes, default=None)


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def free_ports(host: str, count: int) -> list[int]:
    sockets = [listen(host, 0) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports
