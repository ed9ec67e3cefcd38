"""Thresholds, kinds of mistake and confusions, against pycocotools' matching and hotcoco's own reports."""

import contextlib
import io
import json

import hotcoco
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.stats import binomtest

from dalidet.client import Detections, merge
from dalidet.client.metrics.mistakes import analyse_errors
from dalidet.client.metrics.operating import Goal, choose_thresholds
from dalidet.client.metrics.summary import summarise
from dalidet.client.metrics.tables import tabulate
from dalidet.client.runs.records import Record
from tests.support.programs.safe_thresholds import simulate
from tests.support.samples import jpeg
from tests.support.servers import dalidet
from tests.support.simulated import detected, run_of, scenes, write_replay

NAMES = {number: f"class {number}" for number in range(12)}
IMAGES = 120


def simulated(seed, images=IMAGES):
    random = np.random.default_rng(seed)
    return detected(random, scenes(random, images, len(NAMES)), len(NAMES))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_replay(tmp_path_factory.mktemp("simulated"), run_of(simulated(0), NAMES))


@pytest.fixture(scope="module")
def judged(folder):
    """By pycocotools: each counted detection's class, score and whether it is right; and each object's class."""
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO(folder / "ground_truth.json")
        evaluator = COCOeval(labels, labels.loadRes(str(folder / "detections.json")), "bbox")
        evaluator.params.iouThrs, evaluator.params.areaRng = np.array([0.5]), [[0, 1e10]]
        evaluator.evaluate()
    rows = [
        (entry["category_id"], score, partner > 0)
        for entry in filter(None, evaluator.evalImgs)
        for score, partner, ignored in zip(entry["dtScores"], entry["dtMatches"][0], entry["dtIgnore"][0], strict=True)
        if not ignored
    ]
    return np.array(rows), np.array([one["category_id"] for one in labels.anns.values() if not one["iscrowd"]])


def rates(judged, least, number=None):
    """Precision, recall, F1 and false boxes an image. `least` is one threshold, or one for each class."""
    rows, objects = judged
    if number is not None:
        rows, objects = rows[rows[:, 0] == number], objects[objects == number]
    right = rows[rows[:, 1] >= np.broadcast_to(least, len(NAMES))[rows[:, 0].astype(int)], 2]
    precision, recall = right.mean(), right.sum() / len(objects)
    return precision, recall, 2 * right.sum() / (len(right) + len(objects)), (1 - right).sum() / IMAGES


def figures(point):
    return pytest.approx((point["precision"], point["recall"], point["f1"], point["false_per_image"]))


@pytest.mark.parametrize("goal", [{}, {"target_precision": 0.8}, {"target_recall": 0.5}], ids=str)
def test_every_threshold_is_the_one_that_trying_all_of_them_finds(folder, judged, tmp_path, goal):
    chosen = merge([folder], tmp_path, **goal)["thresholds"]
    assert len(chosen["curve"]) == 19
    for level in chosen["curve"]:
        assert rates(judged, level["min_score"]) == figures(level)
    for choice in (chosen["overall"], *chosen["per_class"]):
        number = choice.get("id")
        scores = np.unique([score for one, score, _ in judged[0] if number in (None, one)])[::-1]
        tried = [rates(judged, score, number) for score in scores]
        expected = {"best_f1": max(tried, key=lambda one: one[2]), "target": None}
        if "target_precision" in goal:
            expected["target"] = max((one for one in tried if one[0] >= 0.8), key=lambda one: one[1], default=None)
        if "target_recall" in goal:
            expected["target"] = next((one for one in tried if one[1] >= 0.5), None)
        for name, values in expected.items():
            assert values == (choice[name] and figures(choice[name]))
            assert values == (choice[name] and rates(judged, choice[name]["min_score"], number))

    file = json.loads((tmp_path / "thresholds.json").read_text())
    by_class = [file["classes"].get(name, file["min_score"]) for name in NAMES.values()]
    assert rates(judged, by_class) == figures(chosen["shipped"])
    assert file["min_score"] == chosen["overall"]["safe" if goal else "best_f1"]["min_score"]
    few = {by_class[one["id"]] for one in chosen["per_class"] if one["objects"] < 30}
    assert len(few) == 1
    points = {one["id"]: one["safe" if goal else "best_f1"] for one in chosen["per_class"] if one["objects"] >= 30}
    own = {number: point["min_score"] for number, point in points.items() if point}
    assert {number: by_class[number] for number in own} == own != {}
    for name, share in goal.items():
        measure = name.removeprefix("target_")
        assert chosen["shipped"][measure] >= share
        assert chosen["overall"]["target"][f"{measure}_interval"][0] < share
        assert chosen["overall"]["safe"][f"{measure}_interval"][0] >= share


