"""What pictures and pages show of each task's shapes."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from dalidet.builds.card import Skeleton
from dalidet.client import Detections
from dalidet.client.report import figures
from dalidet.client.report.drawing import draw_on
from dalidet.client.report.figures import Figure, Gallery, Mark, Panel, pack
from dalidet.client.runs.thumbnails import Thumbnail
from dalidet.tasks.keypoints import Keypoints
from dalidet.tasks.masks import Masks
from dalidet.tasks.oriented import OrientedBoxes, hulls_of
from dalidet.tasks.outlines import as_one_ring, rings_of
from dalidet.tasks.run_lengths import Patch

GREY = 100


def drawn(boxes, shapes, skeleton=None):
    """Whether each pixel has changed, and the picture."""
    count = len(boxes)
    found = Detections(np.float32(boxes), np.full(count, 0.9), np.zeros(count, np.int32), {0: "thing"}, shapes=shapes)
    picture = np.asarray(draw_on(Image.new("RGB", (400, 300), (GREY,) * 3), found, skeleton))
    return (picture != GREY).any(axis=2), picture


def blobs(seed, size_hw=(60, 80)):
    return cv2.resize(np.random.default_rng(seed).random((7, 9)), size_hw[::-1], interpolation=cv2.INTER_CUBIC) > 0.5


@pytest.mark.parametrize("seed", range(10))
def test_outlines_give_the_mask_back_with_its_holes_and_parts(seed):
    def filled(ring):
        return coco.decode(coco.frPyObjects([(10 * ring).ravel().tolist()], 700, 900))[5::10, 5::10, 0] > 0

    for pixels in (blobs(seed), np.random.default_rng(seed).random((12, 9)) < 0.5):
        patch, mask = Patch(4, 7, pixels), np.zeros((70, 90), bool)
        mask[patch.region] = pixels
        np.testing.assert_array_equal(filled(as_one_ring(rings_of(patch, 0.01))), mask)
    patch = Patch(4, 7, blobs(seed))
    mask[patch.region] = patch.pixels
    coarse = as_one_ring(rings_of(patch, 0.5))
    assert (filled(coarse) != mask).sum() < 0.02 * mask.sum()
    assert len(coarse) < 0.75 * len(as_one_ring(rings_of(patch, 0.01)))
    assert rings_of(Patch(0, 0, np.zeros((0, 0), bool)), 1) == rings_of(Patch(0, 0, np.zeros((3, 3), bool)), 1) == []


def test_a_mask_is_tinted_and_outlined_and_has_no_box():
    y, x = np.indices((300, 400))
    changed, picture = drawn(
        [[100, 50, 300, 250]], Masks.from_pixels([np.abs(np.hypot(x - 200, y - 150) - 70) < 30] * np.ones((1, 1, 1)))
    )
    assert not changed[150, 200] and not changed[249, 100]  # the hole, and the box's corner
    assert 0 < np.abs(picture[150, 270] - [GREY] * 3).max() < 60  # the photo shows through
    assert (picture[150, 298:302] == [255, 102, 102]).all(axis=1).any()


def test_an_empty_mask_shows_its_box():
    assert drawn([[100, 50, 300, 250]], Masks.from_pixels(np.zeros((1, 300, 400))))[0][250, 100]


def test_a_skeleton_joins_the_points_that_are_seen():
    points = Keypoints(np.float32([[[120, 100, 0.9], [280, 100, 0.9], [280, 200, 0.2]]]))
    changed, picture = drawn([[100, 50, 300, 250]], points, Skeleton(points=3, edges=((0, 1), (1, 2))))
    assert changed[100, 200] and not changed[150, 280] and not changed[200, 280]
    assert (picture[100, 120].tolist(), picture[100, 280].tolist()) == ([255, 102, 102], [255] * 3)
    assert not drawn([[100, 50, 300, 250]], points)[0][100, 200]


def test_an_oriented_box_is_drawn_turned():
    box = np.float32([[200, 150, 200, 20, np.pi / 4]])
    changed, _ = drawn(hulls_of(box), OrientedBoxes(box))
    assert changed[219:223, 269:273].any() and not changed[200:, :200].any()


def test_captions_do_not_bury_a_crowd_of_small_shapes():
    boxes = np.float32([[x, y, 20, 8, 0.5] for x in range(30, 400, 40) for y in range(40, 300, 40)])
    assert drawn(hulls_of(boxes), OrientedBoxes(boxes))[0].mean() < 0.1


def test_a_pages_shapes_keep_to_their_bytes_and_the_first_marks_get_them(monkeypatch):
    monkeypatch.setattr(figures, "_SHAPE_BYTES", 20_000)
    Image.new("RGB", (8, 6)).save(file := io.BytesIO(), "JPEG")
    marks = [
        Mark("right", "thing", [0, 0, 80, 60], 0.5, shape=Masks.from_pixels(blobs(seed)[None])) for seed in range(50)
    ]
    shown = [Figure(str(number), [Panel(Thumbnail(60, 80, file.getvalue()), marks)]) for number in range(4)]
    panels = [figure["panels"][0] for figure in pack({"cases": Gallery("Cases", shown)})["figures"]]
    assert all(len(panel["marks"]) == 50 and 0 < len(panel["shapes"]) < 50 for panel in panels)
    assert sum(len(str(panel["shapes"])) for panel in panels) <= 20_100
