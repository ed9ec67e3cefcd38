"""Convolutions, pools and norms. Each gets the images merged into its first axis."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer.call import Call
from dalidet.pipelines.models.onnx.importer.indexing import with_images


class _Window:
    """How a node's kernel moves over its input. Each list has a number for each axis after the channels."""

    def __init__(self, call: Call, kernel: Sequence[int], *, is_transposed: bool = False) -> None:
        self.rank = rank = len(kernel)
        if rank > 3:
            raise NoProgram(f"it has a {call.node.operator} over more than three axes")
        self.kernel = list(kernel)
        self.strides, self.dilations = call.get("strides", [1] * rank), call.get("dilations", [1] * rank)
        call.require("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        pads = call.get("pads", [0] * 2 * rank)
        self.before, self.after = pads[:rank], pads[rank:]
        if call.get("auto_pad").startswith("SAME"):
            totals = self._same_padding(call, is_transposed=is_transposed)
            halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
            self.before, self.after = halves if call.get("auto_pad") == "SAME_UPPER" else halves[::-1]

    def _same_padding(self, call: Call, *, is_transposed: bool) -> list[int]:
        """What the kernel's steps cover beyond the larger side."""
        larger, smaller = (call.result, call.shape()) if is_transposed else (call.shape(), call.result)
        extras = call.get("output_padding", [0] * self.rank)
        axes = zip(larger[2:], smaller[2:], self.kernel, self.strides, self.dilations, extras, strict=True)
        totals = [(few - 1) * step + (taps - 1) * gap + 1 + extra - many for many, few, taps, step, gap, extra in axes]
        if max(self.dilations) > 1:  # ONNX Runtime pads as if there were none
            raise call.refusal("auto_pad", "dilations")
        if min(totals) < (0 if is_transposed else -1):  # ONNX Runtime shifts the kernel instead
            raise call.refusal("auto_pad", "strides")
        return [max(0, total) for total in totals]

    @property
    def is_even(self) -> bool:
        return bool(self.before == self.after)

    @property
    def amounts(self) -> list[int]:
        """The padding as `functional.pad` takes it."""
        return [amount for axis in reversed(range(self.rank)) for amount in (self.before[axis], self.after[axis])]

    def padded(self, features: Tensor, fill: float) -> tuple[Tensor, list[int]]:
        """PyTorch pads both sides alike, so other padding is added first. Also returns what is left to add."""
        if self.is_even:
            return features, self.before
        return functional.pad(features, self.amounts, value=fill), [0] * self.rank

    def run(self, function: str, *arguments: object, **options: object) -> Tensor:
        result: Tensor = getattr(functional, f"{function}{self.rank}d")(*arguments, **options)
        return result


def convolve(call: Call, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = _Window(call, call.shape(1)[2:])
    features, padding = window.padded(features, 0.0)
    if call.shape(1)[0] == 1 and window.kernel == window.strides == [1, 1] and padding == [0, 0]:
        total = (features * weight).sum(1, keepdim=True)  # YOLO's mean of a distribution, which then fuses
        return total if bias is None else total + bias
    return window.run("conv", features, weight, bias, window.strides, padding, window.dilations, call.get("group"))


def convolve_transposed(call: Call, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Its padding is what it cuts off."""
    window = _Window(call, call.shape(1)[2:], is_transposed=True)
    none = [0] * window.rank
    options = (window.before if window.is_even else none, call.get("output_padding", none), call.get("group"))
    result = window.run("conv_transpose", features, weight, bias, window.strides, *options, window.dilations)
    return result if window.is_even else functional.pad(result, [-amount for amount in window.amounts])


def max_pool(call: Call, features: Tensor) -> Tensor:
    window = _Window(call, call.get("kernel_shape"))
    features, padding = window.padded(features, -math.inf)
    options = (window.kernel, window.strides, padding, window.dilations)
    return window.run("max_pool", features, *options, ceil_mode=bool(call.get("ceil_mode")))


def average_pool(call: Call, features: Tensor) -> Tensor:
    window, counts_padding = _Window(call, call.get("kernel_shape")), bool(call.get("count_include_pad"))
    call.require("dilations", [1] * window.rank)

    def pooled(values: Tensor) -> Tensor:
        values, padding = window.padded(values, 0.0)
        options = (window.kernel, window.strides, padding, bool(call.get("ceil_mode")), counts_padding)
        return window.run("avg_pool", values, *options)

    if window.is_even or counts_padding:
        return pooled(features)
    return pooled(features) / pooled(features.new_ones((1, 1, *call.shape()[2:])))


def batch_norm(call: Call, features: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return functional.batch_norm(features, mean, variance, scale, bias, eps=call.get("epsilon"))


def instance_norm(call: Call, features: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return functional.group_norm(features, call.shape()[1], scale, bias, call.get("epsilon"))


def group_norm(call: Call, features: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Before opset 21 it has a scale and a bias for each group, and since then for each channel."""
    if (repeats := call.shape()[1] // call.shape(1)[0]) > 1:
        scale, bias = (one[:, None].expand(-1, repeats).flatten() for one in (scale, bias))
    return functional.group_norm(features, call.get("num_groups"), scale, bias, call.get("epsilon"))


def grid_sample(call: Call, features: Tensor, grid: Tensor) -> Tensor:
    if call.node.inputs[1] in call.graph.constants:
        features, grid = with_images([features, grid])
    mode = call.get("mode")
    options = ({"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode), call.get("padding_mode"))
    return functional.grid_sample(features, grid, *options, align_corners=bool(call.get("align_corners")))
