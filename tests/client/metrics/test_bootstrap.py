"""The resampling behind the interval of a drop in AP."""

import numpy as np
import pytest

from dalidet.client.metrics.tables import Found, Tables, Truth
from dalidet.client.metrics.verdicts.bootstrap import draw_weights, resampled_ap
from dalidet.client.metrics.verdicts.gates import judge_ap
from tests.support import references


def random_tables(images, missed_share, seed=0):
    random = np.random.default_rng(seed)
    count = 5 * images
    where, classes = np.sort(random.integers(0, images, count)), random.integers(0, 4, count)
    boxes = random.uniform(20, 200, (count, 4))
    truth = Truth(where, boxes, classes, boxes[:, 2] * boxes[:, 3], random.random(count) < 0.1)
    found = Found(where, boxes + random.normal(0, 4, boxes.shape), classes, random.random(count))
    found.boxes_xywh[random.random(count) < missed_share, 0] += 500
    return Tables(images, dict(enumerate("abcd")), frozenset(range(4)), truth, found)


def test_a_resample_scores_as_pycocotools_scores_the_repeated_images():
    tables, weights = random_tables(12, 0.3), draw_weights(12)[:4]
    for drawn, ap in zip(weights, resampled_ap(tables, weights), strict=True):
        images = list(enumerate(np.repeat(range(12), drawn), 1))
        truth, found = (
            [
                {"image_id": new, "bbox": box.boxes_xywh.tolist(), "category_id": int(box.categories)} | extra(box)
                for new, old in images
                for box in rows[rows.images == old]
            ]
            for rows, extra in (
                (tables.truth, lambda box: {"area": box.areas, "iscrowd": int(box.crowd)}),
                (tables.found, lambda box: {"score": box.scores}),
            )
        )
        labels = {
            "images": [{"id": new} for new, _ in images],
            "categories": [{"id": number} for number in range(4)],
            "annotations": [{"id": index} | row for index, row in enumerate(truth, 1)],
        }
        assert ap == pytest.approx(references.coco_stats(labels, found)[0], abs=1e-9)


def test_a_drop_fails_only_when_the_images_suffice_to_confirm_it():
    few, many = (judge_ap(random_tables(count, 0.14), random_tables(count, 0.1), 0.99) for count in (16, 600))
    assert few.served < 0.99 * few.reference
    assert (few.outcome, many.outcome) == ("not settled", "failed")
    assert many.smallest_detectable_drop < many.reference - many.served
    assert few.smallest_detectable_drop > few.reference - few.served