def test_a_class_is_held_stricter_where_its_own_safe_threshold_would_make_the_whole_miss():
    kinds = [(0, 0.9, True, 200), (0, 0.5, False, 40), (0, 0.45, True, 20), (1, 0.95, True, 5), (1, 0.95, False, 40)]
    records = []
    for number, score, is_right, images in kinds:
        box = np.float32([[0, 0, 10, 10, number]])
        found = Detections(box[:, :4], np.float32([score]), np.int32([number]))
        records += [Record((0, 0), "", 0, {}, box if is_right else box[:0], found)] * images
    tables = tabulate(records, NAMES, None)
    chosen = choose_thresholds(tables, analyse_errors(tables), Goal(precision=0.75))
    assert chosen.per_class[0].safe.min_score < 0.5 < chosen.per_class[0].shipped  # with it, 225 of 305 are right
    assert chosen.shipped.precision == 205 / 245


def test_an_interval_is_wilsons_for_lone_objects_and_wider_for_those_that_fare_alike():
    def recall_interval(objects, images):
        boxes = np.float32([[20 * index, 0, 20 * index + 10, 10, 0] for index in range(objects)])
        found = Detections(boxes[:, :4], np.full(objects, 0.9), np.zeros(objects, int))
        records = [Record((0, 0), "", 0, {}, boxes, found.above(0 if image % 4 else 1)) for image in range(images)]
        tables = tabulate(records, NAMES, None)
        return choose_thresholds(tables, analyse_errors(tables), Goal()).overall.best_f1.recall_interval

    wilson = binomtest(30, 40).proportion_ci(method="wilson")
    assert recall_interval(1, 40) == pytest.approx(wilson, abs=0.003)
    assert recall_interval(10, 40) == pytest.approx(wilson, abs=0.003)  # ten that are found together are worth one


@pytest.mark.slow
@pytest.mark.parametrize("goal", [Goal(precision=0.75), Goal(recall=0.5)], ids=str)
def test_the_written_thresholds_hold_on_other_images(goal):
    written, missed, missed_in_a_class, target_missed = simulate(goal, 120, trials=100)
    assert target_missed > 0.2  # the target alone is a toss-up
    assert max(missed, missed_in_a_class) <= 0.05
    assert written > 0.5


def test_confusions_and_kinds_of_mistake_are_hotcocos(folder):
    mistakes = json.loads((folder / "metrics.json").read_text())["mistakes"]
    labels = hotcoco.COCO(str(folder / "ground_truth.json"))
    confident = [
        one for one in json.loads((folder / "detections.json").read_text()) if one["score"] >= mistakes["min_score"]
    ]
    evaluator = hotcoco.COCOeval(labels, labels.load_res(confident), "bbox")
    table = evaluator.confusion_matrix(max_det=1000)
    names, matrix = table["cat_names"], table["matrix"][:-1, :-1]
    expected = {
        (names[row], names[column]): matrix[row, column] for row, column in np.argwhere(matrix) if row != column
    }
    assert {(one["labelled"], one["detected"]): one["count"] for one in mistakes["confusions"]} == expected
    assert mistakes["confusions"][0]["count"] == max(expected.values()) > 5

    evaluator.evaluate()
    kinds = {
        "wrong_class": "Cls",
        "poor_box": "Loc",
        "wrong_class_and_box": "Both",
        "duplicate": "Dupe",
        "background": "Bkg",
    }
    counts = evaluator.tide_errors()["counts"]
    assert [mistakes["counts"][kind] for kind in kinds] == [counts[short] for short in kinds.values()]
    assert all(counts.values())


def test_each_kind_costs_what_mending_it_gains():
    """Four cats in a row, and a dog. The detector finds the first cat and the dog, and makes each mistake once."""
    targets = np.float32([[100 * index, 0, 100 * index + 50, 50, index == 4] for index in range(5)])
    guesses = [  # left, width, class; best first
        (600, 50, 0),  # background
        (0, 50, 0),  # right
        (2, 50, 0),  # duplicate
        (100, 50, 1),  # the second cat, as a dog
        (200, 15, 0),  # the third, with a poor box
        (400, 50, 1),  # right
    ]
    boxes = np.float32([[left, 0, left + width, 50] for left, width, _ in guesses])
    found = Detections(boxes, np.linspace(0.9, 0.6, 6), np.int32([one[2] for one in guesses]))
    metrics = summarise(run_of([Record((0, 0), "a", 0, {}, targets, found)], {0: "cat", 1: "dog"})).metrics
    # Of the 101 levels of recall, 26 reach a quarter, 34 a third and 51 a half.
    cat, dog = 26 / 101 / 2, 1 / 2
    assert metrics.accuracy.ap50 == pytest.approx((cat + dog) / 2)
    gains = {"background": 26 / 101 - cat, "poor_box": 25 / 101 / 2, "missed": 34 / 101 / 2 - cat}
    gains |= {"wrong_class": 25 / 101 / 2 + 1 - dog, "duplicate": 0, "wrong_class_and_box": 0}
    assert metrics.mistakes.ap50_lost == pytest.approx({kind: gain / 2 for kind, gain in gains.items()})
    assert [one.box_xyxy for one in metrics.mistakes.possible_missing_labels] == [[600, 0, 650, 50]]


