"""Runs one of our images on a Docker or Podman engine, for as long as a `with` block lasts."""

import codecs
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import docker

from dalidet.builds.engines import ENGINES
from dalidet.builds.inventory import cards_of
from dalidet.errors import InputError, ServerError
from dalidet.server.launching.launch import DEFAULT_PORTS, NOT_FOR_A_GPU, check_ports, checked_configs, needs_gpu
from dalidet.server.process import Server, address_flags, choose_ports, urls_of, watching
from dalidet.server.supervising.log import Log, OnLog, ready_line
from dalidet.server.supervising.triton import STOP_TIMEOUT_S

_SHARED_MEMORY = "2g"  # Triton's Python models exchange tensors there, and an engine's default is 64 MB
_CACHE_VOLUME = "dalidet-cache"  # outlives the container, so that only the first start compiles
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
    gpus: Sequence[int] | str | None = None,
) -> Iterator[Server]:
    """The repository is mounted read-only in place of the image's own. `gpus` is a list, "all", or None for one.

    Triton's HTTP port stays on the container's loopback, unless `triton_flags` give it an address.
    """
    host = host.strip("[]")
    ports = choose_ports(host, ports)
    opens_http = any(flag.startswith("--http-address") for flag in triton_flags)
    options = container_options(repository, image, network, host, ports, gpus, opens_http=opens_http)
    urls = urls_of(host, ports)
    if not opens_http:
        urls["http_url"] = f"127.0.0.1:{ports['http']}" if network == "host" else ""
    check_ports([*address_flags(host, ports), *([] if urls["http_url"] else ["--allow-http=false"])])
    with contextlib.ExitStack() as stack:
        options["command"] += [*stack.enter_context(watching(repository, watch)), *triton_flags]
        container = _create(
            stack.enter_context(contextlib.closing(_engine())), options, [] if image else images_for(repository)
        )
        stack.callback(_unless_gone, container.remove, force=True, v=True)  # with its unnamed volumes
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
            raise ServerError(_NO_GPU if lacks_gpu else f"{container.attrs['Config']['Image']}: {cause}") from None
        container.reload()
        stack.callback(_unless_gone, container.stop, timeout=int(STOP_TIMEOUT_S))
        yield Server(**urls, pid=container.attrs["State"]["Pid"], wait=lambda: _wait(container))


def images_for(repository: Path) -> list[str]:
    """Those of ours that run every build in it, the best first."""
    configs = checked_configs(repository)
    targets = ("gpu", "production") if any(map(needs_gpu, configs)) else ("cpu", "gpu")
    engines = {card.engine for card in cards_of(configs)}
    if fitting := [f"dalidet:{one}" for one in targets if all(one in ENGINES[name].images for name in engines)]:
        return fitting
    raise InputError(f"no image runs both {' and '.join(sorted(engines))}; build them into two repositories")


def container_options(
    repository: Path,
    image: str | None,
    network: str | None,
    host: str,
    ports: Mapping[str, int],
    gpus: Sequence[int] | str | None = None,
    *,
    opens_http: bool = False,
) -> dict[str, Any]:
    on_gpu, shares_network = any(map(needs_gpu, checked_configs(repository))), network == "host"
    if gpus is not None and not on_gpu:
        raise InputError(NOT_FOR_A_GPU)
    inside = ports if shares_network else DEFAULT_PORTS
    opened = {service: port for service, port in inside.items() if service != "http"}
    flags = ["--model-repository=/models", *address_flags(host if shares_network else "0.0.0.0", opened)]
    flags.append(f"--http-port={inside['http']}")
    published = {
        f"{inside[service]}/tcp": (host, port) for service, port in ports.items() if service != "http" or opens_http
    }
    options: dict[str, Any] = {
        "image": image or images_for(repository)[0],
        "command": ["tritonserver", *flags],
        "mounts": [docker.types.Mount("/models", str(repository.resolve()), "bind", read_only=True)],
        "environment": {"HTTP_PORT": str(inside["http"])},  # for the image's health check
        "shm_size": _SHARED_MEMORY,
        "network_mode": network,
        "ports": {} if shares_network else published,
    }
    if on_gpu:
        which = {"count": -1 if gpus else 1} if gpus in (None, "all") else {"device_ids": [*map(str, gpus or ())]}
        options["device_requests"] = [docker.types.DeviceRequest(**which, capabilities=[["gpu"]])]
        options["mounts"].append(docker.types.Mount("/cache", _CACHE_VOLUME))
    return options


def _engine() -> Any:
    try:
        return docker.from_env()
    except docker.errors.DockerException as error:
        advice = "may not use it" if "Permission" in str(error) else "finds none; start Docker, or set DOCKER_HOST"
        raise ServerError(f"--docker needs a container engine, and this user {advice}") from None


def _create(engine: Any, options: dict[str, Any], own_images: Sequence[str]) -> Any:
    """From the first of `own_images` that the engine has or, without any, from the image of `options`."""
    image = next((one for one in own_images if engine.images.list(one)), options["image"])
    try:
        engine.images.get(image)
        return engine.containers.create(**options | {"image": image})
    except docker.errors.NotFound:
        usual = "gpu" if "device_requests" in options else "cpu"
        target = image.rpartition(":")[2] if own_images else usual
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


def _unless_gone(action: Callable[..., object], **options: Any) -> None:
    with contextlib.suppress(docker.errors.NotFound):
        action(**options)
