"""What each engine's detector makes of other forms of a task's model, and of odd values. No server is needed."""

import json
import os
import sys

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from dalidet import InputError
from dalidet.builds.card import Skeleton
from dalidet.client import Detections
from dalidet.errors import NOT_FINITE
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.models import open_source
from dalidet.pipelines.models.onnx.importer.program import Imported, _Detector
from dalidet.pipelines.models.onnx.rewrites.branches import with_branches
from dalidet.pipelines.models.onnx.rewrites.guard import add_guard
from dalidet.pipelines.models.onnx.session import open_session
from dalidet.pipelines.models.onnx.wrapper import wrap
from dalidet.pipelines.plan import plan
from dalidet.tasks.keypoints import COCO_SKELETON
from tests.support.models.task_models import OWN_NAMES, SIDE, build_tasks, predicted, red_cells, save_task_model
from tests.support.models.yolo_models import PHOTOS, export, random_yolo
from tests.support.servers import ROOT, dalidet, run

PICTURE = red_cells(96, SIDE, 0.1)
GEOMETRY = np.float32([[96, SIDE, 1, 1, 0, 32]])


def pixels_of(image):
    return np.pad(np.float32(image), [(32, 32), (0, 0), (0, 0)], constant_values=114).transpose(2, 0, 1)[None] / 255


def detectors(path, **options):
    """As the ONNX engine has it for a GPU, and as the compiled engine exports it."""
    recipe = Recipe(model=str(path), engine="onnx", device="cpu", **options)
    card = plan(recipe, source := open_source(recipe))
    add_guard(model := wrap(source.file, card))
    session, imported = open_session(with_branches(model, [card.scheduling.max_batch_size])), source._import
    source.check_program("fp32")
    module = _Detector(Imported(imported._graph, "fp32"), imported._names, source.file, card)

    def by_onnx(pixels, geometry):
        arrays = session.run(None, {"PIXELS": pixels, "GEOMETRY": geometry})
        return {output.name: array[0] for output, array in zip(session.get_outputs(), arrays, strict=True)}

    def by_torch(pixels, geometry):
        return {name: one[0].numpy() for name, one in module(torch.tensor(pixels), torch.tensor(geometry)).items()}

    return by_onnx, by_torch


def assert_best_are_those_of_ultralytics(path, image, **options):
    expected = predicted(path, image)[:15]
    assert len(expected) == 15
    for detector in detectors(path, **options):
        found = Detections.from_outputs(detector(pixels_of(image), GEOMETRY), {})
        is_twin = (expected.class_ids[:, None] == found.class_ids) & (
            abs(expected.scores[:, None] - found.scores) < 1e-4
        )
        assert (expected.overlap(found) * is_twin).max(axis=1).min() > (0.93 if found.shapes.name == "masks" else 0.999)


@pytest.mark.parametrize("task", OWN_NAMES)
@pytest.mark.parametrize("form", [{"end_to_end": True}, {"opset": 11, "values_per_point": 2}], ids=str)
def test_other_forms(task, form, tmp_path):
    assert_best_are_those_of_ultralytics(save_task_model(tmp_path / "a.onnx", task, **form), PICTURE)


@pytest.mark.parametrize("task", ["masks", "oriented"])
def test_shapes_follow_a_box_that_may_have_several_classes(task, tmp_path):
    assert_best_are_those_of_ultralytics(save_task_model(tmp_path / "a.onnx", task), PICTURE, onnx={"val": True})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "nms"), [("yolo26n-seg", False), ("yolo11n-pose", None), ("yolov8n-obb", True)]
)
def test_ultralytics_own_exports(architecture, nms, tmp_path):
    path = export(random_yolo(architecture, SIDE), tmp_path / "a.onnx", imgsz=SIDE, nms=nms, conf=0.01)
    assert_best_are_those_of_ultralytics(path, Image.open(PHOTOS[0]).convert("RGB").resize(PICTURE.size))


@pytest.mark.parametrize("task", OWN_NAMES)
def test_a_stretched_pictures_shapes_are_stretched_back(task, tmp_path):
    for detector in detectors(save_task_model(tmp_path / "a.onnx", task), resize="stretch"):
        square, wide = (
            Detections.from_outputs(detector(pixels_of(PICTURE), np.float32([geometry])), {})
            for geometry in ([SIDE, SIDE, 1, 1, 0, 0], [SIDE, 3 * SIDE, 1 / 3, 1, 0, 0])
        )
        expected = square.moved((SIDE, 3 * SIDE), scale_xy=(3, 1))
        # The pixels at the ends of a box are whole ones of each picture.
        assert wide.overlap(expected).diagonal().min() > (0.85 if task == "masks" else 0.999)


