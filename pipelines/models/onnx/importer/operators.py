"""ONNX operators as PyTorch calls.

Each function gets tensors with one extra leading axis, for the images, and so counts its axes from the end. One that
is `rowwise` leaves ONNX's first axis alone, and usually gets the images merged into that axis instead.

A node is refused if it sets an attribute that its function does not read, unless the operator `ignores` that one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.call import Call
from dalidet.pipelines.models.onnx.importer.resize import resize


@dataclass(frozen=True)
class Operator:
    run: Callable[..., Tensor | Sequence[Tensor]]  # from the call and its tensors
    tensors: int | None = 1  # how many of its inputs are tensors; None for all
    rowwise: bool = False  # wherever its tensors agree in rank and in the length of their first axis
    broadcasts: bool = False  # its tensors are aligned at their last axis
    moves: bool = False  # does no arithmetic, so its type need not be raised
    weighted: bool = False  # a convolution or a matrix product
    ignores: tuple[str, ...] = ()  # attributes that change no value, or only the result's shape, which is known


def _elementwise(function: Callable[..., Tensor]) -> Operator:
    return Operator(lambda _, *tensors: function(*tensors), None, rowwise=True, broadcasts=True)


def _divide(left: Tensor, right: Tensor) -> Tensor:
    return torch.div(left, right, rounding_mode=None if left.is_floating_point() else "trunc")


def _cast(call: Call, values: Tensor) -> Tensor:
    """The engine chooses between the floating types itself."""
    kind = onnx.helper.tensor_dtype_to_np_dtype(call.get("to")).name
    if not hasattr(torch, kind) or kind.startswith(("float4", "float8", "bfloat")):
        raise call.refusal("to")
    if "float" in kind:
        return values if values.is_floating_point() else values.float()
    return values.to(getattr(torch, kind))


def _clip(call: Call, values: Tensor) -> Tensor:
    low, high = call.operand(1, "min"), call.operand(2, "max")
    widest = torch.finfo(values.dtype).max if values.is_floating_point() else math.inf
    low, high = (None if bound is None or abs(bound) >= widest else bound for bound in (low, high))
    return values if low is None and high is None else values.clamp(low, high)


def _pads_unevenly(call: Call) -> bool:
    pads = call.get("pads", [0] * 4)
    return bool(pads[: len(pads) // 2] != pads[len(pads) // 2 :])


def _padding(call: Call, features: Tensor, fill: float) -> tuple[Tensor, list[int]]:
    """PyTorch pads both sides alike, so other padding is added first."""
    call.require("auto_pad", "NOTSET", "VALID")
    if len(call.shape()) != 4:
        raise NoProgram(f"it has a {call.node.operator} that is not two-dimensional")
    top, left, bottom, right = call.get("pads", [0] * 4)
    if not _pads_unevenly(call):
        return features, [top, left]
    return functional.pad(features, (left, right, top, bottom), value=fill), [0, 0]


def _conv(call: Call, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    features, padding = _padding(call, features, 0.0)
    strides, dilations = call.get("strides", [1, 1]), call.get("dilations", [1, 1])
    if weight.shape[0] == 1 and weight.shape[2:] == (1, 1) and strides == [1, 1] and padding == [0, 0]:
        total = (features * weight).sum(1, keepdim=True)  # YOLO's mean of a distribution, which then fuses
        return total if bias is None else total + bias
    return functional.conv2d(features, weight, bias, strides, padding, dilations, call.get("group"))


def _conv_transpose(call: Call, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _pads_unevenly(call):
        raise call.refusal("pads")
    features, padding = _padding(call, features, 0.0)
    options = (call.get("strides", [1, 1]), padding, call.get("output_padding", [0, 0]), call.get("group"))
    return functional.conv_transpose2d(features, weight, bias, *options, call.get("dilations", [1, 1]))


def _max_pool(call: Call, features: Tensor) -> Tensor:
    features, padding = _padding(call, features, -math.inf)
    window = (call.get("kernel_shape"), call.get("strides", [1, 1]), padding, call.get("dilations", [1, 1]))
    return functional.max_pool2d(features, *window, ceil_mode=bool(call.get("ceil_mode")))


def _average_pool(call: Call, features: Tensor) -> Tensor:
    call.require("dilations", [1] * len(call.get("kernel_shape")))
    if _pads_unevenly(call) and not call.get("count_include_pad"):
        raise call.refusal("pads", "count_include_pad")
    features, padding = _padding(call, features, 0.0)
    window = (call.get("kernel_shape"), call.get("strides", [1, 1]), padding)
    return functional.avg_pool2d(features, *window, bool(call.get("ceil_mode")), bool(call.get("count_include_pad")))


def _batch_norm(call: Call, features: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return functional.batch_norm(features, mean, variance, scale, bias, eps=call.get("epsilon"))


def _grid_sample(call: Call, features: Tensor, grid: Tensor) -> Tensor:
    if call.node.inputs[1] in call.graph.constants:
        features, grid = _with_images([features, grid])
    mode = call.get("mode")
    options = ({"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode), call.get("padding_mode"))
    return functional.grid_sample(features, grid, *options, align_corners=bool(call.get("align_corners")))


def _pad(call: Call, values: Tensor) -> Tensor:
    call.require("mode", "constant")
    pads, rank = call.operand(1), len(call.shape())
    axes = [axis % rank for axis in call.operand(3, default=range(rank))]
    sides = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    amounts = [amount for axis in reversed(range(rank)) for amount in sides.get(axis, (0, 0))]
    fill = call.operand(2, default=0)
    return functional.pad(values, amounts, value=fill[0] if isinstance(fill, list) else fill)


def _slice(call: Call, values: Tensor) -> Tensor:
    starts, ends = call.operand(1), call.operand(2)
    axes, steps = call.operand(3, default=range(len(starts))), call.operand(4, default=[1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = call.shape()[axis]
        if axis % len(call.shape()) == 0 and length == call.result[0] and step > 0:
            continue  # all of the first axis, which may hold the images
        start, end, _ = slice(start, end, step).indices(length)
        if step < 0:
            values, start, end = values.flip(call.from_end(axis)), length - 1 - start, length - 1 - end
        values = torch.ops.aten.slice(values, call.from_end(axis), start, end, abs(step))
    return values


def _split(call: Call, values: Tensor) -> Sequence[Tensor]:
    axis = call.axis
    return values.split([call.graph.shapes[name][axis] for name in call.node.outputs], axis)  # type: ignore[no-untyped-call,no-any-return]


def _with_images(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Repeats the constants, whose leading axis is 1, for each image."""
    leading = torch.broadcast_shapes(*(tensor.shape[:1] for tensor in tensors))  # type: ignore[no-untyped-call]
    return [tensor.expand(*leading, *tensor.shape[1:]) for tensor in tensors]


