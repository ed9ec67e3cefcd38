"""The rules behind a verdict: three outcomes, an honest interval, dead against weak, and rounding against faults."""

from types import SimpleNamespace

import numpy as np
import pytest

from dalidet.client import Detections
from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import tabulate
from dalidet.client.metrics.verdicts.gates import judge_agreement, judge_ap
from dalidet.client.metrics.verdicts.judgement import Judgement, judge, share_interval
from dalidet.client.metrics.verdicts.liveness import judge_liveness
from dalidet.client.runs.records import Record
from dalidet.client.verification.rounding import Rounding
from tests.support.programs.interval_coverage import simulate

NAMES = {number: str(number) for number in range(80)}


@pytest.mark.parametrize(
    ("value", "interval", "expected"),
    [
        (0.0, (-1.0, 1.0), Judgement("passed")),
        (-3.0, (-4.5, -1.5), Judgement("failed")),
        (0.0, (-2.0, 2.0), Judgement("not settled", 400)),  # half the width takes four times the samples
        (-2.0, (-5.0, 1.0), Judgement("not settled", 900)),
        (-1.0, (-2.0, 0.0), Judgement("not settled")),
    ],
)
def test_an_interval_has_three_outcomes(value, interval, expected):
    assert judge(value, interval, at_least=-1, samples=100) == expected


def test_a_share_has_wilsons_interval():
    assert share_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.parametrize("change", ["rounding", "1 detection in 20 lost"])
def test_the_interval_holds_the_truth_on_few_images(change):
    _, [(held, _, _)] = simulate(change, [10], trials=40)
    assert held >= 0.9  # plain percentiles hold it in about 70% of trials


def scene(images, objects, found_every, *, classes=1):
    """Objects in a row, of which every so many are detected, faintly."""
    boxes = np.float32([[20 * index, 0, 20 * index + 10, 10] for index in range(objects)])
    records = []
    for image in range(images):
        numbers = image * objects + np.arange(objects)
        kinds, hit = (numbers % classes).astype(np.int32), numbers % found_every == found_every - 1
        found = Detections(boxes + 500 * ~hit[:, None], np.full(objects, 0.1, np.float32), kinds)
        records.append(Record((0, image), str(image), 0, {}, np.column_stack([boxes, kinds]), found))
    return records


def test_the_samples_that_are_said_to_settle_it_do():
    def gate(images):
        tables = tabulate(scene(images, 4, 2), NAMES, None)
        return judge_ap(tables, tables, 0.99)

    needed = gate(20).samples_to_settle
    assert [gate(images).outcome for images in (20, needed - 10, needed)] == ["not settled", "not settled", "passed"]


def test_a_few_matching_detections_do_not_settle_agreement():
    assert [judge_agreement([(2, 2)] * hits + [(0, 0)] * 10).outcome for hits in (0, 2, 30)] == [
        "not settled",
        "not settled",
        "passed",
    ]


@pytest.mark.parametrize(
    ("records", "model", "expected"),
    [
        (scene(10, 3, 999), NAMES, "failed"),
        (scene(50, 4, 100), NAMES, "failed"),
        (scene(10, 3, 1), {0: "another name"}, "failed"),
        (scene(6, 1, 999), NAMES, "not settled"),
        (scene(2, 50, 999), NAMES, "not settled"),
        (scene(50, 4, 12), NAMES, "passed"),
        (scene(40, 8, 1, classes=80), {0: "0"}, "passed"),
    ],
    ids=["dead", "lucky", "other classes", "few objects", "few images", "weak", "one class of eighty"],
)
def test_a_dead_model_is_told_from_a_weak_one(records, model, expected):
    tables = tabulate(records, model, NAMES)
    assert judge_liveness(records, tables, score(tables).accuracy.ap50).outcome == expected


def answer(*rows):
    table = np.float32(rows).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32))


CAT, FAINTEST = (100, 100, 300, 300, 0.8, 0), (0, 0, 50, 50, 0.251, 2)


@pytest.mark.parametrize(
    ("alone", "batched", "in_fp16"),
    [
        ([CAT], [(101, 99, 302, 300, 0.77, 0)], False),
        ([CAT], [(115, 100, 320, 310, 0.8, 0)], False),
        ([CAT], [(100, 100, 300, 300, 0.8, 1)], False),
        ([(100, 100, 300, 300, 0.27, 0)], [], False),
        ([CAT], [], True),
        ([CAT], [(100, 100, 300, 300, 0.6, 0)], True),
        ([CAT], [CAT, (400, 400, 500, 500, 0.7, 3)], True),
    ],
    ids=["rounded", "NMS flipped", "class flipped", "at the threshold", "empty row", "other score", "another's box"],
)
def test_only_near_ties_are_excused_and_only_where_rounding_is_coarse(alone, batched, in_fp16):
    answers = answer(*alone), answer(*batched)
    for device, precision, expected in (("gpu", "fp16", in_fp16), ("cpu", "fp32", True)):
        card = SimpleNamespace(device=device, precision=precision, max_detections=100)
        assert Rounding(card, [*answers, answer(FAINTEST)]).differ(*answers, (480, 640)) == expected
