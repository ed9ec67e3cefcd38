"""Twin categories, crowded images and federated labels, scored again by pycocotools."""

import contextlib
import io
import json

import numpy as np
import onnx
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dalidet.client import merge, replay, verify
from dalidet.client.metrics.caveats import limit_warnings, twin_warnings
from dalidet.client.metrics.mistakes import analyse_errors
from dalidet.client.metrics.scoring import score, score_at
from dalidet.client.metrics.tables import tabulate
from dalidet.client.metrics.verdicts.bootstrap import resampled_ap
from dalidet.client.runs.records import Record
from dalidet.data.shards.shard import write_shard
from dalidet.detections import Detections
from dalidet.pipelines import Recipe, build_repository
from tests.support.samples import npy, png, write_tar
from tests.support.servers import dalidet, started

GRID = np.array([[4 * x, 4 * y, 4 * x + 4, 4 * y + 4] for y in range(10) for x in range(15)], np.float32)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Of a model that finds a brick in each of the 150 cells of `GRID`, whatever it is shown."""
    folder = tmp_path_factory.mktemp("bricks")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        bricks (float[1, 3, 48, 64] images) => (float[1, 150, 6] output0) {
            mean = ReduceMean <keepdims = 0> (images)
            nothing = Sub (mean, mean)
            output0 = Add (rows, nothing)
        }""")
    rows = np.column_stack([GRID, np.linspace(0.99, 0.6, 150), np.zeros(150)]).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(rows[None], "rows"))
    onnx.helper.set_model_props(model, {"names": "{0: 'brick'}", "imgsz": "[48, 64]", "end2end": "True"})
    onnx.save(model, folder / "bricks.onnx")
    recipe = Recipe(model=str(folder / "bricks.onnx"), max_detections=300, device="cpu", onnx={"probe": False})
    with started(build_repository(recipe, folder / "repository")) as server:
        yield server.grpc_url


def packed(path, categories, *samples):
    """Each sample is the category of each of the first cells, and more notes."""
    members = [
        {
            "png": png(48, 64),
            "label.npy": npy(np.column_stack([GRID[: len(classes)], classes])),
            "json": json.dumps({"dalidet": 1, "image_id": number} | notes).encode(),
        }
        for number, (classes, notes) in enumerate(samples, 1)
    ]
    write_shard(path, categories, ((str(number), one) for number, one in enumerate(members)))
    return path


class Federated(COCOeval):
    """LVIS's two rules on top of pycocotools."""

    def _prepare(self):
        super()._prepare()
        for image, category in list(self._dts):
            if not self._gts[image, category] and category not in self.cocoGt.imgs[image]["neg_category_ids"]:
                self._dts[image, category] = []

    def evaluateImg(self, image, category, *others):
        entry = super().evaluateImg(image, category, *others)
        if entry and category in self.cocoGt.imgs[image]["not_exhaustive_category_ids"]:
            entry["dtIgnore"] |= entry["dtMatches"] == 0
        return entry


def reference_ap(truth, detections, most, kind=COCOeval):
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO()
        labels.dataset = {"info": {}} | truth
        labels.createIndex()
        evaluator = kind(labels, labels.loadRes(detections), "bbox")
        evaluator.params.maxDets, evaluator.params.areaRng = [most], [[0, 1e10]]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"]
    return precision[precision >= 0].mean()


def files_in(out):
    return [json.loads((out / name).read_text()) for name in ("ground_truth.json", "detections.json")]


def record(labelled, detected, notes=None, boxes=GRID, guesses=GRID, scores=None):
    scores = np.full(len(detected), 0.9) if scores is None else scores
    found = Detections(guesses[: len(detected)], scores, np.array(detected, np.int32))
    return Record((0, 0), "k", 0, notes or {}, np.column_stack([boxes[: len(labelled)], labelled]), found)


TWINS = {0: "brick", 1: "brick"}


