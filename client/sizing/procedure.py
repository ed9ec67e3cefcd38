"""How many images a second one server holds within a latency, and how many servers a rate needs."""

import dataclasses
import math
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from dalidet import __version__
from dalidet.client.predicting.catalogue import Catalogue
from dalidet.client.report.files import write_json
from dalidet.client.rpc.connection import DEFAULT_URL, Access, Connection
from dalidet.client.rpc.dispatcher import Dispatcher, Pace, default_concurrency
from dalidet.client.runs.processes import worthwhile_processes
from dalidet.client.sizing.files import answered_sample
from dalidet.client.sizing.page import write_capacity_page
from dalidet.client.sizing.result import Capacity, servers_for
from dalidet.client.sizing.search import search
from dalidet.client.sizing.senders import Senders
from dalidet.client.sizing.trials import in_ms
from dalidet.errors import InputError
from dalidet.outputs import claim

SUMMARY, PAGE = "capacity.json", "report.html"
DEFAULT_HEADROOM = 0.2
_MAX_P99_MS = 3_600_000
_MAX_PROCESSES = 64
_PATIENCE_S = 10.0  # for a lost server, while the images are first sent
_MANY_REQUESTS = 10**6


def capacity(
    sources: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    p99_ms: float,
    rate: float | None = None,
    headroom: float = DEFAULT_HEADROOM,
    url: str = DEFAULT_URL,
    name: str = "",
    max_seconds: float | None = None,
    processes: int | None = None,
    access: Access | None = None,
) -> dict[str, Any]:
    """Loads one server with images of `sources`, and returns what `capacity.json` in `out` then holds.

    The options are those of `dalidet capacity`. Where no rate holds, `images_per_s` is 0 and `servers` is None.
    """
    typed = [str(one) for one in ([sources] if isinstance(sources, str | Path) else sources)]
    _check(p99_ms, rate, headroom, max_seconds, processes)
    with (
        closing(Connection(url, name, access)) as connection,
        Catalogue(typed) as catalogue,
        claim(Path(out), "capacity", (SUMMARY, PAGE)) as outputs,
    ):
        card = connection.card()
        in_flight = default_concurrency(card, connection.gpu_count(card))
        dispatcher = Dispatcher([connection], card, "detect", Pace(in_flight, patience_s=_PATIENCE_S))
        sample = answered_sample(catalogue, card, dispatcher)
        processes = processes or max(1, worthwhile_processes(_MANY_REQUESTS, in_flight))
        with Senders(processes, sample.files, connection, card, access) as senders:
            began = time.monotonic()
            found = search(senders, p99_ms / 1000, max(2, in_flight), max_seconds)
        images_per_s = found.best.images_per_s if found.best else 0.0
        result = Capacity(
            images_per_s=images_per_s,
            p99_ms=p99_ms,
            rate=rate,
            headroom=headroom,
            servers=servers_for(rate, images_per_s, headroom) if rate and images_per_s else None,
            client_limited=found.client_limited,
            out_of_time=found.out_of_time,
            saturation_images_per_s=round(found.ceiling, 3),
            alone_p50_ms=in_ms(found.alone_s),
            curve=found.curve,
            images=len(sample.files),
            mean_bytes=sum(map(len, sample.files)) // len(sample.files),
            failures=sample.failures,
            processes=processes,
            seconds=round(time.monotonic() - began, 1),
            client=__version__,
            build=card.model_dump(mode="json"),
        )
        with outputs.publishing((SUMMARY, PAGE)) as scratch:
            write_json(scratch / SUMMARY, document := dataclasses.asdict(result))
            write_capacity_page(scratch / PAGE, result)
    return document


def _check(
    p99_ms: float, rate: float | None, headroom: float, max_seconds: float | None, processes: int | None
) -> None:
    if not 0 < p99_ms <= _MAX_P99_MS:
        raise InputError(f"--p99-ms is in milliseconds, above 0 and up to an hour, not {p99_ms:g}")
    for flag, value in {"--rate": rate, "--max-seconds": max_seconds}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{flag} is a number above 0, not {value:g}")
    if not 0 <= headroom < 1:
        raise InputError(f"--headroom is a share from 0 to below 1, such as 0.2 for 20%, not {headroom:g}")
    if processes is not None and not 1 <= processes <= _MAX_PROCESSES:
        raise InputError(f"--processes is from 1 to {_MAX_PROCESSES}, not {processes}")
