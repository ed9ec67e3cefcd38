"""One run of tritonserver and its workers."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dalidet.admit.pulse import PULSES
from dalidet.server.launching.launch import TritonCommand
from dalidet.server.supervising.log import Log, OnLog

STOP_TIMEOUT_S = 45.0  # Triton itself gives requests in flight 30 s

# Asks Linux to stop the server if the thread that starts it ends, even by SIGKILL, and then becomes the server.
_DIE_WITH_PARENT = (
    "import ctypes, os, signal, sys; ctypes.CDLL(None).prctl(1, signal.SIGTERM); os.execv(sys.argv[1], sys.argv[1:])"
)


class Triton:
    """Start it on a thread that outlives it, and always call `kill` in the end."""

    def __init__(self, command: TritonCommand, workspace: Path, last_line: str | None, on_log: OnLog | None) -> None:
        self._pulses = tempfile.TemporaryDirectory(prefix="dalidet_", dir=workspace)
        self.pulses = Path(self._pulses.name)
        # Newer Tritons let no caller register shared memory whose name starts like this.
        self._region = f"triton_python_backend_shm_region_{self.pulses.name}_"
        program, *flags = command.arguments
        naming = f"--backend-config=python,shm-region-prefix-name={self._region}"
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, program, naming, *flags],
            env=command.environment | {PULSES: str(self.pulses)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.log = Log(self._lines(), last_line, on_log)

    def exit_status(self) -> int | None:
        """It is left uncollected, so that its id cannot pass to another process before `kill`."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)

    def kill(self) -> None:
        """Also frees the shared memory that a killed server leaves."""
        os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        with contextlib.suppress(ChildProcessError):  # the first process of a container inherits the workers
            while True:
                os.waitpid(-self.pid, 0)
        self.log.join(5)
        for region in Path("/dev/shm").glob(f"{self._region}*"):
            region.unlink(missing_ok=True)
        self._pulses.cleanup()

    def _lines(self) -> Iterator[str]:
        assert self._process.stdout
        with self._process.stdout as lines:
            yield from lines