@pytest.mark.parametrize(
    ("model", "detected", "data", "labelled", "scored", "said"),
    [
        ({0: "brick"}, [0], TWINS, [1], [1], None),
        ({0: "brick"}, [0], TWINS, [0], [0], None),
        ({0: "cat", 1: "brick"}, [1], TWINS, [0], [0], None),
        ({0: "brick"}, [0], {0: "brick", 1: "Brick"}, [1], [1], None),
        ({0: "couch"}, [0], {3: "Sofa", 4: "Couch"}, [3], [3], None),
        (TWINS, [1], TWINS, [1], [1], None),
        (TWINS, [1], TWINS, [0], [0], None),
        (TWINS, [0], TWINS, [1], [1], None),
        (TWINS, [0, 1], {7: "brick"}, [7, 7], [7], None),
        (TWINS, [0, 1], None, [0, 1], [0, 1], None),
        ({0: "A", 1: "a"}, [0, 1], {5: "a", 6: "A"}, [6, 5], [5, 6], None),
        ({0: "brick"}, [0, 0], TWINS, [0, 1], [0], "scored as one, under id 0"),
        ({0: "tv"}, [0, 0], {1: "TV", 2: "tv"}, [1, 2], [2], "scored as one, under id 2"),
        (TWINS, [0, 1], {1: "brick", 2: "brick"}, [1, 2], [1], "scored as one, under id 1"),
        (TWINS, [0, 1], TWINS, [0, 1], [0, 1], "scored apart"),
    ],
)
def test_a_perfect_model_scores_1_among_twins(model, detected, data, labelled, scored, said):
    tables = tabulate([record(labelled, detected)], model, data)
    scores = score(tables)
    assert (scores.accuracy.ap, [entry.id for entry in scores.per_class]) == (pytest.approx(1), scored)
    assert [said in warning for warning in twin_warnings(tables)] == ([True] if said else [])


def test_classes_that_the_model_tells_apart_are_not_merged_in_its_favour():
    assert score(tabulate([record([0, 1], [1, 0])], TWINS, TWINS)).accuracy.ap == 0
    letters = {0: "A", 1: "a"}
    assert score(tabulate([record([1], [0])], letters, letters)).accuracy.ap == 0


def test_twins_in_shards_and_in_a_numbering(url, tmp_path):
    shard = packed(tmp_path / "a.tar", TWINS, ([1] * 20, {}), ([1] * 20, {}))
    metrics = replay(shard, tmp_path / "packed", url=url)
    assert (metrics["ap"], metrics["warnings"], metrics["rules"]) == (pytest.approx(1), [], "coco")
    (tmp_path / "names.txt").write_text("brick\nbrick\n")
    bare = write_tar(tmp_path / "b.tar", {"a.png": png(48, 64), "a.npy": npy([[*GRID[0], 1], [*GRID[1], 0]])})
    metrics = replay(bare, tmp_path / "bare", url=url, classes=tmp_path / "names.txt")
    assert (metrics["ap"], reference_ap(*files_in(tmp_path / "bare"), 100)) == pytest.approx((1, 1))
    assert "0 (brick) and 1 (brick) share a name" in metrics["warnings"][0]


def test_advice_is_never_a_flag_that_was_given_or_cannot_help(url, tmp_path):
    (tmp_path / "names.txt").write_text("tile\n")
    bare = write_tar(tmp_path / "b.tar", {"a.png": png(48, 64), "a.npy": npy([[*GRID[0], 0]])})
    replay(bare, tmp_path / "part", url=url, classes=tmp_path / "names.txt")
    [warning] = merge([tmp_path / "part"], tmp_path / "merged")["warnings"]
    assert ("the model lacks" in warning, "--classes" in warning) == (True, False)
    tiny = {"png": png(48, 64), "label.npy": npy([[0.1, 0.1, 0.5, 0.5, 0]]), "json": b'{"dalidet": 1}'}
    write_shard(tmp_path / "a.tar", TWINS, [("a", tiny)])
    done = dalidet("replay", tmp_path / "a.tar", "--url", url, "--out", tmp_path / "out")
    assert ("look normalised" in done.err, "label_format" in done.err) == (True, False)


