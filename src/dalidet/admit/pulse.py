"""How a worker shows the server's watchdog that it is there, and how long it has been at one piece of work."""

import mmap
import os
import struct
import time
from pathlib import Path

PULSES = "DALIDET_PULSES"  # the folder, which only a watched server names
RECORD = struct.Struct("dd100s")  # when the work began, or 0; how long it may take; the worker's name

_PATIENCE_S = {True: 60.0, False: 600.0}  # for work on a GPU, and on a CPU


class Pulse:
    """A file named after the process. Used in a `with`, it marks one piece of work."""

    def __init__(self, name: str, *, on_gpu: bool = False) -> None:
        record = RECORD.pack(0, _PATIENCE_S[on_gpu], name.encode())
        self._path = Path(os.environ[PULSES], str(os.getpid())) if PULSES in os.environ else None
        self._record: bytearray | mmap.mmap = bytearray(record)
        if self._path:
            with self._path.open("w+b", buffering=0) as file:
                file.write(record)
                self._record = mmap.mmap(file.fileno(), 0)

    def mark(self, *, busy: bool) -> None:
        self._record[:8] = struct.pack("d", time.monotonic() if busy else 0)

    def __enter__(self) -> None:
        self.mark(busy=True)

    def __exit__(self, *_: object) -> None:
        self.mark(busy=False)

    def close(self) -> None:
        """A process that ends without this has died."""
        if self._path:
            self._path.unlink(missing_ok=True)
