"""Keeps a model's heavy operators on the GPU. ONNX Runtime moves one that has no CUDA kernel to the CPU, unsaid.

The kernels meant are those of ONNX Runtime 1.24, in NVIDIA's image.
"""

from collections.abc import Iterator

import onnx

from dalidet.pipelines.models.onnx.session import opset_of
from dalidet.pipelines.models.onnx.writer import FLOAT

_FULL_OPSET = 18
_CPU_FROM_OPSET = {"Pad": 19, "Resize": 19, "GridSample": 20, "ConvTranspose": 22, "MaxPool": 22}
_CPU_ONLY = {"ConvInteger", "DeformConv", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}
_CHANGED = {"DFT", "GroupNormalization", "DequantizeLinear", "QuantizeLinear"}  # by more than their attributes show
_NEWER_MODES = {b"wrap", b"half_pixel_symmetric"}
_IDLE_ATTRIBUTES = {"saturate", "round_mode"}  # they concern only 8-bit floats
_SAMPLING_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


def keep_on_gpu(model: onnx.ModelProto) -> list[str]:
    """Changes `model` in place, and returns the heavy operators that would still run on the CPU."""
    if opset_of(model) > _FULL_OPSET and not model.functions and all(map(_has_older_form, _nodes(model.graph))):
        _lower_opset(model)
    _sample_in_fp32(model.graph)
    used, opset = {node.op_type for node in _nodes(model.graph)}, opset_of(model)
    return sorted(used & (_CPU_ONLY | {name for name, first in _CPU_FROM_OPSET.items() if opset >= first}))


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _has_older_form(node: onnx.NodeProto) -> bool:
    """Most operators have gained only data types since."""
    if node.domain not in ("", "ai.onnx"):
        return True
    if node.op_type in _CHANGED or not onnx.defs.has(node.op_type, _FULL_OPSET):
        return False
    known = {*onnx.defs.get_schema(node.op_type, _FULL_OPSET).attributes, *_IDLE_ATTRIBUTES}
    return all(attribute.name in known and attribute.s not in _NEWER_MODES for attribute in node.attribute)


def _lower_opset(model: onnx.ModelProto) -> None:
    for node in _nodes(model.graph):
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.name in _IDLE_ATTRIBUTES:
                del node.attribute[index]
            elif node.op_type == "GridSample" and attribute.s in _SAMPLING_MODES:
                attribute.s = _SAMPLING_MODES[attribute.s]
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = _FULL_OPSET


def _sample_in_fp32(graph: onnx.GraphProto) -> None:
    """GridSample has no kernel for fp16. ONNX Runtime drops a cast that changes nothing."""
    make = onnx.helper.make_node
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "GridSample":
            (features, grid), [result] = node.input, node.output
            node.input[:], node.output[:] = [f"{result}/features", f"{result}/grid"], [f"{result}/fp32"]
            graph.node.insert(index + 1, make("CastLike", [node.output[0], features], [result]))
            for source, target in zip((features, grid), node.input, strict=True):
                graph.node.insert(index, make("Cast", [source], [target], to=FLOAT))
