"""`dalidet serve` and `dalidet gateway`."""

import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from dalidet.cli import options
from dalidet.cli.console import err, out, printable
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.errors import InputError, ServerError
from dalidet.files import read_text
from dalidet.thresholds import ThresholdsFile


def serve(
    context: Context,
    model_repository: options.ModelRepository = Path("model_repository"),
    host: Annotated[
        str, Option(metavar="H", help="The address to listen on. 0.0.0.0 opens the server to other machines.")
    ] = "127.0.0.1",
    grpc_port: Annotated[
        int,
        Option(min=0, max=65535, metavar="N", help="The port that dalidet's other commands use. 0 picks a free one."),
    ] = 8001,
    http_port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The port of Triton's HTTP API.")] = 8000,
    metrics_port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The port for Prometheus.")] = 8002,
    watch: Annotated[
        bool, Option("--watch", help="Load new versions of a model while serving, for dalidet rollout.")
    ] = False,
    gpus: Annotated[
        str | None, Option(metavar="0,1", help="The GPUs to use, or all. Default: all, and one with --docker.")
    ] = None,
    docker: Annotated[bool, Option("--docker", help="Run it in a container, on Docker or Podman.")] = False,
    image: Annotated[
        str | None,
        Option(metavar="NAME", help="The container image for --docker. Default: dalidet:gpu or dalidet:cpu."),
    ] = None,
    network: Annotated[
        str | None, Option(metavar="NAME", help="The container's network for --docker, such as host.")
    ] = None,
    verbose: Annotated[bool, Option("--verbose", help="Show Triton's whole log.")] = False,
) -> None:
    """Serve a model repository with Triton, until Ctrl-C.

    Flags after -- go to Triton itself.
    """
    if (image or network) and not docker:
        raise InputError("--image and --network go with --docker")
    if gpus is not None and not re.fullmatch(r"all| *\d{1,4}( *, *\d{1,4})* *", gpus):
        raise InputError(f"--gpus takes the numbers that nvidia-smi gives, such as 0,2, or all; not {gpus!r}")
    numbers = None if gpus in (None, "all") else [int(number) for number in str(gpus).split(",")]
    from dalidet.server.supervising.log import HARMLESS
    from dalidet.server.supervising.outlet import DROPPED, exit_if_unread

    ready = False

    def show(line: str) -> None:
        is_trouble = line.endswith(DROPPED) or (re.match(r"[EWF]\d{4} ", line) and not HARMLESS.search(line))
        if verbose or docker or (ready and is_trouble):
            err.print(printable(line))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    shared: dict[str, Any] = {"host": host, "watch": watch, "triton_flags": context.args, "on_log": show}
    if docker:
        from dalidet.server.containers import serve_in_container

        ports = {"grpc": grpc_port, "http": http_port, "metrics": metrics_port}
        serving = serve_in_container(
            model_repository, image=image, network=network, ports=ports, gpus=numbers or gpus, **shared
        )
    else:
        from dalidet.server import serve as serve_here

        serving = serve_here(
            model_repository,
            grpc_port=grpc_port,
            http_port=http_port,
            metrics_port=metrics_port,
            gpus=numbers,
            **shared,
        )
    try:
        with serving as server:
            ready = True
            http = f"HTTP {server.http_url}, " if server.http_url else ""
            out.print(f"Ready: gRPC {server.grpc_url}, {http}metrics {server.metrics_url}")
            if status := server.wait():
                raise ServerError(f"the server has failed (status or signal {abs(status)}); --verbose shows its log")
    except KeyboardInterrupt:
        exit_if_unread(0)
        err.print("Stopped.")
    except ServerError:
        exit_if_unread(2)
        raise


@options.with_access
def gateway(
    url: options.Url = DEFAULT_URL,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="The address to listen on. 0.0.0.0 opens the gateway to other machines.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The port to listen on. 0 picks a free one.")
    ] = 8080,
    token_file: Annotated[
        Path | None, Option(metavar="FILE", help="Answer only callers that send the bearer token in this file.")
    ] = None,
    max_bytes: Annotated[
        int | None, Option(min=1, metavar="N", help="The largest file that is taken. Default: the server's limit.")
    ] = None,
    processes: Annotated[
        int | None,
        Option(min=1, max=64, metavar="N", help="How many processes answer. Default: one for every 4 cores, up to 4."),
    ] = None,
    cors: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let pages of this origin call it, such as https://app.example.com. Repeatable."),
    ] = None,
    thresholds: options.ThresholdsPath = None,
    name: Annotated[str, Option("--name", metavar="NAME", help="The model for requests without ?model=.")] = "",
    timeout: options.Timeout = 10.0,
    access: options.Access | None = None,
) -> None:
    """Serve plain HTTP in front of a server: post a file, get JSON."""
    from dalidet.client.gateway.cors import origin_in
    from dalidet.client.gateway.processes import Settings, default_processes, run_gateway

    token = read_text(token_file).strip() if token_file else None
    if token is not None and not (token.isascii() and len(token.split()) == 1):
        raise InputError(f"{token_file} must hold one token: ASCII, without spaces")
    chosen = ThresholdsFile.read(thresholds) if thresholds else None
    settings = Settings(
        url=url,
        name=name,
        access=access,
        timeout_s=timeout,
        token=token,
        max_bytes=max_bytes,
        thresholds=chosen,
        origins=[origin_in(text) for text in cors or []],
    )
    host = host.strip("[]")

    def announce(port: int) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        out.print(f"Ready: POST http://{f'[{host}]' if ':' in host else host}:{port}/detect")

    with suppress(KeyboardInterrupt):
        run_gateway(settings, host, port, processes or default_processes(), announce)
