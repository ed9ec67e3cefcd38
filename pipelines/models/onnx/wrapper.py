"""Gives an ONNX model the detector's interface: from PIXELS and GEOMETRY to boxes in the original image."""

import math

import numpy as np
import onnx
from tritonclient.utils import triton_to_np_dtype

from dalidet.builds.card import Card, Column
from dalidet.errors import InputError
from dalidet.pipelines.ensembles.tensors import DETECTOR_INPUTS, Tensor, detector_outputs, named
from dalidet.pipelines.models.onnx.file import OnnxFile
from dalidet.pipelines.models.onnx.heads import Candidates
from dalidet.pipelines.models.onnx.heads.in_graph import Output, write_candidates, write_corners
from dalidet.pipelines.models.onnx.photos import photo_pixels
from dalidet.pipelines.models.onnx.rewrites.suppression import SELECTED, UNMARKED
from dalidet.pipelines.models.onnx.session import open_session, opset_of
from dalidet.pipelines.models.onnx.tasks import EXTRAS, PROTOTYPES, Chosen
from dalidet.pipelines.models.onnx.tasks.oriented import write_rotated_nms
from dalidet.pipelines.models.onnx.tasks.symbols import Symbol, SymbolFunctions
from dalidet.pipelines.models.onnx.writer import FLOAT, INT32, Value, Writer

_PREFIX = "model/"
_ANY_PIXELS: list[str | int] = ["batch", 3, "height", "width"]

_REACH = 4  # canvases past the edge, up to which NMS sees a box whole


def wrap(file: OnnxFile, card: Card) -> onnx.ModelProto:
    op, pixels = Writer(opset_of(file.model)), "PIXELS"
    if file.fixed_batch and file.fixed_batch > 1:  # fill the batch with copies of its images
        pixels = op("Gather", pixels, op("Mod", np.arange(file.fixed_batch), op.pick(op("Shape", pixels), 0, axis=0)))
    model, values = _up_to_candidates(op, file, pixels)
    if file.reading.needs_nms:
        suppress = _suppress_rotated if card.task == "oriented" else _suppress
        values["SCORES"] = suppress(op, values, file, card.max_detections)
    if file.fixed_batch:
        images = op.cut(op("Shape", "PIXELS"), 0, 1, axis=0)
        values = {name: op("Slice", rows, [0], images, [0]) for name, rows in values.items()}
    _finish(op, values, file, card)
    inputs, outputs = named(card, *DETECTOR_INPUTS), named(card, *detector_outputs(card))
    declared = [*map(_declare, inputs)]
    if card.shapes_hw:
        declared[0] = onnx.helper.make_tensor_value_info("PIXELS", declared[0].type.tensor_type.elem_type, _ANY_PIXELS)
    return _with_graph(model, op, declared, [*map(_declare, outputs)])


def candidates_model(file: OnnxFile) -> tuple[onnx.ModelProto, list[str]]:
    """A model from float32 PIXELS to what `_up_to_candidates` gives, and the name of each output's content."""
    op = Writer(opset_of(file.model))
    model, values = _up_to_candidates(op, file, "PIXELS")
    pixels = onnx.helper.make_tensor_value_info("PIXELS", FLOAT, _ANY_PIXELS)
    return _with_graph(model, op, [pixels], [onnx.ValueInfoProto(name=one) for one in values.values()]), list(values)


def columns_of(file: OnnxFile) -> tuple[Column, ...]:
    """The recipe's columns, as a run shows them. Raises `InputError` for one that lacks a row for each box."""
    for name, output in file.settings.columns.items():
        file.outputs.shape(f"columns.{name}", output)  # raises if there is none
    if not file.settings.columns:
        return ()
    model, names = candidates_model(file)
    pixels = photo_pixels(file.preprocessing)[[0] * (file.fixed_batch or 1)]
    arrays = dict(zip(names, open_session(model).run(None, {"PIXELS": pixels}), strict=True))
    batch, candidates = arrays["SCORES"].shape
    boxes = file.reading.layout.rows if "ORIGINS" in arrays else candidates
    columns = {name: arrays[name] for name in file.settings.columns}
    for name, rows in columns.items():
        if rows.shape[:2] != (batch, boxes) or rows.dtype.kind not in "biuf":
            raise InputError(
                f"the column {name} is {rows.dtype} {list(rows.shape)}; it must be numbers of "
                f"[{batch}, {boxes}, ...], a row for each of the model's boxes"
            )
    return tuple(Column(name=name, dtype=rows.dtype.name, dims=rows.shape[2:]) for name, rows in columns.items())


def _up_to_candidates(op: Writer, file: OnnxFile, pixels: Value) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """Every candidate's BOXES, as corners on the canvas, SCORES and CLASSES, and then the task's and the columns.

    The columns have a row for each of the model's own boxes. Where candidates are others, ORIGINS leads there.
    """
    model, layout = onnx.compose.add_prefix(file.model, _PREFIX, rename_functions=False), file.reading.layout
    file.inputs.write(op, pixels, _PREFIX)
    op.nodes += model.graph.node
    outputs = {name: Output(_PREFIX + name, shape) for name, shape in file.outputs.shapes.items()}
    found = write_candidates(op, layout, outputs)
    boxes = write_corners(op, layout, found.boxes, file.inputs.canvas_hw)
    values = {"BOXES": boxes, "SCORES": _marked(op, found, file), "CLASSES": found.classes}
    columns = {name: _PREFIX + output for name, output in file.settings.columns.items()}
    if columns and found.origins:
        values["ORIGINS"] = found.origins
    values |= {name: _PREFIX + name for name in file.task.outputs}
    if EXTRAS in values and found.origins:
        values[EXTRAS] = op.rows_at(values[EXTRAS], found.origins, [file.task.extras])
    return model, values | columns


