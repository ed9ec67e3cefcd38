"""Masks, keypoints and oriented boxes follow their rows, and their arithmetic equals other libraries'."""

import json
import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco
from pycocotools.cocoeval import Params

from dalidet.client import Detections
from dalidet.client.runs.journal import new_journal
from dalidet.client.runs.records import Record, Traffic
from dalidet.tasks.keypoints import COCO_SIGMAS, Keypoints, similarity
from dalidet.tasks.mask_grids import Grids
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes, polygon_iou

RANDOM = np.random.default_rng(0)
BOXES = np.float32([[0, 0, 40, 30], [4.5, 2.2, 20, 29.1], [10, 10, 31, 20]])
LOGITS = RANDOM.integers(-100, 100, (3, 6, 8), np.int8)
SHAPES = {
    "runs": Masks.from_pixels(RANDOM.random((3, 30, 40)) < 0.5),
    "grids": Masks(
        (30, 40), Grids(LOGITS.ravel(), np.float32([[48 * row, 6, 8, 2.5, 2.5, 5, 5] for row in range(3)]), BOXES)
    ),
    "keypoints": Keypoints(RANDOM.random((3, 4, 3), np.float32) * np.float32([40, 30, 1])),
    "oriented": OrientedBoxes(np.float32([[20, 15, 30, 8, 0.3], [12, 15, 9, 20, -0.7], [20, 15, 6, 5, 2]])),
}
PLAIN = Detections(BOXES, np.float32([0.9, 0.6, 0.2]), np.int32([0, 1, 0]), {0: "cat", 1: "dog"}, {"row": np.arange(3)})


@pytest.fixture(params=SHAPES)
def found(request):
    return replace(PLAIN, shapes=SHAPES[request.param])


def values_of(found):
    (values,) = (one for one in (found.masks, found.keypoints, found.oriented_boxes) if one is not None)
    return values


def test_boxes_have_no_shapes():
    assert (PLAIN.masks, PLAIN.keypoints, PLAIN.oriented_boxes, next(iter(PLAIN)).mask) == (None,) * 4


def test_shapes_follow_their_rows(found):
    mixed = Detections.concatenate([found[2], found[:0], replace(found, shapes=found.shapes.compact())[:1]])
    for rows, some in [([0, 1], found.above(0.5)), ([], found.above(1)), ([2, 0], found[[2, 0]]), ([2, 0], mixed)]:
        for copy in (some, pickle.loads(pickle.dumps(some)), Detections.from_outputs(some.as_outputs(), {})):
            np.testing.assert_array_equal(values_of(copy), values_of(found)[rows])
    for one, expected in zip(found, values_of(found), strict=True):
        (value,) = (value for value in (one.mask, one.keypoints, one.oriented_box) if value is not None)
        np.testing.assert_array_equal(value, expected)
    with pytest.raises(ValueError, match="different tasks: boxes and"):
        Detections.concatenate([found, PLAIN])
    with pytest.raises(ValueError, match="a row for each of 2"):
        replace(PLAIN[:2], shapes=found.shapes)


def test_json_and_the_journal_keep_them(found, tmp_path):
    rows = json.loads(json.dumps(found.to_dicts(), allow_nan=False))
    assert Detections.from_dicts(rows).to_dicts() == rows
    np.testing.assert_allclose(values_of(Detections.from_dicts(rows)), values_of(found), atol=0.01)
    with new_journal(tmp_path / "journal") as journal:
        journal.add([Record((0, rows), "key", 0, {}, detections=found[:rows]) for rows in (0, 3)], Traffic(), {})
        none, every = (record.detections for record in journal.records(found.class_names))
    assert every.to_dicts() == rows
    assert values_of(none).shape == values_of(found)[:0].shape


def test_several_processes_read_a_long_journal_of_masks(tmp_path, monkeypatch):
    monkeypatch.setattr("dalidet.client.runs.journal._ROWS_PER_READER", 30)
    monkeypatch.setattr("dalidet.client.runs.journal.core_count", lambda: 2)
    found = replace(PLAIN, shapes=SHAPES["grids"])
    with new_journal(tmp_path / "journal") as journal:
        journal.add([Record((0, row), "key", 0, {}, detections=found[: row % 4]) for row in range(70)], Traffic(), {})
        assert journal._reading_processes() == 2
        read = [record.detections.to_dicts() for record in journal.records(found.class_names)]
    assert read == [found[: row % 4].to_dicts() for row in range(70)]


def test_a_shift_keeps_overlaps_and_can_be_undone(found):
    moved = found.moved((100, 130), scale_xy=(3, 3), shift_xy=(7, 9))
    assert moved.boxes_xyxy[0].tolist() == [7, 9, 127, 99]
    np.testing.assert_allclose(moved.overlap(moved), found.overlap(found), atol=0.03)
    np.testing.assert_allclose(found.overlap(found).diagonal(), 1, atol=1e-5)
    back = moved.moved((30, 40), scale_xy=(1 / 3, 1 / 3), shift_xy=(-7 / 3, -3))
    np.testing.assert_allclose(back.overlap(found).diagonal(), 1, atol=0.01)
    assert (found[:0].overlap(found).shape, found.overlap(Detections.empty()).shape) == ((0, 3), (3, 0))