def test_a_crowded_image_is_scored_at_100_and_at_the_builds_limit(url, tmp_path):
    done = dalidet("replay", packed(tmp_path / "a.tar", {1: "brick"}, ([1] * 150, {})), "--url", url, "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["ap"] == pytest.approx(reference_ap(*files_in(tmp_path), 100)) == pytest.approx(67 / 101)
    full = metrics["at_max_detections"]
    assert (full["max_detections"], full["ap"], full["ar"], metrics["ar100"]) == pytest.approx((300, 1, 1, 2 / 3))
    [warning] = metrics["warnings"]
    assert "only the best 100 detections of a class in an image, and one has 150" in warning
    for text in (done.out, (tmp_path / "report.html").read_text()):
        assert "all 300 detections that the build allows, the boxes score AP 100.00" in text


def test_a_build_that_gives_fewer_detections_than_an_image_has_objects_is_named():
    tables = tabulate([record([0, 1] * 75, [0, 1] * 50), record([0], [0])], {0: "a", 1: "b"}, None)
    [warning] = limit_warnings(tables, score(tables).accuracy, None, 100)
    assert "at most 100 detections an image, and 1 of the images hold more objects, up to 150" in warning


def random_records(federated):
    """Up to 400 detections an image, mostly of one class. Class 3 is in no label."""
    random, records = np.random.default_rng(0), []
    for count in (130, 0, 3, 8, 20, 5):
        labelled = random.choice(3, count, p=[0.9, 0.05, 0.05])
        chosen = random.integers(0, 150, 400 if count > 100 else 30) % (count + 4)
        detected = np.where(random.random(len(chosen)) < 0.2, 2, np.append(labelled, [0, 1, 2, 3])[chosen])
        guesses = GRID[chosen] + random.integers(0, 8, (len(chosen), 4)) / 8
        notes = {
            "neg_category_ids": [one for one in range(4) if one not in labelled and random.random() < 0.5],
            "not_exhaustive_category_ids": [one for one in range(4) if one in labelled and random.random() < 0.5],
        }
        scores = np.sort(random.random(len(chosen)))[::-1]
        records.append(record(labelled, detected, notes if federated else {}, guesses=guesses, scores=scores))
    return records


def as_coco(records, most_in_an_image=None):
    def rows(boxes, classes, image):
        for (x1, y1, x2, y2), one in zip(boxes.tolist(), classes.tolist(), strict=True):
            yield {"image_id": image, "category_id": int(one), "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 16}

    labels, detections = [], []
    for image, one in enumerate(records, 1):
        labels += rows(one.targets[:, :4], one.targets[:, 4], image)
        found = zip(
            rows(one.detections.boxes_xyxy, one.detections.class_ids, image), one.detections.scores, strict=True
        )
        detections += [row | {"score": value} for row, value in found][:most_in_an_image]
    truth = {
        "images": [{"id": image} | one.notes for image, one in enumerate(records, 1)],
        "categories": [{"id": number} for number in range(4)],
        "annotations": [row | {"id": number, "iscrowd": 0} for number, row in enumerate(labels, 1)],
    }
    return truth, detections


@pytest.mark.parametrize("federated", [False, True], ids=["COCO", "LVIS"])
def test_both_limits_and_a_resample_score_as_the_reference_does(federated):
    def expected(records, most):
        return reference_ap(*as_coco(records, most if federated else None), most, Federated if federated else COCOeval)

    records, limit = random_records(federated), 300 if federated else 100
    tables = tabulate(records, dict(enumerate("abcd")), None)
    usual = score(tables).accuracy
    full = score_at(tables, 400, usual)
    assert (usual.ap, full.ap) == pytest.approx((expected(records, limit), expected(records, 400)), abs=1e-9)
    assert abs(usual.ap - full.ap) > 1e-4
    weights = np.array([[1, 0, 2, 0, 3, 1]], np.int32)
    drawn = [records[index] for index in np.repeat(range(6), weights[0])]
    assert resampled_ap(tables, weights)[0] == pytest.approx(expected(drawn, limit), abs=1e-9)


def lists(absent=(), partial=()):
    return {"neg_category_ids": list(absent), "not_exhaustive_category_ids": list(partial)}


def test_only_a_checked_class_makes_a_false_detection():
    records = [record([], [0], lists()), record([0], [0, 0], lists(partial=[0])), record([], [0], lists([0]))]
    records += [record([0], [0, 0], lists()), record([], [0])]
    tables = tabulate(records, {0: "a"}, None)
    assert np.bincount(tables.found.images[analyse_errors(tables).false]).tolist() == [0, 0, 1, 1, 1]


def test_federated_labels_in_replay_merge_and_verify(url, tmp_path):
    shard = packed(tmp_path / "a.tar", {1: "brick"}, ([], lists()), ([1] * 3, lists(partial=[1])), ([1] * 150, {}))
    for index in range(2):
        replay(shard, tmp_path / str(index), url=url, part=f"{index}/2")
    done = dalidet("merge", tmp_path / "0", tmp_path / "1", "--out", tmp_path / "out")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["ap"], metrics["rules"], metrics["warnings"]) == (pytest.approx(1), "lvis", [])
    assert reference_ap(*files_in(tmp_path / "out"), 300, Federated) == pytest.approx(1)
    assert reference_ap(*files_in(tmp_path / "out"), 300) < 0.6
    assert "LVIS's rules" in done.out
    verdict = verify(shard, tmp_path / "verified", url=url)
    assert (verdict["rules"], verdict["ap"]["served"], verdict["ap"]["reference"]) == ("lvis", *[pytest.approx(1)] * 2)
    assert "LVIS" in (tmp_path / "verified/report.html").read_text()


@pytest.mark.parametrize("federated", [False, True], ids=["COCO", "LVIS"])
def test_scoring_some_classes_and_cells_at_a_time_changes_nothing(federated, monkeypatch):
    tables = tabulate(random_records(federated), dict(enumerate("abcd")), None)
    whole, kinds = score(tables), analyse_errors(tables).kinds
    monkeypatch.setattr("dalidet.client.metrics.measures.Measure.at_once", 1)
    monkeypatch.setattr("dalidet.client.metrics.matching._CELLS_AT_ONCE", 2)
    assert (score(tables), analyse_errors(tables).kinds.tolist()) == (whole, kinds.tolist())