def _gather(call: Call, values: Tensor, indices: Tensor) -> Tensor:
    axis = call.axis
    if call.node.inputs[1] in call.graph.constants and not call.shape(1):
        return values.select(axis, call.operand(1))
    values, indices = _with_images([values, indices])
    shape = [*values.shape]
    shape[axis] = math.prod(call.shape(1))
    spread = indices.reshape(indices.shape[0], *[1] * (values.ndim + axis - 1), shape[axis], *[1] * (-axis - 1))
    return values.gather(axis, spread.long().remainder(values.shape[axis]).expand(shape))


def _gather_elements(call: Call, values: Tensor, indices: Tensor) -> Tensor:
    values, indices = _with_images([values, indices])
    return values.gather(call.axis, indices.long().remainder(values.shape[call.axis]))


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def run(call: Call, values: Tensor) -> Tensor:
        axes = call.operand(1, "axes") or range(len(call.shape()))
        return function(values, [call.from_end(axis) for axis in axes], keepdim=True)

    return Operator(run, ignores=("keepdims",))


def _softmax(call: Call, values: Tensor) -> Tensor:
    if call.graph.opset >= 13:
        return values.softmax(call.axis)
    return values.flatten(call.axis).softmax(-1)


def _arg_max(call: Call, values: Tensor) -> Tensor:
    if call.get("select_last_index"):
        return call.shape()[call.axis] - 1 - values.flip(call.axis).argmax(call.axis)
    return values.argmax(call.axis)


def _top_k(call: Call, values: Tensor) -> Sequence[Tensor]:
    """Of equal values ONNX takes the earlier, which PyTorch's own `topk` does not."""
    ranked = values.sort(dim=call.axis, descending=bool(call.get("largest")), stable=True)
    return [one.narrow(call.axis, 0, call.result[call.axis]) for one in ranked]


