"""Reads Triton's output, and tells from it when the server is ready or why it is not."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from dalidet.builds.decoder_faults import DECODER_FAULT
from dalidet.builds.engines import PROGRESS_MARK
from dalidet.errors import NO_JPEG_DECODER, InputError, ServerError
from dalidet.server.supervising.outlet import log

OnLog = Callable[[str], object]

# What Triton says on any machine without a GPU driver or without NVIDIA's monitoring daemon.
HARMLESS = re.compile(r"CUDA driver|CudaDriverHelper|DCGM|NVML|pinned system memory|CUDA memory pool disabled")

_LEAVING = re.compile(r"Signal \((2|15)\) received|I\S+ \S+ \d+ server\.cc:\d+\] \"?Waiting for in-flight requests")
_STARTED = {"metrics": "Started Metrics Service", "http": "Started HTTPService", "grpc": "Started GRPCInferenceService"}


def ready_line(flags: Sequence[str]) -> str:
    """What Triton prints when it has opened the last of its ports."""
    text, off = " ".join(flags), r"[= ](?i:false|off|0)\b"
    if found := re.search(rf"--log-file|--log-info{off}", text):
        raise InputError(f"dalidet serve reads Triton's log, which {found[0]} hides; use scripts/tritonserver")
    return next((line for name, line in _STARTED.items() if not re.search(f"--allow-{name}{off}", text)), "Started ")


class Log(threading.Thread):
    """Triton opens its ports only after every model has loaded and warmed up."""

    def __init__(self, lines: Iterable[str], last_line: str | None, on_log: OnLog | None) -> None:
        super().__init__(daemon=True)
        self.ready, self.leaving = threading.Event(), threading.Event()
        self.fault: str | None = None  # after which no answer can be trusted
        self._lines = lines
        self._last_line = last_line
        self._on_log = on_log
        self._recent: deque[str] = deque(maxlen=500)
        self._progressed = time.monotonic()
        self.start()

    def run(self) -> None:
        for line in self._lines:
            self._recent.append(line.rstrip())
            if PROGRESS_MARK in line:
                self._progressed = time.monotonic()
                log.info("%s", line.partition(PROGRESS_MARK)[2].rstrip().removesuffix('"'))
            if DECODER_FAULT.search(line.encode()):
                self.fault = NO_JPEG_DECODER
            if self._last_line and self._last_line in line:
                self.ready.set()
            if _LEAVING.match(line):
                self.leaving.set()
            if self._on_log:
                self._on_log(line.rstrip())

    def wait_until_ready(self, timeout_s: float, exit_status: Callable[[], int | None]) -> None:
        """The time counts from the last sign of progress, so a long compilation does not use it up."""
        while not self.ready.wait(0.05) and not self.fault:
            if (status := exit_status()) is not None:
                self.join(2)
                raise ServerError(f"tritonserver could not start: {self._cause() or f'exit status {status}'}")
            if time.monotonic() > self._progressed + timeout_s:
                raise ServerError(f"tritonserver was not ready after {timeout_s:g} s: {self._cause() or 'no output'}")
        if self.fault:
            raise ServerError(f"tritonserver could not start: {self.fault}")

    def _cause(self) -> str | None:
        text = "\n".join(line for line in self._recent if "failed to load" in line or not HARMLESS.search(line))
        for pattern in (r"(failed to load '.*?)(?:\\n\\nAt:|\"$)", r"^E\d{4} .*?\] \"?(.*?)\"?$", r"(.+)\s*\Z"):
            if found := re.search(pattern, text, re.MULTILINE):
                return found.group(1)
        return None