def test_a_target_out_of_reach_is_said_and_leaves_no_file(folder, tmp_path):
    assert dalidet("merge", folder, "--out", tmp_path).status == 0
    assert (tmp_path / "thresholds.json").exists()
    done = dalidet("merge", folder, "--out", tmp_path, "--target-recall", 1)
    assert (done.status, "no threshold reaches recall 1" in done.err) == (0, True)
    assert not (tmp_path / "thresholds.json").exists()
    overall = merge([folder], tmp_path, target_precision=0.99)["thresholds"]["overall"]
    done = dalidet("merge", folder, "--out", tmp_path, "--target-precision", 0.99)
    assert (overall["target"]["precision"], "no threshold can guarantee precision 0.99" in done.err) == (1, True)
    assert not (tmp_path / "thresholds.json").exists()
    for flags, cause in [
        (["--target-recall", 90], "90% is 0.9"),
        (["--target-recall", 1, "--target-precision", 1], "not both"),
    ]:
        done = dalidet("merge", folder, "--out", tmp_path, *flags)
        assert (done.status, cause in done.err) == (2, True)


def test_detect_and_predict_keep_what_the_replay_counted(server, detector, shards, tmp_path):
    url = ["--url", server.grpc_url]
    assert (
        "The best balance of precision and recall (F1"
        in dalidet("replay", shards, *url, "--out", tmp_path / "replay").out
    )
    chosen = json.loads((tmp_path / "replay/metrics.json").read_text())["thresholds"]
    file = tmp_path / "replay/thresholds.json"
    assert dalidet("predict", shards, *url, "--thresholds", file, "--out", tmp_path / "found").status == 0
    lines = [json.loads(line) for line in (tmp_path / "found/predictions.jsonl").read_text().splitlines()]
    counted = chosen["shipped"]["recall"] * chosen["overall"]["objects"] / chosen["shipped"]["precision"]
    assert sum(len(line["detections"]) for line in lines) == pytest.approx(counted, rel=0.02)  # batches round apart

    (tmp_path / "a.jpg").write_bytes(jpeg())
    found = detector.detect(jpeg())
    best, least = found.class_ids[0], float(found.scores[:2].mean())
    text = json.dumps({"min_score": 0, "classes": {detector.class_names[best]: least}}, indent=1)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    [answer] = json.loads(dalidet("detect", tmp_path / "a.jpg", *url, "--thresholds", file.parent, "--json").out)
    assert [one["class_id"] for one in answer["detections"]] == [best, *found.class_ids[found.class_ids != best]]


@pytest.mark.parametrize(
    ("text", "flags", "status", "words"),
    [
        ('{"min_score": 0.5, "classes": {"unicorn": 0.2}}', [], 2, "the class unicorn, which the served model lacks"),
        ('{"min_score": 50}', [], 2, "min_score: Input should be less than or equal to 1"),
        ('{"min_score": 0.5, "clases": {}}', [], 2, "clases: Extra inputs"),
        ('{"min_score": 0.5, "classes": {"1": 0.2, "1": 0.3}}', [], 2, "1 is given twice"),
        ('{"min_score": 0.5,}', [], 2, "is not valid JSON"),
        ('{"version": 2}', [], 2, "newer format 2"),
        ('{"min_score": 0.5}', ["--min-score", 0.1], 2, "not both"),
        ('{"min_score": 0.5, "model": "older", "weights_sha256": "0"}', [], 0, "chosen for other weights (older)"),
    ],
)
def test_a_file_that_does_not_fit_is_named(server, tmp_path, text, flags, status, words):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    (tmp_path / "a.json").write_text(text)
    done = dalidet("detect", tmp_path / "a.jpg", "--url", server.grpc_url, "--thresholds", tmp_path / "a.json", *flags)
    assert (done.status, words in done.err) == (status, True), done.err
