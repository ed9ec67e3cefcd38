"""The NMS of a GPU build's larger batches, against ONNX Runtime's own operator."""

import numpy as np
import onnx
import onnxruntime
import pytest

from dalidet.pipelines.models.onnx.rewrites.suppression import SELECTED, UNMARKED, write_with_batched_nms
from dalidet.pipelines.models.onnx.writer import FLOAT, Writer

CANDIDATES = 400
PROVIDERS = ["CPUExecutionProvider", pytest.param("CUDAExecutionProvider", marks=pytest.mark.gpu)]


def session_of(provider, limit, contenders=None, opset=18):
    """Gives marks as the wrapper does, and how many of them the operator made."""
    op = Writer(opset)
    scores = op("Reshape", "scores", [0, 1, -1])
    places = op.pick(op("NonMaxSuppression", "boxes", scores, [limit], [0.5], [0.1], name=SELECTED), [0, 2], axis=1)
    ones = op("Expand", 1.0, op.cut(op("Shape", places), 0, 1, axis=0), name="by_operator")
    op("ScatterND", op("Mul", "scores", 0.0, name=UNMARKED), places, ones, name="marks")
    if contenders:
        op, nodes = Writer(opset, "batched/"), op.nodes
        write_with_batched_nms(op, nodes, contenders)
    declared = [
        onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in ("boxes", "scores", "marks", "by_operator")
    ]
    graph = onnx.helper.make_graph(op.nodes, "nms", declared[:2], declared[2:])
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", opset)])
    if provider != "CPUExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
    assert provider in session.get_providers()
    return session


def crowds(seed, images=8):
    """From empty images to full ones. Whole numbers make ties, overlaps at the threshold, and flat or flipped boxes."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, 25, (images, CANDIDATES, 2))
    boxes = np.concatenate([corners, corners + random.integers(-2, 12, corners.shape)], 2)
    is_scored = random.random((images, CANDIDATES)) < np.linspace(0, 1, images)[:, None] ** 2
    scores = is_scored * random.integers(1, 41, is_scored.shape) / 40
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("limit", "contenders", "opset", "needs_operator"),
    [(20, 96, 18, False), (300, 96, 11, True), (90, 288, 13, False), (300, 448, 18, False)],
)
def test_it_keeps_exactly_what_the_operator_keeps(provider, limit, contenders, opset, needs_operator):
    plain, batched = session_of(provider, limit), session_of(provider, limit, contenders, opset)
    for seed in range(5):
        inputs = crowds(seed)
        (expected, all_kept), (found, by_operator) = (one.run(None, inputs) for one in (plain, batched))
        np.testing.assert_array_equal(found, expected)
        assert (len(by_operator) > 0, len(by_operator) < len(all_kept)) == (needs_operator, True)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_long_chain_of_overlaps_goes_to_the_operator_and_a_nan_stays_in_its_image(provider):
    inputs = crowds(0, images=4)
    inputs["boxes"][1, :40] = [[3 * link, 0, 3 * link + 10, 10] for link in range(40)]  # each covers only the next
    inputs["scores"][1] = np.pad(np.linspace(0.9, 0.5, 40), (0, CANDIDATES - 40))
    inputs["scores"][2] = inputs["boxes"][2] = np.nan
    marks, by_operator = session_of(provider, 300, 448).run(None, inputs)
    assert (np.flatnonzero(marks[1]).tolist(), len(by_operator)) == (list(range(0, 40, 2)), 20)
    assert np.isnan(marks).any(axis=1).tolist() == [False, False, True, False]
