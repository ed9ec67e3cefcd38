"""Graphs whose number of rows depends on the image, with fixed shapes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch

from dalidet.pipelines import Recipe
from dalidet.pipelines.engines import export_detector
from dalidet.pipelines.models import NoProgram, open_source
from dalidet.pipelines.models.onnx.importer.analysis import analyse
from dalidet.pipelines.models.onnx.importer.imported import Imported
from dalidet.pipelines.models.onnx.importer.operators import OPERATORS
from dalidet.pipelines.models.onnx.session import open_session
from dalidet.pipelines.plan import plan
from dalidet.programs.network import BatchLayout, Program
from tests.support.models.nms_models import WithNms
from tests.support.models.onnx_models import CANVAS_HW, PLAIN, save_onnx

NOISE = np.random.default_rng(0).normal(size=(1, 3, *CANVAS_HW))
PIXELS = np.float32(0.4 + NOISE * np.reshape([0, 0.4, 0.5, 2], (-1, 1, 1, 1)))  # from no boxes to too many


def answers(model, pixels):
    """For each image and output: PyTorch's from one batch, and ONNX Runtime's with zeros added to the same shape."""
    graph, session = analyse(model, pixels[:1], OPERATORS), open_session(model)
    with torch.no_grad():
        found = Imported(graph, "fp32")(torch.from_numpy(pixels))
    for index, image in enumerate(pixels):
        for name, values, real in zip(graph.outputs, found, session.run(None, {graph.input: image[None]}), strict=True):
            padded = np.zeros(graph.shapes[name], real.dtype)
            padded[tuple(map(slice, real.shape))] = real
            yield values.numpy().reshape(len(pixels), *padded.shape)[index], padded


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("form", ["yolov7", "mmdeploy", "counted"])
def test_an_exporters_nms_gives_the_same_rows_and_then_zeros(form, opset, tmp_path):
    with pytest.warns():  # that this exporter, which most users' files come from, is old
        example = torch.rand(1, 3, *CANVAS_HW)
        torch.onnx.export(WithNms(form), example, tmp_path / "a.onnx", opset_version=opset, dynamo=False)
    model = onnx.load(tmp_path / "a.onnx")
    pairs = list(answers(model, PIXELS))
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-3)
    rows = [expected.any(axis=-1).sum() for _, expected in pairs[:: len(model.graph.output)]]
    assert 0 == rows[0] < rows[1] < rows[3]


def after_a_filter(body):
    """`kept` holds the positive values of `x`."""
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        filtered (float[1, 8] x) => (float[n] y) <
            float zero = {{0}}, int64[1] flat = {{-1}}, int64[1] start = {{0}}, int64[1] two = {{2}},
            float[1] more = {{9}}
        > {{
            all = Reshape(x, flat)
            wanted = Greater(all, zero)
            found = NonZero(wanted)
            places = Transpose(found)
            kept = GatherND(all, places)
            {body}
        }}""")


VALUES = np.float32([[-1, 3, -2, 5, 4, -7, -8, -9], [-5, -1, -1, -1, -1, -1, -1, 2]])


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(kept, start, two)",
        "both = Concat<axis = 0>(kept, more) y = Slice(both, start, two)",
        "y = ReduceSum(kept)",
        "y = ReduceMin(kept)",
        "less = Neg(kept) y = ReduceMax(less)",
        "one = Constant<value = int64[1] {1}>() y, order = TopK<largest = 0>(kept, one)",
    ],
)
def test_padding_takes_no_part(body):
    model = after_a_filter(body)
    for found, expected in answers(model, VALUES):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("body", "operator"),
    [
        ("y = Gather(kept, flat)", "Gather"),
        ("y = Slice(kept, start, flat)", "Slice"),
        ("y = ReduceMean(kept)", "ReduceMean"),
        ("y = Softmax(kept)", "Softmax"),
    ],
)
def test_what_padding_would_change_is_refused(body, operator):
    with pytest.raises(NoProgram, match=f"it uses {operator} on rows whose number depends on the image"):
        list(answers(after_a_filter(body), VALUES))


def test_a_built_program_gives_onnx_runtimes_detections(tmp_path):
    path = save_onnx(tmp_path / "a.onnx", "counted", batch=1, model=WithNms("counted"))
    recipe = Recipe(model=str(path), engine="compiled", device="cpu", resize="stretch", onnx=PLAIN)
    source = open_source(recipe)
    program = Program(export_detector(source, plan(recipe, source)), torch.device("cpu"))
    blocks = torch.from_numpy(PIXELS).permute(0, 2, 3, 1).reshape(BatchLayout(4, (CANVAS_HW,)).blocks(4, CANVAS_HW))
    found = program(blocks, torch.tensor([[*CANVAS_HW, 1.0, 1, 0, 0]] * 4))
    for index, count in enumerate(found["COUNT"].flatten()):
        boxes, scores, classes, _ = open_session(onnx.load(path)).run(None, {"images": PIXELS[[index]]})
        np.testing.assert_allclose(found["BOXES"][index, :count], boxes[0].clip(0, CANVAS_HW[::-1] * 2), atol=1e-3)
        np.testing.assert_allclose(found["SCORES"][index, :count], scores[0], atol=1e-5)
        np.testing.assert_array_equal(found["CLASSES"][index, :count], classes[0])
    assert 0 == found["COUNT"][0] < found["COUNT"][1]
