"""What `capacity.json` holds, and the same in sentences for the terminal and the page."""

import math
from dataclasses import dataclass
from typing import Any

from dalidet.client.report.wording import counted
from dalidet.client.sizing.files import FailedImage
from dalidet.client.sizing.search import MIN_REQUESTS, shown
from dalidet.client.sizing.trials import Point

CAPACITY_VERSION = 1
TABLE_HEADERS = ("images/s", "requests", "p50 ms", "p99 ms", "late", "refused", "meets the target")
_FIRM_REQUESTS = 1000


@dataclass(frozen=True, kw_only=True)
class Capacity:
    version: int = CAPACITY_VERSION
    images_per_s: float  # the highest rate that held; 0 if none did
    p99_ms: float  # the target
    rate: float | None  # of the whole fleet
    headroom: float
    servers: int | None
    client_limited: bool
    out_of_time: bool
    saturation_images_per_s: float
    alone_p50_ms: float | None
    curve: list[Point]
    images: int
    mean_bytes: int
    failures: list[FailedImage]
    processes: int
    seconds: float
    client: str
    build: dict[str, Any]

    @property
    def best(self) -> Point | None:
        return next((point for point in self.curve if point.images_per_s == self.images_per_s), None)

    @property
    def above(self) -> Point | None:
        return next((point for point in self.curve if not point.holds), None)


def servers_for(rate: float, images_per_s: float, headroom: float) -> int:
    """So that each leaves the share `headroom` of its `images_per_s` unused."""
    return max(1, math.ceil(round(rate / (images_per_s * (1 - headroom)), 9)))


def headline(result: Capacity) -> str:
    target = f"99% of the requests within {result.p99_ms:,.10g} ms"
    if not result.images_per_s:
        return f"At no rate that was tried does the server answer {target}"
    least = "at least " if result.client_limited or result.out_of_time else ""
    return f"One server can take {least}{shown(result.images_per_s)} images a second, and answer {target}"


def sentences(result: Capacity) -> list[str]:
    lines = []
    if result.rate and result.servers:
        each = result.rate / result.servers
        lines.append(
            f"For {shown(result.rate)} images a second, run {counted(result.servers, 'server')}. "
            f"{'Each' if result.servers > 1 else 'It'} then gets {shown(each)} a second, which is "
            f"{each / result.images_per_s:.0%} of what it can take; --headroom keeps at least "
            f"{100 * result.headroom:g}% spare."
        )
    if best := result.best:
        lines.append(f"At {shown(best.images_per_s)} a second, {_outcome(best)}.")
    if above := result.above:
        lines.append(f"At {shown(above.images_per_s)} a second, {_outcome(above)}, which misses the target.")
    if result.alone_p50_ms is not None:
        lines.append(
            f"One image alone takes {_ms(result.alone_p50_ms)} ms. With no limit on latency, "
            f"the server answered {shown(result.saturation_images_per_s)} a second."
        )
        if not best and result.alone_p50_ms > result.p99_ms:
            lines.append("More servers would not help. Allow a longer p99, or use a smaller model or a faster machine.")
    return lines


def warnings(result: Capacity) -> list[str]:
    lines, best = [], result.best
    if result.client_limited:
        delay_ms = result.above and result.above.client_delay_p99_ms
        how = f": it sent 1% of the requests {_ms(delay_ms)} ms late or more" if delay_ms else ""
        lines.append(
            f"The client was the limit{how}. The server may take more. "
            f"Run dalidet capacity on a machine with idle cores, and with more than --processes {result.processes}."
        )
    if result.out_of_time:
        untried = "a higher rate" if best else "a lower rate"
        lines.append(f"The time ran out, and {untried} may meet the target. Give --max-seconds {_longer_s(result)}.")
    if best and best.requests < _FIRM_REQUESTS:
        lines.append(
            f"Only {best.requests} requests were timed at that rate, so it is rough. "
            "A larger --max-seconds gives a firmer answer."
        )
    if result.failures:
        unusable = counted(len(result.failures), "image")
        lines.append(f"{unusable} could not be used. The load was made of the other {result.images:,}.")
    return lines


def _longer_s(result: Capacity) -> int:
    """Returns at least twice the time that the search was allowed.

    A search stops as soon as its next trial would not fit, which may be long before its time is over.
    """
    slowest_next_rate = result.images_per_s or result.curve[0].images_per_s / 2
    return 2 * math.ceil(result.seconds + MIN_REQUESTS / slowest_next_rate)


def table_rows(result: Capacity) -> list[tuple[str, ...]]:
    def row(one: Point) -> tuple[str, ...]:
        holds = "yes" if one.holds else "no (client too slow)" if one.client_limited else "no"
        holds += ", stopped early" if one.given_up else ""
        counts = f"{one.late:,}", f"{one.refused:,}"
        return shown(one.images_per_s), f"{one.requests:,}", _ms(one.p50_ms), _ms(one.p99_ms), *counts, holds

    return list(map(row, result.curve))


def _outcome(point: Point) -> str:
    if point.p99_ms is None:
        return f"{point.refused:,} of {point.requests:,} requests got no answer ({point.error})"
    return f"99% of {point.requests:,} requests were answered within {_ms(point.p99_ms)} ms"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"
