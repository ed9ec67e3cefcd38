"""Runs the nodes after an NMS or a NonZero, whose tensors have rows of padding.

Beside each such tensor goes a mask of the same shape, which is true where its value is real. The mask moves as the
values do, padding takes no part in a sum or a choice, and in the graph's outputs it is 0.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.importer import indexing
from dalidet.pipelines.models.onnx.importer.analysis import SELECTIONS
from dalidet.pipelines.models.onnx.importer.call import Call
from dalidet.pipelines.models.onnx.importer.operators import OPERATORS
from dalidet.pipelines.models.onnx.importer.selection import LOWEST

Masks = Sequence[Tensor | None]  # None for a tensor without padding
_Rule = Callable[[Call, Sequence[Any], Masks], tuple[list[Tensor], list[Tensor]]]


def run_padded(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    """The node's results, and their masks."""
    name = call.node.operator
    if _picks_by_place(call):
        raise _refusal(call)
    if name in _RULES:
        return _RULES[name](call, tensors, masks)
    if OPERATORS[name].rowwise:  # those that move values have rules, so this one is elementwise
        return _elementwise(call, tensors, masks)
    raise _refusal(call)


def _refusal(call: Call) -> NoProgram:
    return NoProgram(
        f"it uses {call.node.operator} on rows whose number depends on the image, which the compiled engine lacks"
    )


def _picks_by_place(call: Call) -> bool:
    """Padding may stand in such a place. Only the first rows may be taken."""
    node, rank = call.node, len(call.shape())
    if node.operator == "Split" or (node.operator == "Gather" and node.inputs[1] in call.graph.constants):
        return call.axis % rank in _padded_axes(call)
    cuts = (
        [cut for cut in indexing.cuts_of(call) if cut[0] % rank in _padded_axes(call)]
        if node.operator == "Slice"
        else []
    )
    return any((start, step) != (0, 1) or end < 0 for _, start, end, step in cuts)


def _padded_axes(call: Call) -> set[int]:
    return call.graph.padded_axes.get(call.node.inputs[0], set())


def _run(call: Call, *tensors: Tensor) -> list[Tensor]:
    return OPERATORS[call.node.operator].results(call, tensors)


def _whole(tensor: Tensor, mask: Tensor | None) -> Tensor:
    return torch.ones_like(tensor, dtype=torch.bool) if mask is None else mask


def _filled(tensor: Tensor, mask: Tensor | None, value: float) -> Tensor:
    if mask is None:
        return tensor
    if tensor.dtype == torch.bool:
        return tensor & mask
    if math.isinf(value) and not tensor.is_floating_point():
        value = torch.iinfo(tensor.dtype).max if value > 0 else torch.iinfo(tensor.dtype).min
    return tensor.masked_fill(~mask, value)


def _elementwise(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    [result] = _run(call, *tensors)
    real, *others = (mask for mask in masks if mask is not None)
    for mask in others:
        real = real & mask
    return [result], [real.expand_as(result)]


def _first_only(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    return _run(call, *tensors), [_whole(tensors[0], masks[0])]


def _moved(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    return _run(call, *tensors), _run(call, *map(_whole, tensors, masks))


def _cut(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    """Where tensors have been joined, real rows follow padding. They move up before the rest is cut off."""
    values, real = tensors[0], _whole(tensors[0], masks[0])
    for axis in _padded_axes(call):
        if call.result[axis] < call.shape()[axis]:
            if len(_padded_axes(call)) > 1:
                raise _refusal(call)
            others = [other for other in range(1, real.ndim) if other != axis + 1]
            rows = real.all(others, keepdim=True) if others else real
            order = rows.int().sort(dim=axis + 1, descending=True, stable=True).indices.expand_as(real)
            values, real = values.gather(axis + 1, order), real.gather(axis + 1, order)
    return _moved(call, [values], [real])


def _extended(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    if call.get("mode") != "constant":
        raise _refusal(call)
    real = _whole(tensors[0], masks[0])
    return _run(call, *tensors), [torch.nn.functional.pad(real, indexing.pad_amounts(call), value=True)]


def _gathered(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    """A value is real if both it and its index are."""
    (values, indices), (mask, index_mask) = tensors, masks
    [result], [real] = _run(call, values, indices), _run(call, _whole(values, mask), indices)
    real, shape = real.reshape(-1, *call.result), call.shape(1)
    if index_mask is None:
        return [result], [real]
    if call.node.operator == "GatherND":
        index_mask, shape = index_mask.all(-1), shape[:-1]
    before = len(call.shape()) + call.axis if call.node.operator == "Gather" else 0
    after = len(call.result) - len(shape) - before
    return [result], [real & index_mask.reshape(-1, *[1] * before, *shape, *[1] * after)]


def _scattered(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    if masks[1] is not None or call.get("reduction", "none") != "none":
        raise _refusal(call)
    values, indices, updates = tensors
    return _run(call, *tensors), _run(call, _whole(values, masks[0]), indices, _whole(updates, masks[2]))


def _reduced(neutral: float) -> _Rule:
    def rule(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
        axes = [call.axis] if call.node.operator.startswith("Arg") else call.reduced_axes
        return _run(call, _filled(tensors[0], masks[0], neutral)), [_whole(tensors[0], masks[0]).any(axes)]

    return rule


def _ranked(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    best, places = _run(call, _filled(tensors[0], masks[0], -math.inf if call.get("largest") else math.inf))
    return [best, places], [_whole(tensors[0], masks[0]).gather(call.axis, places)] * 2


def _selected(call: Call, tensors: Sequence[Any], masks: Masks) -> tuple[list[Tensor], list[Tensor]]:
    """The last tensor holds the scores, or what must not be zero."""
    never = 0 if call.node.operator == "NonZero" else LOWEST
    rows, real = _run(call, *tensors[:-1], _filled(tensors[-1].float(), masks[-1], never))
    return [rows], [real]


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _moved),
    **dict.fromkeys(("Concat", "Expand", "Split", "Tile", "Transpose"), _moved),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gathered),
    **dict.fromkeys(SELECTIONS, _selected),
    **dict.fromkeys(("ArgMax", "ReduceMax"), _reduced(-math.inf)),
    **dict.fromkeys(("ArgMin", "ReduceMin"), _reduced(math.inf)),
    "ReduceSum": _reduced(0),
    "CastLike": _first_only,
    "Pad": _extended,
    "ScatterND": _scattered,
    "Slice": _cut,
    "TopK": _ranked,
}
