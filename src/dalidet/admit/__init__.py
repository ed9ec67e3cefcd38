"""Admission: refuses a bad file alone and with its cause, before DALI can fail a whole batch over it.

This package is copied into every model repository, so it needs only NumPy, Pillow and itself.
HEIC is read where pillow-heif is installed, and a GPU gets JPEGs where there is a C compiler.
"""

import ctypes

UNDECODABLE = "the file is damaged: its headers are sound, but its pixels cannot be decoded"
DECODE_ERRORS = ["Failed to decode", "Failed to parse"]  # in DALI's words
BUILD_PARAMETER = "dalidet_build"  # of a request: the version and the fingerprint of the build that must answer it
OTHER_BUILD = "the server now has another build than the request names"
QUICK_JPEG_PIXELS = {"gpu": 2**25, "cpu": 2**24}  # by device; a larger JPEG takes the slow lane


class Overload(Exception):
    """The request is sound, but this server cannot take it now."""


class Refusal(ValueError):
    """The file cannot be used; the message names the cause."""


def check_length(data: bytes | memoryview, max_file_bytes: int) -> None:
    if not len(data):
        raise Refusal("the file is empty")
    if len(data) > max_file_bytes:
        raise Refusal(f"the file has {len(data):,} bytes and the limit (max_file_bytes) is {max_file_bytes:,}")


def memory_file() -> int:
    """A new file's descriptor. Conda's Python lacks `os.memfd_create`."""
    libc, close_on_exec = ctypes.CDLL(None, use_errno=True), 1
    if (descriptor := int(libc.memfd_create(b"dalidet", close_on_exec))) < 0:
        raise OSError(ctypes.get_errno(), "no file could be made in memory")
    return descriptor


def is_decode_error(error: Exception) -> bool:
    """Whether DALI raised it over damage that admission cannot see."""
    return any(phrase in str(error) for phrase in DECODE_ERRORS)
