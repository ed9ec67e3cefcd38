"""Gives an ONNX model the detector's interface: from PIXELS and GEOMETRY to boxes in the original image."""

import math

import numpy as np
import onnx

from dalidet.boxes import layout_of
from dalidet.card import Card
from dalidet.pipelines.models.onnx.file import OnnxFile
from dalidet.pipelines.models.onnx.heads import Candidates
from dalidet.pipelines.models.onnx.session import dtype_of, inputs_of, opset_of
from dalidet.pipelines.models.onnx.writer import FLOAT, INT32, INT64, Value, Writer
from dalidet.pipelines.triton.tensors import DETECTOR_INPUTS, DETECTOR_OUTPUTS, Tensor, tensors_of

_PREFIX = "model/"
_TYPES = {"FP16": onnx.TensorProto.FLOAT16, "FP32": FLOAT, "INT32": INT32}

_REACH = 4  # canvases past the edge, up to which NMS sees a box whole


def wrap(file: OnnxFile, card: Card) -> onnx.ModelProto:
    op, pixels = Writer(opset_of(file.model)), "PIXELS"
    if file.fixed_batch and file.fixed_batch > 1:  # fill the batch with copies of its images
        pixels = op("Gather", pixels, op("Mod", np.arange(file.fixed_batch), op.pick(op("Shape", pixels), 0, axis=0)))
    model, found = _up_to_candidates(op, file, pixels)
    if file.head.needs_nms:
        found = _suppress(op, found, file, card.max_detections)
    if file.fixed_batch:
        images = op.cut(op("Shape", "PIXELS"), 0, 1, axis=0)
        found = Candidates(*(op("Slice", rows, [0], images, [0]) for rows in found))
    _finish(op, found, card.max_detections)
    tensors = tensors_of(card)
    inputs, results = ([_declare(tensors[name]) for name in names] for names in (DETECTOR_INPUTS, DETECTOR_OUTPUTS))
    return _with_graph(model, op, inputs, results)


def candidates_model(file: OnnxFile) -> onnx.ModelProto:
    """From float32 PIXELS to every candidate's corners on the canvas, score and class."""
    op = Writer(opset_of(file.model))
    model, found = _up_to_candidates(op, file, "PIXELS")
    pixels = onnx.helper.make_tensor_value_info("PIXELS", FLOAT, ["batch", 3, *(file.preprocessing.canvas_hw or ())])
    return _with_graph(model, op, [pixels], [onnx.ValueInfoProto(name=name) for name in found])


def _up_to_candidates(op: Writer, file: OnnxFile, pixels: Value) -> tuple[onnx.ModelProto, Candidates[Value]]:
    model = onnx.compose.add_prefix(file.model, _PREFIX, rename_functions=False)
    _feed(op, file, pixels)
    op.nodes += model.graph.node
    found = file.head.write(op, file.outputs, {name: _PREFIX + name for name in file.outputs.shapes})
    return model, Candidates(_corners(op, found.boxes, file), _marked(op, found, file), found.classes)


def _marked(op: Writer, found: Candidates[Value], file: OnnxFile) -> Value:
    """The scores, all NaN for an image with any NaN or infinity: a choice of the best, or a clip, would hide it."""
    read = file.settings.output or file.settings.scores
    by_class = op.totals(_PREFIX + read, 3) if len(file.outputs.shapes[read]) == 3 else op.totals(found.scores, 2)
    return op("Where", op.is_finite(op("Add", op.totals(found.boxes, 3), by_class)), found.scores, float("nan"))


