"""`dalidet gateway`."""

import socket
from pathlib import Path
from typing import Annotated

from typer import Option

from dalidet.cli import options
from dalidet.cli.console import out
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.errors import InputError
from dalidet.files import read_text
from dalidet.thresholds import ThresholdsFile


@options.with_access
def gateway(
    url: options.Url = DEFAULT_URL,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8080,
    token_file: Annotated[Path | None, Option(metavar="FILE", help="Require this bearer token.")] = None,
    max_bytes: Annotated[int | None, Option(min=1, metavar="N", help="Of a file; by default the server's.")] = None,
    thresholds: options.ThresholdsPath = None,
    name: options.Name = "",
    timeout: options.Timeout = 10.0,
    access: options.Access | None = None,
) -> None:
    """Serve plain HTTP in front of a server: post a file, get JSON."""
    from dalidet.client.gateway.app import make_app
    from dalidet.client.gateway.connections import run_server
    from dalidet.client.gateway.upstream import Upstream

    token = read_text(token_file).strip() if token_file else None
    if token is not None and not (token.isascii() and len(token.split()) == 1):
        raise InputError(f"{token_file} must hold one token: ASCII, without spaces")
    chosen = ThresholdsFile.read(thresholds) if thresholds else None
    upstream = Upstream(url, name, access, timeout)
    app, host = make_app(upstream, token, max_bytes, chosen), host.strip("[]")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
    out.print(f"Ready: POST http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/detect")
    run_server(app, listener, grace_s=round(timeout) + 1)
