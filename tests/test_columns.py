"""A model's further columns follow their boxes to the ensembles' outputs, and the card that records them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dalidet import InputError
from dalidet.admit.labels import encode_npy
from dalidet.builds.card import CARD_VERSION, Card
from dalidet.builds.inventory import cards_in
from dalidet.client.metrics.summary import Metrics
from dalidet.pipelines import Recipe, build_repository
from tests.support.data.large_videos import SERVED, write_large_video
from tests.support.models.columns import COLUMNS, assert_columns_follow, build_with_columns, save_with_columns
from tests.support.samples import jpeg
from tests.support.servers import ROOT, SPARING, dalidet, plain_call, started

TYPES = {"by_class": "float32", "depth": "float32", "serial": "int64", "sure": "bool"}
ENGINES = ["onnx", "compiled"]


def detections_in(answer, row=0, prefix=""):
    """One image's scores, classes and columns. The rows after them must be zeros."""
    found = {name.removeprefix(prefix).lower(): tensor[row] for name, tensor in answer.items()}
    [count] = found["count"]
    assert {name: found[name].dtype.name for name in COLUMNS} == TYPES
    assert count < len(found["scores"])
    assert not any(found[name][count:].any() for name in COLUMNS)
    return found["scores"][:count], found["classes"][:count], {name: found[name][:count] for name in COLUMNS}


@pytest.fixture(scope="module", params=ENGINES)
def served(request, tmp_path_factory):
    repository = build_with_columns(tmp_path_factory.mktemp("columns"), engine=request.param)
    video = ["detect_video"] if request.param == "compiled" else []
    with started(repository, only=["detect", "evaluate", *video]) as server:
        yield server


def test_columns_follow_their_boxes_through_nms_in_mixed_batches(served):
    def call(number):
        image = jpeg(seed=number)
        if number % 2:
            return plain_call(served, "detect", IMAGE=image)
        labels = encode_npy(np.float32([[1, 1, 20, 20, 0]] * (number + 1)))
        return plain_call(served, "evaluate", IMAGE=image, LABELS=labels)

    with ThreadPoolExecutor(12) as callers:
        answers = list(callers.map(call, range(24)))
    for answer in answers:
        assert_columns_follow(*detections_in(answer))
    assert [int(answer["TARGET_COUNT"][0, 0]) for answer in answers[::2]] == list(range(1, 25, 2))
    assert len({answer["DEPTH"].tobytes() for answer in answers}) == len(answers)


@pytest.mark.parametrize("served", ["compiled"], indirect=True)
def test_each_frame_of_a_video_has_its_columns(served, tmp_path):
    file = write_large_video(tmp_path / "a.mkv", SERVED[0], 20).read_bytes()
    answer = plain_call(served, "detect_video", VIDEO=file, FRAMES=np.int32([[0, 1, 5, 19]]))
    for frame in range(4):
        assert_columns_follow(*detections_in(answer, (0, frame), "FRAME_"))


@pytest.mark.parametrize("engine", ["onnx", pytest.param("compiled", marks=pytest.mark.slow)])
def test_columns_follow_a_box_with_several_classes_and_a_choice_without_nms(engine, tmp_path):
    build_with_columns(tmp_path, name="val", form="val", opset=11, engine=engine, max_detections=500)
    repository = build_with_columns(tmp_path, name="best", form="end_to_end", batch=3, engine=engine, device=SPARING)
    with started(repository, only=["val_detect", "best_detect"]) as server:
        assert_columns_follow(*detections_in(plain_call(server, "best_detect", IMAGE=jpeg())))
        scores, classes, columns = detections_in(plain_call(server, "val_detect", IMAGE=jpeg()))
    assert len(scores) > 96  # the model's boxes
    np.testing.assert_allclose(columns["by_class"][np.arange(len(scores)), classes, 0], scores, atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"depth": "missing"}, "columns.depth is missing in the recipe, but the outputs are output0"),
        ({"depth": "output0"}, r"the column depth is float32 \[1, 9, 96\]; it must be numbers of \[1, 96, ...\]"),
        ({"scores": "made_up_depth"}, "cannot be called scores"),
        ({"frame_depth": "made_up_depth"}, "cannot be called frame_depth"),
        ({"Depth": "made_up_depth"}, "should match pattern"),
    ],
)
@pytest.mark.parametrize("val", [False, True])
def test_a_column_that_cannot_be_served_is_refused(columns, val, message, tmp_path):
    model = str(save_with_columns(tmp_path / "a.onnx"))
    with pytest.raises(InputError, match=message):
        build_repository(Recipe(model=model, engine="onnx", onnx={"columns": columns, "val": val}), tmp_path / "r")


def test_a_version_that_drops_a_column_does_not_go_live_unasked(tmp_path):
    repository = build_with_columns(tmp_path, engine="onnx")
    build_repository(Recipe(model=str(tmp_path / "columns.onnx"), engine="onnx"), repository, new_version=True)
    assert "has another set of columns" in dalidet("rollout", 2, "--model-repository", repository).err


@pytest.fixture
def fields():
    return cards_in(ROOT / "model_repository")[""].model_dump(mode="json")


def test_a_newer_card_is_refused_by_its_version_alone():
    with pytest.raises(InputError, match=f"has format {CARD_VERSION + 1} .* upgrade dalidet"):
        Card.parse(json.dumps({"version": CARD_VERSION + 1}))
    with pytest.raises(InputError, match=f"has format {CARD_VERSION + 1} .* upgrade dalidet"):
        Metrics.from_json({"version": 1, "build": {"version": CARD_VERSION + 1}})


@pytest.mark.parametrize("table", [None, "preprocessing", "limits", "scheduling", "onnx", "sample"])
def test_a_card_with_an_unknown_key_is_refused(fields, table):
    fields |= {"onnx": {}, "sample": {}}
    (fields[table] if table else fields)["novelty"] = 1
    with pytest.raises(InputError, match=f"of format {CARD_VERSION},.*novelty.*upgrade dalidet"):
        Card.parse(json.dumps(fields))


def test_the_format_does_not_change_the_fingerprint(fields):
    card = Card.parse(json.dumps(fields))
    assert card.model_copy(update={"version": 1}).fingerprint() == card.fingerprint()
