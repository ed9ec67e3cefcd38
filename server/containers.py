"""Runs one of our images on a Docker or Podman engine, for as long as a `with` block lasts."""

import codecs
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import docker

from dalidet.engines import ENGINES
from dalidet.errors import InputError, ServerError
from dalidet.inventory import cards_of
from dalidet.server.launch import DEFAULT_PORTS, check_ports, checked_configs, needs_gpu, pool_bytes
from dalidet.server.log import Log, OnLog, ready_line
from dalidet.server.process import Server, address_flags, choose_ports, urls_of, watching
from dalidet.server.triton import STOP_TIMEOUT_S

_SHARED_MEMORY = "2g"  # Triton's Python models exchange tensors there, and an engine's default is 64 MB
_NO_GPU = (
    "the container engine cannot give the container a GPU; install the NVIDIA Container Toolkit, or build the "
    "repository with --device cpu"
)


@contextlib.contextmanager
def serve_in_container(
    repository: Path,
    *,
    image: str | None,
    network: str | None,
    host: str,
    ports: Mapping[str, int],
    watch: bool,
    triton_flags: Sequence[str],
    ready_timeout_s: float = 600.0,
    on_log: OnLog | None = None,
) -> Iterator[Server]:
    """The repository is mounted read-only in place of the image's own."""
    host = host.strip("[]")
    ports = choose_ports(host, ports)
    options = container_options(repository, image, network, host, ports)
    check_ports(address_flags(host, ports))
    with contextlib.ExitStack() as stack:
        options["command"] += [*stack.enter_context(watching(repository, watch)), *triton_flags]
        container = _create(stack.enter_context(contextlib.closing(_engine())), options)
        stack.callback(_remove, container)
        try:
            container.start()
            log = Log(_lines(container.logs(stream=True, follow=True)), ready_line(triton_flags), on_log)
            log.wait_until_ready(ready_timeout_s, lambda: None if log.is_alive() else _wait(container))
        except (docker.errors.APIError, ServerError) as error:
            cause = str(getattr(error, "explanation", error))
            # Docker refuses to start; Podman starts without the GPU, and then Triton refuses.
            lacks_gpu = any(
                sign in cause.lower() for sign in ("device driver", "nvidia-container", "no gpus", "finds none")
            )
            raise ServerError(_NO_GPU if lacks_gpu else f"{options['image']}: {cause}") from None
        container.reload()
        stack.callback(_stop, container)
        yield Server(**urls_of(host, ports), pid=container.attrs["State"]["Pid"], wait=lambda: _wait(container))


def container_options(
    repository: Path, image: str | None, network: str | None, host: str, ports: Mapping[str, int]
) -> dict[str, Any]:
    configs = checked_configs(repository)
    for card in cards_of(configs):
        if not ENGINES[card.engine].in_container:
            raise InputError(
                f"the {card.engine} engine runs only on the pip route; for a container, build with --engine onnx"
            )
    on_gpu, shares_network = any(map(needs_gpu, configs)), network == "host"
    inside = ports if shares_network else DEFAULT_PORTS
    flags = ["--model-repository=/models", *address_flags(host if shares_network else "0.0.0.0", inside)]
    options: dict[str, Any] = {
        "image": image or f"dalidet:{'production' if on_gpu else 'cpu'}",
        "command": ["tritonserver", *flags],
        "mounts": [docker.types.Mount("/models", str(repository.resolve()), "bind", read_only=True)],
        "environment": {"HTTP_PORT": str(inside["http"])},  # for the image's health check
        "shm_size": _SHARED_MEMORY,
        "network_mode": network,
        "ports": {} if shares_network else {f"{inside[service]}/tcp": (host, port) for service, port in ports.items()},
    }
    if on_gpu:
        options["command"].append(f"--cuda-memory-pool-byte-size=0:{pool_bytes(configs)}")
        options["device_requests"] = [docker.types.DeviceRequest(count=1, capabilities=[["gpu"]])]
    return options


def _engine() -> Any:
    try:
        return docker.from_env()
    except docker.errors.DockerException as error:
        advice = "may not use it" if "Permission" in str(error) else "finds none; start Docker, or set DOCKER_HOST"
        raise ServerError(f"--docker needs a container engine, and this user {advice}") from None


def _create(engine: Any, options: dict[str, Any]) -> Any:
    image = options["image"]
    try:
        engine.images.get(image)
        return engine.containers.create(**options)
    except docker.errors.NotFound:
        target = "production" if "device_requests" in options else "cpu"
        raise ServerError(
            f"the engine has no image {image}; pull it, or in dalidet's checkout run: "
            f"docker build --target {target} --tag {image} ."
        ) from None
    except docker.errors.APIError as error:
        raise ServerError(f"the engine refused to run {image}: {error.explanation}") from None


def _lines(chunks: Iterator[bytes]) -> Iterator[str]:
    rest = ""
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        *lines, rest = (rest + text).split("\n")
        yield from lines
    yield rest


def _wait(container: Any) -> int:
    return int(container.wait()["StatusCode"])


def _stop(container: Any) -> None:
    with contextlib.suppress(docker.errors.NotFound):
        container.stop(timeout=int(STOP_TIMEOUT_S))


def _remove(container: Any) -> None:
    with contextlib.suppress(docker.errors.NotFound):
        container.remove(force=True)
