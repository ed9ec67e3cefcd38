"""A tritonserver that lives as long as a `with` block."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dalidet.errors import InputError, ServerError
from dalidet.server.launch import DEFAULT_PORTS, prepare
from dalidet.server.machine import free_ports

_STOP_TIMEOUT_S = 45.0  # Triton itself gives requests in flight 30 s

# Asks Linux to stop the server if its owner dies, even by SIGKILL, and then becomes the server.
_DIE_WITH_PARENT = (
    "import ctypes, os, signal, sys; ctypes.CDLL(None).prctl(1, signal.SIGTERM); os.execv(sys.argv[1], sys.argv[1:])"
)


@dataclass(frozen=True)
class Server:
    """Addresses are `HOST:PORT`."""

    grpc_url: str
    http_url: str
    metrics_url: str
    pid: int


@contextlib.contextmanager
def serve(
    model_repository: str | Path,
    *,
    host: str = "127.0.0.1",
    grpc_port: int = DEFAULT_PORTS["grpc"],
    http_port: int = DEFAULT_PORTS["http"],
    metrics_port: int = DEFAULT_PORTS["metrics"],
    triton_flags: Sequence[str] = (),
    ready_timeout_s: float = 600.0,
    on_log: Callable[[str], object] | None = None,
) -> Iterator[Server]:
    """Starts Triton, waits until every model is ready, and stops it and its workers on the way out.

    A port of 0 picks a free one. `on_log` gets each line that Triton prints.
    """
    repository = Path(model_repository)
    if repository.is_dir() and not any(repository.glob("*/config.pbtxt")):
        raise InputError(f"{repository} holds no models; run: dalidet build --out {repository}")
    host = host.strip("[]")
    wanted = {"grpc": grpc_port, "http": http_port, "metrics": metrics_port}
    spare = free_ports(host, list(wanted.values()).count(0))
    ports = {service: port or spare.pop() for service, port in wanted.items()}
    address = f"[{host}]" if ":" in host else host
    flags = [f"--model-repository={repository}"]
    for service, port in ports.items():
        flags += [f"--{service}-port={port}", f"--{service}-address={address if service == 'grpc' else host}"]
    command = prepare([*flags, *triton_flags])

    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, *command.arguments],
        env=command.environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    log = _Log(process, on_log)
    try:
        log.wait_until_ready(ready_timeout_s)
        yield Server(**{f"{service}_url": f"{address}:{port}" for service, port in ports.items()}, pid=process.pid)
    finally:
        _stop(process, patience_s=_STOP_TIMEOUT_S if log.ready.is_set() else 0)
        log.join(5)


class _Log(threading.Thread):
    """Drains Triton's output. It opens its ports only after every model has loaded and warmed up."""

    def __init__(self, process: subprocess.Popen[str], on_log: Callable[[str], object] | None) -> None:
        super().__init__(daemon=True)
        self.ready = threading.Event()
        self._process = process
        self._on_log = on_log
        self._recent: deque[str] = deque(maxlen=500)
        self.start()

    def run(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._recent.append(line.rstrip())
                if "Started Metrics Service" in line:
                    self.ready.set()
                if self._on_log:
                    self._on_log(line.rstrip())

    def wait_until_ready(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self.ready.wait(0.05):
            if self._process.poll() is not None:
                self.join(2)
                raise ServerError(f"tritonserver could not start: {self._cause()}")
            if time.monotonic() > deadline:
                raise ServerError(f"tritonserver was not ready after {timeout_s:g} s: {self._cause()}")

    def _cause(self) -> str:
        text = "\n".join(self._recent)
        for pattern in (r"(failed to load '.*?)(?:\\n\\nAt:|\"$)", r"^E\d{4} .*?\] \"?(.*?)\"?$", r"(.+)\s*\Z"):
            if found := re.search(pattern, text, re.MULTILINE):
                return found.group(1)
        return f"it printed nothing (exit status {self._process.poll()})"


def _stop(process: subprocess.Popen[str], *, patience_s: float) -> None:
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience_s)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
