"""The operators of 8-bit files. They round as the file does, and multiply in floating point."""

import onnx
import torch
from torch import Tensor

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer import layers
from dalidet.pipelines.models.onnx.importer.call import Call

_LEVELS = {onnx.TensorProto.UINT8: torch.uint8, onnx.TensorProto.INT8: torch.int8}
_SHRINK = 2.0**13  # keeps the sums of products of 8-bit numbers within fp16; as a power of two it rounds nothing


def quantise(call: Call, values: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    call.require("output_dtype", 0, *_LEVELS)
    dtype = _LEVELS.get(call.get("output_dtype"), torch.uint8) if zero is None else zero.dtype
    levels = (values.float() / _along_axis(call, scale)).round()
    if zero is not None:
        levels = levels + _along_axis(call, zero)
    return levels.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def dequantise(call: Call, levels: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return (levels.float() if zero is None else levels - _along_axis(call, zero)) * _along_axis(call, scale)


def _along_axis(call: Call, parameter: Tensor) -> Tensor:
    """A scale or a zero point, as floats that broadcast against the node's first input."""
    call.require("block_size", 0)
    shape, axis = [1] * len(call.shape()), call.get("axis", 1)
    if call.shape(1) not in ((), (1,)):
        [shape[axis]] = call.shape(1)
    return parameter.float().reshape(-1, *shape)


def quantise_by_range(_: Call, values: Tensor) -> list[Tensor]:
    """Each image has its own range, so that its answer does not depend on its batch."""
    values, axes = values.float(), [*range(1, values.ndim)]
    low, high = values.amin(axes, keepdim=True).clamp(max=0), values.amax(axes, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).masked_fill(high == low, 1)
    zero = (-low / scale).round().clamp(0, 255)
    return [((values / scale).round() + zero).clamp(0, 255).byte(), scale, zero.byte()]


def convolve(
    call: Call, levels: Tensor, weight: Tensor, zero: Tensor | None = None, weight_zero: Tensor | None = None
) -> Tensor:
    if zero is not None and call.shape()[0] > 1 and call.node.inputs[2] not in call.graph.constants:
        zero = zero[:, None].expand(-1, call.shape()[0])  # one for each image, which has several rows
    ones = [1] * (levels.ndim - 1)
    zero, weight_zero = (None if one is None else one.reshape(-1, *ones) for one in (zero, weight_zero))
    sums = layers.convolve(call, _centred(call, levels, zero), _centred(call, weight, weight_zero) / _SHRINK)
    return (sums.float() * _SHRINK).round().int()


def multiply(
    call: Call, left: Tensor, right: Tensor, left_zero: Tensor | None = None, right_zero: Tensor | None = None
) -> Tensor:
    if min(len(call.shape(0)), len(call.shape(1))) < 2 or (left_zero is not None and left_zero.shape[-1] > 1):
        raise NoProgram("it has a MatMulInteger of a vector, or with a zero point for each row")
    sums = torch.matmul(_centred(call, left, left_zero), _centred(call, right, right_zero) / _SHRINK)
    return (sums.float() * _SHRINK).round().int()


def _centred(call: Call, levels: Tensor, zero: Tensor | None) -> Tensor:
    return levels.to(call.dtype) if zero is None else levels.to(call.dtype) - zero.to(call.dtype)
