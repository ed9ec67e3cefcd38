"""A tritonserver that lives as long as a `with` block."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dalidet.errors import InputError
from dalidet.files import folder_lock
from dalidet.machine import free_ports, holding
from dalidet.server.launching.launch import DEFAULT_PORTS, prepare
from dalidet.server.supervising.log import ready_line
from dalidet.server.supervising.supervisor import Supervisor


@dataclass(frozen=True)
class Server:
    """Addresses are `HOST:PORT`."""

    grpc_url: str
    http_url: str  # empty for a container that keeps this port to itself
    metrics_url: str
    pid: int  # of Triton; it changes when that is started again
    wait: Callable[[], int] = field(repr=False)  # blocks until the server is down for good; gives its exit status


@contextlib.contextmanager
def serve(
    model_repository: str | Path,
    *,
    host: str = "127.0.0.1",
    grpc_port: int = DEFAULT_PORTS["grpc"],
    http_port: int = DEFAULT_PORTS["http"],
    metrics_port: int = DEFAULT_PORTS["metrics"],
    watch: bool = False,
    triton_flags: Sequence[str] = (),
    ready_timeout_s: float = 600.0,
    on_log: Callable[[str], object] | None = None,
    gpus: Sequence[int] | None = None,
) -> Iterator[Server]:
    """Starts Triton, waits until every model is ready, and stops it and its workers on the way out.

    If it or a worker dies or sticks, it is started again on the same ports. A port of 0 picks a free one.
    With `watch` it takes up new versions. `on_log` gets each line that Triton prints, on another thread; if it falls
    far behind, lines are dropped and counted. `gpus` numbers the GPUs to use, as nvidia-smi does; the default is all.
    """
    repository = Path(model_repository)
    if repository.is_dir() and not any(repository.glob("*/config.pbtxt")):
        raise InputError(f"{repository} holds no models; run: dalidet build --out {repository}")
    host = host.strip("[]")
    wanted = {"grpc": grpc_port, "http": http_port, "metrics": metrics_port}
    ports, last_line = choose_ports(host, wanted), ready_line(triton_flags)
    picked = [ports[service] for service, port in wanted.items() if not port]  # Triton binds them only once it is ready
    with holding(host, picked), watching(repository, watch) as flags:
        launch = prepare([f"--model-repository={repository}", *address_flags(host, ports), *triton_flags, *flags], gpus)
        supervisor = Supervisor(launch, last_line, ready_timeout_s, on_log)
        try:
            supervisor.wait_until_ready()
            server = Server(**urls_of(host, ports), pid=supervisor.pid, wait=supervisor.wait)
            supervisor.on_restart = lambda: object.__setattr__(server, "pid", supervisor.pid)
            yield server
        finally:
            _stop(supervisor)


def choose_ports(host: str, wanted: Mapping[str, int]) -> dict[str, int]:
    spare = free_ports(host, list(wanted.values()).count(0))
    return {service: port or spare.pop() for service, port in wanted.items()}


def address_flags(host: str, ports: Mapping[str, int]) -> list[str]:
    flags = [f"--{service}-address={_bracketed(host) if service == 'grpc' else host}" for service in ports]
    return flags + [f"--{service}-port={port}" for service, port in ports.items()]


def urls_of(host: str, ports: Mapping[str, int]) -> dict[str, str]:
    return {f"{service}_url": f"{_bracketed(host)}:{port}" for service, port in ports.items()}


@contextlib.contextmanager
def watching(repository: Path, watch: bool) -> Iterator[list[str]]:
    """Triton's flags. The lock stops a build from replacing models that are being served.

    Strict readiness would take the server out of service over a version that is not live and cannot load.
    """
    with folder_lock(repository, shared=True) if repository.is_dir() else contextlib.nullcontext():
        yield ["--model-control-mode=poll", "--repository-poll-secs=1", "--strict-readiness=false"] if watch else []


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _stop(supervisor: Supervisor) -> None:
    supervisor.ask_to_stop()
    try:
        supervisor.wait()
    except KeyboardInterrupt:
        supervisor.ask_to_stop()
        supervisor.wait()
        raise
