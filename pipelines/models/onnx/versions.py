"""Keeps a file within what the wrapper needs, and what the ONNX Runtime of NVIDIA's image loads."""

import logging

import onnx
import onnx.version_converter

from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.session import opset_of

log = logging.getLogger(__name__)

_OLDEST_OPSET = 11  # the first with every operator that the wrapper uses
_OLDEST_IR = 6  # older ones list weights as inputs
_NEWEST_IR, _NEWEST_OPSET = 13, 25  # of ONNX Runtime 1.24


def settle_opset(model: onnx.ModelProto) -> None:
    """Converts an old file in place, and warns of one that is too new."""
    opset = opset_of(model)
    if opset > _NEWEST_OPSET:
        log.warning("the file has opset %d, and NVIDIA's image loads only up to %d", opset, _NEWEST_OPSET)
    if opset >= _OLDEST_OPSET:
        return
    try:
        model.CopyFrom(onnx.version_converter.convert_version(model, _OLDEST_OPSET))
        _keep_shrinking_resizes(model.graph)
    except Exception as error:  # the converter's errors share no base class
        cause = " ".join(str(error).split())[-200:]
        raise InputError(
            f"its opset {opset} cannot be converted ({cause}); export it with opset {_OLDEST_OPSET} or later"
        ) from None


def _keep_shrinking_resizes(graph: onnx.GraphProto) -> None:
    """Before opset 11, ONNX Runtime's nearest pixel lies up where an axis shrinks. The converter rounds down."""
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    constants |= {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        is_linear = "mode" in attributes and attributes["mode"].s != b"nearest"
        if node.op_type != "Resize" or is_linear or node.input[2] not in constants:
            continue
        scales = onnx.numpy_helper.to_array(constants[node.input[2]])
        if scales.min() < 1 < scales.max():
            raise ValueError("a Resize shrinks one axis and enlarges another")
        if scales.min() < 1:
            attributes["nearest_mode"].s = b"ceil"


def settle_ir_version(model: onnx.ModelProto) -> None:
    """Tools stamp a file with their own version. What a newer one adds also needs a newer opset, which is named."""
    model.ir_version = min(max(model.ir_version, _OLDEST_IR), _NEWEST_IR)
