"""The scores of masks, keypoints and oriented boxes, against pycocotools, OpenCV and Ultralytics."""

import dataclasses
import json
import math

import cv2
import numpy as np
import pytest

from dalidet import InputError
from dalidet.client import Detections, compare, merge, pack
from dalidet.client.metrics.agreement import partners_in
from dalidet.client.metrics.measures import smallest_rectangles
from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.summary import summarise
from dalidet.client.metrics.tables import tabulate
from dalidet.client.metrics.verdicts.bootstrap import draw_weights, resampled_ap
from dalidet.client.metrics.verdicts.equality import have_equal_answers
from dalidet.client.metrics.verdicts.gates import Gates
from dalidet.client.report.pairs import ShownAnswer, pair_answers
from dalidet.client.runs.records import Error, Fault
from dalidet.data.shards.shapes import read_shapes
from tests.support.servers import dalidet
from tests.support.shaped import NAMES, answers_to, by_pycocotools, labelled_set, run_on
from tests.support.simulated import write_replay

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

KEYS = {"masks": "ap_mask", "keypoints": "ap_keypoints", "oriented": "ap_oriented"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shaped")


@pytest.fixture(scope="module")
def document(folder):
    return labelled_set(folder)


@pytest.fixture(scope="module")
def run_for(folder, document):
    def run(task, shards=folder / "shards", **options):
        return run_on(shards, answers_to(document, task, **options), task)

    return run


@pytest.fixture(scope="module")
def repacked(folder, document, tmp_path_factory):
    """Takes a function that gives each annotation's new form."""

    def packed(change):
        place = tmp_path_factory.mktemp("repacked")
        (place / "labels.json").write_text(
            json.dumps(document | {"annotations": [*map(change, document["annotations"])]})
        )
        return pack(place / "labels.json", place / "shards", images=folder)[0].parent

    return packed


def boxes_alone(one):
    return {key: value for key, value in one.items() if key not in ("obb", "segmentation", "keypoints")}


def polygon_overlap(found, labels):
    def pair(one, label):
        first, second = (((x, y), (w, h), math.degrees(turn)) for x, y, w, h, turn in (one["obb"], label["obb"]))
        corners = cv2.rotatedRectangleIntersection(first, second)[1]
        shared = 0 if corners is None else cv2.contourArea(cv2.convexHull(corners))
        return shared / (math.prod(first[1]) + (0 if label["iscrowd"] else math.prod(second[1]) - shared))

    return np.array([[pair(one, label) for label in labels] for one in found])


def ultralytics_overlap(found, labels):
    from ultralytics.utils.metrics import batch_probiou

    return batch_probiou(*(np.array([one["obb"] for one in some]) for some in (found, labels))).numpy()


REFERENCES = {
    "masks": {"kind": "segm"},
    "keypoints": {"kind": "keypoints"},
    "oriented": {"kind": "bbox", "overlap": polygon_overlap},
}


@pytest.mark.parametrize("task", KEYS)
def test_the_figures_are_pycocotools_on_our_files_and_on_the_original_labels(task, run_for, document, tmp_path):
    out = write_replay(tmp_path / "out", run_for(task))
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics.keys() & KEYS.values() == {KEYS[task]}
    assert (metrics["scored_by"], metrics["warnings"]) == (task, [])
    assert 0.1 < metrics[KEYS[task]] == metrics["task_accuracy"]["ap"] != metrics["ap"]
    for truth in (document, out / "ground_truth.json"):
        evaluator = by_pycocotools(truth, out / "detections.json", **REFERENCES[task])
        names = ["ap", "ap50", "ap75", *["ap_small"] * (task != "keypoints"), "ap_medium", "ap_large"]
        figures = [metrics["task_accuracy"][name] for name in names]
        assert [-1 if one is None else one for one in figures] == pytest.approx(evaluator.stats[: len(names)])
        assert metrics["ap"] == pytest.approx(by_pycocotools(truth, out / "detections.json", "bbox").stats[0])
    by_class = evaluator.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    assert [one["ap"] for one in metrics["per_class"]] == pytest.approx(by_class)

    least, right, false = metrics["mistakes"]["min_score"], 0, 0
    for cell in (one for one in evaluator.evalImgs if one and one["aRng"] == [0, 1e10]):
        counted = (np.array(cell["dtScores"]) >= least) & ~cell["dtIgnore"][0]
        right += (counted & (cell["dtMatches"][0] > 0)).sum()
        false += (counted & (cell["dtMatches"][0] == 0)).sum()
    assert metrics["thresholds"]["overall"]["best_f1"]["precision"] == pytest.approx(right / (right + false))
    assert sum(count for kind, count in metrics["mistakes"]["counts"].items() if kind != "missed") == false

    between = (metrics["ap"] + metrics[KEYS[task]]) / 2
    done = dalidet("merge", out, "--out", tmp_path / "merged", "--min-ap", between)
    assert done.status == (metrics[KEYS[task]] < between)
    assert f"AP {100 * metrics[KEYS[task]]:.2f}, at least" in done.out
    assert f"<dd>{100 * metrics[KEYS[task]]:.2f}</dd>" in (out / "report.html").read_text()
    for name in ("detections.json", "ground_truth.json"):
        assert (out / name).read_bytes() == (tmp_path / "merged" / name).read_bytes()
    if task == "oriented":
        expected = by_pycocotools(document, out / "detections.json", "bbox", overlap=ultralytics_overlap).stats[0]
        assert metrics["ap_oriented"] < metrics["task_accuracy"]["ap_probiou"] == pytest.approx(expected)
        assert f"By ProbIoU, which Ultralytics reports, the AP is {100 * expected:.2f}" in done.out


@pytest.mark.parametrize("sigmas", [None, [0.02, 0.05, 0.03]])
def test_a_custom_skeleton_takes_its_own_sigmas(sigmas, tmp_path):
    document = labelled_set(tmp_path, images=7, points=3, sigmas=sigmas)
    out = write_replay(tmp_path / "out", run_on(tmp_path / "shards", answers_to(document, "keypoints", 3), "keypoints"))
    expected = by_pycocotools(document, out / "detections.json", "keypoints", sigmas or [1 / 3] * 3).stats[0]
    assert json.loads((out / "metrics.json").read_text())["ap_keypoints"] == pytest.approx(expected)


@pytest.mark.parametrize("task", KEYS)
def test_a_resample_scores_as_its_images_do(task, run_for):
    records = run_for(task).records
    weights = draw_weights(len(records))[:3]
    for drawn, ap in zip(weights, resampled_ap(tabulate(records, NAMES, None), weights), strict=True):
        some = [records[index] for index in np.repeat(range(len(records)), drawn)]
        assert ap == pytest.approx(score(tabulate(some, NAMES, None)).accuracy.ap)


@pytest.mark.parametrize("task", KEYS)
def test_compare_fails_a_model_whose_boxes_are_the_same_and_whose_shapes_are_astray(task, run_for, tmp_path):
    base, same = (write_replay(tmp_path / name, run_for(task)) for name in ("base", "same"))
    astray = write_replay(tmp_path / "astray", run_for(task, astray=0.2))
    result = compare(base, same, tmp_path / "out")
    assert (result["outcome"], result["equal_answers"], result["scored_by"]) == ("passed", True, task)
    result = compare(base, astray, tmp_path / "out")
    before, after = (json.loads((one / "metrics.json").read_text()) for one in (base, astray))
    assert (result["outcome"], result["equal_answers"], before["ap"]) == ("failed", False, after["ap"])
    assert (result["ap_base"], result["ap_new"]) == (before[KEYS[task]], after[KEYS[task]])
    assert after["mistakes"]["ap50_lost"]["poor_box"] > before["mistakes"]["ap50_lost"]["poor_box"]
    assert after["mistakes"]["ap50_lost"]["background"] == 0  # every box is on an object


@pytest.mark.parametrize("task", KEYS)
def test_shards_without_shapes_score_boxes_and_pass_no_gate(task, run_for, repacked, tmp_path):
    run = run_for(task, repacked(boxes_alone))
    base, new = (write_replay(tmp_path / name, run) for name in ("base", "new"))
    metrics = merge([base], tmp_path / "merged", min_ap=0)
    assert (metrics[KEYS[task]], metrics["scored_by"], metrics["passed"]) == (None, "boxes", False)
    assert metrics["ap"] == pytest.approx(summarise(run_for(task)).metrics.accuracy.ap)
    assert "are not scored, so the figures are those of its boxes: the shards have no" in metrics["warnings"][0]
    assert len(json.loads((base / "detections.json").read_text())[0]) == 5
    result = compare(base, new, tmp_path / "out")
    assert (result["outcome"], "not scored in both" in result["reasons"][0]) == ("not settled", True)


def test_a_model_of_boxes_is_compared_by_boxes_and_is_no_successor_to_one_of_masks(run_for, repacked, tmp_path):
    boxes, masks = (write_replay(tmp_path / task, run_for(task)) for task in ("boxes", "masks"))
    done = dalidet("merge", boxes, "--out", tmp_path / "merged", "--min-ap", 0.1)
    assert (done.status, "keypoints, masks and oriented boxes are not scored" in done.out) == (0, True)
    result = compare(boxes, masks, tmp_path / "out")
    assert (result["outcome"], result["scored_by"], result["difference"]) == ("passed", "boxes", 0)
    assert "only the new model gives masks" in result["warnings"][-1]
    assert compare(masks, boxes, tmp_path / "out")["outcome"] == "not settled"
    older = write_replay(tmp_path / "older", run_for("boxes", repacked(boxes_alone)))
    assert compare(older, masks, tmp_path / "out")["passed"]


def test_an_object_with_only_a_box_is_scored_as_that_rectangle(run_for, repacked, document, tmp_path):
    def some_bare(one):
        return one | {"segmentation": []} if one["id"] % 3 == 0 else one

    def some_rectangles(one):
        x, y, width, height = one["bbox"]
        corners = [x, y, x + width, y, x + width, y + height, x, y + height]
        return one | {"segmentation": [corners]} if one["id"] % 3 == 0 else one

    out = write_replay(tmp_path / "bare", run_for("masks", repacked(some_bare)))
    metrics, count = json.loads((out / "metrics.json").read_text()), len(document["annotations"])
    truth = document | {"annotations": [*map(some_rectangles, document["annotations"])]}
    assert metrics["ap_mask"] == pytest.approx(by_pycocotools(truth, out / "detections.json", "segm").stats[0])
    assert metrics["warnings"][0].startswith(f"{count // 3} of the {count} labels have a box and no mask")
    with pytest.raises(InputError, match="replays of different data: the labels of"):
        compare(out, write_replay(tmp_path / "whole", run_for("masks")), tmp_path / "out")


def test_labels_that_do_not_fit_the_model_are_not_scored(run_for, repacked):
    metrics = summarise(run_for("keypoints", points=5), Gates(min_ap=0)).metrics
    assert (metrics.passed, metrics.task_accuracy) == (False, None)
    assert metrics.warnings[0].endswith("the model gives 5 points for an object, and the labels have 17")
    run, bare = run_for("masks"), run_for("masks", repacked(boxes_alone))
    metrics = summarise(dataclasses.replace(run, records=[*run.records[:20], *bare.records[20:]])).metrics
    assert (metrics.task_accuracy, "4 of the 24 samples have no masks" in metrics.warnings[0]) == (None, True)


@pytest.mark.parametrize("task", KEYS)
def test_failed_samples_count_as_missed_and_a_silent_model_scores_nothing(task, run_for, tmp_path):
    def changed(name, rows, **fields):
        records = [dataclasses.replace(one, **fields) if one.place[1] in rows else one for one in run.records]
        out = write_replay(tmp_path / name, dataclasses.replace(run, records=records))
        return json.loads((out / "metrics.json").read_text())[KEYS[task]]

    run, nothing = run_for(task), {"detections": Detections.empty()}
    failure = nothing | {"error": Error(Fault.SAMPLE, "it is cut")}
    assert changed("failed", range(7), **failure) == changed("empty", range(7), **nothing) < changed("whole", ())
    assert changed("unread", range(7), notes={}, **failure) > 0
    assert changed("silent", range(24), **nothing) == 0


@pytest.mark.parametrize("task", KEYS)
def test_two_predictions_agree_only_where_their_shapes_do(task, document):
    def as_read(**options):
        return Detections.from_dicts(max(answers_to(document, task, **options), key=len).to_dicts())

    found, astray = as_read(), as_read(astray=5)
    assert partners_in(as_read(), found, by_shapes=True).tolist() == list(range(len(found)))
    assert (partners_in(astray, found).min(), partners_in(astray, found, by_shapes=True).max()) == (0, -1)


@pytest.mark.parametrize(("width", "is_equal"), [(0, True), (40, False)])
def test_other_keypoints_make_another_answer_unless_the_box_is_flat(width, is_equal, run_for):
    def with_one_box(astray):
        record = max(run_for("keypoints", astray=astray).records, key=lambda one: len(one.detections))
        found = dataclasses.replace(record.detections[:1], boxes_xyxy=np.float32([[0, 5, width, 40]]))
        return dataclasses.replace(record, detections=found)

    first, second = with_one_box(astray=0), with_one_box(astray=5)
    assert have_equal_answers(*(tabulate([one], NAMES, None) for one in (first, second)), 100) == is_equal
    pairing = pair_answers(*(ShownAnswer("", one.detections, ["a"]) for one in (first, second)), by_shapes=True)
    assert (pairing.unmatched, pairing.shapes_apart) == (0 if is_equal else 2, 0)


def test_the_rectangle_around_four_corners_is_as_small_as_opencvs():
    corners = np.random.default_rng(0).uniform(0, 100, (200, 4, 2)).astype(np.float32)
    expected = [math.prod(cv2.minAreaRect(one)[1]) for one in corners]
    np.testing.assert_allclose(smallest_rectangles(corners.astype(float))[:, 2:4].prod(axis=1), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "text",
    ["{", '{"task": "masks", "shapes": [], "areas": []}', '{"task": "masks", "shapes": [[[1, 2]]], "areas": [1]}'],
)
def test_a_damaged_member_is_named(text):
    with pytest.raises(InputError, match=r"a\.masks\.json is damaged"):
        read_shapes(text.encode(), "a", "masks", 1)
