"""ONNX operators as PyTorch calls.

Each function gets tensors with one extra leading axis, for the images, and so counts its axes from the end. One that
is `rowwise` leaves ONNX's first axis alone, and usually gets the images merged into that axis instead.

A node is refused if it sets an attribute that its function does not read, unless the operator `ignores` that one.
"""

import functools
import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer import indexing, layers, quantised, selection
from dalidet.pipelines.models.onnx.importer.call import Call
from dalidet.pipelines.models.onnx.importer.resize import resize


@dataclass(frozen=True)
class Operator:
    run: Callable[..., Tensor | Sequence[Tensor]]  # from the call and its tensors, with None for one left out
    tensors: int | None = 1  # how many of its inputs are tensors; None for all
    rowwise: bool = False  # wherever its tensors agree in rank and in the length of their first axis
    broadcasts: bool = False  # its tensors are aligned at their last axis
    moves: bool = False  # takes its tensors in whatever type they have
    weighted: bool = False  # a convolution or a matrix product
    counts: bool = False  # gives whole numbers too large for fp16, or their scale
    ignores: tuple[str, ...] = ()  # attributes that change no value, or only the result's shape, which is known

    def results(self, call: Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        given = self.run(call, *tensors)
        call.refuse_unread(self.ignores)
        return [given] if isinstance(given, Tensor) else list(given)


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


def _cast_like(_: Call, values: Tensor, like: Tensor) -> Tensor:
    if like.is_floating_point():
        return values if values.is_floating_point() else values.float()
    return values.to(like.dtype)


def _clip(call: Call, values: Tensor) -> Tensor:
    low, high = call.operand(1, "min"), call.operand(2, "max")
    widest = torch.finfo(values.dtype).max if values.is_floating_point() else math.inf
    low, high = (None if bound is None or abs(bound) >= widest else bound for bound in (low, high))
    return values if low is None and high is None else values.clamp(low, high)


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def run(call: Call, values: Tensor) -> Tensor:
        return function(values, call.reduced_axes, keepdim=True)

    return Operator(run, ignores=("keepdims",))


def _length(values: Tensor, axes: Sequence[int], *, keepdim: bool) -> Tensor:
    """Squares soon overflow fp16."""
    return values.float().square().sum(list(axes), keepdim=keepdim).sqrt().to(values.dtype)


def _unit_length(call: Call, values: Tensor) -> Tensor:
    call.require("p", 2)
    length = _length(values, [call.axis], keepdim=True)
    return values / length.masked_fill(length == 0, 1)


def _cumulative_sum(call: Call, values: Tensor) -> Tensor:
    axis = call.from_end(call.number(1))
    flipped = [axis] if call.get("reverse") else []
    sums = (values.flip(flipped) if flipped else values).cumsum(axis, dtype=values.dtype)
    if call.get("exclusive"):
        sums = functional.pad(sums, [0, 0] * (-axis - 1) + [1, -1])
    return sums.flip(flipped) if flipped else sums


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Operator:
    def run(call: Call, values: Tensor) -> Tensor:
        return function(values, call.axis) if call.graph.opset >= 13 else function(values.flatten(call.axis), -1)

    return Operator(run)


def _place_of(function: Callable[[Tensor, int], Tensor]) -> Operator:
    def run(call: Call, values: Tensor) -> Tensor:
        if call.get("select_last_index"):
            return call.shape()[call.axis] - 1 - function(values.flip(call.axis), call.axis)
        return function(values, call.axis)

    return Operator(run, ignores=("keepdims",))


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
            raise NoProgram("it has a MatMul of a vector and a matrix")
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


def _einsum(call: Call, *tensors: Tensor) -> Tensor:
    """A spare letter stands for the images."""
    left, arrow, result = call.get("equation").replace(" ", "").partition("->")
    if not arrow:
        lone = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        result = "..." * ("..." in left) + "".join(lone)
    images = next(letter for letter in string.ascii_letters if letter not in left)
    return torch.einsum(f"{','.join(images + term for term in left.split(','))}->{images}{result}", *tensors)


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
    **{name: getattr(torch, name.lower()) for name in ("Atan", "Tan")},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    "Div": _divide,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "HardSwish": functional.hardswish,
    "Mish": functional.mish,
    "Softsign": functional.softsign,
    "Softplus": functional.softplus,
    "PRelu": lambda values, slope: torch.where(values < 0, values * slope, values),
    "Max": lambda *tensors: functools.reduce(torch.maximum, tensors),
    "Min": lambda *tensors: functools.reduce(torch.minimum, tensors),
    "Sum": lambda *tensors: functools.reduce(torch.add, tensors),
}

