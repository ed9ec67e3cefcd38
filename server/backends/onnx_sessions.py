"""ONNX Runtime's sessions on a CPU: on all cores for a lone request, and on a share of them under load.

A session's threads wait for each other after every layer, so two sessions that both take all cores waste a fifth of
them. The number of threads is fixed when a session is opened, so a small model is opened twice.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime

from dalidet.admit.pulse import PULSES
from dalidet.machine import core_count

_SMALL_BYTES = 64 << 20  # of a file; a second session takes as much memory as the first


class CpuSessions:
    def __init__(self, path: Path, *, threads: int, instances: int) -> None:
        """`threads` is the config's number, which is then always used, or 0."""
        self._whole = self._share = _open(path, threads)
        if not threads and instances > 1 and PULSES in os.environ and path.stat().st_size <= _SMALL_BYTES:
            self._share = _open(path, max(1, core_count() // instances))
            self._server_folder = os.open(os.environ[PULSES], os.O_RDONLY)

    def run(self, names: list[str], inputs: dict[str, Any]) -> list[Any]:
        if self._share is self._whole:
            return list(self._whole.run(names, inputs))
        with _working(self._server_folder) as is_alone:
            return list((self._whole if is_alone else self._share).run(names, inputs))


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or core_count()
    return options


def _open(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = session_options(threads)
    # Other steps and instances need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.spin_duration_us", "100")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


@contextmanager
def _working(folder: int) -> Iterator[bool]:
    """Holds a shared lock on the open folder, and gives True if no other worker held one."""
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_alone = True
    except BlockingIOError:
        is_alone = False
    fcntl.flock(folder, fcntl.LOCK_SH)
    try:
        yield is_alone
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
