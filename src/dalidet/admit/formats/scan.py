"""Whether a baseline JPEG's scan has data for the whole picture.

A GPU's decoders stop without an error where the data ends, and the rest of the picture is then an earlier one's. Only a
walk through every code shows whether that will happen. libjpeg takes three times as long for it as scan.c does, and
overlooks invalid codes.
"""

import ctypes
import functools
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .. import memory_file

log = logging.getLogger(__name__)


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


@functools.cache
def compiled_check() -> Callable[[int, int, int, int], None] | None:
    source, compiler = Path(__file__).with_name("scan.c"), os.environ.get("CC", "cc")
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "scan.so")
            subprocess.run([compiler, "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
            # A container's /tmp often allows no code to run. The descriptor stays open, to keep the library's name.
            os.write(descriptor := memory_file(), library.read_bytes())
        check = ctypes.CDLL(f"/proc/self/fd/{descriptor}").check_scans
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("JPEGs are decoded on the CPU, which is much slower; install a C compiler such as gcc (%s)", error)
        return None
    check.argtypes, check.restype = (ctypes.c_size_t, *[ctypes.c_void_p] * 3), None
    return check
