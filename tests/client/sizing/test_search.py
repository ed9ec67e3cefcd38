"""The search and its arithmetic, on a simulated clock."""

import math

import numpy as np
import pytest

from dalidet import InputError
from dalidet.client.sizing.result import servers_for
from dalidet.client.sizing.search import MIN_REQUESTS, search
from dalidet.client.sizing.trials import Point, Timings, percentile, random_arrivals
from tests.support.queues import SimulatedLoad, rate_in_theory, share_within


def test_the_arrivals_are_poissons_and_the_simulation_follows_erlang():
    due_s = random_arrivals(np.random.default_rng(0), 30, 100_000)
    gaps = np.diff(due_s)
    assert (gaps.mean(), gaps.std()) == pytest.approx((1 / 30, 1 / 30), rel=0.02)
    latencies_s = SimulatedLoad(0.02).at_random(due_s, 1).latencies_s
    assert share_within(0.02, 30, 0.02) == pytest.approx(0.4)  # the share of the time that it is idle
    for limit_s in (0.03, 0.06, 0.1):
        assert (latencies_s <= limit_s).mean() == pytest.approx(share_within(limit_s, 30, 0.02), abs=0.01)


@pytest.mark.parametrize(("service_s", "target_s"), [(0.002, 0.01), (0.02, 0.1), (0.02, 0.2), (0.1, 1)])
def test_the_rate_is_that_of_queueing_theory_and_is_found_in_time(service_s, target_s):
    loads = [SimulatedLoad(service_s) for _ in range(9)]
    found = [search(load, target_s, 4, seed=seed) for seed, load in enumerate(loads)]
    errors = np.array([one.best.images_per_s for one in found]) / rate_in_theory(target_s, service_s) - 1
    # The p99 of a queue is noisy, so one search of a slow server may be further off than their median.
    assert abs(np.median(errors)) < 0.08
    assert np.sort(abs(errors))[-2] < 0.15
    assert max(load.clock for load in loads) < 300 + 2 * target_s
    assert min(point.requests for one in found for point in one.curve) >= MIN_REQUESTS
    assert not any(one.client_limited for one in found)


def test_a_long_target_admits_no_rate_at_which_the_queue_grows():
    found = search(SimulatedLoad(0.01), 600, 4)
    assert 95 < found.best.images_per_s <= 100
    assert (found.above, found.out_of_time, found.client_limited) == (None, False, False)


def test_a_distant_server_is_filled():
    found = search(SimulatedLoad(0.04, workers=8, round_trip_s=0.1), 0.5, 2)
    assert 170 < found.best.images_per_s <= 200


def test_refusals_are_misses_although_every_answer_is_quick():
    found = search(SimulatedLoad(0.01, max_waiting=2), 1, 2)
    assert found.best.images_per_s < 50
    assert (found.above.late, found.above.p99_ms, found.above.error) == (0, None, "the queue is full")
    assert found.above.refused > 0.01 * found.above.requests
    assert not found.client_limited


@pytest.mark.parametrize("target_s", [0.02, 60])
def test_a_slow_client_is_named(target_s):
    found = search(SimulatedLoad(0.001, workers=8, send_s=0.002), target_s, 8)
    assert found.client_limited
    assert found.best.images_per_s <= 500


def test_a_target_below_the_service_time_ends_the_search_at_once():
    found = search(SimulatedLoad(0.05, send_s=0.004), 0.01, 4)
    assert (found.best, len(found.curve), found.out_of_time, found.client_limited) == (None, 1, False, False)
    assert found.alone_s == pytest.approx(0.05)


def test_too_little_time_is_said():
    found = search(load := SimulatedLoad(0.1), 2, 4, max_seconds=80)
    assert (found.out_of_time, [point.holds for point in found.curve], load.clock < 80) == (True, [True], True)
    with pytest.raises(InputError, match="give --max-seconds 20"):
        search(SimulatedLoad(0.1), 2, 4, max_seconds=30)


@pytest.mark.parametrize(("misses", "holds"), [(0, True), (3, True), (4, False)])
@pytest.mark.parametrize("miss_s", [0.2, math.inf])
def test_one_in_a_hundred_may_miss(misses, holds, miss_s):
    latencies_s = np.r_[np.full(misses, miss_s), np.full(399 - misses, 0.1)]
    point = Point.of(10, Timings(latencies_s, np.zeros(399), 40), 0.1)
    assert (point.holds, point.late + point.refused, point.client_limited) == (holds, misses, False)


@pytest.mark.parametrize(("delay_s", "is_named"), [(0.002, False), (0.02, True)])
def test_a_trifling_delay_does_not_blame_the_client(delay_s, is_named):
    point = Point.of(10, Timings(np.full(300, 0.101), np.full(300, delay_s), 30), 0.1)
    assert (point.holds, point.client_limited) == (False, is_named)


def test_percentiles_are_numpys():
    for count in (1, 99, 100, 101, 1234):
        values = np.random.default_rng(count).random(count)
        assert [percentile(values, rank) for rank in (1, 50, 99)] == [
            np.percentile(values, rank, method="inverted_cdf") for rank in (1, 50, 99)
        ]


@pytest.mark.parametrize(
    ("rate", "each", "headroom", "servers"),
    [(500, 100, 0.2, 7), (400, 100, 0.2, 5), (401, 100, 0.2, 6), (30, 100, 0.9, 3), (500, 100, 0, 5), (1e-9, 9, 0, 1)],
)
def test_the_servers_needed(rate, each, headroom, servers):
    assert servers_for(rate, each, headroom) == servers