def test_masks_that_do_not_all_fit_get_coarser_from_the_worst_on(tmp_path):
    path = save_task_model(tmp_path / "a.onnx", "masks", box_scale=6)
    image = red_cells(96, SIDE, 0.9)
    expected = predicted(path, image, iou=1)
    for detector in detectors(path, onnx={"iou": 1}):
        outputs = detector(pixels_of(image), GEOMETRY)
        start, rows, columns, _, _, steps, _ = outputs["MASK_GRIDS"].T
        assert (start[1:] == (start + rows * columns)[:-1]).all()
        assert 0.8 < (rows * columns).sum() / len(outputs["MASK_LOGITS"]) <= 1
        assert (steps[:20] == 4).all() and steps[-1] > 4
        found = Detections.from_outputs(outputs, {})
        assert found[:20].overlap(expected[:20]).max(axis=1).min() > 0.97
        grid = np.s_[-1:]  # a coarse one still has the model's logits where it samples them
        exact = found[grid].overlap(expected[-5:]).argmax()
        x, y = (
            outputs["MASK_GRIDS"][-1, at] + steps[-1] * np.arange(1, count[-1] - 2)
            for at, count in [(3, columns), (4, rows)]
        )
        at = np.ix_(y.astype(int), x.astype(int))
        assert (found[grid].masks[0][at] == expected[-5:].masks[exact][at]).mean() > 0.85


@pytest.mark.parametrize(
    ("task", "weight"), [("masks", "prototypes.bias"), ("keypoints", "cells.bias"), ("oriented", "cells.bias")]
)
def test_a_nan_in_a_shape_fails_the_request(task, weight, tmp_path):
    model = onnx.load(path := save_task_model(tmp_path / "a.onnx", task))
    [bias] = (one for one in model.graph.initializer if one.name == weight)
    values = onnx.numpy_helper.to_array(bias).copy()
    values[4] = np.nan
    bias.CopyFrom(onnx.numpy_helper.from_array(values, weight))
    onnx.save(model, path)
    by_onnx, by_torch = detectors(path, onnx={"box_format": "cxcywh"})
    with pytest.raises(Exception, match=NOT_FINITE):
        by_onnx(pixels_of(PICTURE), GEOMETRY)
    assert not all(np.isfinite(one).all() for one in by_torch(pixels_of(PICTURE), GEOMETRY).values())


@pytest.mark.parametrize(
    ("task", "metadata", "message"),
    [
        ("masks", {"names": ["one"]}, "1 more values than a model of masks with 1 classes"),
        ("oriented", {"names": list("abc")}, "1 fewer values than a model of oriented with 3 classes"),
        ("keypoints", {"kpt_shape": None}, "no kpt_shape"),
        ("keypoints", {"task": "segment"}, "it has 1 outputs, where Ultralytics' export of masks has 2"),
    ],
)
def test_a_file_that_does_not_fit_its_task_is_refused(task, metadata, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_source(Recipe(model=str(save_task_model(tmp_path / "a.onnx", task, metadata=metadata))))


@pytest.mark.parametrize(("given", "names"), [(list("abcd"), tuple("abcd")), (list("0123"), ()), (None, ())])
def test_the_card_names_the_points_where_the_file_does(given, names, tmp_path):
    path = save_task_model(tmp_path / "a.onnx", "keypoints", metadata={"kpt_names": {0: given, 1: given}})
    assert open_source(Recipe(model=str(path))).skeleton == Skeleton(points=4, names=names) != COCO_SKELETON


def test_a_version_of_another_task_does_not_go_live_unasked(tmp_path):
    repository = build_tasks(tmp_path, ["masks"], engine="onnx")
    other = Recipe(model=str(save_task_model(tmp_path / "b.onnx", "keypoints")), name="masks", engine="onnx")
    build_repository(other, repository, new_version=True)
    assert "has another task" in dalidet("rollout", 2, "--name", "masks", "--model-repository", repository).err


@pytest.mark.parametrize(
    "task", OWN_NAMES if "DALIDET_TEST_INDUCTOR" in os.environ else [pytest.param("masks", marks=pytest.mark.slow)]
)
def test_the_kernels_for_a_gpu_compile(task, tmp_path):
    repository = build_tasks(tmp_path, [task], engine="compiled", device="gpu", precision="fp16")
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    arguments = repository / f"{task}_detector/1/model.pt2", json.dumps([4, [[SIDE, SIDE]]])
    done = run(sys.executable, ROOT / "tests/support/programs/cuda_kernels.py", *arguments, env=os.environ | caches)
    assert done.status == 0, done.err[-3000:]
    assert int(done.out.split()[-1]) >= 3
