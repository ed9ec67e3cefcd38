"""The search for the highest rate at which 99% of the requests are answered within a target."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dalidet.client.sizing.trials import Point, Seconds, Timings, percentile, random_arrivals
from dalidet.errors import InputError, ServerError

log = logging.getLogger(__name__)

# The search ends when a rate holds and one that is `PRECISION` higher does not. Among n requests, chance alone moves
# the rate by about `_NOISE` / sqrt(n), so a finer search of few would learn nothing.
PRECISION, _NOISE = 0.04, 2.0
_NEAR_MISS = 1.25  # a p99 up to this many targets
_SMALL_STEP_DOWN = 0.85  # of the rate, after a near miss
MIN_REQUESTS = 300  # for a rate. With none of them late, the 95% interval of the late share ends at 1%
_ENOUGH_REQUESTS = 3000  # and at least `_ENOUGH_S` of them
_ENOUGH_S = 10.0
_STEPS = 9  # that the time is shared among
_LOWEST_SHARE = 1 / 100  # of the ceiling
_PROBE_S, _PROBE_SHARE = 3.0, 1 / 50  # a load without pauses takes the lesser, of the time allowed
_WORTHWHILE_GAIN = 1.1
_MAX_IN_FLIGHT = 4096
# By default the search has the time in which the server could answer so many images, within these limits.
_DEFAULT_IMAGES, _DEFAULT_LEAST_S, _DEFAULT_MOST_S = 2000, 300.0, 1800.0


class Load(Protocol):
    """Sends requests to a server, and returns when all have ended."""

    def now(self) -> float: ...

    def at_random(self, due_s: Seconds, target_s: float) -> Timings: ...

    def flat_out(self, in_flight: int, seconds: float) -> Timings: ...


@dataclass(frozen=True)
class Findings:
    alone_s: float  # the median latency with one request in flight
    ceiling: float  # images a second, when requests are sent as fast as they are answered
    curve: list[Point]  # by rising rate
    best: Point | None  # the highest that holds, below all that do not
    above: Point | None  # the lowest that does not hold
    client_limited: bool
    out_of_time: bool


def search(load: Load, target_s: float, in_flight: int, max_seconds: float | None = None, seed: int = 0) -> Findings:
    """`in_flight` should about fill the server. No step is begun that is planned to end after `max_seconds`."""
    began, chance = load.now(), np.random.default_rng(seed)
    probe_s = min(_PROBE_S, _PROBE_SHARE * (max_seconds or math.inf))
    alone = load.flat_out(1, probe_s)
    fullest = _fullest(lambda count: load.flat_out(count, probe_s), alone, in_flight)
    if not (ceiling := _rate_of(fullest)):
        raise ServerError(f"the server answered no request: {fullest.error}")
    allowed_s = max_seconds or min(max(_DEFAULT_IMAGES / ceiling, _DEFAULT_LEAST_S), _DEFAULT_MOST_S)
    log.info("The server answers at most %s images a second. The search takes up to %.0f s.", shown(ceiling), allowed_s)

    rates = _Rates(ceiling, target_s, is_too_slow=percentile(alone.latencies_s, 1) > target_s)
    # A light load shows the foot of the curve, where it takes little time.
    rate = ceiling / (4 if _ENOUGH_REQUESTS / (ceiling / 4) < allowed_s / _STEPS else 2)
    while True:
        rate = float(f"{rate:.3g}")
        if not (count := _requests_for(rate, allowed_s / _STEPS, began + allowed_s - load.now())):
            break
        rates.add(rate, load.at_random(random_arrivals(chance, rate, count), target_s))
        if not (rate := rates.next_rate(began + allowed_s - load.now())):
            break
    if not rates.points:
        raise InputError(
            f"the server answers {shown(ceiling)} images a second, and a p99 needs {MIN_REQUESTS} at each rate; "
            f"give --max-seconds {math.ceil(_DEFAULT_IMAGES / ceiling)} or more"
        )
    best, above = rates.bracket()
    return Findings(
        alone_s=percentile(alone.latencies_s, 50),
        ceiling=ceiling,
        curve=sorted(rates.points.values(), key=lambda point: point.images_per_s),
        best=best,
        above=above,
        client_limited=above.client_limited if above else fullest.is_client_busy,
        out_of_time=not rates.is_settled(),
    )


def shown(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _rate_of(timings: Timings) -> float:
    return timings.answered / timings.seconds


def _fullest(flat_out: Callable[[int], Timings], alone: Timings, in_flight: int) -> Timings:
    """Doubles the requests in flight while that pays, as it does for a distant server.

    Its rate bounds the search: above it a queue grows without end, which a short step with a long target would miss.
    """
    fullest = alone
    while in_flight <= _MAX_IN_FLIGHT:
        timings, so_far = flat_out(in_flight), _rate_of(fullest)
        fullest = max(fullest, timings, key=_rate_of)
        if timings.error or _rate_of(timings) < _WORTHWHILE_GAIN * so_far:
            break
        in_flight *= 2
    return fullest


def _requests_for(rate: float, step_s: float, left_s: float) -> int:
    """0 if too few would fit into the time that is left."""
    wanted = max(MIN_REQUESTS, min(max(_ENOUGH_REQUESTS, rate * _ENOUGH_S), rate * step_s))
    count = int(min(wanted, rate * left_s))
    return count if count >= MIN_REQUESTS else 0


class _Rates:
    """Halves the gap between a rate that holds and one that does not. All requests at one rate are judged together."""

    def __init__(self, ceiling: float, target_s: float, *, is_too_slow: bool) -> None:
        self._ceiling, self._target_s = ceiling, target_s
        self._is_too_slow = is_too_slow  # even for a request that is alone
        self._steps: dict[float, list[Timings]] = {}
        self.points: dict[float, Point] = {}

    def add(self, rate: float, timings: Timings) -> None:
        self._steps.setdefault(rate, []).append(timings)
        self.points[rate] = point = Point.of(rate, Timings.joined(self._steps[rate]), self._target_s)
        p99 = "over 1% got no answer" if point.p99_ms is None else f"p99 {point.p99_ms:,.1f} ms"
        log.info("%s a second: %s, which %s", shown(rate), p99, "holds" if point.holds else "does not hold")

    def bracket(self) -> tuple[Point | None, Point | None]:
        best = None
        for _, point in sorted(self.points.items()):
            if not point.holds:
                return best, point
            best = point
        return best, None

    def is_settled(self) -> bool:
        best, above = self.bracket()
        high = above.images_per_s if above else self._ceiling
        if not best:
            return self._is_too_slow or high < _LOWEST_SHARE * self._ceiling
        noise = _NOISE / math.sqrt(len(self._steps[best.images_per_s][0]))
        return high <= best.images_per_s * (1 + max(PRECISION, noise))

    def next_rate(self, left_s: float) -> float:
        """0 when the search is over."""
        best, above = self.bracket()
        near_miss = above if above and (above.p99_ms or math.inf) <= _NEAR_MISS * 1000 * self._target_s else None
        if not self.is_settled():
            middle = ((best.images_per_s if best else 0) + (above.images_per_s if above else self._ceiling)) / 2
            return max(middle, _SMALL_STEP_DOWN * near_miss.images_per_s) if near_miss else middle
        # Either may be luck, so each is measured twice, if that leaves time for a lower rate.
        once = [one.images_per_s for one in (best, near_miss) if one and len(self._steps[one.images_per_s]) == 1]
        return next((rate for rate in once if left_s > 2.5 * self._steps[rate][0].seconds), 0)
