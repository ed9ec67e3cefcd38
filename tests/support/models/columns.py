"""A small YOLO with made-up columns, whose right values follow from each detection's own score and class."""

import warnings

import numpy as np
import onnx
import torch
from torch import nn

from dalidet.pipelines import Recipe, build_repository
from tests.support.models.onnx_models import CANVAS_HW, USUAL, Grid

COLUMNS = ("by_class", "depth", "serial", "sure")
_FIRST_SERIAL = 2**40 + 1  # which no float32 holds


class WithColumns(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.grid = form, Grid(form)

    def forward(self, images):
        by_class = self.grid.cells(images - 0.4).flatten(2).sigmoid()[:, 5:].transpose(1, 2)
        best = by_class.amax(2)
        pairs = torch.stack([by_class, 1 - by_class], 3)
        return self.grid(images), pairs, 10 * best, by_class.argmax(2) + _FIRST_SERIAL, best > 0.7


def save_with_columns(path, form="raw", batch=None, opset=17):
    outputs = ["output0", *(f"made_up_{name}" for name in COLUMNS)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the older exporter
        torch.onnx.export(
            WithColumns(form),
            (torch.zeros(batch or 2, 3, *CANVAS_HW),),
            path,
            input_names=["images"],
            output_names=outputs,
            dynamic_axes=None if batch else {name: {0: "batch"} for name in ("images", *outputs)},
            opset_version=opset,
            dynamo=False,
        )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, USUAL)
    onnx.save(model, path)
    return path


def build_with_columns(folder, *, form="raw", batch=None, opset=17, **options):
    """A repository whose model has `COLUMNS`. `options` go to the recipe."""
    model = save_with_columns(folder / "columns.onnx", form, batch, opset)
    settings = {"columns": {name: f"made_up_{name}" for name in COLUMNS}, "val": form == "val"}
    recipe = Recipe(model=str(model), onnx=settings, **{"precision": "fp32"} | options)
    return build_repository(recipe, folder / "repository")


def assert_columns_follow(scores, classes, columns):
    """For detections that each have their box's best class, which is all but those of the form `val`."""
    assert len(scores) > 0
    by_class = np.asarray(columns["by_class"])[np.arange(len(scores)), classes]
    np.testing.assert_allclose(by_class, np.column_stack([scores, 1 - np.asarray(scores)]), atol=1e-4)
    np.testing.assert_allclose(columns["depth"], 10 * np.asarray(scores), atol=1e-3)
    np.testing.assert_array_equal(columns["serial"], np.asarray(classes, np.int64) + _FIRST_SERIAL)
    is_clear = np.abs(np.asarray(scores) - 0.7) > 1e-4
    np.testing.assert_array_equal(np.asarray(columns["sure"])[is_clear], np.asarray(scores)[is_clear] > 0.7)
