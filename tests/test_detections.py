"""`Detections`: every column follows its row."""

import json

import numpy as np
import pandas as pd
import pytest
import supervision as sv

from dalidet import InputError
from dalidet.client import Detections

NAMES = {1: "person", 3: "car", 7: "train"}
FOUND = Detections(
    np.float32([[0, 0, 10, 10], [5, 5, 20, 30], [1.234, 2, 3, 4], [7, 7, 9, 9]]),
    np.float32([0.9, 0.7, 0.55, 0.2]),
    np.int32([3, 1, 3, 1]),
    NAMES,
    {"row": np.arange(4), "tip": np.float32([[0, 1], [2, 3], [4, 5], [6, np.nan]])},
)


def assert_rows(found, rows):
    assert found.columns["row"].tolist() == rows
    assert found.class_names == NAMES
    assert found.to_dicts() == [FOUND.to_dicts()[row] for row in rows]


@pytest.mark.parametrize(
    ("index", "rows"),
    [(FOUND.class_ids == 3, [0, 2]), ([3, 0], [3, 0]), (slice(1, 3), [1, 2]), (-1, [3]), (np.int64(1), [1]), ([], [])],
)
def test_indexing(index, rows):
    assert_rows(FOUND[index], rows)


def test_iterating_and_concatenating():
    assert [(one.class_name, one.columns["row"]) for one in FOUND] == [
        ("car", 0),
        ("person", 1),
        ("car", 2),
        ("person", 3),
    ]
    assert_rows(Detections.concatenate([FOUND[2:], FOUND[:0], FOUND[0]]), [2, 3, 0])


@pytest.mark.parametrize(
    ("least", "rows"), [(0.7, [0, 1]), (0, [0, 1, 2, 3]), ({"car": 0.6, 1: 0.1}, [0, 1, 3]), ({"person": 0.8}, [0, 2])]
)
def test_above_a_score_or_a_mapping(least, rows):
    assert_rows(FOUND.above(least), rows)


def test_above_a_thresholds_file(tmp_path):
    (tmp_path / "thresholds.json").write_text('{"min_score": 0.1, "classes": {"car": 0.6, "train": 0.9}}')
    for given in (tmp_path, tmp_path / "thresholds.json", str(tmp_path / "thresholds.json")):
        assert_rows(FOUND.above(given), [0, 1, 3])


@pytest.mark.parametrize("unknown", ["cars", 2])
def test_a_threshold_for_an_unknown_class_is_refused(unknown):
    with pytest.raises(InputError, match=f"the class {unknown}, which"):
        FOUND.above({unknown: 0.5})


def test_rows_are_strict_json_and_a_table():
    rows = json.loads(json.dumps(FOUND.to_dicts(), allow_nan=False))
    assert rows[2] == {
        "class_id": 3,
        "class_name": "car",
        "score": 0.55,
        "box_xyxy": [1.23, 2, 3, 4],
        "row": 2,
        "tip": [4, 5],
    }
    assert rows[3]["tip"] == [6, None]
    assert pd.DataFrame(rows).groupby("class_name")["score"].max().to_dict() == {"car": 0.9, "person": 0.7}
    assert Detections.from_dicts(rows).to_dicts() == rows


@pytest.mark.parametrize("rows", [[0, 1, 2], []])
def test_to_supervision(rows):
    expected = sv.Detections(FOUND.boxes_xyxy, confidence=FOUND.scores, class_id=FOUND.class_ids)
    expected.data = {"class_name": np.array(["car", "person"] * 2), **FOUND.columns}
    assert FOUND[rows].to_supervision() == expected[rows]


@pytest.mark.parametrize(
    ("columns", "cause"), [({"depth": np.zeros(3)}, "a row for each of 4"), ({"score": np.zeros(4)}, "called score")]
)
def test_a_column_that_does_not_fit_is_refused(columns, cause):
    with pytest.raises(ValueError, match=cause):
        Detections(FOUND.boxes_xyxy, FOUND.scores, FOUND.class_ids, NAMES, columns)
