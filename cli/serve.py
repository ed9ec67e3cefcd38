"""`dalidet serve`."""

import os
import re
import signal
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from dalidet.cli.console import err, out, printable
from dalidet.errors import ServerError

# What Triton says on any machine without a GPU driver or without NVIDIA's monitoring daemon.
_HARMLESS = re.compile(r"CUDA driver|CudaDriverHelper|DCGM|NVML|pinned system memory|CUDA memory pool disabled")


def serve(
    context: Context,
    model_repository: Annotated[Path, Option(metavar="DIR")] = Path("model_repository"),
    host: Annotated[str, Option(metavar="H", help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    grpc_port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 8001,
    http_port: Annotated[int, Option(min=0, max=65535, metavar="N")] = 8000,
    metrics_port: Annotated[int, Option(min=0, max=65535, metavar="N")] = 8002,
    verbose: Annotated[bool, Option("--verbose", help="Show Triton's whole log.")] = False,
) -> None:
    """Run Triton until Ctrl-C. Flags after -- go to Triton itself."""
    from dalidet.server import serve as serving

    ready = False

    def show(line: str) -> None:
        if verbose or (ready and re.match(r"[EWF]\d{4} ", line) and not _HARMLESS.search(line)):
            err.print(printable(line))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    ports = {"grpc_port": grpc_port, "http_port": http_port, "metrics_port": metrics_port}
    try:
        with serving(model_repository, host=host, triton_flags=context.args, on_log=show, **ports) as server:
            ready = True
            out.print(f"Ready: gRPC {server.grpc_url}, HTTP {server.http_url}, metrics {server.metrics_url}")
            ended = os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
            if ended and ended.si_status:
                raise ServerError(f"tritonserver died (status or signal {ended.si_status}); --verbose shows its log")
    except KeyboardInterrupt:
        err.print("Stopped.")
