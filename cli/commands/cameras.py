"""`dalidet cameras`."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dalidet.cli import options
from dalidet.client.cameras.servers import DEFAULT_TIMEOUT_S, Address
from dalidet.client.cameras.service.procedure import open_service
from dalidet.client.rpc.connection import DEFAULT_URL


@options.with_access
def cameras(
    file: Annotated[Path, Argument(metavar="FILE", help="A TOML file with a table for each camera.")],
    out: Annotated[str, Option("--out", metavar="DIR", help="The folder to add to, or - to print the lines.")],
    url: options.Urls = None,
    name: options.Name = "",
    part: Annotated[
        str | None, Option(metavar="I/N", help="Watch only part I of N of the cameras, counted from 0.")
    ] = None,
    keep_days: Annotated[float | None, Option(metavar="DAYS", help="Delete older lines. Default: keep all.")] = None,
    processes: Annotated[
        int | None,
        Option(min=1, metavar="N", help="How many processes read the cameras. Default: one for each core, up to 16."),
    ] = None,
    metrics_host: Annotated[
        str, Option(metavar="ADDRESS", help="The address of the metrics. 0.0.0.0 opens them to other machines.")
    ] = "127.0.0.1",
    metrics_port: Annotated[
        int | None,
        Option(
            min=0,
            max=65535,
            metavar="N",
            help="The port for Prometheus. Default: 8003 or, if that is taken, any free one.",
        ),
    ] = None,
    timeout_s: options.Timeout = DEFAULT_TIMEOUT_S,
    access: options.Access | None = None,
) -> None:
    """Watch cameras, and track and count the objects that pass.

    It runs until it is stopped, and writes a line of JSON for each frame and for each event.
    """
    address, folder = Address(url or [DEFAULT_URL], name, access, timeout_s), None if out == "-" else Path(out)
    with (
        _stopped_by_signals() as stop,
        open_service(file, folder, address, part, keep_days, processes) as service,
        service.meters.served(metrics_host, metrics_port),
    ):
        for line in service.lines(stop):
            if not folder:
                _print(line, stop)


def _print(line: str, stop: threading.Event) -> None:
    try:
        print(line, flush=True)
    except BrokenPipeError:  # the reader has had enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        stop.set()


@contextmanager
def _stopped_by_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, so that no line is cut. The second interrupts."""
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    earlier = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
