"""Admission: refuses a bad file alone and with its cause, before DALI can fail a whole batch over it.

This package is copied into every model repository, so it imports only NumPy, Pillow and itself.
"""


class Refusal(ValueError):
    """The file cannot be used; the message names the cause."""


def check_length(data: bytes, max_file_bytes: int) -> None:
    if not data:
        raise Refusal("the file is empty")
    if len(data) > max_file_bytes:
        raise Refusal(f"the file has {len(data):,} bytes and the limit (max_file_bytes) is {max_file_bytes:,}")