def _with_graph(
    model: onnx.ModelProto, op: Writer, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    model.graph.CopyFrom(onnx.helper.make_graph(op.nodes, "detector", inputs, outputs, model.graph.initializer))
    return model


def _declare(tensor: Tensor) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(tensor.name, _TYPES[tensor.dtype], ["batch", *tensor.dims])


def _feed(op: Writer, file: OnnxFile, pixels: Value) -> None:
    if size_input := file.settings.size_input:
        assert file.preprocessing.canvas_hw
        size = np.array([file.preprocessing.canvas_hw[::-1]], dtype_of(inputs_of(file.model)[size_input]))
        shape = op("Concat", op.cut(op("Shape", pixels), 0, 1, axis=0), [2], axis=0)
        op("Expand", size, shape, name=_PREFIX + size_input)
    if file.channels_last:
        pixels = op("Transpose", pixels, perm=[0, 2, 3, 1])
    if dtype_of(file.image_input) == np.uint8:
        pixels = op("Round", pixels)
    op("Cast", pixels, to=file.image_input.type.tensor_type.elem_type, name=_PREFIX + file.image_input.name)


def _corners(op: Writer, boxes: Value, file: OnnxFile) -> Value:
    layout, normalised = layout_of(file.reading.box_format)
    if layout != "xyxy":
        point, extent = op.pick(boxes, [0, 1, 0, 1], axis=2), op.pick(boxes, [2, 3, 2, 3], axis=2)
        shares = [-0.5, -0.5, 0.5, 0.5] if layout == "cxcywh" else [0.0, 0.0, 1.0, 1.0]
        boxes = op("Add", point, op("Mul", extent, shares))
    assert file.preprocessing.canvas_hw
    return op("Mul", boxes, np.array(file.preprocessing.canvas_hw[::-1] * 2, np.float32)) if normalised else boxes


def _suppress(op: Writer, found: Candidates[Value], file: OnnxFile, limit: int) -> Candidates[Value]:
    """Class-aware NMS. What it drops gets a score of 0.

    ONNX Runtime makes one pass for each class and image. So all classes go in as one, each in a place of its own.
    """
    boxes, scores, classes = found
    assert file.preprocessing.canvas_hw
    side, count = float(max(file.preprocessing.canvas_hw)), file.outputs.classes
    cells = np.divmod(np.arange(count), math.ceil(math.sqrt(count)))  # a square, since far places lose precision
    offsets = op("Gather", (2 * _REACH + 1) * side * np.stack(cells * 2, axis=1), op("Cast", classes, to=INT64))
    apart = op("Add", op("Clip", boxes, -_REACH * side, (_REACH + 1) * side), offsets)
    entries = op("Reshape", scores, [0, 1, -1])
    chosen = op("NonMaxSuppression", apart, entries, [limit], [file.settings.iou], [file.settings.min_score])
    places = op.pick(chosen, [0, 2], axis=1)  # rows of image and box
    # Zeros, but a NaN stays one: a broken model must not pass for one that sees nothing.
    dropped = op("Mul", scores, 0.0)
    ones = op("Expand", 1.0, op.cut(op("Shape", places), 0, 1, axis=0))
    return Candidates(boxes, op("Mul", scores, op("ScatterND", dropped, places, ones)), classes)


def _finish(op: Writer, found: Candidates[Value], rows: int) -> None:
    """The best `rows` candidates, mapped back to the original image and clipped to it."""
    boxes = op("Pad", found.boxes, [0, 0, 0, 0, rows, 0])  # so that there are enough to choose from
    scores, classes = (op("Pad", values, [0, 0, 0, rows]) for values in (found.scores, found.classes))
    rank = op("Where", op("IsNaN", scores), float("inf"), scores)  # a NaN is shown, not hidden
    order = op.top_indices(rank, rows)
    real = op("Greater", op("GatherElements", rank, order, axis=1), 0.0)
    boxes = op.boxes_at(boxes, order)
    size, scale, offset = (op.pick("GEOMETRY", [pair * 2], axis=1) for pair in ([1, 0], [2, 3], [4, 5]))
    boxes = op("Min", op("Max", op("Div", op("Sub", boxes, offset), scale), 0.0), size)
    op("Where", op.with_last_axis(real), boxes, 0.0, name="BOXES")
    op("Where", real, op("GatherElements", scores, order, axis=1), 0.0, name="SCORES")
    op("Cast", op("Where", real, op("GatherElements", classes, order, axis=1), -1.0), to=INT32, name="CLASSES")
    op("Cast", op("MatMul", op("Cast", real, to=FLOAT), np.ones((rows, 1), np.float32)), to=INT32, name="COUNT")