# These take ONNX's first axis as a batch, so they always get the images merged into it, and their weights as they are.
ON_FEATURE_MAPS = {
    "Conv": Operator(layers.convolve, None, weighted=True, ignores=("kernel_shape",)),
    "ConvTranspose": Operator(layers.convolve_transposed, None, weighted=True, ignores=("kernel_shape",)),
    "ConvInteger": Operator(quantised.convolve, None, weighted=True, counts=True, ignores=("kernel_shape",)),
    "MaxPool": Operator(layers.max_pool, moves=True),
    "AveragePool": Operator(layers.average_pool),
    "GlobalAveragePool": Operator(lambda _, features: features.mean([*range(2, features.ndim)], keepdim=True)),
    "GlobalMaxPool": Operator(lambda _, features: features.amax([*range(2, features.ndim)], keepdim=True)),
    "BatchNormalization": Operator(layers.batch_norm, None, ignores=("momentum",)),
    "InstanceNormalization": Operator(layers.instance_norm, None),
    "GroupNormalization": Operator(layers.group_norm, None),
    "DepthToSpace": Operator(indexing.depth_to_space, moves=True),
    "SpaceToDepth": Operator(indexing.space_to_depth, moves=True),
    "Resize": Operator(resize, ignores=("cubic_coeff_a", "extrapolation_value", "nearest_mode")),
    "GridSample": Operator(layers.grid_sample, None),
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
    "CastLike": Operator(_cast_like, 2, moves=True, ignores=("saturate",)),
    "Elu": Operator(lambda call, x: functional.elu(x, call.get("alpha")), rowwise=True),
    "Clip": Operator(_clip, rowwise=True),
    "Gelu": Operator(lambda call, x: functional.gelu(x, approximate=call.get("approximate")), rowwise=True),
    "LeakyRelu": Operator(lambda call, x: functional.leaky_relu(x, call.get("alpha")), rowwise=True),
    "HardSigmoid": Operator(lambda call, x: (x * call.get("alpha") + call.get("beta")).clamp(0, 1), 1, True),
    "Concat": Operator(lambda call, *terms: torch.cat(indexing.with_images(terms), call.axis), None, True, moves=True),
    "Split": Operator(indexing.split, rowwise=True, moves=True, ignores=("num_outputs", "split")),
    "Slice": Operator(indexing.sliced, rowwise=True, moves=True),
    "Pad": Operator(indexing.pad, rowwise=True, moves=True),
    "Trilu": Operator(lambda call, x: (x.triu if call.get("upper") else x.tril)(call.number(1, default=0)), moves=True),
    "Transpose": Operator(_transpose, moves=True),
    "Expand": Operator(lambda call, x: x.expand(-1, *call.result), broadcasts=True, moves=True),
    "Tile": Operator(lambda call, x: x.repeat(1, *call.operand(1)), moves=True),
    "Gather": Operator(indexing.gather, 2, moves=True),
    "GatherElements": Operator(indexing.gather_elements, 2, moves=True),
    "GatherND": Operator(indexing.gather_nd, 2, moves=True),
    "ScatterElements": Operator(indexing.scatter_elements, 3),
    "ScatterND": Operator(indexing.scatter_nd, 3),
    "ArgMax": _place_of(torch.argmax),
    "ArgMin": _place_of(torch.argmin),
    "NonMaxSuppression": Operator(selection.non_max_suppression, 2),
    "NonZero": Operator(selection.non_zero, moves=True),
    "TopK": Operator(_top_k, ignores=("sorted",)),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceL2": _reduction(_length),
    "LpNormalization": Operator(_unit_length),
    "CumSum": Operator(_cumulative_sum),
    "Softmax": _softmax(torch.softmax),
    "LogSoftmax": _softmax(torch.log_softmax),
    "LayerNormalization": Operator(_layer_norm, None),
    "MatMul": Operator(_matmul, None, broadcasts=True, weighted=True),
    "Gemm": Operator(_gemm, None, broadcasts=True, weighted=True),
    "Einsum": Operator(_einsum, None, weighted=True),
    "MatMulInteger": Operator(quantised.multiply, None, broadcasts=True, weighted=True, counts=True),
    "QuantizeLinear": Operator(quantised.quantise, None, moves=True, ignores=("saturate",)),
    "DequantizeLinear": Operator(quantised.dequantise, None, moves=True),
    "DynamicQuantizeLinear": Operator(quantised.quantise_by_range, moves=True, counts=True),
}