def _layer_norm(call: Call, values: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = call.shape()[call.axis :]
    bias = None if bias is None else bias.reshape(shape)
    return functional.layer_norm(values, shape, scale.reshape(shape), bias, call.get("epsilon"))


def _matmul(call: Call, left: Tensor, right: Tensor) -> Tensor:
    if min(len(call.shape(0)), len(call.shape(1))) < 2:
        if len(call.shape(1)) != 1:
            raise NoProgram("it multiplies a vector by a matrix")
        return (left * right).sum(-1)
    is_weight = call.node.inputs[1] in call.graph.constants and len(call.shape(1)) == 2
    return left @ (right.reshape(call.shape(1)) if is_weight else right)


def _gemm(call: Call, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    left = left.mT if call.get("transA") else left
    if call.node.inputs[1] in call.graph.constants and bias is not None and len(call.shape(2)) == 1:
        weight = right.reshape(call.shape(1))
        return functional.linear(left, weight if call.get("transB") else weight.mT, bias.flatten())
    product = left @ (right.mT if call.get("transB") else right)
    return product if bias is None else product + bias


def _transpose(call: Call, values: Tensor) -> Tensor:
    order = call.get("perm") or reversed(range(len(call.shape())))
    return values.permute(0, *(axis + 1 for axis in order))


def _reshape(_: Call, values: Tensor) -> Tensor:
    """Every result is given its shape afterwards."""
    return values


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg")},
    **{name: getattr(torch, name.lower()) for name in ("Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin")},
    **{name: getattr(torch, name.lower()) for name in ("Sqrt", "Tanh", "IsNaN", "Add", "Mul", "Sub", "Pow", "Where")},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    "Div": _divide,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "HardSwish": functional.hardswish,
    "Mish": functional.mish,
    "Softplus": functional.softplus,
    "PRelu": lambda values, slope: torch.where(values < 0, values * slope, values),
    "Max": lambda *tensors: functools.reduce(torch.maximum, tensors),
    "Min": lambda *tensors: functools.reduce(torch.minimum, tensors),
    "Sum": lambda *tensors: functools.reduce(torch.add, tensors),
}

# These take ONNX's first axis as a batch, so they always get the images merged into it, and their weights as they are.
ON_FEATURE_MAPS = {
    "Conv": Operator(_conv, None, weighted=True, ignores=("kernel_shape",)),
    "ConvTranspose": Operator(_conv_transpose, None, weighted=True, ignores=("kernel_shape",)),
    "MaxPool": Operator(_max_pool, moves=True),
    "AveragePool": Operator(_average_pool),
    "GlobalAveragePool": Operator(lambda _, features: features.mean([*range(2, features.ndim)], keepdim=True)),
    "BatchNormalization": Operator(_batch_norm, None, ignores=("momentum",)),
    "Resize": Operator(resize, ignores=("cubic_coeff_a", "extrapolation_value", "nearest_mode")),
    "GridSample": Operator(_grid_sample, None),
}

OPERATORS = {
    **ON_FEATURE_MAPS,
    **{name: _elementwise(function) for name, function in _FUNCTIONS.items()},
    **dict.fromkeys(
        ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
        Operator(_reshape, rowwise=True, moves=True, ignores=("allowzero", "axes", "axis")),
    ),
    "Mod": Operator(lambda call, a, b: a.fmod(b) if call.get("fmod") else a.remainder(b), None, True, broadcasts=True),
    "Cast": Operator(_cast, rowwise=True, moves=True, ignores=("saturate",)),
    "Clip": Operator(_clip, rowwise=True),
    "Gelu": Operator(lambda call, x: functional.gelu(x, approximate=call.get("approximate")), rowwise=True),
    "LeakyRelu": Operator(lambda call, x: functional.leaky_relu(x, call.get("alpha")), rowwise=True),
    "HardSigmoid": Operator(lambda call, x: (x * call.get("alpha") + call.get("beta")).clamp(0, 1), 1, True),
    "Concat": Operator(lambda call, *terms: torch.cat(_with_images(terms), call.axis), None, True, moves=True),
    "Split": Operator(_split, rowwise=True, moves=True, ignores=("num_outputs", "split")),
    "Slice": Operator(_slice, rowwise=True, moves=True),
    "Pad": Operator(_pad, rowwise=True, moves=True),
    "Transpose": Operator(_transpose, moves=True),
    "Expand": Operator(lambda call, x: x.expand(-1, *call.result), broadcasts=True, moves=True),
    "Tile": Operator(lambda call, x: x.repeat(1, *call.operand(1)), moves=True),
    "Gather": Operator(_gather, 2, moves=True),
    "GatherElements": Operator(_gather_elements, 2, moves=True),
    "ArgMax": Operator(_arg_max, ignores=("keepdims",)),
    "TopK": Operator(_top_k, ignores=("sorted",)),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Softmax": Operator(_softmax),
    "LayerNormalization": Operator(_layer_norm, None),
    "MatMul": Operator(_matmul, None, broadcasts=True, weighted=True),
    "Gemm": Operator(_gemm, None, broadcasts=True, weighted=True),
}
