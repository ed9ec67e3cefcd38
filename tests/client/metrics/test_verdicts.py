"""The rules behind a verdict: three outcomes, an honest interval, dead against weak, and rounding against faults."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dalidet.client import Detections
from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import tabulate
from dalidet.client.metrics.verdicts.equality import judge_agreement
from dalidet.client.metrics.verdicts.gates import ApGate, judge_answers, judge_ap
from dalidet.client.metrics.verdicts.judgement import Judgement, judge, share_interval
from dalidet.client.metrics.verdicts.liveness import judge_liveness
from dalidet.client.metrics.verdicts.reading import find_misreading
from dalidet.client.metrics.verdicts.twins import Pair
from dalidet.client.runs.records import Record
from dalidet.client.verification.rounding import Rounding
from tests.support.programs.interval_coverage import CHANGES, simulate
from tests.support.simulated import SIZE_HW, detected, scenes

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


@pytest.mark.slow
def test_the_interval_holds_the_truth_where_whole_images_are_lost():
    _, [shares] = simulate("1 image in 20 lost", [30], trials=40)
    assert shares.covered >= 0.95  # resampling alone holds it in two trials of three
    assert shares.passed_if_struck == 0


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_rounding_passes_and_no_loss_that_the_images_hold_does(change):
    loss, [shares] = simulate(change, [23], trials=40)
    if change == "rounding":
        assert min(shares.passed, shares.passed_unlabelled) >= 0.95
    else:
        assert loss < -0.01
        assert shares.passed_if_struck <= 0.05


def answers_for(images, scale=1.0):
    """A hundred detections an image, most of them faint."""
    random = np.random.default_rng(0)
    records = detected(random, scenes(random, images, 8), 8, most=100)
    return [replace(one.detections, scores=scale * one.detections.scores) for one in records]


def moved(found, change):
    return replace(found, boxes_xyxy=change(found.boxes_xyxy).astype(np.float32))


def rounded(answers, spoil=lambda found, _: found):
    random, pairs = np.random.default_rng(1), []
    for image, found in enumerate(answers):
        served = moved(found, lambda boxes: boxes + random.normal(0, 0.15, boxes.shape))
        served = replace(served, scores=(found.scores * random.normal(1, 0.01, len(found))).astype(np.float32))
        pairs.append(Pair(spoil(served[np.argsort(-served.scores)], image), found, SIZE_HW))
    return pairs


SPOILS = {
    "spoiled_images": lambda found, image: found[:0] if image == 7 else found,
    "class_imbalance": lambda found, _: found[found.class_ids != 7],
    "lost": lambda found, _: found[:50],
    "lost_small": lambda found, _: found[(found.boxes_xyxy[:, 2:] - found.boxes_xyxy[:, :2]).prod(axis=1) > 300],
    "unmatched": lambda found, _: found[np.arange(len(found)).repeat(2)],
    "box_shift": lambda found, _: moved(found, lambda boxes: boxes * 1.005),
    "box_error": lambda found, image: moved(found, lambda boxes: boxes + (-1) ** image),
    "box_error_p90": lambda found, image: moved(found, lambda boxes: boxes + 5 * (image % 4 == 0)),
}


@pytest.mark.parametrize("scale", [1, 0.3], ids=["confident", "never confident"])
def test_rounding_passes_and_each_small_fault_is_named(scale):
    answers = answers_for(23, scale)
    sound = judge_agreement(rounded(answers))
    assert (sound.outcome, sound.spoiled_at_most) == ("passed", pytest.approx(0.122, abs=1e-3))
    for measure, spoil in SPOILS.items():
        gate = judge_agreement(rounded(answers, spoil))
        assert (gate.passed, measure in gate.differences) == (False, True), measure


@pytest.mark.parametrize(("shift", "passed"), [(0.001, True), (30, False)])
def test_boxes_that_are_clipped_to_a_line_agree_unless_they_lie_apart(shift, passed):
    def with_lines(found, shift):
        boxes = found.boxes_xyxy.copy()
        boxes[:3] = np.float32([[0, 10, 0, 40], [50, 0, 80, 0], [SIZE_HW[1], 20, SIZE_HW[1], 50]])
        boxes[:3] += shift * np.float32([[0, 1, 0, 1], [1, 0, 1, 0], [-1, 0, 0, 0]])
        return replace(found, boxes_xyxy=boxes)

    gate = judge_agreement([Pair(with_lines(one, shift), with_lines(one, 0), SIZE_HW) for one in answers_for(12)])
    assert (gate.passed, gate.share == 1) == (passed, passed)


def test_equal_answers_need_ten_images_or_twenty_with_few_detections():
    answers = answers_for(20)
    assert [judge_agreement(rounded(answers[:count])).samples_to_settle for count in (9, 10)] == [10, None]
    few = [found[:3] for found in answers]
    assert [judge_agreement(rounded(few[:count])).passed for count in (19, 20)] == [False, True]
    assert not judge_agreement(rounded([*answers[:4], *[Detections.empty()] * 30])).passed


@pytest.mark.parametrize("by_ap", ["passed", "not settled", "failed"])
def test_ap_decides_only_where_labelled_answers_differ(by_ap):
    ap = ApGate(0.5, 0.5, 0.99, passed=by_ap == "passed", outcome=by_ap)
    equal, other = rounded(answers_for(10)), rounded(answers_for(10), SPOILS["box_shift"])
    assert judge_answers(equal, [], ap).outcome == "passed"
    assert judge_answers(other, [], ap).outcome == by_ap
    assert judge_answers([], other, None).outcome == "not settled"
    assert judge_answers(equal, other * 2, ap).outcome != "passed"


@pytest.mark.parametrize(("wide", "outcome"), [(0, None), (2, "not settled"), (6, "failed")])
def test_labels_expose_boxes_that_are_squeezed_in_the_wide_pictures(wide, outcome):
    random = np.random.default_rng(0)
    records = [one for one in detected(random, scenes(random, 60, 8), 8) if len(one.targets) > 3]
    sizes_hw = [SIZE_HW] * wide + [(640, 640)] * (len(records) - wide)
    assert find_misreading(tabulate(records, NAMES, None), sizes_hw) is None
    for record in records[:wide]:
        record.detections.boxes_xyxy[:, 1::2] *= 480 / 640
    misreading = find_misreading(tabulate(records, NAMES, None), sizes_hw)
    assert (misreading and misreading.outcome) == outcome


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
    assert judge_liveness(records, tables, [SIZE_HW] * len(records), score(tables).accuracy.ap50).outcome == expected


def test_a_model_that_is_dead_in_the_tall_pictures_alone_fails():
    records, sizes_hw = scene(30, 3, 1) + scene(6, 3, 999), [SIZE_HW] * 30 + [SIZE_HW[::-1]] * 6
    liveness = judge_liveness(records, tabulate(records, NAMES, NAMES), sizes_hw, 0.8)
    assert (liveness.outcome, liveness.shape, liveness.found, liveness.objects) == ("failed", "tall", 0, 18)


def answer(*rows):
    table = np.float32(rows).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32))


CAT, FAINTEST = (100, 100, 300, 300, 0.8, 0), (0, 0, 50, 50, 0.251, 2)


@pytest.mark.parametrize(
    ("alone", "batched", "in_fp16"),
    [
        ([CAT], [(101, 99, 302, 300, 0.77, 0)], False),
        ([CAT], [(115, 100, 320, 310, 0.8, 0)], False),
        ([(0, 100, 0, 300, 0.8, 0)], [(0, 130, 0, 330, 0.8, 0)], False),
        ([CAT], [(100, 100, 300, 300, 0.8, 1)], False),
        ([(100, 100, 300, 300, 0.27, 0)], [], False),
        ([CAT], [], True),
        ([CAT], [(100, 100, 300, 300, 0.6, 0)], True),
        ([CAT], [CAT, (400, 400, 500, 500, 0.7, 3)], True),
    ],
    ids=[
        "rounded",
        "NMS flipped",
        "the same in the padding",
        "class flipped",
        "at the threshold",
        "empty row",
        "other score",
        "another's box",
    ],
)
def test_only_near_ties_are_excused_and_only_where_rounding_is_coarse(alone, batched, in_fp16):
    answers = answer(*alone), answer(*batched)
    for device, precision, expected in (("gpu", "fp16", in_fp16), ("cpu", "fp32", True)):
        card = SimpleNamespace(device=device, precision=precision, max_detections=100)
        assert Rounding(card, [*answers, answer(FAINTEST)]).differ(*answers, (480, 640)) == expected
