"""Gives a YOLO's convolutions their SiLU, their shortcut and the concatenation before them.

Each of those would otherwise be a trip through GPU memory, as would a range of channels that cuDNN is to read.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from dalidet.programs.fusion import alike, arguments_of, only_used, replace

aten, ours = torch.ops.aten, torch.ops.dalidet
_MOST_PARTS = 4  # that `convolution_silu` takes


def with_fused_silu(module: GraphModule) -> GraphModule:
    """A copy. It looks for SiLU as ONNX writes it, `x * sigmoid(x)`; graphs from ONNX change no tensor in place."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for convolution in graph.find_nodes(op="call_function", target=aten.conv2d.default):
        given, nodes = arguments_of(convolution), _silu_after(convolution)
        if nodes and _has_kernel(given):
            total, shortcut = _sum_after(nodes[0])
            operands = (_parts_of(given), given["weight"], given["bias"], shortcut, given["stride"][0])
            replace([*total, *nodes, convolution], convolve, operands)
    graph.eliminate_dead_code()
    return GraphModule(module, graph)


def convolve(parts: list[Tensor], weight: Tensor, bias: Tensor, shortcut: Tensor | None, stride: int) -> Tensor:
    if len(parts) > _MOST_PARTS:
        parts = [*parts[: _MOST_PARTS - 1], torch.cat(parts[_MOST_PARTS - 1 :], 1)]
    added = None if shortcut is None else _channels_last(shortcut)
    result: Tensor = ours.convolution_silu([*map(_channels_last, parts)], _channels_last(weight), bias, added, stride)
    return result.permute(0, 3, 1, 2)


def _channels_last(tensor: Tensor) -> Tensor:
    """A range of another tensor's channels is left where it is."""
    tensor = tensor.permute(0, 2, 3, 1)
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _silu_after(convolution: Node) -> list[Node]:
    """The product and the sigmoid, if nothing else reads the convolution."""
    if len(convolution.users) == 2:
        sigmoid, product = sorted(convolution.users)
        if (
            only_used(sigmoid, (aten.sigmoid.default,))
            and product.target is aten.mul.Tensor
            and sigmoid in product.args
        ):
            return [product, sigmoid]
    return []


def _sum_after(product: Node) -> tuple[list[Node], Node | None]:
    """The addition of a shortcut, and that shortcut."""
    total, *others = product.users
    if not others and total.target is aten.add.Tensor and not total.kwargs:
        shortcut: Any = total.args[total.args[0] is product]
        if shortcut is not product and alike(shortcut, product):
            return [total], shortcut
    return [], None


def _has_kernel(given: dict[str, Any]) -> bool:
    weight = given["weight"].meta["val"]
    filters, channels, taps, columns = weight.shape
    is_plain = given["bias"] is not None and weight.dtype == torch.float16 and given["dilation"] == [1, 1]
    if not (is_plain and taps == columns and given["padding"] == [taps // 2] * 2 and filters % 16 == 0):
        return False
    form = (taps, *given["stride"])
    if given["groups"] > 1:
        return bool(given["groups"] == filters and channels == 1 and form == (3, 1, 1))
    if channels == 3:
        return form == (3, 2, 2)
    if form in [(3, 1, 1), (3, 2, 2)]:  # cuDNN is faster where our tiles would be partly empty
        return bool(channels % 32 == 0 and (filters in (32, 64) or filters % 128 == 0))
    return bool(form == (1, 1, 1) and channels % 16 == 0)


def _parts_of(given: dict[str, Any]) -> list[Any]:
    """A 1 x 1 convolution reads the parts of a concatenation where they lie."""
    source = given["input"]
    if given["weight"].meta["val"].shape[2] == 1 and source.target is aten.cat.default:
        parts, axis = arguments_of(source).values()
        if axis % 4 == 1 and all(_is_whole_blocks(part.meta["val"]) for part in parts):
            return list(parts)
    return [source]


def _is_whole_blocks(part: Tensor) -> bool:
    return part.dtype == torch.float16 and isinstance(part.shape[1], int) and part.shape[1] % 16 == 0
