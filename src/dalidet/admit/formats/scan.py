"""Whether a baseline JPEG's scan has data for the whole picture.

A GPU's decoders stop without an error where the data ends, and the rest of the picture is then an earlier one's. Only a
walk through every code shows whether that will happen. libjpeg takes over twice as long for it as scan.c does, and
overlooks invalid codes.
"""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from .. import memory_file

log = logging.getLogger(__name__)

HELPERS = 3  # threads that check a batch beside the caller's own
_SHARE_BYTES = 2**18  # that are worth waking one for
_FLAGS = ("-O2", "-march=native", "-shared", "-fPIC")


def checks_scans(device: str) -> bool:
    return device == "gpu" and os.environ.get("DALIDET_CHECK_JPEGS") != "0"


def safe_on_gpu(files: Sequence[bytes | memoryview]) -> list[bool]:
    """For admitted files of any format. Other threads run meanwhile.

    A JPEG is also taken as unsafe if its layout is rare, or if there is no C compiler.
    """
    are_safe = np.zeros(len(files), bool)
    if check := compiled_check():
        starts = np.array([np.frombuffer(file, np.uint8).ctypes.data for file in files], np.uintp)
        lengths = np.array([len(file) for file in files], np.uintp)
        check(len(files), starts.ctypes.data, lengths.ctypes.data, are_safe.ctypes.data)
    return [is_safe or file[:2] != b"\xff\xd8" for file, is_safe in zip(files, are_safe.tolist(), strict=True)]


def safe_in_shares(files: Sequence[bytes | memoryview], helpers: Executor) -> list[bool]:
    """As `safe_on_gpu`, on several threads."""
    threads = max(1, min(1 + HELPERS, len(files), sum(map(len, files)) // _SHARE_BYTES))
    shares = {first: helpers.submit(safe_on_gpu, files[first::threads]) for first in range(1, threads)}
    are_safe = [False] * len(files)
    are_safe[::threads] = safe_on_gpu(files[::threads])
    for first, share in shares.items():
        are_safe[first::threads] = share.result()
    return are_safe


@functools.cache
def compiled_check() -> Callable[[int, int, int, int], None] | None:
    source, compiler = Path(__file__).with_name("scan.c"), shlex.split(os.environ.get("CC") or "cc")
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "scan.so")
            subprocess.run([*compiler, *_FLAGS, "-o", library, source], check=True)
            # A container's /tmp often allows no code to run. The descriptor stays open, to keep the library's name.
            os.write(descriptor := memory_file(), library.read_bytes())
        check = ctypes.CDLL(f"/proc/self/fd/{descriptor}").check_scans
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("JPEGs are decoded on the CPU, which is much slower; install a C compiler such as gcc (%s)", error)
        return None
    check.argtypes, check.restype = (ctypes.c_size_t, *[ctypes.c_void_p] * 3), None
    return check
