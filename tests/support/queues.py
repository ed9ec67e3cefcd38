"""Queueing theory, and a server that follows it on a simulated clock."""

import heapq
import math
from decimal import Decimal, localcontext

import numpy as np

from dalidet.client.sizing.trials import Timings


def share_within(limit_s, rate, service_s):
    """Of the requests to an M/D/1 queue, by Erlang's formula for the wait. Its terms cancel, hence the digits."""
    with localcontext(prec=120):
        wait, rate, service = Decimal(limit_s - service_s), Decimal(rate), Decimal(service_s)
        terms = ((k, rate * (k * service - wait)) for k in range(math.floor(wait / service) + 1))
        return float((1 - rate * service) * sum((-x).exp() * (x**k if k else 1) / math.factorial(k) for k, x in terms))


def rate_in_theory(p99_s, service_s):
    low, high = 0, 1 / service_s
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if share_within(p99_s, middle, service_s) >= 0.99 else (low, middle)
    return low


class SimulatedLoad:
    """`workers` take requests in order, each for `service_s`. The client needs `send_s` to send one."""

    def __init__(self, service_s, *, workers=1, max_waiting=math.inf, send_s=0.0, round_trip_s=0.0):
        self.service_s, self.workers, self.max_waiting = service_s, workers, max_waiting
        self.send_s, self.round_trip_s, self.clock = send_s, round_trip_s, 0.0

    def now(self):
        return self.clock

    def at_random(self, due_s, target_s):
        free, sent, rows = [0.0] * self.workers, -math.inf, []
        for due in due_s.tolist():
            sent = max(due, sent + self.send_s)
            if (free[0] - sent) * self.workers / self.service_s > self.max_waiting:
                rows.append((due, sent, math.inf))
            else:
                heapq.heapreplace(free, done := max(sent, free[0]) + self.service_s)
                rows.append((due, sent, done + self.round_trip_s))
        return self._timings(rows)

    def flat_out(self, in_flight, seconds):
        free, lanes, sent, rows = [0.0] * self.workers, [0.0] * in_flight, -math.inf, []
        while lanes[0] < seconds:
            sent = max(lanes[0], sent + self.send_s)
            heapq.heapreplace(free, done := max(sent, free[0]) + self.service_s)
            heapq.heapreplace(lanes, done + self.round_trip_s)
            rows.append((sent, sent, done + self.round_trip_s))
        return self._timings(rows)

    def _timings(self, rows):
        due, sent, answered = np.array(rows).T
        seconds = float(answered[np.isfinite(answered)].max())
        self.clock += seconds
        error = "" if np.isfinite(answered).all() else "the queue is full"
        return Timings(answered - due, sent - due, seconds, len(rows) * self.send_s / seconds, error=error)