def test_supervision_gets_them():
    masks, keypoints, oriented = (replace(PLAIN, shapes=SHAPES[name]) for name in ("grids", "keypoints", "oriented"))
    np.testing.assert_array_equal(masks.to_supervision()[1:].mask, masks.masks[1:])
    np.testing.assert_array_equal(keypoints.to_supervision()["keypoints"], keypoints.keypoints)
    x, y, width, height, angle = oriented.oriented_boxes[0].tolist()
    expected = np.roll(cv2.boxPoints(((x, y), (width, height), np.degrees(angle))), -1, axis=0)
    np.testing.assert_allclose(oriented.to_supervision()["xyxyxyxy"][0], expected, atol=1e-4)


@pytest.mark.parametrize("size_hw", [(1, 1), (1, 9), (7, 1), (5, 6), (300, 200)])
def test_run_lengths_are_those_of_pycocotools(size_hw):
    pixels = np.random.default_rng(1).random((6, *size_hw)) < np.reshape([0, 1, 0.5, 0.999, 0.001, 0.7], (6, 1, 1))
    pixels[5, :2] = pixels[5, :, :1] = False
    expected = coco.encode(np.asfortranarray(pixels.transpose(1, 2, 0), np.uint8))
    masks = Masks.from_pixels(pixels)
    assert masks.run_lengths() == [one | {"counts": one["counts"].decode()} for one in expected]
    np.testing.assert_array_equal(Masks.from_run_lengths(expected, size_hw).pixels(), pixels)
    wider = masks.moved((1, 1), (2, 3), (size_hw[0] + 4, size_hw[1] + 2))
    np.testing.assert_array_equal(wider.pixels(), np.pad(pixels, [(0, 0), (3, 1), (2, 0)]))


def test_grids_are_enlarged_as_opencv_does_and_cut_to_their_boxes():
    logits = np.stack([cv2.resize(grid.astype(np.float32), (40, 30)) for grid in LOGITS])
    inside = np.zeros((3, 30, 40), bool)
    inside[0] = inside[1, 3:30, 5:20] = inside[2, 10:20, 10:31] = True
    clear = np.abs(logits) > 1e-3
    np.testing.assert_array_equal(SHAPES["grids"].pixels()[clear], ((logits > 0) & inside)[clear])


@pytest.mark.parametrize("seed", range(20))
def test_any_grids_give_the_run_lengths_of_their_pixels(seed):
    """Boxes may be empty, fill the picture or reach past their grids, and whole stretches of logits may be 0."""
    random, (height, width) = np.random.default_rng(seed), (23, 31)
    sizes, corners = random.integers(1, 7, (12, 2)), random.uniform(-9, 40, (12, 2, 2))
    grids = [random.integers(-2, 3, size, np.int8) * np.int8(random.integers(1, 60)) for size in sizes]
    starts = np.cumsum([0, *sizes.prod(axis=1)])[:-1]
    table = np.column_stack([starts, sizes, random.uniform(-3, 9, (12, 2)), random.uniform(0.3, 9, (12, 2))])
    crops = np.vstack([[0, 0, width, height], np.sort(corners, axis=1).reshape(12, 4)[1:]])
    masks = Masks((height, width), Grids(np.concatenate([one.ravel() for one in grids]), table, crops))
    expected = np.zeros((12, height, width), np.uint8)
    for mask, grid, (x, y, step_x, step_y), crop in zip(expected, grids, table[:, 3:], crops, strict=True):
        wide = np.array([np.interp((np.arange(width) + 0.5 - x) / step_x, range(len(one)), one) for one in grid])
        tall = np.array([np.interp((np.arange(height) + 0.5 - y) / step_y, range(len(one)), one) for one in wide.T])
        left, top, right, bottom = np.ceil(crop).clip(0).astype(int)
        mask[top:bottom, left:right] = tall.T[top:bottom, left:right] > 0
    np.testing.assert_array_equal(masks.pixels(), expected)
    written = [coco.encode(np.asfortranarray(mask))["counts"].decode() for mask in expected]
    assert [one["counts"] for one in masks.run_lengths()] == written


def test_the_overlap_of_oriented_boxes_equals_opencvs():
    boxes = np.random.default_rng(2).uniform([0, 0, 1, 1, -4], [30, 30, 40, 20, 4], (30, 5))
    rectangles = [((x, y), (width, height), np.degrees(angle)) for x, y, width, height, angle in boxes]
    areas = boxes[:, 2] * boxes[:, 3]
    shared = np.array(
        [[cv2.intersectConvexConvex(*map(cv2.boxPoints, (a, b)))[0] for b in rectangles[10:]] for a in rectangles[:10]]
    )
    expected = shared / (areas[:10, None] + areas[10:] - shared)
    np.testing.assert_allclose(polygon_iou(boxes[:10], boxes[10:]), expected, atol=1e-4)
    in_line = np.float32([[0, 0, 4, 2, 0], [2, 0, 2, 4, np.pi / 2], [4, 0, 4, 2, 0], [0, 0, 0, 0, 0]])
    np.testing.assert_allclose(polygon_iou(in_line[:1], in_line), [[1, 1 / 3, 0, 0]], atol=1e-6)


def test_similarity_counts_only_labelled_points():
    np.testing.assert_allclose(COCO_SIGMAS, Params("keypoints").kpt_oks_sigmas)
    wanted = np.float32([[[0, 0, 2], [5, 5, 1], [9, 9, 0]]])
    found = np.float32([[[0, 0, 1], [5, 7, 1], [90, 90, 1]]])
    assert similarity(found, wanted, np.array([50]), [0.1] * 3) == pytest.approx((1 + np.exp(-1)) / 2)
