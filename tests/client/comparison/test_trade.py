"""`compare` weighs objects found against false boxes, at thresholds that can be compared."""

import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dalidet.client import compare
from tests.support.pages import chromium, opened
from tests.support.simulated import detected, only, run_of, scenes, write_replay

NAMES = {0: "person", 1: "car", 2: "dog"}
RANDOM = np.random.default_rng(0)
BASE = detected(RANDOM, scenes(RANDOM, 40, len(NAMES)), len(NAMES))


def trade_with(new, folder):
    base, new = (write_replay(folder / name, run_of(one, NAMES)) for name, one in (("base", BASE), ("new", new)))
    return compare(base, new, folder / "out")["trade"]


def by_pycocotools(folder):
    """The score at which each label is found, and the scores of the false boxes."""
    truth = COCO(folder / "ground_truth.json")
    scoring = COCOeval(truth, truth.loadRes(json.loads((folder / "detections.json").read_text())), "bbox")
    scoring.params.areaRng, scoring.params.iouThrs = scoring.params.areaRng[:1], np.array([0.5])
    scoring.evaluate()
    found, false = {}, []
    for cell in filter(None, scoring.evalImgs):
        for score, label, ignored in zip(cell["dtScores"], cell["dtMatches"][0], cell["dtIgnore"][0], strict=True):
            if not ignored:
                found.update({label: score}) if label else false.append(score)
    return found, np.array(false)


def test_the_counts_are_pycocotools(tmp_path):
    trade = trade_with(detected(np.random.default_rng(1), BASE, len(NAMES)), tmp_path)
    counted = {side: by_pycocotools(tmp_path / side) for side in ("base", "new")}

    def finds(side, tally):
        found, false = counted[side]
        labels = {label for label, score in found.items() if score >= tally["min_score"]}
        assert (tally["found"], tally["false_boxes"]) == (len(labels), (false >= tally["min_score"]).sum())
        return labels

    base, matched, as_many = (trade[key] for key in ("base", "new_at_equal_false_boxes", "new_at_equal_found"))
    before, after = finds("base", base), finds("new", matched)
    assert (trade["lost"], trade["gained"]) == (len(before - after), len(after - before))
    assert 0 <= base["false_boxes"] - matched["false_boxes"] <= 2  # scores tie
    assert 0 <= len(finds("new", as_many)) - base["found"] <= 2
    for side in counted:
        assert all(finds(side, one) for one in trade[f"{side}_curve"][1:])


def test_a_model_that_only_scores_lower_loses_nothing(tmp_path):
    halved = [replace(one, detections=replace(one.detections, scores=one.detections.scores / 2)) for one in BASE]
    trade = trade_with(halved, tmp_path)
    base, matched = trade["base"], trade["new_at_equal_false_boxes"]
    assert (trade["lost"], trade["gained"], matched["false_boxes"]) == (0, 0, base["false_boxes"])
    assert matched["min_score"] == pytest.approx(base["min_score"] / 2, abs=0.01)


@pytest.mark.parametrize("least", [0.7, 2], ids=["few boxes", "none"])
def test_a_model_that_cannot_match_the_base_is_said_not_to(least, tmp_path):
    trade = trade_with(only(BASE, lambda found: found.scores > least), tmp_path)
    assert (trade["new_at_equal_found"], trade["gained"]) == (None, 0)
    summary, counts = (tmp_path / "out/summary.md").read_text(), trade["new_at_equal_false_boxes"]["false_boxes"]
    assert f"With no more false boxes than the base ({counts} against {trade['base']['false_boxes']})" in summary
    assert "At no threshold does it find as many objects as the base." in summary


def test_the_page_draws_and_lists_the_counts(tmp_path):
    trade = trade_with(detected(np.random.default_rng(1), BASE, len(NAMES)), tmp_path)
    with chromium() as browser, opened(browser, tmp_path / "out/report.html", 360, 740) as page:
        rows = [
            [float(cell) for cell in row.locator("td").all_inner_texts()]
            for row in page.locator("#trade .changes tr").all()[1:]
        ]
        keys = ("base", "new_at_equal_false_boxes", "new_at_equal_found", "new_at_best_f1")
        assert rows == [pytest.approx(list(trade[key].values()), rel=1e-5) for key in keys]
        for side, line in zip(("base", "new"), page.locator("#trade polyline").all(), strict=True):
            places = np.array([point.split(",") for point in line.get_attribute("points").split()], float)
            counts = np.array([(one["false_boxes"], one["found"]) for one in trade[f"{side}_curve"]])
            assert [np.corrcoef(places[:, axis], counts[:, axis])[0, 1] for axis in (0, 1)] == pytest.approx(
                [1, -1], abs=1e-4
            )