def _marked(op: Writer, found: Candidates[Value], file: OnnxFile) -> Value:
    """The scores, all NaN for an image with any NaN or infinity: a choice of the best, or a clip, would hide it."""
    layout, total = file.reading.layout, op.totals(found.boxes, 3)
    for name in dict.fromkeys(part.output for part in layout.scores):
        rank = len(file.outputs.shapes[name])
        total = op("Add", total, op.totals(_PREFIX + name, rank) if rank > 2 else op.totals(found.scores, 2))
    return op("Where", op.is_finite(total), found.scores, float("nan"))


def _with_graph(
    model: onnx.ModelProto, op: Writer, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    model.graph.CopyFrom(onnx.helper.make_graph(op.nodes, "detector", inputs, outputs, model.graph.initializer))
    return model


def _declare(tensor: Tensor) -> onnx.ValueInfoProto:
    dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(triton_to_np_dtype(tensor.dtype)))
    return onnx.helper.make_tensor_value_info(tensor.name, dtype, ["batch", *tensor.dims])


def _suppress(op: Writer, values: dict[str, Value], file: OnnxFile, limit: int) -> Value:
    """The scores after class-aware NMS: 0 for what it drops, so that every candidate keeps its index.

    ONNX Runtime makes one pass for each class and image. So all classes go in as one, each in a place of its own.
    """
    boxes, scores, classes = values["BOXES"], values["SCORES"], values["CLASSES"]
    side = float(max(file.inputs.canvas_hw))
    across = float(math.ceil(math.sqrt(max(file.outputs.class_names) + 1)))  # a square, since far places lose precision
    ids = op("Reshape", classes, [0, 0, 1])
    line = op("Floor", op("Div", op("Add", ids, 0.5), across))
    column = op("Sub", ids, op("Mul", line, across))
    offsets = op("Mul", op("Concat", line, column, line, column, axis=2), (2 * _REACH + 1) * side)
    apart = op("Add", op("Clip", boxes, -_REACH * side, (_REACH + 1) * side), offsets)
    entries = op("Reshape", scores, [0, 1, -1])
    settings = [limit], [file.settings.iou], [file.settings.min_score]
    chosen = op("NonMaxSuppression", apart, entries, *settings, name=SELECTED)
    places = op.pick(chosen, [0, 2], axis=1)  # rows of image and box
    # Zeros, but a NaN stays one: a broken model must not pass for one that sees nothing.
    dropped = op("Mul", scores, 0.0, name=UNMARKED)
    ones = op("Expand", 1.0, op.cut(op("Shape", places), 0, 1, axis=0))
    return op("Mul", scores, op("ScatterND", dropped, places, ones))


def _suppress_rotated(op: Writer, values: dict[str, Value], file: OnnxFile, limit: int) -> Value:
    candidates, settings = (values[name] for name in (EXTRAS, "SCORES", "CLASSES")), file.settings
    return write_rotated_nms(op, *candidates, iou=settings.iou, min_score=settings.min_score, limit=limit)


def _finish(op: Writer, values: dict[str, Value], file: OnnxFile, card: Card) -> None:
    """Writes the detector's outputs: the best candidates, mapped back to the original image and clipped to it."""
    rows = card.max_detections
    boxes = op("Pad", values["BOXES"], [0, 0, 0, 0, rows, 0])  # so that there are enough to choose from
    scores, classes = (op("Pad", values[name], [0, 0, 0, rows]) for name in ("SCORES", "CLASSES"))
    rank = op("Where", op("IsNaN", scores), float("inf"), scores)  # a NaN is shown, not hidden
    chosen = op.top_indices(rank, rows)
    real = op("Greater", op.rows_at(rank, chosen), 0.0)
    boxes = op.rows_at(boxes, chosen, [4])
    size, scale, offset = (op.pick("GEOMETRY", [pair * 2], axis=1) for pair in ([1, 0], [2, 3], [4, 5]))
    boxes = op("Min", op("Max", op("Div", op("Sub", boxes, offset), scale), 0.0), size)
    op("Where", op("Reshape", real, [0, 0, 1]), boxes, 0.0, name="BOXES")
    op("Where", real, op.rows_at(scores, chosen), 0.0, name="SCORES")
    op("Cast", op("Where", real, op.rows_at(classes, chosen), -1.0), to=INT32, name="CLASSES")
    op("Cast", op("MatMul", op("Cast", real, to=FLOAT), np.ones((rows, 1), np.float32)), to=INT32, name="COUNT")
    if EXTRAS in values:
        extras = op.rows_at(values[EXTRAS], op("Where", real, chosen, 0), [file.task.extras])
        given = Chosen(
            *(Symbol(op, one) for one in ("BOXES", "SCORES", extras, "GEOMETRY", values.get(PROTOTYPES, "")))
        )
        for name, output in file.task.finish(SymbolFunctions(op), given, card).items():
            op("Identity", output.name, name=name)
    if "ORIGINS" in values:
        chosen = op.rows_at(values["ORIGINS"], op("Where", real, chosen, 0))
    for column in card.columns:
        # Padding is read from a last row of zeros, since ONNX Runtime has no Where or Pad for most types.
        one_row = op("Shape", op.cut(values[column.name], 0, 1, axis=1))
        zeros = op("ConstantOfShape", one_row, value=onnx.numpy_helper.from_array(np.zeros(1, column.dtype)))
        padded = op("Concat", values[column.name], zeros, axis=1)
        op("Identity", op.rows_at(padded, op("Where", real, chosen, -1), column.dims), name=column.name.upper())
