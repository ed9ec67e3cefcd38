"""The operators that pick, place and pad values. `operators.py` says how their tensors are laid out."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dalidet.pipelines.models.onnx.importer.call import Call

_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def with_images(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Repeats the constants, whose leading axis is 1, for each image."""
    leading = torch.broadcast_shapes(*(tensor.shape[:1] for tensor in tensors))  # type: ignore[no-untyped-call]
    return [tensor.expand(*leading, *tensor.shape[1:]) for tensor in tensors]


def cuts_of(call: Call) -> list[tuple[int, int, int, int]]:
    """The axis, start, end and step of each cut of a Slice."""
    starts, ends = call.operand(1), call.operand(2)
    axes, steps = call.operand(3, default=range(len(starts))), call.operand(4, default=[1] * len(starts))
    return list(zip(axes, starts, ends, steps, strict=True))


def sliced(call: Call, values: Tensor) -> Tensor:
    for axis, start, end, step in cuts_of(call):
        length = call.shape()[axis]
        if axis % len(call.shape()) == 0 and length == call.result[0] and step > 0:
            continue  # all of the first axis, which may hold the images
        if step < 0:
            start, end, _ = slice(start, end, step).indices(length)
            values, start, end = values.flip(call.from_end(axis)), length - 1 - start, length - 1 - end
        values = torch.ops.aten.slice(values, call.from_end(axis), start, end, abs(step))
    return values


def split(call: Call, values: Tensor) -> Sequence[Tensor]:
    axis = call.axis
    return values.split([call.graph.shapes[name][axis] for name in call.node.outputs], axis)  # type: ignore[no-untyped-call,no-any-return]


def gather(call: Call, values: Tensor, indices: Tensor) -> Tensor:
    axis = call.axis
    if call.node.inputs[1] in call.graph.constants and not call.shape(1):
        return values.select(axis, call.operand(1))
    values, indices = with_images([values, indices])
    shape = [*values.shape]
    shape[axis] = math.prod(call.shape(1))
    spread = indices.reshape(indices.shape[0], *[1] * (values.ndim + axis - 1), shape[axis], *[1] * (-axis - 1))
    return values.gather(axis, spread.long().remainder(values.shape[axis]).expand(shape))


def gather_elements(call: Call, values: Tensor, indices: Tensor) -> Tensor:
    values, indices = with_images([values, indices])
    return values.gather(call.axis, indices.long().remainder(values.shape[call.axis]))


def gather_nd(call: Call, values: Tensor, indices: Tensor) -> Tensor:
    shared, depth = call.get("batch_dims", 0), call.shape(1)[-1]
    lengths, groups = call.shape()[shared : shared + depth], math.prod(call.shape()[:shared])
    width, count = math.prod(call.shape()[shared + depth :]), math.prod(call.shape(1)[shared:-1])
    values, places = with_images([values, _flat_places(indices, lengths)])
    rows = values.reshape(-1, groups, math.prod(lengths), width)
    return rows.gather(2, places.reshape(-1, groups, count, 1).expand(-1, -1, -1, width))


def scatter_nd(call: Call, values: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    depth, count = call.shape(1)[-1], math.prod(call.shape(1)[:-1])
    lengths, width = call.shape()[:depth], math.prod(call.shape()[depth:])
    values, places, updates = with_images([values, _flat_places(indices, lengths), updates])
    rows, places = values.reshape(-1, math.prod(lengths), width), places.reshape(-1, count, 1).expand(-1, -1, width)
    return _scattered(call, rows, 1, places, updates.reshape(-1, count, width))


def scatter_elements(call: Call, values: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    values, indices, updates = with_images([values, indices, updates])
    return _scattered(call, values, call.axis, indices.long().remainder(values.shape[call.axis]), updates)


def _flat_places(indices: Tensor, lengths: Sequence[int]) -> Tensor:
    """The last axis of `indices` names a place in axes of these `lengths`. Returns its number once they are merged."""
    places = indices[..., 0].long().remainder(lengths[0])
    for axis, length in enumerate(lengths[1:], 1):
        places = places * length + indices[..., axis].remainder(length)
    return places


def _scattered(call: Call, values: Tensor, axis: int, places: Tensor, updates: Tensor) -> Tensor:
    call.require("reduction", "none", *_SCATTER_REDUCTIONS)
    if reduction := _SCATTER_REDUCTIONS.get(call.get("reduction")):
        return values.scatter_reduce(axis, places, updates, reduction)
    return values.scatter(axis, places, updates)


def pad(call: Call, values: Tensor) -> Tensor:
    call.require("mode", "constant", "edge", "reflect", "wrap")
    amounts = pad_amounts(call)
    if call.get("mode") == "constant":
        return functional.pad(values, amounts, value=call.number(2, default=0))
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if before or after:
            kept = np.arange(max(0, -before), call.shape()[-back] - max(0, -after))
            places = np.pad(kept, (max(0, before), max(0, after)), call.get("mode"))
            values = values.index_select(-back, torch.tensor(places))
    return values


def pad_amounts(call: Call) -> list[int]:
    """As `functional.pad` takes them: before and after each axis, starting with the last."""
    pads, rank = call.operand(1), len(call.shape())
    axes = [axis % rank for axis in call.operand(3, default=range(rank))]
    sides = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    return [amount for axis in reversed(range(rank)) for amount in sides.get(axis, (0, 0))]


def depth_to_space(call: Call, features: Tensor) -> Tensor:
    call.require("mode", "DCR", "CRD")
    side = call.get("blocksize")
    if call.get("mode") == "DCR":
        return features.unflatten(1, (side, side, -1)).permute(0, 3, 4, 1, 5, 2)  # type: ignore[no-untyped-call,no-any-return]
    return functional.pixel_shuffle(features, side)


def space_to_depth(call: Call, features: Tensor) -> Tensor:
    side, (_, channels, height, width) = call.get("blocksize"), call.shape()
    return features.reshape(-1, channels, height // side, side, width // side, side).permute(0, 3, 5, 1, 2, 4)
