"""Ends a worker whose CUDA context is broken: after such a fault, every later call in that process fails."""

import ctypes
import os
import sys

from dalidet.builds.engines import PROGRESS_MARK


def end_if_cuda_is_broken(device_id: int | None, error: Exception) -> None:
    """For after any `error`. The watchdog takes the worker's death from there."""
    if device_id is None:
        return
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if driver.cuCtxGetCurrent(ctypes.byref(context)) or not context:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        driver.cuDevicePrimaryCtxGetState(device_id, ctypes.byref(flags), ctypes.byref(active))
        if not active:
            return
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device_id)
        driver.cuCtxSetCurrent(context)
    if code := driver.cuCtxSynchronize():
        print(f"{PROGRESS_MARK}CUDA error {code} has broken a worker: {str(error)[:200]!r}", file=sys.stderr)
        os._exit(1)
