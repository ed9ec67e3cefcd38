"""Tiles: against a stand-in that sees coloured rectangles exactly, and against the real server."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageDraw

from dalidet import InputError
from dalidet.builds.card import EdgeRule, Preprocessing
from dalidet.client import Detections
from dalidet.client.rpc.dispatcher import Outcome
from dalidet.client.seams import View, join
from dalidet.client.tiles import Tiler, advice_to_tile, tile_size_hw, windows_of
from dalidet.detections import Evaluation
from tests.support.samples import UNDECODABLE, boxes, encode, jpeg, npy, picture, png


@pytest.fixture(scope="module")
def card(detector):
    """Its canvas is 128 x 128."""
    return detector.card


class RectangleFinder:
    """A dispatcher whose model boxes each level of red, all as one class, unless it is tiny on the canvas."""

    def __init__(self, versions=("1",)):
        self.versions, self.requests = itertools.cycle(versions), 0

    def run(self, work):
        for tag, inputs in work:
            self.requests += 1
            red = np.asarray(Image.open(io.BytesIO(inputs["IMAGE"])))[..., 0]
            places = (np.nonzero(red == level) for level in np.unique(red[red > 0]))
            found = np.float32([[x.min(), y.min(), x.max() + 1, y.max() + 1] for y, x in places]).reshape(-1, 4)
            found = found[(found[:, 2:] - found[:, :2]).min(axis=1) * 128 / max(red.shape) >= 5]
            outputs = {"BOXES": found, "SCORES": np.full(len(found), 0.9), "CLASSES": np.zeros(len(found), np.int32)}
            outputs |= {"HEIGHT": found[:, 3] - found[:, 1], "COUNT": np.array([len(found)])}
            yield Outcome(tag, outputs, model_version=next(self.versions))


def rectangles(truth):
    image = Image.new("RGB", (700, 500))
    for level, (x1, y1, x2, y2) in enumerate(truth, 1):
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), fill=(level, 0, 0))
    return {"IMAGE": encode(image, "BMP")}


@pytest.mark.parametrize("shift", range(0, 96, 12))
def test_each_object_has_one_exact_box_wherever_the_seams_fall(card, shift):
    small = [[x, 5, x + 12, 17] for x in range(10, 580, 41)]  # which the whole picture does not show
    thin, large, neighbours = [20, 40, 520, 52], [30, 90, 330, 390], [[400, 100, 460, 170], [460, 100, 520, 170]]
    truth = [*(np.array([*small, thin, large, *neighbours]) + shift).tolist(), [685, 485, 700, 500]]
    [outcome] = Tiler(RectangleFinder(), card).run([("tag", rectangles(truth))])
    found = Detections.from_outputs(outcome.outputs, {})
    assert outcome.tag == "tag"
    assert sorted(found.boxes_xyxy.round(2).tolist()) == sorted(truth)
    assert found.scores.max() == pytest.approx(0.9)
    assert (found.scores > 0.5).all()
    np.testing.assert_allclose(found.columns["height"], found.boxes_xyxy[:, 3] - found.boxes_xyxy[:, 1], atol=0.01)


def test_a_fragment_that_a_better_view_does_not_confirm_loses_score():
    def view(window, *rows):
        table = np.float32(rows).reshape(-1, 6)
        return View(window, Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32)))

    left = view((0, 0, 100, 100), [85, 10, 100, 30, 0.9, 1], [10, 10, 30, 30, 0.8, 1], [78, 50, 90, 70, 0.8, 2])
    right = view((75, 0, 175, 100), [3, 50, 15, 70, 0.6, 2])
    found = join(view((0, 0, 10_000, 100)), [left, right])
    assert found.boxes_xyxy.tolist() == [[10, 10, 30, 30], [78, 50, 90, 70], [85, 10, 100, 30]]
    assert found.class_ids.tolist() == [1, 2, 1]
    np.testing.assert_allclose(found.scores, [0.8, (0.8 + 0.6) / 2, 0.9 * 0.5 / (0.5 + 1)], atol=1e-3)
    assert len(join(view((0, 0, 175, 100)), [view((0, 0, 100, 100))])) == 0


def test_a_joined_object_has_the_names_and_the_columns_of_its_best_view():
    def view(window, boxes, scores, tags):
        columns = {"tag": np.int64(tags), "pair": np.repeat(np.float32(tags), 2).reshape(-1, 2)}
        boxes, classes = np.float32(boxes).reshape(-1, 4), np.ones(len(tags), np.int32)
        return View(window, Detections(boxes, np.float32(scores), classes, {1: "cat"}, columns))

    # The left tile scores the first object higher, but sees only half of it.
    left = view((0, 0, 100, 100), [[85, 50, 100, 70], [10, 10, 30, 30]], [0.9, 0.3], [1, 2])
    right = view((75, 0, 175, 100), [[10, 50, 40, 70]], [0.8], [3])
    whole = view((0, 0, 10_000, 100), [], [], [])
    rows = [
        (row["box_xyxy"], row["class_name"], row["tag"], row["pair"]) for row in join(whole, [left, right]).to_dicts()
    ]
    assert rows == [([85, 50, 115, 70], "cat", 3, [3, 3]), ([10, 10, 30, 30], "cat", 2, [2, 2])]
    assert join(whole, []).columns["pair"].shape == (0, 2)


@pytest.mark.parametrize("size_hw", [(4320, 7680), (641, 1121), (1, 5000), (640, 640)])
def test_tiles_have_the_models_size_and_cover_the_picture_with_overlap(size_hw):
    windows = np.array(windows_of(size_hw, (640, 640)))
    for axis, side in enumerate(size_hw[::-1]):
        starts, ends = np.unique(windows[:, axis::2], axis=0).T
        assert (starts[0], ends[-1], set(ends - starts)) == (0, side, {min(side, 640)})
        assert (ends[:-1] - starts[1:] >= 160).all()


def test_the_scale_follows_the_models_own_resizing(card):
    by_edges = Preprocessing(resize="checkpoint", edges=EdgeRule(shortest=800, longest=1333))
    detr = card.model_copy(update={"preprocessing": by_edges})
    assert (tile_size_hw(card), tile_size_hw(detr)) == ((128, 128), (800, 800))
    assert advice_to_tile((2160, 3840), detr, Detections.empty()) is None
    assert "7680 x 4320 pixels is shrunk 6 times" in advice_to_tile((4320, 7680), detr, Detections.empty())


@pytest.mark.parametrize(
    ("size_hw", "is_page", "widths", "is_advised"),
    [
        ((3000, 4000), False, [], True),
        ((3000, 4000), False, [2000], True),
        ((4000, 3000), False, [], True),
        ((4000, 3000), False, [60, 2000], True),
        ((3200, 2400), False, [2000], False),  # a cropped scan
        ((3300, 2550), False, [], False),  # Letter and A4, scanned to a PNG
        ((2480, 3508), False, [60, 2000], False),
        ((3000, 4000), True, [], False),
        ((3000, 4000), True, [60, 2000], False),
        ((4967, 7022), True, [60, 90], True),  # symbols on a drawing
    ],
)
def test_tiles_are_advised_only_where_they_may_help(card, size_hw, is_page, widths, is_advised):
    boxes = np.float32([[10, 10, 10 + width, 60] for width in [*widths, 5]])
    found = Detections(boxes, np.float32([0.9] * len(widths) + [0.1]), np.zeros(len(boxes), np.int32))
    assert bool(advice_to_tile(size_hw, card, found, is_page=is_page)) == is_advised


def test_pictures_are_taken_one_at_a_time(card):
    finder, work = RectangleFinder(), ((number, rectangles([])) for number in itertools.count())
    assert next(Tiler(finder, card).run(work)).tag == 0
    assert (finder.requests, next(work)[0]) == (1 + 7 * 5, 1)


def test_tiles_of_two_versions_are_not_joined(card):
    [outcome] = Tiler(RectangleFinder(versions="12"), card).run([(0, rectangles([]))])
    assert "two versions of the model" in str(outcome.error)


def test_the_server_is_asked_for_upright_tiles_and_the_whole_pictures_targets(detector):
    exif, image, labels = Image.Exif(), picture(128, 224), npy(boxes(3, 128, 224))
    exif[274] = 6
    file = encode(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    [outcome] = detector._outcomes("evaluate", [(0, {"IMAGE": file, "LABELS": labels})], tile=True)
    windows = [(0, 0, 224, 128), (0, 0, 128, 128), (96, 0, 224, 128)]
    whole, *tiles = (View(window, detector.detect(encode(image.crop(window)))) for window in windows)
    answer, expected = Evaluation.from_outputs(outcome.outputs, {}), join(whole, tiles)
    assert len(answer.detections) > len(whole.found)
    np.testing.assert_allclose(answer.detections.boxes_xyxy, expected.boxes_xyxy, atol=0.01)
    np.testing.assert_allclose(answer.targets, boxes(3, 128, 224), atol=1e-3)
    np.testing.assert_allclose(detector.detect(image, tile=True).scores, expected.scores, atol=1e-4)


def test_a_small_picture_is_not_cut_and_a_bad_one_fails_as_without_tiles(detector):
    images = [png(150, 160), b"", b"oops", jpeg(300, 300)[:3000], png(300, 300)[:3000], UNDECODABLE, 7]
    (small, *errors), (plain, *expected) = (detector.detect_many(images, tile=tile) for tile in (True, False))
    np.testing.assert_allclose(small.boxes_xyxy, plain.boxes_xyxy, atol=0.01)
    assert {type(error) for error in errors} == {InputError}
    assert [str(error).split(": ")[:2] for error in errors] == [str(error).split(": ")[:2] for error in expected]
