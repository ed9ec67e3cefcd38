"""The matcher of boxes, by worked tables and against pycocotools' IoU."""

import numpy as np
import pytest
from pycocotools import mask

from dalidet.boxes import box_iou, match_boxes


def strips(*spans):
    return np.float32([[left, 0, right, 1] for left, right in spans]).reshape(-1, 4)


def test_the_iou_is_that_of_pycocotools():
    first, second = np.random.default_rng(0).uniform(0, 50, (2, 30, 4))  # as x, y, width, height
    corners = (np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) for boxes in (first, second[:20]))
    np.testing.assert_allclose(box_iou(*corners), mask.iou(first, second[:20], [0] * 20), atol=1e-12)


@pytest.mark.parametrize(
    ("first", "second", "options", "partners"),
    [
        ([], [(0, 10)], {}, []),
        ([(0, 10)], [], {}, [-1]),
        ([(5, 5)], [(5, 5)], {}, [-1]),
        ([(0, 10), (20, 30)], [(0, 5), (20, 24)], {}, [0, -1]),
        ([(0, 10), (20, 30)], [(0, 5), (20, 24)], {"least": 0.3}, [0, 1]),
        ([(0, 10), (0, 9), (0, 9)], [(0, 7), (0, 9)], {}, [1, 0, -1]),
        ([(0, 10)], [(0, 7), (0, 10)], {"allowed": np.array([[True, False]])}, [0]),
    ],
    ids=["no rows", "no columns", "no area", "half is enough", "a lower limit", "rows choose in turn", "not allowed"],
)
def test_each_box_has_at_most_one_partner(first, second, options, partners):
    assert match_boxes(strips(*first), strips(*second), **options).partners().tolist() == partners


def test_another_measure_matches_masks():
    def mask_iou(first, second):
        return (first[:, None] & second).sum(axis=(2, 3)) / (first[:, None] | second).sum(axis=(2, 3))

    falling = np.eye(4, dtype=bool)
    diagonals = np.stack([falling, falling[::-1]])  # which have the same box
    assert match_boxes(diagonals, diagonals[::-1], measure=mask_iou).partners().tolist() == [1, 0]
