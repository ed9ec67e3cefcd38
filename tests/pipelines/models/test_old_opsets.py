"""A file from before opset 11 is converted, and answers as it did."""

import numpy as np
import onnx
import pytest

from dalidet import InputError
from dalidet.pipelines.models.onnx.session import open_session, opset_of
from dalidet.pipelines.models.onnx.versions import settle_ir_version, settle_opset


def model_of(opset, body):
    header = f'<ir_version: 3, opset_import: ["": {opset}], metadata_props: ["names": "[1]"]>'
    return onnx.parser.parse_model(f"{header} old (float[1, 2, 7, 10] x) => (float[a, b, c, d] y) {{{body}}}")


def resizing(operator, mode, scales):
    return f's = Constant<value = float[4] {{1, 1, {scales}}}>() y = {operator}<mode = "{mode}">(x, s)'


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 3.0, 1.5]>(x)'),
        (9, resizing("Upsample", "nearest", "3, 1.5")),
        (9, "a = Slice<starts = [1], ends = [5], axes = [2]>(x) y = Clip<min = 0.2, max = 0.6>(a)"),
        (9, "a = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 0.5>(x) y, places = TopK<k = 3>(a)"),
        (10, resizing("Resize", "linear", "0.6, 2")),
        (10, resizing("Resize", "nearest", "0.6, 0.75")),
    ],
)
def test_the_answers_stay(opset, body):
    model, feed = model_of(opset, body), {"x": np.random.default_rng(0).random((1, 2, 7, 10), np.float32)}
    expected = open_session(model).run(None, feed)
    settle_opset(model)
    settle_ir_version(model)
    assert (opset_of(model), len(model.metadata_props)) == (11, 1)
    np.testing.assert_array_equal(open_session(model).run(None, feed), expected)


@pytest.mark.parametrize("body", [resizing("Resize", "nearest", "0.6, 2"), "y = NoSuchThing(x)"])
def test_what_cannot_be_converted_is_refused(body):
    with pytest.raises(InputError, match=r"its opset 10 cannot be converted \(.+\); export it with opset 11 or later"):
        settle_opset(model_of(10, body))
