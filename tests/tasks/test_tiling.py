"""Shapes that seams cut are joined. Each view here sees exactly the part of an object that lies in it."""

import tracemalloc

import cv2
import numpy as np
import pytest

from dalidet.client import Detections
from dalidet.client.seams import View, join
from dalidet.client.tiles import windows_of
from dalidet.tasks.keypoints import Keypoints
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes, boxes_of, hulls_of, polygon_iou, polygons_of
from dalidet.tasks.run_lengths import Patch

SIZE_HW = (300, 400)
WINDOWS = windows_of(SIZE_HW, (128, 128))
at_any_shift = pytest.mark.parametrize("shift", range(0, 90, 15))


def answer(boxes, shapes):
    boxes = np.float32(boxes).reshape(-1, 4)
    return Detections(boxes, np.full(len(boxes), 0.9, np.float32), np.zeros(len(boxes), np.int32), shapes=shapes)


def joined(seen_in):
    """The whole picture shows nothing, so all comes from the pieces."""
    whole = (0, 0, *SIZE_HW[::-1])
    return join(View(whole, seen_in(whole)[:0]), [View(window, seen_in(window)) for window in WINDOWS])


@at_any_shift
def test_the_pieces_of_masks_are_united(shift):
    y, x = np.indices(SIZE_HW) - shift
    ring = np.abs(np.hypot(x - 110, y - 110) - 80) < 12
    # These two have all but the same box, which their masks tell apart.
    slopes = [(np.abs(x - 260 + sign * (y - 60)) < 6) & (np.abs(y - 60) < 40) for sign in (1, -1)]
    truth = np.array([ring, *slopes, np.hypot(x - 110, y - 110) < 9])

    def seen_in(window):
        masks = truth[:, window[1] : window[3], window[0] : window[2]]
        masks = masks[masks.any(axis=(1, 2))]
        boxes = [[x.min(), y.min(), x.max() + 1, y.max() + 1] for y, x in map(np.nonzero, masks)]
        return answer(boxes, Masks.from_pixels(masks))

    found = Detections.from_outputs(joined(seen_in).as_outputs(), {})
    assert sorted(mask.tobytes() for mask in found.masks) == sorted(mask.tobytes() for mask in truth)


def test_no_array_of_the_whole_picture_is_made():
    def view(window, *patches):
        masks = Masks.from_patches(patches, (window[3] - window[1], window[2] - window[0]))
        return View(
            window, answer([[x, y, x + pixels.shape[1], y + pixels.shape[0]] for x, y, pixels in patches], masks)
        )

    left = view((0, 0, 640, 640), Patch(400, 10, np.ones((50, 240), bool)))
    right = view((480, 0, 1120, 640), Patch(0, 10, np.ones((50, 300), bool)))
    tracemalloc.start()
    found = join(view((0, 0, 20_000, 10_000)), [left, right])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    [(x, y, pixels)] = found.shapes.patches()
    assert (found.shapes.size_hw, x, y, pixels.shape, pixels.all()) == ((10_000, 20_000), 400, 10, (50, 380), True)
    assert peak < 5e6


@at_any_shift
def test_each_keypoint_comes_from_a_tile_that_holds_it(shift):
    down = np.linspace(10, 200, 17)
    truth = np.array([np.column_stack([x + 25 * np.sin(down + x), down, 0 * down + 0.8]) for x in (40, 100, 250)])
    truth += [shift, shift, 0]

    def seen_in(window):
        """As the server does, it moves the other points onto the tile's edge."""
        points = truth - [*window[:2], 0]
        boxes = np.hstack([points[..., :2].min(axis=1) - 3, points[..., :2].max(axis=1) + 3]).clip(0, 128)
        seen = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        return answer(boxes[seen], Keypoints(np.float32(points[seen].clip(0, 128))))

    found = joined(seen_in)
    np.testing.assert_allclose(found.keypoints[found.boxes_xyxy[:, 0].argsort()], truth, atol=1e-3)


@at_any_shift
def test_oriented_boxes_are_joined_by_their_polygons(shift):
    moored = [[40 + 11 * berth, 170, 50, 6, 0.8] for berth in range(8)]  # their upright boxes overlap by over a half
    truth = np.float32([*moored, [160, 60, 260, 10, 0.25]]) + np.float32([shift, shift, 0, 0, 0])

    def seen_in(window):
        tile, pieces = np.float32(window)[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2), [np.zeros((0, 4, 2))]
        for polygon in polygons_of(truth):
            area, piece = cv2.intersectConvexConvex(np.float32(polygon), tile)
            pieces += [cv2.boxPoints(cv2.minAreaRect(piece))[None]] if area > 60 else []
        boxes = boxes_of(np.concatenate(pieces) - window[:2])
        return answer(hulls_of(boxes).clip(0, 128), OrientedBoxes(boxes))

    found = joined(seen_in)
    assert len(found) == len(truth)
    assert polygon_iou(truth, found.oriented_boxes).max(axis=1).min() > 0.95
    np.testing.assert_allclose(found.boxes_xyxy, hulls_of(found.oriented_boxes).clip(0, [400, 300] * 2), atol=1e-3)


@pytest.mark.parametrize("task", ["masks", "keypoints", "oriented"])
def test_an_empty_picture_keeps_its_task(task):
    def seen_in(window):
        pixels = np.zeros((0, window[3] - window[1], window[2] - window[0]))
        shapes = Masks.from_pixels(pixels), Keypoints(np.zeros((0, 5, 3))), OrientedBoxes(np.zeros((0, 5)))
        return answer([], next(one for one in shapes if one.name == task))

    found = Detections.from_outputs(joined(seen_in).as_outputs(), {})
    assert (len(found), found.shapes.name) == (0, task)
    assert task != "masks" or found.masks.shape == (0, *SIZE_HW)
