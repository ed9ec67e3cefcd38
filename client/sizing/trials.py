"""What became of the requests at one rate, and whether that rate holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]

_BUSY_CORES = 0.9  # a Python process gets little more than one core
_LATE_SHARE, _NOTABLE_SHARE = 0.25, 0.1  # of the target


@dataclass(frozen=True)
class Timings:
    """Parallel arrays, with a row for each request that was sent. Times count from when the request was due."""

    latencies_s: Seconds  # infinite for a request without an answer
    delays_s: Seconds  # until the client sent it
    seconds: float  # from the start to the last answer
    client_cores: float = 0.0  # what the busiest sending process used
    was_given_up: bool = False  # so many had missed that the rest were not sent
    error: str = ""  # of one request without an answer

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([one.latencies_s for one in several]),
            np.concatenate([one.delays_s for one in several]),
            max(one.seconds for one in several),
            max(one.client_cores for one in several),
            any(one.was_given_up for one in several),
            next((one.error for one in several if one.error), ""),
        )

    def __len__(self) -> int:
        return len(self.latencies_s)

    @property
    def answered(self) -> int:
        return int(np.isfinite(self.latencies_s).sum())

    @property
    def is_client_busy(self) -> bool:
        return self.client_cores > _BUSY_CORES


@dataclass(frozen=True)
class Point:
    """One rate of the curve. A percentile is None if it falls among the requests without an answer."""

    images_per_s: float
    requests: int
    p50_ms: float | None
    p99_ms: float | None
    late: int  # answered, but after the target
    refused: int  # or failed, or never answered
    holds: bool
    given_up: bool
    client_delay_p99_ms: float | None
    client_limited: bool  # it does not hold, and the client may be why
    error: str | None

    @classmethod
    def of(cls, images_per_s: float, timings: Timings, target_s: float) -> Self:
        latencies_s, delays_s = timings.latencies_s, timings.delays_s
        holds = percentile(latencies_s, 99) <= target_s and not timings.was_given_up
        # Near the best rate any delay tips the scale, so the server must have held with some room.
        server_held = percentile(latencies_s - delays_s, 99) <= (1 - _NOTABLE_SHARE) * target_s
        # A client that falls behind then sends in bursts, which slow the server's answers too.
        fell_behind = percentile(delays_s, 99) > _LATE_SHARE * target_s
        alone_too_slow = latencies_s.size and (latencies_s - delays_s).min() > target_s
        refused = len(timings) - timings.answered
        return cls(
            images_per_s=images_per_s,
            requests=len(timings),
            p50_ms=in_ms(percentile(latencies_s, 50)),
            p99_ms=in_ms(percentile(latencies_s, 99)),
            late=int((latencies_s > target_s).sum()) - refused,
            refused=refused,
            holds=holds,
            given_up=timings.was_given_up,
            client_delay_p99_ms=in_ms(percentile(delays_s, 99)),
            client_limited=not holds and not alone_too_slow and (server_held or fell_behind or timings.is_client_busy),
            error=timings.error or None,
        )


def percentile(values: Seconds, rank: int) -> float:
    """The least of `values` that `rank` percent of them do not exceed. Nothing is interpolated."""
    return float(np.sort(values)[-1 - len(values) * (100 - rank) // 100])


def in_ms(seconds: float) -> float | None:
    return round(1000 * seconds, 2) if np.isfinite(seconds) else None


def random_arrivals(chance: np.random.Generator, images_per_s: float, count: int) -> Seconds:
    """The times of a Poisson process that had `count` arrivals, so that their mean rate is exact."""
    return np.sort(chance.uniform(0, count / images_per_s, count))
