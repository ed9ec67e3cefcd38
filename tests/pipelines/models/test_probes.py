"""Files that a build could misread, on small made-up models. test_ultralytics.py has real exports."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from tritonclient.utils import InferenceServerException

from dalidet import InputError, ServerError
from dalidet.builds.inventory import cards_in
from dalidet.client import Detector
from dalidet.pipelines import Recipe, build_repository
from dalidet.pipelines.models import open_source
from tests.support.models.onnx_models import CANVAS_HW, NAMES, PLAIN, Grid, save_onnx
from tests.support.samples import encode, jpeg
from tests.support.servers import dalidet, plain_call, started


class Changed(Grid):
    def __init__(self, form, change):
        super().__init__(form)
        self.change = change

    def forward(self, images):
        return self.change(super().forward(images), images)


def saved(folder, form, change, **options):
    return str(save_onnx(folder / "a.onnx", form, model=Changed(form, change), **options))


def with_boxes(change):
    return lambda rows, _: torch.cat([change(rows[..., :4]), rows[..., 4:]], 2)


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        ("end_to_end", with_boxes(lambda boxes: boxes / 96), "most boxes lie within 4 pixels of the origin"),
        ("end_to_end", with_boxes(lambda boxes: boxes * 96), "most boxes lie far outside the image"),
        ("end_to_end", with_boxes(lambda b: torch.cat([b[..., :2] + 20, b[..., 2:] - b[..., :2]], 2) - 5), "negative"),
        ("end_to_end", lambda rows, _: rows[..., [0, 1, 2, 3, 5, 4]], "its class ids are not whole numbers"),
        ("raw", lambda rows, _: torch.cat([rows[:, :4], 20 * rows[:, 4:] - 10], 1), "its scores reach"),
        ("yolox", lambda rows, _: rows.abs() * torch.tensor([50.0] * 4 + [1] * 6), '(?s)2 ways.*"yolo".*"yolox"'),
    ],
)
def test_outputs_that_make_no_sense_as_they_are_read_are_refused(tmp_path, form, change, cause):
    with pytest.raises(InputError, match=cause):
        open_source(Recipe(model=saved(tmp_path, form, change)))


def test_corners_are_not_taken_for_centres(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.models.onnx_models.CANVAS_HW", (256, 256))
    corners = with_boxes(lambda b: torch.cat([b[..., :2] - b[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2], 2))
    recipe = {"model": saved(tmp_path, "objectness", corners, canvas_hw=(256, 256))}
    with pytest.raises(InputError, match="with cxcywh boxes, its boxes look like corners"):
        open_source(Recipe(**recipe))
    assert open_source(Recipe(**recipe, onnx={"box_format": "xyxy"})).file.misreading is None


def test_three_outputs_show_their_box_format(tmp_path):
    path = save_onnx(tmp_path / "a.onnx", "tensorflow")
    settings = open_source(Recipe(model=str(path), resize="stretch", onnx=PLAIN)).onnx
    assert (settings.box_format, settings.count) == ("xyxy_normalised", "count")


def test_a_softmax_is_not_taken_for_a_sigmoid(tmp_path):
    path = saved(tmp_path, "softmax", lambda pair, _: (pair[0] + torch.tensor([0.0] * 5 + [9]), pair[1]))
    with pytest.raises(InputError, match="set activation to softmax or sigmoid"):
        open_source(Recipe(model=path, onnx=NAMES | {"head": "detr"}))


@pytest.mark.parametrize(
    ("form", "change", "head"),
    [
        ("end_to_end", lambda rows, _: rows * torch.tensor([1.0] * 5 + [0]), "yolo_end_to_end"),
        ("objectness", lambda rows, _: rows[..., :6], "yolo"),
        ("objectness", lambda rows, _: torch.cat([rows[..., :5], torch.ones_like(rows[..., :1])], 2), "yolo"),
    ],
)
def test_values_settle_what_shapes_leave_open(tmp_path, form, change, head):
    """With one class, YOLOv5's rows are as long as an end-to-end head's."""
    path = saved(tmp_path, form, change, metadata={"names": "['a']"})
    assert open_source(Recipe(model=path)).onnx.head == head


BATCH_FAULTS = {
    "first row only": (lambda rows, _: torch.cat([rows[:1], 0 * rows[1:]]), None, "image 2 of a batch of 4 gets other"),
    "three rows only": (lambda rows, _: rows * (torch.ones_like(rows).cumsum(0) < 4), None, "image 4 of a batch of 4"),
    "mixes images": (lambda rows, _: rows.flip(0), None, "image 1 of a batch of 4 gets other"),
    "mixes a fixed batch": (lambda rows, _: rows.flip(0), 2, "image 1 of a batch of 2 gets other"),
    "one row for all": (lambda rows, _: rows[:1], None, "it does not run on a batch of 4"),
    "finds nothing": (lambda rows, _: rows * (rows[..., 4:5] > 2), None, "it finds nothing in two test photos"),
}


@pytest.mark.parametrize("name", BATCH_FAULTS)
def test_a_file_that_may_answer_otherwise_in_a_batch_gets_batches_of_1(tmp_path, name):
    change, batch, cause = BATCH_FAULTS[name]
    build = ["build", "--model", saved(tmp_path, "end_to_end", change, batch=batch), "--out", tmp_path / "out"]
    done = dalidet(*build, "--device", "cpu")
    assert (done.status, cause in done.err) == (0, True), done.err
    assert cards_in(tmp_path / "out")[""].scheduling.max_batch_size == 1
    done = dalidet(*build, "--device", "cpu", "--max-batch-size", batch or 4)
    assert (done.status, cause in done.err) == ((0, False) if name == "finds nothing" else (2, True)), done.err


def test_an_ir_version_that_nvidias_image_refuses_is_lowered_and_an_opset_is_named(tmp_path):
    model = onnx.load(path := save_onnx(tmp_path / "a.onnx", "raw", opset=20))
    model.ir_version, model.opset_import[0].version = 14, 26
    onnx.save(model, path)
    done = dalidet("build", "--model", path, "--engine", "onnx", "--out", tmp_path / "out")
    assert "the file has opset 26, and NVIDIA's image loads only up to 25" in done.err
    assert onnx.load(tmp_path / "out/detector/1/model.onnx").ir_version == 13


def spoiling(row, value):
    """One value of one candidate, in a white image alone."""
    place = torch.zeros(9, 96, dtype=torch.bool)
    place[row, 50] = True
    return lambda rows, images: torch.where(place & (images[:, :1, 32:33, 48] > 0.99), value, rows)


@pytest.mark.parametrize(
    ("engine", "row", "value"),
    [
        ("onnx", 8, np.nan),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("onnx", 2, np.inf), ("compiled", 8, -np.inf)]),
    ],
)
def test_nan_or_infinity_is_an_error_for_every_caller_and_that_image_alone(tmp_path, engine, row, value):
    build_repository(Recipe(model=saved(tmp_path, "raw", spoiling(row, value)), engine=engine), tmp_path / "out")
    white, message = encode(Image.new("RGB", CANVAS_HW, "white")), "the detector returned NaN or infinity"
    (tmp_path / "white.png").write_bytes(white)
    with started(tmp_path / "out", only=["detect"]) as server, Detector(server.grpc_url) as detector:
        with pytest.raises(InferenceServerException, match=message):
            plain_call(server, "detect", IMAGE=white)
        answers = list(detector.detect_many([jpeg(), white, jpeg(), jpeg()]))
        done = dalidet("detect", tmp_path / "white.png", "--url", server.grpc_url)
    assert [isinstance(answer, ServerError) and str(answer) for answer in answers] == [False, message, False, False]
    assert (done.status, message in done.err, "nothing scores" in done.out) == (1, True, False)
