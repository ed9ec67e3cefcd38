"""A build keeps as many detections as its model does, and the commands say when an answer is full."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from dalidet.client import Detector, replay, verify
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.models import open_source
from dalidet.pipelines.plan import plan
from tests.support.models.detectors import save_tiny
from tests.support.samples import members_of, png, write_tar
from tests.support.servers import dalidet, started

CELLS = np.array([[3 * x, 3 * y, 3 * x + 3, 3 * y + 3] for y in range(20) for x in range(20)], np.float32)
IMAGE = png(64, 64)


def save_cells(path, scores, *, end_to_end=False):
    """A model that finds one of `CELLS` for each score, whatever it is shown."""
    boxes = CELLS[: len(scores)]
    rows = np.column_stack([boxes[:, :2] + 1.5, boxes[:, 2:] - boxes[:, :2], scores]).T
    if end_to_end:
        rows = np.column_stack([boxes, scores, 0 * scores])
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        cells (float[1, 3, 64, 64] images) => (float{[1, *rows.shape]} output0) {{
            mean = ReduceMean <keepdims = 0> (images)
            nothing = Sub (mean, mean)
            output0 = Add (rows, nothing)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(rows[None].astype(np.float32), "rows"))
    onnx.helper.set_model_props(model, {"names": "{0: 'cell'}", "imgsz": "[64, 64]", "end2end": str(end_to_end)})
    onnx.save(model, path)
    return str(path)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    sure = np.linspace(0.99, 0.6, 400)
    crowded = save_cells(folder / "crowded.onnx", sure)
    sparse = save_cells(folder / "sparse.onnx", np.where(np.arange(400) < 20, sure, sure / 100))
    models = {"crowded": crowded, "sparse": sparse, "rows": save_cells(folder / "rows.onnx", sure, end_to_end=True)}
    for name, model in models.items():
        build_repository(Recipe(model=model, name=name, device="cpu", instances=1), folder / "repository")
    flags = ["--name", "low", "--device", "cpu", "--max-detections", 50, "--out", folder / "repository"]
    assert dalidet("build", "--model", sparse, *flags).status == 0
    wanted = [*(f"{name}_{role}" for name in [*models, "low"] for role in ("detect", "evaluate")), "low_preprocess"]
    wanted.remove("rows_evaluate")
    with started(folder / "repository", only=wanted) as server:
        yield server.grpc_url


def shard_of(objects, folder):
    labels = np.column_stack([CELLS[:objects], np.zeros(objects)])
    return write_tar(folder / "a.tar", members_of({"a": (IMAGE, labels), "b": (IMAGE, labels)}))


@pytest.mark.parametrize(("name", "count"), [("crowded", 300), ("rows", 400), ("low", 50)])
def test_the_best_are_kept(url, name, count):
    with Detector(url, name=name) as detector:
        np.testing.assert_allclose(detector.detect(IMAGE).boxes_xyxy, CELLS[:count], atol=1e-4)


@pytest.mark.parametrize(("name", "warnings"), [("crowded", 1), ("sparse", 0), ("rows", 0)])
def test_detect_and_predict_say_once_that_boxes_over_the_threshold_are_cut_off(url, name, warnings, tmp_path):
    images = [tmp_path / "a.png", tmp_path / "b.png"]
    for image in images:
        image.write_bytes(IMAGE)
    for command in (["detect", "--json"], ["predict", "--out", tmp_path / "out"]):
        done = dalidet(*command, *images, "--url", url, "--name", name)
        assert (done.status, done.err.count("the answer is full")) == (0, warnings), done.err


def test_replay_speaks_of_full_answers_only_where_they_matter(url, tmp_path):
    shard = shard_of(20, tmp_path)
    assert replay(shard, tmp_path / "sparse", url=url, name="sparse")["warnings"] == []
    [warning] = replay(shard, tmp_path / "low", url=url, name="low")["warnings"]
    assert "2 of the 2 answers are full, with the build's 50 detections, where the model itself keeps 300" in warning
    warnings = replay(shard_of(300, tmp_path), tmp_path / "crowded", url=url, name="crowded")["warnings"]
    assert "answers are full, with the build's 300 detections, and the last still scores" in " ".join(warnings)


def test_the_reference_keeps_the_models_own_number(url, tmp_path):
    verdict = verify(shard_of(100, tmp_path), tmp_path / "out", url=url, name="low")
    assert (verdict["ap"]["served"], verdict["ap"]["reference"]) == pytest.approx((51 / 101, 1))
    unlabelled = verify(write_tar(tmp_path / "b.tar", {"a.png": IMAGE}), tmp_path / "bare", url=url, name="low")
    assert all("answers are full" in " ".join(one["warnings"]) for one in (verdict, unlabelled))


@pytest.mark.parametrize(
    ("family", "queries"),
    [("conditional_detr", "num_queries"), ("rt_detr", "num_queries"), ("yolos", "num_detection_tokens")],
)
def test_a_family_keeps_what_its_processor_keeps(family, queries, tmp_path):
    import torch
    from transformers import AutoImageProcessor

    folder = save_tiny(family, tmp_path / family)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {queries: 250}))
    outputs = SimpleNamespace(logits=torch.rand(1, 250, 5), pred_boxes=torch.rand(1, 250, 4))
    [found] = AutoImageProcessor.from_pretrained(folder).post_process_object_detection(outputs, threshold=0)
    recipe = Recipe(model=str(folder), device="cpu")
    assert plan(recipe, open_source(recipe)).max_detections == len(found["scores"])
